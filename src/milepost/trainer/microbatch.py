"""One micro-batch as this rank sees it: a single row of tokens, cut into pieces.

A piece attends to itself and to the earlier pieces that it names. That describes packed examples,
a context that several examples share, and context parallelism alike.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from milepost.trainer.batch import Example
from milepost.trainer.packing import Bundle

_BLOCK_TOKENS = 128
_FP8_ROWS = 32
"""Transformer Engine's FP8 products need a multiple of 8 to 32 tokens, by the recipe."""


@dataclass(frozen=True)
class Piece:
    example: int | None
    """None for the padding at the end of the row."""
    begin: int
    end: int
    """Positions in the example. Those past its last input are padding."""
    context: tuple[int, ...] = ()

    @property
    def length(self) -> int:
        return self.end - self.begin


@dataclass(frozen=True)
class Block:
    """Neighbouring pieces whose attention is computed in one call."""

    length: int
    seen: tuple[int, ...]
    """The pieces whose keys they need."""
    mask: Tensor | None
    """[length, keys]. None for a single piece, which comes last in `seen`."""
    own: tuple[int, ...] = ()


@dataclass(frozen=True)
class MicroBatch:
    members: list[int]
    """The examples, by their index in the batch."""
    pieces: list[Piece]
    """Those of every context-parallel rank, rank by rank."""
    own: range
    """This rank's pieces."""
    boundaries: list[int]
    """Where each padded example starts in the row of all ranks, as Transformer Engine wants it."""
    tokens: Tensor
    positions: Tensor
    rows: Tensor
    """The places in this rank's row whose next token is scored."""
    targets: Tensor
    slots: Tensor
    """The place of each of `rows` among the scored tokens of all members, one member after another."""
    routes: Tensor | None
    padding: Tensor
    """Whether each place of this rank's row is padding."""

    def in_order(self, row: Tensor) -> Tensor:
        """Turn the rows of all context-parallel ranks, one after another, into whole examples."""
        return row.index_select(0, self._orders[1])

    def by_rank(self, row: Tensor) -> Tensor:
        """Undo `in_order`."""
        return row.index_select(0, self._orders[0])

    @cached_property
    def blocks(self) -> list[Block]:
        """This rank's pieces. For a short one, a call to attention costs more than its arithmetic."""
        runs: list[list[int]] = []
        for index in self.own:
            if not runs or sum(self.pieces[i].length for i in (*runs[-1], index)) > _BLOCK_TOKENS:
                runs.append([])
            runs[-1].append(index)
        return [_block(run, self.pieces, self.tokens.device) for run in runs]

    def within_window(self, block: Block, reach: int) -> Tensor:
        """Return the block's mask for a layer in which a token sees only `reach` earlier ones."""
        queries, keys = (
            torch.cat([torch.arange(self.pieces[i].begin, self.pieces[i].end) for i in pieces]).to(
                self.tokens.device
            )
            for pieces in (block.own, block.seen)
        )
        near = keys >= queries[:, None] - reach
        return near & (keys <= queries[:, None] if block.mask is None else block.mask)

    @cached_property
    def _orders(self) -> tuple[Tensor, Tensor]:
        starts = dict(zip((*self.members, None), self.boundaries, strict=False))
        places = [starts[piece.example] + np.arange(piece.begin, piece.end) for piece in self.pieces]
        order = torch.from_numpy(np.concatenate(places)).to(self.tokens.device)
        return order, order.argsort()


def lay_out(
    bundles: Sequence[Bundle],
    examples: Sequence[Example],
    *,
    tp: int,
    cp: int,
    cp_rank: int,
    device: torch.device,
    at_least: int = 1,
    share: bool = False,
    fp8: bool = False,
) -> MicroBatch:
    """Pack examples into a row, which over all context-parallel ranks is padded to `at_least` tokens.

    With `share`, what all bundles begin with, such as a system message, is in the row once.
    """
    members = [index for bundle in bundles for index in bundle.members]
    root = _common_start([examples[bundle.members[0]] for bundle in bundles]) if share else 0
    spans: list[tuple[int | None, int]] = [
        (bundle.members[0], bundle.tokens - root * (place > 0)) for place, bundle in enumerate(bundles)
    ]
    # Sequence parallelism splits each rank's row over `tp` ranks, and no row may be empty.
    unit = (_FP8_ROWS * cp if fp8 else 2 * cp if cp > 1 else 1) * tp
    used = sum(size for _, size in spans)
    padding = math.ceil(max(used, at_least) / unit) * unit - used
    spans += [(None, padding)] if padding else []
    pieces = _zigzag(spans, cp) if cp > 1 else _branches(bundles, examples, root, padding)
    own = range(cp_rank * len(pieces) // cp, (cp_rank + 1) * len(pieces) // cp)

    first_slot = dict(
        zip(members, accumulate((examples[i].scored for i in members), initial=0), strict=False)
    )
    length = (used + padding) // cp
    tokens, positions, targets = np.zeros((3, length), dtype=np.int64)
    slots, padded = np.full(length, -1), np.ones(length, dtype=bool)
    routes = _padding_routes(examples, length)
    place = 0
    for piece in (pieces[index] for index in own):
        positions[place : place + piece.length] = np.arange(piece.begin, piece.end)
        if piece.example is not None:
            example = examples[piece.example]
            source = np.arange(piece.begin, min(piece.end, len(example.tokens) - 1))
            here = slice(place, place + len(source))
            tokens[here], targets[here] = example.tokens[source], example.tokens[source + 1]
            padded[here] = False
            scored = example.slots(source + 1)
            slots[here] = np.where(scored >= 0, first_slot[piece.example] + scored, -1)
            if routes is not None and example.routes is not None:
                routes[here] = example.routes[source]
        place += piece.length
    rows = np.flatnonzero(slots >= 0)

    return MicroBatch(
        members=members,
        pieces=pieces,
        own=own,
        boundaries=list(accumulate((size for _, size in spans), initial=0)),
        tokens=torch.from_numpy(tokens).to(device),
        positions=torch.from_numpy(positions).to(device),
        rows=torch.from_numpy(rows).to(device),
        targets=torch.from_numpy(targets[rows]).to(device),
        slots=torch.from_numpy(slots[rows]).to(device),
        routes=None if routes is None else torch.from_numpy(routes).to(device),
        padding=torch.from_numpy(padded).to(device),
    )


def _block(run: list[int], pieces: list[Piece], device: torch.device) -> Block:
    seen = tuple(dict.fromkeys(other for index in run for other in (*pieces[index].context, index)))
    length = sum(pieces[index].length for index in run)
    if len(run) == 1:
        return Block(length, seen, None, tuple(run))
    sizes = [pieces[other].length for other in seen]
    mask = torch.zeros(length, sum(sizes), dtype=torch.bool)
    for index, rows in zip(run, mask.split([pieces[index].length for index in run]), strict=True):
        for other, part in zip(seen, rows.split(sizes, 1), strict=True):
            if other == index:
                part.copy_(torch.ones_like(part).tril_())
            elif other in pieces[index].context:
                part.fill_(True)
    return Block(length, seen, mask.to(device), tuple(run))


def _common_start(examples: Sequence[Example]) -> int:
    """Count the tokens that all begin with and routed alike. A context's last token predicts a scored one."""
    if len(examples) < 2:
        return 0
    first, length = examples[0], min(example.start for example in examples) - 1
    same = np.ones(length, dtype=bool)
    for other in examples[1:]:
        same &= other.tokens[:length] == first.tokens[:length]
        if first.routes is not None and other.routes is not None:
            same &= (other.routes[:length] == first.routes[:length]).all((1, 2))
    return int(same.cumprod().sum())


def _branches(bundles: Sequence[Bundle], examples: Sequence[Example], root: int, padding: int) -> list[Piece]:
    """Lay out the `root` tokens of all, then each bundle's shared context, and then each member's own tokens."""
    pieces = [Piece(bundles[0].members[0], 0, root)] if root else []
    for bundle in bundles:
        context: tuple[int, ...] = (0,) if root else ()
        if bundle.shared > root:
            pieces.append(Piece(bundle.members[0], root, bundle.shared, context))
            context += (len(pieces) - 1,)
        begin = max(root, bundle.shared)
        pieces += [Piece(i, begin, len(examples[i].tokens) - 1, context) for i in bundle.members]
    return [*pieces, Piece(None, 0, padding)] if padding else pieces


def _zigzag(spans: list[tuple[int | None, int]], cp: int) -> list[Piece]:
    """Cut as Megatron does: of an example's 2 × `cp` parts, rank r has the r-th from each end."""
    order = [
        (span, part) for rank in range(cp) for span in range(len(spans)) for part in (rank, 2 * cp - 1 - rank)
    ]
    index = {key: place for place, key in enumerate(order)}
    pieces = []
    for span, part in order:
        example, size = spans[span][0], spans[span][1] // (2 * cp)
        context = tuple(index[span, earlier] for earlier in range(part))
        pieces.append(Piece(example, part * size, (part + 1) * size, context))
    return pieces


def _padding_routes(examples: Sequence[Example], length: int) -> np.ndarray | None:
    """Padding must name distinct experts like any token, or the dispatcher miscounts."""
    if not examples or examples[0].routes is None:
        return None
    _, layers, top_k = examples[0].routes.shape
    return np.tile(np.arange(top_k, dtype=np.int16), (length, layers, 1))
