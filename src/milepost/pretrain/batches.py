"""A run's batches. Each follows from its split and its number, so there is no position to save."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from milepost.corpus.sampling import Sequences
from milepost.errors import UserError
from milepost.models import Architecture
from milepost.pretrain import dna
from milepost.recipe import Pretraining
from milepost.recipe.blends import read_parts
from milepost.recipe.identity import require_pinned
from milepost.recipe.pretraining import MOCK
from milepost.recipe.references import Reference
from milepost.store import MANIFEST, Manifest, RunFolder
from milepost.store.contents import Unchanged
from milepost.store.damage import describe, find_damage
from milepost.trainer.batch import Example


class Batches:
    def __init__(self, recipe: Pretraining, run: RunFolder, hf: Path, tokenized: Path | None) -> None:
        self.corpus, validation = recipe.corpus, recipe.validation
        counts = {
            "train": recipe.train.steps,
            "validation": validation.batches,
            "test": validation.test_batches,
        }
        self.counts = {split: count for split, count in counts.items() if count}
        self.reading = _open_corpus(recipe, tokenized)
        maps, vocab = Path(self.corpus.index_maps or run.index_maps), Architecture.read(hf).vocab
        self.splits = {
            split: Sequences(recipe, split, count * self.corpus.batch, vocab, tokenized, maps)
            for split, count in self.counts.items()
        }
        self.pool = ThreadPoolExecutor(self.corpus.workers)
        self.ahead: dict[tuple[str, int], list[Future[Example]]] = {}

    def get(self, split: str, number: int) -> list[Example]:
        """Return a split's batch, counted from 0. The next batch is read while this one is used."""
        reading = self.ahead.pop((split, number), None) or self._read(split, number)
        if number + 1 < self.counts[split]:
            self.ahead[split, number + 1] = self._read(split, number + 1)
        return [example.result() for example in reading]

    def close(self) -> None:
        self.pool.shutdown(cancel_futures=True)

    def _read(self, split: str, number: int) -> list[Future[Example]]:
        size = self.corpus.batch
        return [
            self.pool.submit(self._example, split, index)
            for index in range(number * size, (number + 1) * size)
        ]

    def _example(self, split: str, index: int) -> Example:
        tokens = self.splits[split][index]
        if not self.corpus.dna:
            return Example(tokens, start=1)
        if self.corpus.source == MOCK:
            tokens = dna.as_bases(tokens)
        weights = dna.loss_weights(tokens[1:], self.corpus.lowercase_weight)
        return Example(dna.upper_case(tokens), start=1, extras={"weights": weights})


def _open_corpus(recipe: Pretraining, tokenized: Path | None) -> Unchanged:
    """Check the tokens against the run's record. Indexed sets are read where the user keeps them, all the run long."""
    if tokenized is None:
        return Unchanged()
    if damage := find_damage(tokenized / MANIFEST):
        raise UserError(f"{describe(damage)}. The same command tokenizes the corpus again.")
    parts = read_parts(Path(recipe.corpus.source))
    theirs = [file for part in parts if part.indexed for file in part.files]
    ours = [tokenized / name for name in Manifest.read(tokenized / MANIFEST).outputs]
    reading = Unchanged(*theirs, *ours)
    if theirs or not ours or parts[0].split:  # A blend's weights are read again too.
        require_pinned(recipe, Reference(("corpus", "source"), "corpus", recipe.corpus.source))
    return reading
