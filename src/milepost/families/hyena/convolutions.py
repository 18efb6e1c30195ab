"""Causal convolutions of each channel. Signals are [sequences, channels, length]."""

from math import isqrt

import torch
from torch import Tensor
from torch.nn.functional import conv1d, pad


def direct(signal: Tensor, taps: Tensor) -> Tensor:
    """Convolve with `taps` [groups, 1, count], whose last weighs the present. A group's channels are adjacent."""
    channels = signal.shape[1]
    taps = taps.repeat_interleave(channels // len(taps), 0).to(signal.dtype)
    return conv1d(pad(signal, (taps.shape[-1] - 1, 0)), taps, groups=channels)


def by_fft(signal: Tensor, response: Tensor) -> Tensor:
    """Convolve in fp32 with `response` [groups, lags], whose first value weighs the present."""
    length = signal.shape[-1]
    response = response[:, :length].float()
    points = _smooth(length + response.shape[-1] - 1)  # With fewer, the end would wrap around to the start.
    spectrum = torch.fft.rfft(signal.float(), points).unflatten(1, (len(response), -1))
    product = spectrum * torch.fft.rfft(response, points)[:, None]
    return torch.fft.irfft(product.flatten(1, 2), points)[..., :length]


def modal_response(log_poles: Tensor, residues: Tensor, length: int) -> Tensor:
    """Σ residue × exp(log pole × lag), from two of [channels, modes] to [channels, length].

    With lag = coarse + fine this is a product of two matrices of about √length columns, so nothing of
    [channels, modes, length] is ever held. For the 7B at a million tokens that would be 275 GB a layer.
    """
    block = isqrt(length - 1) + 1
    fine = torch.arange(block, device=log_poles.device, dtype=log_poles.dtype)
    coarse = residues[..., None] * (log_poles[..., None] * (block * fine)).exp()
    return (coarse.mT @ (log_poles[..., None] * fine).exp()).flatten(1)[:, :length]


def _smooth(least: int) -> int:
    """Return a size that transforms quickly, at most a quarter above `least`."""
    return min(odd << (-(-least // odd) - 1).bit_length() for odd in (1, 3, 5, 7))
