"""A run's corpus: where its tokens live, which all runs share, and the step that fits them to the run."""

import json
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Self

from milepost.chain.folders import Models, tokenizer_key
from milepost.console import say, warn
from milepost.errors import UserError
from milepost.models import Architecture
from milepost.recipe import Pretraining
from milepost.recipe.blends import read_parts
from milepost.recipe.identity import ID_LENGTH, fingerprint, require_pinned
from milepost.recipe.pretraining import BYTES, MOCK, Corpus
from milepost.recipe.references import Reference, references
from milepost.store import MANIFEST, Manifest, RunFolder, hash_json, write_atomically

if TYPE_CHECKING:
    from milepost.corpus.sampling import Sequences

_MANY_EPOCHS = 4
_MANY_STRAYS = 0.005
"""Line ends are over 1% of a FASTA file, and ambiguity codes far less of an assembly."""
_SETTINGS = "settings.json"
_EXPECT = "expected.json"


@dataclass(frozen=True)
class CorpusFolder:
    corpus: Corpus
    """With the model's folder as its tokenizer, if it needs one and names none."""
    path: Path
    needs: list[Path]
    expect: dict[str, str] = field(default_factory=dict)
    """The hashes that its source and its tokenizer must have."""

    @classmethod
    def of(cls, recipe: Pretraining, models: Models, results: Path) -> Self | None:
        corpus, source, needs = recipe.corpus, Path(recipe.corpus.source), list[Path]()
        if corpus.source == MOCK:
            return None
        digest = fingerprint(recipe, Reference(("corpus", "source"), "corpus", corpus.source))
        key, name = [digest, corpus.column, corpus.split], re.sub(r"[^\w.-]", "_", source.name)
        of_tokens, of_text = (
            results / "corpora" / f"{name}-{hash_json(each)[:ID_LENGTH]}"
            for each in (key, [*key, tokenizer_key(recipe) or models.base.path.name])
        )
        # A folder that is there tells which kind the corpus is, also when its source has gone.
        if of_tokens.exists() or (not of_text.exists() and all(part.indexed for part in read_parts(source))):
            return cls(corpus, of_tokens, needs, {"source": digest})
        expect = {"source": digest}
        if corpus.tokenizer is None:
            corpus, needs = (
                corpus.model_copy(update={"tokenizer": str(models.base.hf)}),
                [models.base.hf / MANIFEST],
            )
        elif corpus.tokenizer != BYTES:
            expect["tokenizer"] = str(tokenizer_key(recipe))
        return cls(corpus, of_text, needs, expect)

    @classmethod
    def read(cls, path: Path) -> Self:
        expect = json.loads((path / _EXPECT).read_bytes()) if (path / _EXPECT).exists() else {}
        return cls(Corpus.model_validate_json((path / _SETTINGS).read_bytes()), path, [], expect)

    def freeze(self) -> None:
        write_atomically(self.path / _EXPECT, json.dumps(self.expect))
        write_atomically(self.path / _SETTINGS, self.corpus.model_dump_json())

    def command(self) -> list[str]:
        """Return the arguments of `milepost` that make it."""
        corpus = self.corpus
        options = [f"--column={corpus.column}", f"--split={','.join(map(repr, corpus.split))}"]
        options += [f"--tokenizer={corpus.tokenizer}"] if corpus.tokenizer else []
        return ["tokenize", corpus.source, str(self.path), *options, f"--expect={json.dumps(self.expect)}"]


def index_corpus(recipe: Pretraining, run: RunFolder, hf: Path, tokenized: Path | None) -> None:
    """Check the tokens against the model, and make the index maps while no GPU waits for them."""
    from milepost.pretrain.batches import Batches

    for reference in (each for each in references(recipe) if each.kind == "tokenizer"):
        require_pinned(recipe, reference)
    size = _check_tokenizer(recipe, hf)
    inputs = _check_tokens(recipe, run, hf, tokenized, size) if tokenized else {}
    batches, splits = Batches(recipe, run, hf, tokenized), {}
    batches.close()
    for name, sequences in batches.splits.items():
        drawn = sequences.count * recipe.corpus.length
        splits[name] = {"tokens": sequences.tokens, "drawn": drawn, "epochs": sequences.epochs}
        say(f"The {name} split has {sequences.tokens:,} tokens, and {drawn:,} are drawn.")
    if tokenized and (epochs := splits["train"]["epochs"]) > _MANY_EPOCHS:
        warn(f"Training sees some of the corpus {epochs:.0f} times, so watch the validation loss.")
    if tokenized and recipe.corpus.dna:
        _check_bases(batches.splits["train"])
    settings = {"source": recipe.corpus.source}
    Manifest(step="index", settings=settings, inputs=inputs, details={"splits": splits}).write(run.corpus)


def _check_bases(sequences: "Sequences") -> None:
    from milepost.pretrain.dna import strays

    drawn = [sequences[index] for index in range(min(sequences.count, 64))]
    found = Counter(chr(token) for tokens in drawn for token in strays(tokens).tolist())
    if (share := found.total() / sum(map(len, drawn))) > _MANY_STRAYS:
        warn(
            f"corpus.dna leaves {share:.1%} of the first sequences out of the loss, most often "
            f"{found.most_common(1)[0][0]!r}. Only A, C, G, T and N count, and a FASTA file must end in .fa."
        )


def _check_tokenizer(recipe: Pretraining, hf: Path) -> int | None:
    """Check the recipe's tokenizer against the model, and return its size. None if it names none."""
    from milepost.corpus.tokenizers import has_tokenizer, load_tokenizer

    if (name := recipe.corpus.tokenizer) is None:
        return None
    tokenizer, vocab = load_tokenizer(name), Architecture.read(hf).vocab
    if tokenizer.size > vocab:
        raise UserError(
            f"corpus.tokenizer has {tokenizer.size:,} tokens, and the model's vocabulary {vocab:,}. "
            f"Set model.sizes.vocab_size to {tokenizer.size} or more, or use another tokenizer."
        )
    if has_tokenizer(hf) and not tokenizer.agrees_with(load_tokenizer(str(hf))):
        raise UserError(
            f"corpus.tokenizer is {name}, and the model has another. Remove it to use the model's."
        )
    return tokenizer.size


def _check_tokens(
    recipe: Pretraining, run: RunFolder, hf: Path, tokenized: Path, tokenizer_size: int | None
) -> dict[str, str]:
    made, vocab = Manifest.read(tokenized / MANIFEST), Architecture.read(hf).vocab
    if made.inputs["source"] != Manifest.read(run.record).inputs["corpus.source"]:
        raise UserError(
            f"{recipe.corpus.source} changed before it was tokenized. Remove {tokenized}, and run again."
        )
    for part, survey in zip(read_parts(Path(recipe.corpus.source)), made.details["parts"], strict=True):
        if survey["largest"] >= vocab:
            raise UserError(
                f"{part.path} has the token {survey['largest']:,}, and the model's vocabulary ends at "
                f"{vocab - 1:,}. It was made with another tokenizer, or model.sizes.vocab_size is too small."
            )
        if part.indexed and tokenizer_size and survey["largest"] >= tokenizer_size:
            raise UserError(
                f"{part.path} has the token {survey['largest']:,}, and corpus.tokenizer, which the model is "
                f"exported with, ends at {tokenizer_size - 1:,}. Set it to the one that made the set, or to null."
            )
    return made.inputs
