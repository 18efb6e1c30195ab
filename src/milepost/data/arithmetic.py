"""The built-in source: sums of two numbers from 2 to 30."""

from collections.abc import Iterator
from itertools import combinations_with_replacement

from milepost.data.rows import Row
from milepost.errors import UserError
from milepost.store import hash_json

HELD_OUT_PAIRS = 105


def arithmetic(split: str) -> Iterator[Row]:
    """Yield small sums. Pairs are held out, so B + A is never trained on when A + B is evaluated."""
    if split not in ("train", "test"):
        raise UserError(f"arithmetic has the splits train and test, not {split}.")
    pairs = sorted(combinations_with_replacement(range(2, 31), 2), key=hash_json)
    chosen = pairs[:HELD_OUT_PAIRS] if split == "test" else pairs[HELD_OUT_PAIRS:]
    for number, (a, b) in enumerate(sorted({*chosen, *((b, a) for a, b in chosen)}), 1):
        yield Row("arithmetic", "row", number, {"prompt": f"What is {a} + {b}?", "label": a + b})
