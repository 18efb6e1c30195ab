"""How a matrix is cut: into FP8 blocks, and into slices small enough to hold in memory."""

from collections.abc import Iterator
from math import ceil, prod

BLOCK = 128
SLICE_ELEMENTS = 8 << 20


def scale_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    rows, columns = shape
    return ceil(rows / BLOCK), ceil(columns / BLOCK)


def slices(shape: tuple[int, ...]) -> Iterator[range]:
    """Cut a tensor's rows into runs of bounded size that split no block."""
    unit = BLOCK if len(shape) < 3 or shape[1] == 1 else 1  # Otherwise each row is an expert.
    step = max(1, SLICE_ELEMENTS // (prod(shape[1:]) * unit)) * unit
    return (range(start, min(start + step, shape[0])) for start in range(0, shape[0], step))


def block_rows(rows: range) -> range:
    """Return the rows of scales that belong to a slice."""
    return range(rows.start // BLOCK, ceil(rows.stop / BLOCK))
