"""Quantiles from counts that ranks can add up. A bin is a quarter of an octave wide, so one is within 9%."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

_PER_OCTAVE, _LEAST, _BINS = 4, -30, 160


def count(values: Tensor) -> Tensor:
    bins = ((values.float().log2() - _LEAST) * _PER_OCTAVE).nan_to_num(_BINS).clamp(0, _BINS - 1).long()
    return values.new_zeros(_BINS, dtype=torch.long).index_add_(0, bins, torch.ones_like(bins))


def quantile(sums: Mapping[str, float], name: str, share: float) -> float:
    """Return the middle of the bin that holds the quantile. `sums` has each count as `name/bin`."""
    below = np.cumsum([sums.get(f"{name}/{index}", 0) for index in range(_BINS)])
    index = int(np.searchsorted(below, share * below[-1]))
    return 2 ** ((index + 0.5) / _PER_OCTAVE + _LEAST) if index else 0.0
