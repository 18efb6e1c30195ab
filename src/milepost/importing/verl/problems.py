"""verl's training and validation files."""

import re
from pathlib import Path

from milepost.errors import UserError
from milepost.importing.ledger import Ledger
from milepost.importing.sources import data_source, is_public
from milepost.importing.verl import rewards
from milepost.importing.verl.keys import ROLLOUT

_GSM8K = "openai/gsm8k"
_GSM8K_INSTRUCTION = 'Let\'s think step by step and output the final answer after "####".'
"""verl adds it when it writes the Parquet files."""


def read(ledger: Ledger) -> list[str]:
    """Return verl's names for the training data, which decide its reward."""
    if not (files := _files(ledger, "data.train_files")):
        raise UserError("The recipe needs problems: give data.train_files.")
    own = ledger.given.get(rewards.function_key(ledger), ["null"]) not in (["null"], ["None"])
    if len(files) == 1:
        reward, names = _put_set(ledger, "data", files[0], "train", own)
    else:
        reward, names = None, [name for file in files for name in _put_source(ledger, file, own)]
        _put_weights(ledger)
    ledger.put("reward", reward)
    if ledger.settings.get("data", {}).get("source") == _GSM8K:
        ledger.put("prompt.instruction", _GSM8K_INSTRUCTION)
    ledger.put("prompt.template", ledger.mapping("data.apply_chat_template_kwargs"))
    if not ledger.switch("data.shuffle", True):
        ledger.notes.append("data.shuffle is off. Milepost shuffles the prompts, by its seed.")
    for key in ("data.train_max_samples", "data.val_max_samples"):
        ledger.require(key, -1, -1, "All of a source is used. Give a smaller file.")
    ledger.put("rollout.top_k", ledger.limit(f"{ROLLOUT}top_k"))
    sampling = f"{ROLLOUT}val_kwargs."
    for file in map(Path, _files(ledger, "data.val_files")):
        section = _section(ledger, "eval", file, "test")
        if (graded := _put_set(ledger, section, str(file), "test", own)[0]) != reward:
            ledger.put(f"{section}.reward", graded)
        _put_instruction(ledger, section)
        protocol = {"n": ("samples", 1), "temperature": ("temperature", 0), "top_p": ("top_p", 1)}
        ledger.carry(
            {key: (f"{section}.{ours}", default) for key, (ours, default) in protocol.items()}, sampling
        )
        ledger.put(f"{section}.top_k", ledger.limit(f"{sampling}top_k"))
        if not ledger.switch(f"{sampling}do_sample") and ledger.number(f"{sampling}temperature"):
            ledger.notes.append(
                f"{sampling}do_sample is off, yet there is a temperature. The recipe samples at it."
            )
        ledger.put("train.eval_every", ledger.limit("trainer.test_freq"))
    ledger.pass_over(
        "Each set, if any, is evaluated before and after training",
        "trainer.val_before_train",
        "trainer.test_freq",
    )
    ledger.pass_over("There is no evaluation set", f"{sampling}*")
    return names


def _files(ledger: Ledger, name: str) -> list[str]:
    text = ledger.text(name) or "[]"
    return list(map(str, ledger.value(name) or ())) if text.startswith("[") else [text]


def _section(ledger: Ledger, kind: str, file: Path, split: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_-]", "-", (file.parent.name if file.stem == split else "") or file.stem)
    while name in ledger.settings.get(kind, ()):
        name += "-2"
    return f"{kind}.{name}"


def _put_source(ledger: Ledger, file: str, own: bool) -> list[str]:
    reward, names = _put_set(
        ledger, section := _section(ledger, "mix", Path(file), "train"), file, "train", own
    )
    ledger.put(f"{section}.reward", reward)
    _put_instruction(ledger, section)
    return names


def _put_instruction(ledger: Ledger, section: str) -> None:
    """Set an instruction for the hub's GSM8K, and keep every other set from inheriting it."""
    kind, name = section.split(".")
    inherited = ledger.settings.get("prompt", {}).get("instruction", "")
    wanted = _GSM8K_INSTRUCTION if ledger.settings[kind][name]["source"] == _GSM8K else ""
    ledger.put(f"{section}.prompt.instruction", None if wanted == inherited else wanted)


def _put_weights(ledger: Ledger) -> None:
    """Weigh each file by its rows, as verl joins them into one set."""
    sources = ledger.settings["mix"].values()
    if all(each["source"].endswith(".parquet") and Path(each["source"]).is_file() for each in sources):
        import pyarrow.parquet

        for each in sources:
            each["weight"] = pyarrow.parquet.read_metadata(each["source"]).num_rows
    else:
        ledger.notes.append(
            "verl draws from its files by their sizes, which are not known here, so the sources of mix have equal "
            "shares. Set each weight to its file's number of rows."
        )


def _put_set(ledger: Ledger, section: str, path: str, split: str, own: bool) -> tuple[str | None, list[str]]:
    """Return the set's reward, unless the script has its `own`, and verl's names for its data."""
    source = data_source(ledger, path, split)
    ledger.put(f"{section}.source", source)
    ledger.put(f"{section}.max_prompt_tokens", ledger.count("data.max_prompt_length", 512))
    if (column := ledger.text("data.prompt_key", "prompt")) != "prompt" and not is_public(source):
        ledger.put(f"{section}.prompt_column", column)
    drops = ledger.switch("data.filter_overlong_prompts")
    ledger.put(f"{section}.too_long", "drop" if drops else "error")
    if ledger.text("data.truncation", "error") != "error" and not drops:
        ledger.notes.append(
            "data.truncation would cut a prompt that is too long. Here such a prompt is an error; see too_long."
        )
    names = rewards.data_names(source)
    return None if own else rewards.built_in(ledger, source, names), names
