"""Preparing chats for SFT, one at a time.

Each is a line of the prepared file, in the form of a problem: its first question, and in `row` its `tokens` and the
`spans` of them that are trained, each as [start, end, weight]. `source` marks those that are held out.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import batched, pairwise
from pathlib import Path
from typing import Any

from milepost.console import say, warn
from milepost.data.chat import Chat, hash_tokenizer
from milepost.data.dialogues import Dialogue, is_header, read_dialogue
from milepost.data.findings import Findings, describe
from milepost.data.layouts import marked_answer
from milepost.data.problems import Problem, dump_problems, is_finished
from milepost.data.rows import Row
from milepost.data.sources import open_source, read_source
from milepost.data.spans import Rendered, Renderer, Unusable
from milepost.errors import UserError
from milepost.recipe import Sft
from milepost.recipe.references import training_data
from milepost.store import Manifest, hash_file, hash_json, manifest_path
from milepost.store.files import open_atomically
from milepost.tools.schemas import schemas_of

HELD_OUT = "validation"
FORMAT = 1
SHOWN_CHARACTERS = 3000
_AT_ONCE = 64


def prepare_chats(recipe: Sft, path: Path, model_dir: Path | None, expect: str | None = None) -> bool:
    """Write the recipe's chats to `path`. False if they were there already, from the same inputs."""
    if model_dir is None:
        raise UserError("Chats are stored as tokens. Give the model's folder with --model.")
    data, contents, reading = open_source(training_data(recipe), path, expect)
    tools = schemas_of(recipe.tools) if recipe.tools else []
    manifest = Manifest(
        step="prepare",
        settings=recipe.chats.model_dump(exclude={"batch"})
        | recipe.prompt.as_settings()
        | {"revision": data.revision, "tools": hash_json(tools), "chats_format": FORMAT},
        inputs={"source": contents, "tokenizer": hash_tokenizer(model_dir)},
    )
    if is_finished(path, manifest):
        return False
    encoder = Encoder(recipe, Chat(model_dir, recipe.prompt), tools)
    manifest_path(path).unlink(missing_ok=True)
    with open_atomically(path) as file:
        rows = read_source(data, "train", partial(is_header, chats=recipe.chats))
        for some in batched(encoder.render(rows), _AT_ONCE):
            file.write(dump_problems(encoder.encode(some)).encode())
        reading.check()
        if not (counts := encoder.counts)["problems"]:
            held = ["All were held out, so lower chats.held_out."] * bool(counts["held_out"])
            raise UserError(
                " ".join([f"{data.source} has no usable chat.", *held, *describe(encoder.findings.kinds)])
            )
    manifest.outputs = {path.name: hash_file(path)}
    manifest.details = {**counts, "findings": encoder.findings.kinds, "example": encoder.example}
    manifest.write(manifest_path(path))
    _tell(recipe, path, manifest.details)
    return True


class Encoder:
    """Turns rows into prepared chats, and keeps count."""

    def __init__(self, recipe: Sft, chat: Chat, tools: list[dict[str, Any]]) -> None:
        self.chats, self.system, self.chat, self.tools = recipe.chats, recipe.prompt.system, chat, tools
        self.renderer, self.findings = Renderer(chat), Findings()
        self.counts = Counter(problems=0, held_out=0, tokens=0, trained_tokens=0)
        self.example: list[str] = []
        """The first chat's text, in pieces of which every second one is trained."""
        self.most_characters = self.chats.length * max(map(len, chat.tokenizer.get_vocab()))

    def render(self, rows: Iterator[Row]) -> Iterator[tuple[Row, Dialogue, Rendered]]:
        for row in (row for row in rows if any(cell not in ("", None) for cell in row.cells.values())):
            try:
                dialogue = self._completed(read_dialogue(row, self.chats))
                rendered = self.renderer.render(dialogue)
                if len(rendered.text) > self.most_characters:
                    raise Unusable("long_chat", f"{len(rendered.text):,} characters")
                rendered.text.encode()
            except Unusable as fault:
                self.findings.add(fault.args[0], row, fault.args[1])
            except UnicodeEncodeError:
                self.findings.add("refused", row, "half of a character, as a cut \\u escape leaves it")
            else:
                yield row._replace(cells={}), dialogue, rendered

    def encode(self, chats: tuple[tuple[Row, Dialogue, Rendered], ...]) -> Iterator[Problem]:
        texts = [rendered.text for _, _, rendered in chats]
        encoded = self.chat.tokenizer(
            texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        for (row, dialogue, rendered), tokens, offsets in zip(
            chats, encoded["input_ids"], encoded["offset_mapping"], strict=True
        ):
            if len(tokens) > self.chats.length:
                self.findings.add("long_chat", row, f"{len(tokens):,} tokens")
                continue
            if rendered.lost_reasoning:
                self.findings.add("lost_reasoning", row)
            starts, ends = zip(*offsets, strict=True)
            spans = [
                (bisect_right(ends, start), bisect_left(starts, end), weight)
                for start, end, weight in rendered.spans
            ]
            yield self._counted(dialogue, self.chat.embedded(tokens), spans)

    def _completed(self, dialogue: Dialogue) -> Dialogue:
        """Add the recipe's system message and tools to a chat that brings none."""
        messages, weights = dialogue.messages, dialogue.weights
        said = (each for each, weight in zip(messages, weights, strict=True) if weight)
        if not (
            any(each["role"] == "user" and each["content"].strip() for each in messages)
            and all(each["content"].strip() or each.get("tool_calls") for each in said)
        ):
            raise Unusable("empty_chat", "")
        if self.system and messages[0]["role"] != "system":
            messages, weights = [{"role": "system", "content": self.system}, *messages], [0.0, *weights]
        return replace(dialogue, messages=messages, weights=weights, tools=dialogue.tools or self.tools)

    def _counted(self, dialogue: Dialogue, tokens: list[int], spans: list[tuple[int, int, float]]) -> Problem:
        """Count a chat and give it a split. Chats with the same first question are held out together."""
        question = next(
            each for each in dialogue.messages if each["role"] == "user" and each["content"].strip()
        )
        key = hash_json(" ".join(question["content"].split()))[:12]
        held_out = int(key, 16) < self.chats.held_out * 16**12
        trained = sum(end - start for start, end, _ in spans)
        self.counts.update(
            {"held_out": 1} if held_out else {"problems": 1, "tokens": len(tokens), "trained_tokens": trained}
        )
        if not self.example:
            edges = [0, *(edge for span in spans for edge in span[:2])]
            decode = partial(self.chat.tokenizer.decode, clean_up_tokenization_spaces=False)
            self.example = [decode(tokens[start:end]) for start, end in pairwise(edges)]
        label = marked_answer(dialogue.messages[-1]["content"]) or ""
        return Problem(key, [question], label, {"tokens": tokens, "spans": spans}, HELD_OUT * held_out)


def _tell(recipe: Sft, path: Path, details: dict[str, Any]) -> None:
    chats = details["problems"]
    say(
        f"Prepared {chats:,} chats in {path}, and held out {details['held_out']:,} more. "
        f"Of their {details['tokens']:,} tokens, {details['trained_tokens']:,} are trained."
    )
    marked = "".join(f"⟦{piece}⟧" if place % 2 else piece for place, piece in enumerate(details["example"]))
    if len(marked) > SHOWN_CHARACTERS:
        marked = f"{marked[: SHOWN_CHARACTERS // 2]}\n[…]\n{marked[-SHOWN_CHARACTERS // 2 :]}"
    printable = "".join(each if each.isprintable() or each in "\n\t" else repr(each)[1:-1] for each in marked)
    say(f"The first chat, with its trained tokens between ⟦ and ⟧:\n\n{printable}\n")
    for sentence in describe(details["findings"]):
        warn(sentence)
    if details["findings"]:
        say(f"The rows are listed in {manifest_path(path)}.")
    if recipe.chats.held_out and not details["held_out"]:
        warn("No chat was held out, so there will be no validation loss. Raise chats.held_out to have one.")
    if not recipe.train.epochs and (seen := recipe.train.steps * recipe.chats.batch) < chats:
        warn(
            f"train.steps={recipe.train.steps} reaches only {seen:,} of the chats. Set train.epochs to use them all."
        )
