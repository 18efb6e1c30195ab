"""A run's batches of chats. Each follows from its number, and nothing that grows with the data is in memory."""

import hashlib
import json
import os
import struct
from contextlib import ExitStack
from math import ceil
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from milepost.data.chats import FORMAT, HELD_OUT
from milepost.errors import UserError
from milepost.recipe import Sft
from milepost.store import Manifest, RunFolder, manifest_path
from milepost.store.contents import Unchanged
from milepost.store.damage import describe, find_damage
from milepost.trainer.batch import Example

_PLACE = struct.Struct("qq")
"""A line's offset and length."""
_HELD_OUT = f', "source": "{HELD_OUT}"}}\n'.encode()


class ChatBatches:
    def __init__(self, recipe: Sft, run: RunFolder, stack: ExitStack) -> None:
        self.size, self.seed, self.reading = recipe.chats.batch, recipe.seed, Unchanged(run.problems)
        if damage := find_damage(manifest := manifest_path(run.problems)):
            raise UserError(f"{describe(damage)}. The same command prepares the chats again.")
        if Manifest.read(manifest).settings["chats_format"] > FORMAT:
            raise UserError(f"{run.problems} was prepared by a later Milepost. Use that one.")
        self.file = stack.enter_context(run.problems.open("rb"))
        self.places = {split: stack.enter_context(TemporaryFile()) for split in ("train", "validation")}  # noqa: SIM115
        offset = 0
        for line in self.file:
            self.places["validation" if line.endswith(_HELD_OUT) else "train"].write(
                _PLACE.pack(offset, len(line))
            )
            offset += len(line)
        self.chats = {split: file.tell() // _PLACE.size for split, file in self.places.items()}
        for file in self.places.values():
            file.flush()
        held_out = min(recipe.validation.batches, ceil(self.chats["validation"] / self.size))
        self.counts = {"train": recipe.train.steps} | ({"validation": held_out} if held_out else {})

    def get(self, split: str, number: int) -> list[Example]:
        """Return a split's batch, counted from 0.

        Each epoch has its own order, and the held-out chats have one for every seed.
        """
        chats, first = self.chats[split], number * self.size
        last = first + self.size if split == "train" else min(first + self.size, chats)
        seed = self.seed if split == "train" else 0
        places = (shuffled(place % chats, chats, f"{seed}/{place // chats}") for place in range(first, last))
        return [self._read(split, place) for place in places]

    def _read(self, split: str, place: int) -> Example:
        offset, length = _PLACE.unpack(
            os.pread(self.places[split].fileno(), _PLACE.size, place * _PLACE.size)
        )
        return example_of(json.loads(os.pread(self.file.fileno(), length, offset))["row"])


def example_of(row: dict[str, Any]) -> Example:
    weights = np.zeros(len(row["tokens"]), np.float32)
    for start, end, weight in row["spans"]:
        weights[start:end] = weight
    weights = weights[(first := row["spans"][0][0]) :]
    return Example(
        np.array(row["tokens"], np.int32), first, {"weights": weights[weights > 0]}, mask=weights > 0
    )


def shuffled(place: int, count: int, key: str) -> int:
    """Return what stands at `place` in a random order of `count` items, with no table of that order.

    A Feistel network permutes the numbers below a power of 4. One that is too large goes through it again.
    """
    half = (count.bit_length() + 1) // 2
    while True:
        left, right = divmod(place, 1 << half)
        for turn in range(6):
            mixed = int.from_bytes(hashlib.blake2b(f"{key}/{turn}/{right}".encode(), digest_size=8).digest())
            left, right = right, left ^ mixed % (1 << half)
        if (place := left << half | right) < count:
            return place
