"""The distributions that a generated model's tensors are drawn from."""

from collections.abc import Callable
from math import log, sqrt
from typing import Any

import torch
from torch import Generator, Tensor

from milepost.models import Architecture, Role, TensorSpec
from milepost.models.config import positive

type Draw = Callable[[Tensor, range, Generator], Tensor]
"""From an empty tensor for some of a tensor's rows, and which rows these are, to their values."""

_INTO_THE_RESIDUAL = (".o_proj.weight", ".out_proj.weight", ".down_proj.weight", ".down_proj")


def draws(model: Architecture, config: dict[str, Any], pretraining: bool) -> dict[str, Draw]:
    """Return each tensor's distribution: the family's own for it, or else the usual one."""
    own = model.part("initialization")
    return {
        name: (own and own.draw(name, spec, model, pretraining))
        or (for_pretraining(name, spec, model, config) if pretraining else for_testing(name, spec))
        for name, spec in model.tensors().items()
    }


def for_testing(name: str, spec: TensorSpec) -> Draw:
    """Activations and logits stay near 1, so that a misplaced tensor of any kind changes the output."""
    if spec.role is Role.FILTER:
        # Some of the states must last for hundreds of tokens.
        match name.rpartition(".")[2]:
            case "log_poles":
                return then(_log_uniform(0.003, 1), torch.neg)
            case "residues":
                return normal(0, 0.05)
            case "dt_bias":
                return normal(-3, 1.5)
            case "D" | "A_log":
                return normal(0, 1)
    deviation = 0.1 if len(spec.shape) == 1 else spec.shape[-1] ** -0.5
    return normal(1 if spec.role is Role.NORM else 0, deviation)


def for_pretraining(name: str, spec: TensorSpec, model: Architecture, config: dict[str, Any]) -> Draw:
    """Return Megatron's initialisation."""
    if spec.role in (Role.NORM, Role.BIAS, Role.ROUTER_BIAS):
        return _constant(spec.role is Role.NORM)
    is_output = name.endswith(_INTO_THE_RESIDUAL)
    deviation = positive(config, "initializer_range")
    return normal(0, deviation / sqrt(2 * model.layers) if is_output else deviation)


def medium_decay(groups: int, taps: int = 128) -> Tensor:
    """Return Evo 2's envelope of the medium filters [groups, 1, taps], from nearly flat to very steep."""
    rates = torch.logspace(-2, 2, groups, device="cpu")
    return (-rates[:, None, None] * torch.linspace(0, 1, taps, device="cpu")).exp()


def recurrence_filter(name: str) -> Draw:
    """Return Mamba's initialisation of a step, a rate, a skip or a convolution of four taps."""
    match name.rpartition(".")[2]:
        case "dt_bias":  # The inverse of softplus.
            return then(_log_uniform(0.001, 0.1), lambda step: step.expm1().log())
        case "A_log":
            return then(uniform(1, 16), torch.log)
        case "D":
            return _constant(1)
    return around_zero(4**-0.5)


def _constant(value: float) -> Draw:
    return lambda empty, _, __: empty.fill_(value)


def normal(mean: float, deviation: float) -> Draw:
    return lambda empty, _, generator: empty.normal_(mean, deviation, generator=generator)


def uniform(low: float, high: float) -> Draw:
    return lambda empty, _, generator: empty.uniform_(low, high, generator=generator)


def around_zero(bound: float) -> Draw:
    return uniform(-bound, bound)


def _log_uniform(low: float, high: float) -> Draw:
    return then(uniform(log(low), log(high)), torch.exp)


def then(draw: Draw, change: Callable[[Tensor], Tensor]) -> Draw:
    return lambda empty, rows, generator: change(draw(empty, rows, generator))
