"""Hyena's fast convolutions, against their definitions."""

import pytest
import torch

from milepost.families.hyena.convolutions import by_fft, direct, modal_response


@pytest.mark.parametrize(("length", "lags"), [(1, 1), (5, 128), (33, 32), (40, 7), (50, 50)])
def test_both_convolutions_are_the_sum_over_lags(length, lags):
    torch.manual_seed(0)
    signal, response = torch.randn(2, 6, length), torch.randn(3, lags)
    expected = torch.zeros_like(signal)
    for lag in range(min(lags, length)):
        expected[..., lag:] += response[[0, 0, 1, 1, 2, 2], lag, None] * signal[..., : length - lag]
    torch.testing.assert_close(by_fft(signal, response), expected)
    torch.testing.assert_close(direct(signal, response.flip(1)[:, None]), expected)


@pytest.mark.parametrize("length", [1, 2, 16, 17, 1000])
def test_the_long_filter_is_the_sum_of_its_modes(length):
    torch.manual_seed(0)
    log_poles, residues = -0.05 * torch.rand(3, 16), torch.randn(3, 16)
    expected = (residues[..., None] * (log_poles[..., None] * torch.arange(length)).exp()).sum(1)
    torch.testing.assert_close(modal_response(log_poles, residues, length), expected)
