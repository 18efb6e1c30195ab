"""Evo 2's treatment of DNA. A token is a byte, and 0 ends a document."""

import numpy as np
from numpy.typing import NDArray

_COUNTED = np.frombuffer(b"ACGTNacgtn\0", dtype=np.uint8)
_MARKS = np.frombuffer(b"|@#", dtype=np.uint8)
_ONLY_IN_TAGS = frozenset(b"_; ")


def as_bases(mock: NDArray[np.int32]) -> NDArray[np.int32]:
    """Turn mock data into bases. It counts through the vocabulary, of which the loss takes almost none."""
    return np.where(mock, _COUNTED[mock % (len(_COUNTED) - 1)], 0).astype(np.int32)


def upper_case(tokens: NDArray[np.int32]) -> NDArray[np.int32]:
    return np.where(_is_lower_case(tokens), tokens - (ord("a") - ord("A")), tokens)


def loss_weights(targets: NDArray[np.int32], lowercase: float) -> NDArray[np.float32]:
    """Return [tokens]: 1 for a base or a document's end, `lowercase` for a base of a repeat, or else 0."""
    counted = np.isin(targets, _COUNTED) & ~_in_tags(targets)
    return (counted * np.where(_is_lower_case(targets), lowercase, 1)).astype(np.float32)


def strays(tokens: NDArray[np.int32]) -> NDArray[np.int32]:
    """Return the tokens that are no base, and that Evo 2's tags and marks do not account for either."""
    return tokens[~(np.isin(tokens, _COUNTED) | np.isin(tokens, _MARKS) | _in_tags(tokens))]


def _is_lower_case(tokens: NDArray[np.int32]) -> NDArray[np.bool_]:
    return (tokens >= ord("a")) & (tokens <= ord("z"))


def _in_tags(tokens: NDArray[np.int32]) -> NDArray[np.bool_]:
    """Mark the taxonomy tags, as in `|d__Bacteria;s__cat|`, whose letters look like bases."""
    inside, at = np.zeros(len(tokens), dtype=bool), 0
    for document in tokens.clip(max=255).astype(np.uint8).tobytes().split(b"\0"):
        pieces = document.split(b"|")
        tags = [not _ONLY_IN_TAGS.isdisjoint(piece) for piece in pieces]
        # A sequence may cut a tag so that nothing marks it. But tags and DNA take turns, and a tag begins with d.
        if len(pieces) > 1:
            tags[-1] |= pieces[-1].lower() == b"d"
            tags[0] |= not tags[1] and (len(pieces) > 2 or pieces[1] != b"")
        for piece, is_tag in zip(pieces, tags, strict=True):
            inside[at : at + len(piece)] = is_tag
            at += len(piece) + 1
    return inside
