"""The three kinds of filter. Tensor parallelism splits their groups, and context parallelism shares them out."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor

from milepost.families.hyena import MEDIUM_TAPS, MODES, SHORT_TAPS
from milepost.families.hyena.convolutions import by_fft, direct, modal_response
from milepost.weights.initialization import medium_decay


def split_parameter(config: Any, *shape: int) -> torch.nn.Parameter:
    """Return this rank's rows of a parameter that tensor parallelism splits."""
    rows = shape[0] // config.tensor_model_parallel_size
    zeros = torch.zeros(rows, *shape[1:], dtype=config.params_dtype, device=torch.cuda.current_device())
    parameter = torch.nn.Parameter(zeros)
    set_tensor_model_parallel_attributes(parameter, True, 0, 1)
    return parameter


class Anchored(torch.nn.Module):
    """A tensor of vortex's, as a function of its value when training began and of a trained change.

    vortex stores what a filter comes to, but Evo 2 trains it in other terms: poles through an exponential,
    which keeps them stable, and medium taps under an envelope. Adam's steps do not depend on where a parameter
    stands, and these have no weight decay, so a change that starts at zero takes the very steps of Evo 2's
    parameter. Nothing has to be inverted, and the start keeps its fp32 in a bf16 run.

    A checkpoint holds the value, for `export` and for fine-tuning. With the optimiser it also holds both terms.
    """

    def __init__(
        self,
        config: Any,
        groups: Any,
        shape: tuple[int, ...],
        apply: Callable[[Tensor, Tensor], Tensor] = torch.add,
        change_shape: tuple[int, ...] | None = None,
    ) -> None:
        super().__init__()
        self.tp_group, self.cp_group, self.combine = groups.tp, groups.cp, apply
        self.change = split_parameter(config, *(change_shape or shape))
        vars(self.change)["no_weight_decay"] = True
        # Not a buffer, which Megatron would round to the model's precision.
        self.start = torch.zeros(len(self.change), *shape[1:], device=self.change.device)

    def forward(self) -> Tensor:
        """Return the rows of this context-parallel rank, in fp32."""
        return self._value().chunk(self.cp_group.size())[self.cp_group.rank()]

    def sharded_state_dict(self, prefix: str, sharded_offsets: Any, metadata: Any) -> Any:
        state = {
            "value": self._value().detach(),
            "training_start": self.start,
            "training_change": self.change,
        }
        sharded = make_sharded_tensors_for_checkpoint(
            state,
            prefix,
            dict.fromkeys(state, 0),
            sharded_offsets,
            tp_group=self.tp_group,
            dp_cp_group=metadata["dp_cp_group"],
        )
        sharded[f"{prefix}value"].key = prefix.removesuffix(".")
        return sharded

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *_: Any, **__: Any) -> None:
        with torch.no_grad():
            self.start.copy_(state_dict.get(f"{prefix}training_start", state_dict[f"{prefix}value"]))
            self.change.copy_(state_dict.get(f"{prefix}training_change", torch.zeros(())))

    def _value(self) -> Tensor:
        return self.combine(self.start, self.change.float())


class ShortFilter(MegatronModule):
    def __init__(self, config: Any, groups: Any) -> None:
        super().__init__(config)
        self.taps = Anchored(config, groups, (config.hyena.short_groups, 1, SHORT_TAPS))

    def forward(self, signal: Tensor) -> Tensor:
        return direct(signal, self.taps())


class MediumFilter(MegatronModule):
    def __init__(self, config: Any, groups: Any) -> None:
        super().__init__(config)
        decay = medium_decay(config.hyena.medium_groups).chunk(groups.tp.size())[groups.tp.rank()]
        decay = decay.to(torch.cuda.current_device())
        shape = (config.hyena.medium_groups, 1, MEDIUM_TAPS)
        self.taps = Anchored(config, groups, shape, lambda start, change: start + decay * change)
        self.skip = Anchored(config, groups, (config.hidden_size,))

    def forward(self, signal: Tensor) -> Tensor:
        return (by_fft(signal, self.taps()[:, 0]) + self.skip()[:, None] * signal).to(signal.dtype)


class LongFilter(MegatronModule):
    def __init__(self, config: Any, groups: Any) -> None:
        super().__init__(config)
        modes = (config.hidden_size, MODES)
        # Evo 2's log pole is −exp(p + gamma), and it trains both.
        self.log_poles = Anchored(
            config, groups, (*modes, 1), lambda start, change: start * change.sum(-1, True).exp(), (*modes, 2)
        )
        self.residues = Anchored(config, groups, modes)
        self.skip = Anchored(config, groups, (config.hidden_size,))

    def forward(self, signal: Tensor) -> Tensor:
        response = modal_response(self.log_poles()[..., 0], self.residues(), signal.shape[-1])
        return (by_fft(signal, response) + self.skip()[:, None] * signal).to(signal.dtype)


FILTERS = {"S": ShortFilter, "D": MediumFilter, "H": LongFilter}
