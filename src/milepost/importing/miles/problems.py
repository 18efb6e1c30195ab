"""miles' flags for the training and evaluation sets."""

from milepost.errors import UserError
from milepost.importing.ledger import Ledger
from milepost.importing.sources import data_source, is_public


def read(ledger: Ledger) -> None:
    source = data_source(ledger, ledger.needed("--prompt-data", ledger.text("--prompt-data")), "train")
    prompt, label = ledger.text("--input-key", "input"), ledger.text("--label-key")
    _put_set(ledger, "data", source, prompt, label)
    ledger.require("--apply-chat-template", False, True, "Prompts always go through the chat template.")
    if not ledger.switch("--rollout-shuffle"):
        ledger.notes.append("--rollout-shuffle is not given. Milepost shuffles the prompts, by its seed.")
    ledger.put(
        "prompt.template", ledger.value("--apply-chat-template-kwargs"), "--apply-chat-template-kwargs"
    )
    ledger.put("seed", ledger.number("--rollout-seed", ledger.number("--seed")), "--seed")
    if {"--seed", "--rollout-seed"} <= ledger.given.keys():
        ledger.notes.append("Milepost has one seed, which is --rollout-seed here and not --seed.")
    ledger.put("rollout.top_k", ledger.limit("--rollout-top-k"))
    length = "--rollout-max-response-len"
    ledger.put("rollout.max_tokens", ledger.needed(length, ledger.count(length)))

    sets = ledger.words("--eval-prompt-data") or []
    if len(sets) == 1:
        sets = ["aime", *sets]
    if len(sets) % 2:
        raise UserError(f"{ledger.shown('--eval-prompt-data')}: this takes a name and a path for each set.")
    rollout = ledger.settings["rollout"]
    for name, path in zip(sets[::2], sets[1::2], strict=True):
        section = f"eval.{name.replace('.', '-')}"
        columns = ledger.text("--eval-input-key", prompt), ledger.text("--eval-label-key", label)
        _put_set(ledger, section, data_source(ledger, path, "test"), *columns)
        protocol = {
            "--n-samples-per-eval-prompt": (f"{section}.samples", 1),
            "--eval-max-response-len": (f"{section}.max_tokens", None),
            "--eval-max-prompt-len": (f"{section}.max_prompt_tokens", None),
            "--eval-temperature": (f"{section}.temperature", rollout["temperature"]),
            "--eval-top-p": (f"{section}.top_p", rollout["top_p"]),
        }
        ledger.carry(protocol)
        ledger.put(
            f"{section}.top_k",
            ledger.limit("--eval-top-k" if "--eval-top-k" in ledger.given else "--rollout-top-k"),
        )
    if ledger.words("--eval-config"):
        ledger.notes.append("--eval-config is not read. State its sets under eval.")
    if not sets:
        ledger.settings["train"].pop("eval_every", None)
        ledger.pass_over("There is no evaluation set", "--eval-*", "--n-samples-per-eval-prompt")
    ledger.pass_over("Each set is evaluated before and after training", "--skip-eval-before-train")


def _put_set(ledger: Ledger, section: str, source: str, prompt: str, label: str | None) -> None:
    ledger.put(f"{section}.source", source)
    if is_public(source) and (prompt, label) != ("prompt", "label"):
        ledger.notes.append(
            f"The script's copy of {source} has the column {prompt}. Set prompt.instruction, if that held one."
        )
    elif not is_public(source):  # The hub's columns are found anyway.
        ledger.put(f"{section}.prompt_column", prompt)
        ledger.put(f"{section}.label_column", label)
