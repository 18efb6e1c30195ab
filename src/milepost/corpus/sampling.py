"""The sequences of one split, in the order that Megatron's datasets draw them."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from milepost.console import warn
from milepost.corpus.indexed import IndexedDataset
from milepost.corpus.tokenize import prefix_of
from milepost.errors import UserError
from milepost.recipe import Pretraining
from milepost.recipe.blends import SPLITS, read_parts
from milepost.store import MANIFEST, Manifest, hash_file, hash_json
from milepost.store.damage import describe, find_damage

# isort: split
# After `indexed`, which imports Megatron quietly.
from megatron.core.datasets.blended_dataset import BlendedDataset
from megatron.core.datasets.gpt_dataset import (
    GPTDataset,
    GPTDatasetConfig,
    MockGPTDataset,
    MockGPTLowLevelDataset,
)
from megatron.core.datasets.utils import Split


@dataclass(frozen=True)
class _Vocabulary:
    """All that Megatron's datasets ask of a tokenizer. Only mock data depends on it."""

    vocab_size: int
    eod: int = 0

    @property
    def unique_identifiers(self) -> dict[str, int]:
        return vars(self)


@dataclass(frozen=True)
class _Source:
    dataset: Any
    prefix: str | None
    sequences: range
    weight: float = 1.0

    @property
    def tokens(self) -> int:
        lengths = self.dataset.sequence_lengths[self.sequences.start : self.sequences.stop]
        return int(lengths.sum(dtype=np.int64))


class Sequences:
    """The sequences of one split.

    `tokenized` is the folder of the `tokenize` step, or None for mock data. `maps` keeps the index maps.
    """

    def __init__(
        self, recipe: Pretraining, split: str, count: int, vocab: int, tokenized: Path | None, maps: Path
    ) -> None:
        self.recipe, self.split, self.count = recipe, split, count
        self.vocabulary = _Vocabulary(vocab)
        self.sources = self._find_sources(tokenized)
        self.tokens = sum(source.tokens for source in self.sources)
        total = sum(source.weight for source in self.sources)
        self.epochs = max(count * recipe.corpus.length * s.weight / total / s.tokens for s in self.sources)
        """Of the set that is repeated most."""
        # Megatron knows its maps by the data's path, and would use those of earlier contents.
        made = Manifest.read(tokenized / MANIFEST).model_dump(exclude={"milepost"}) if tokenized else None
        paths = [source.prefix for source in self.sources]
        key = hash_json([made, paths, vocab, recipe.seed, recipe.corpus.length, count])
        folder = maps / f"{split}-{key[:16]}"
        if (folder / MANIFEST).exists() and (damage := find_damage(folder / MANIFEST)):
            warn(f"{describe(damage)}, and is made again.")
            shutil.rmtree(folder, ignore_errors=True)
        if not folder.exists():
            self._make_maps(folder)
        self.dataset = self._open(folder)

    def __getitem__(self, index: int) -> NDArray[np.int32]:
        """Return `corpus.length` tokens and the one after them."""
        sample = self.dataset[index]
        return np.append(sample["tokens"].numpy(), sample["labels"][-1].item()).astype(np.int32)

    def _find_sources(self, tokenized: Path | None) -> list[_Source]:
        index, corpus = SPLITS.index(self.split), self.recipe.corpus
        if tokenized is None:
            mock = MockGPTLowLevelDataset(self.vocabulary)
            return [_Source(mock, None, range(index * len(mock) // 3, (index + 1) * len(mock) // 3))]
        edges, sources = Manifest.read(tokenized / MANIFEST).details["edges"], []
        for number, part in enumerate(read_parts(Path(corpus.source))):
            if part.split in (None, self.split):
                dataset = IndexedDataset(prefix := str(prefix_of(part, number, tokenized)))
                sequences = range(*edges[index : index + 2]) if edges else range(len(dataset))
                sources.append(_Source(dataset, prefix, sequences, part.weight))
        fewest = min((source.tokens for source in sources), default=0)
        if fewest <= corpus.length:
            more = "Give it a larger share in corpus.split" if edges else "Give it more in the blend"
            none = {
                "validation": ", or set validation.batches to 0",
                "test": ", or set validation.test_batches to 0",
            }
            raise UserError(
                f"The {self.split} split of {corpus.source} has {'a set of ' * (len(sources) > 1)}{fewest:,} "
                f"tokens, and a sequence takes {corpus.length + 1:,}. {more}{none.get(self.split, '')}."
            )
        return sources

    def _make_maps(self, folder: Path) -> None:
        """Write the index maps atomically, which Megatron does not. A sweep's cells may all do so at once."""
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(
            ".partial", folder.name, folder.parent, ignore_cleanup_errors=True
        ) as partial:
            self._open(made := Path(partial) / "maps")
            outputs = {file.name: hash_file(file) for file in sorted(made.iterdir())}
            Manifest(step="maps", outputs=outputs).write(made / MANIFEST)
            try:
                made.rename(folder)
            except OSError:
                if not folder.exists():
                    raise

    def _open(self, maps: Path) -> Any:
        mock, split = self.sources[0].prefix is None, Split(SPLITS.index(self.split))
        config = GPTDatasetConfig(
            random_seed=self.recipe.seed % 2**32,
            sequence_length=self.recipe.corpus.length,
            blend=None if mock else ([source.prefix for source in self.sources], None),
            split="1",
            path_to_cache=str(maps),
            tokenizer=self.vocabulary,
            reset_position_ids=False,
            reset_attention_mask=False,
            eod_mask_loss=False,
            create_attention_mask=False,
        )

        def sample(source: _Source, count: int) -> Any:
            indices = np.arange(source.sequences.start, source.sequences.stop, dtype=np.int32)
            kind = MockGPTDataset if mock else GPTDataset
            return kind(source.dataset, source.prefix, indices, count, split, config)

        if len(self.sources) == 1:
            return sample(self.sources[0], self.count)
        weights = [source.weight / sum(each.weight for each in self.sources) for source in self.sources]
        # At any point a blend may be a few sequences ahead with one of its sets.
        sets = [
            sample(source, math.ceil(self.count * weight) + len(weights))
            for source, weight in zip(self.sources, weights, strict=True)
        ]
        return BlendedDataset(sets, weights, self.count, config)
