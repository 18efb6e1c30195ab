"""Megatron's distributed Adam and its schedule, with state that any layout can load."""

import gc
import math
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.optimizer import ParamKey, get_megatron_optimizer, get_standard_config_overrides
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from torch import Tensor

from milepost.errors import GuardError
from milepost.recipe.schema import Train
from milepost.trainer.model import Model

_STATE = {"param": "fp32_param", "exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq"}


class Optimizer:
    """The rate follows from `updates`, and Adam's bias correction from that and `inherited`."""

    def __init__(self, model: Model, train: Train) -> None:
        self.model = model
        self.updates = 0
        self.inherited = 0
        """Updates that Adam had taken before fine-tuning began."""
        exceptions = get_standard_config_overrides(model.configs.optimizer)  # No decay on vectors.
        exceptions[ParamKey(attr="no_weight_decay")] = {"wd_mult": 0.0}
        self.megatron = get_megatron_optimizer(model.configs.optimizer, model.chunks, exceptions)
        if train.offload_optimizer:
            gc.collect()  # Megatron builds it twice, and the first holds an fp32 copy of the weights in a cycle.
        self.parts = [part for part in self.megatron.chained_optimizers if not part.is_stub_optimizer]
        for part in self.parts:
            if isinstance(part.optimizer, torch.optim.AdamW):
                for group in part.optimizer.param_groups:
                    group["fused"] = True
        self.scalers = [part.grad_scaler for part in self.parts if part.grad_scaler]
        if self.scalers:
            model.config.grad_scale_func = self.megatron.scale_loss
        if (
            model.configs.data_parallel.overlap_param_gather
            and model.configs.data_parallel.align_param_gather
        ):
            gathers = [chunk.start_param_sync for chunk in model.chunks]
            model.config.param_sync_func = gathers if len(gathers) > 1 else gathers[0]
        warmup, total = train.warmup * train.updates, train.steps * train.updates
        self.schedule = OptimizerParamScheduler(
            self.megatron,
            init_lr=0.0,
            max_lr=train.lr,
            min_lr=train.min_lr,
            lr_warmup_steps=warmup,
            lr_decay_steps=max(total, warmup + 1),
            lr_decay_style=train.schedule,
            start_wd=train.weight_decay,
            end_wd=train.weight_decay,
            wd_incr_steps=1,
            wd_incr_style="constant",
        )

    def zero_grad(self) -> None:
        for chunk in self.model.chunks:
            chunk.zero_grad_buffer()
        self.megatron.zero_grad()

    def step(self) -> tuple[float, float]:
        """Returns the gradient's norm before clipping, and the learning rate used.

        When a scaled loss overflows, the norm is infinite, nothing moves and the schedule waits.
        """
        self.schedule.num_steps = self.updates
        self.schedule.step(0)
        _, grad_norm, _ = self.megatron.step()
        if grad_norm is None and (fixed := self.model.configs.optimizer.loss_scale):
            raise GuardError(
                f"The gradients overflow at megatron.loss_scale={fixed:g}. Lower it, or remove it."
            )
        self.updates += grad_norm is not None
        return math.inf if grad_norm is None else float(grad_norm), self.schedule.get_lr({})

    def counters(self) -> dict[str, Any]:
        """Return what a checkpoint needs besides `updates` and the tensors, as JSON."""
        states = [scaler.state_dict() for scaler in self.scalers]
        scaler = states[0] | {"scale": float(states[0]["scale"])} if states and states[0] else None
        return {"inherited": self.inherited, "scaler": scaler}

    def prepare_to_load(self, updates: int, inherited: int = 0, scaler: dict[str, Any] | None = None) -> None:
        """Adam makes its state in its first step, so take one that changes nothing, then set the count.

        Megatron's own `load_state_dict` is avoided. Without Transformer Engine it leaves all parameters
        sharing one step counter, and it cannot cross between layouts with and without expert parallelism.
        """
        self.zero_grad()
        for group in self.megatron.param_groups:
            group["lr"] = 0.0
        self.megatron.step()
        self.model.finish_gathering()
        self.updates, self.inherited = updates, inherited
        if scaler:
            for each in self.scalers:
                each.load_state_dict(scaler | {"scale": torch.tensor([scaler["scale"]])})
        for part in self.parts:
            for adam in getattr(part.optimizer, "sub_optimizers", [part.optimizer]):
                for holder in (*adam.param_groups, *adam.state.values()):
                    if torch.is_tensor(holder.get("step")):
                        holder["step"].fill_(updates + inherited)
                    elif "step" in holder:
                        holder["step"] = updates + inherited

    def own_tensors(self) -> Iterator[Tensor]:
        """Return the master weights and Adam's moments, as far as they take memory of their own on the device."""
        weights = {parameter.untyped_storage().data_ptr() for parameter in self.model.parameters()}
        for part in self.parts:
            masters = [master for group in part.optimizer.param_groups for master in group["params"]]
            moments = [value for state in part.optimizer.state.values() for value in state.values()]
            for tensor in filter(torch.is_tensor, (*masters, *moments)):
                if tensor.device == self.model.device and tensor.untyped_storage().data_ptr() not in weights:
                    yield tensor

    def shards(self, weights: Any) -> list[ShardedTensor]:
        """Return this rank's state as views of the live tensors, placed like the model's `weights`.

        The keys and shapes are those of Megatron's `fully_reshardable` format. Megatron gathers the whole
        state on every data-parallel rank to write that. Here each rank writes the slices that it owns.
        """
        described = {id(entry.data): entry for entry in nested_values(weights)}
        shards: list[ShardedTensor] = []
        for part in self.parts:
            for parameter in part.model_param_group_index_map:
                owned = part._get_model_param_range_map(parameter)["param"]
                state = part._get_main_param_and_optimizer_states(parameter)
                for name, key in _STATE.items():
                    if (
                        name != "param" or parameter.dtype != torch.float32
                    ):  # fp32 weights are their own master.
                        shards += _place(state[name].detach(), owned.start, described[id(parameter)], key)
        return shards


def _place(flat: Tensor, start: int, described: Any, kind: str) -> Iterator[ShardedTensor]:
    """Yield the shards of `flat`, which has a value for the elements of one parameter from `start` on."""
    parameter = described.data
    pieces = (
        nested_values([described.build()]) if isinstance(described, ShardedTensorFactory) else [described]
    )
    for piece in pieces:  # A gated MLP's weight is two pieces, one after the other.
        shift = (piece.data.data_ptr() - parameter.data_ptr()) // parameter.element_size() - start
        assert 0 <= shift + start <= parameter.numel() - piece.data.numel(), f"{piece.key} is not a view"
        shape = (1,) * piece.prepend_axis_num + tuple(piece.local_shape)
        begin, end = max(0, -shift), min(piece.data.numel(), len(flat) - shift)
        for first, corner, sizes in boxes(shape, begin, end):
            yield ShardedTensor(
                key=f"optimizer.state.{kind}.{piece.key}",
                data=flat[shift + first :][: math.prod(sizes)].view(sizes),
                dtype=flat.dtype,
                local_shape=sizes,
                global_shape=piece.global_shape,
                global_offset=tuple(a + b for a, b in zip(piece.global_offset, corner, strict=True)),
                axis_fragmentations=None,
                replica_id=(*piece.replica_id[:2], 0),
                allow_shape_mismatch=piece.allow_shape_mismatch,
            )


def boxes(
    shape: tuple[int, ...], begin: int, end: int
) -> Iterator[tuple[int, tuple[int, ...], tuple[int, ...]]]:
    """Cover the elements `begin` to `end` of a row-major array with boxes: (first element, corner, sizes)."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while begin < end:
        corner = tuple(begin // stride % size for stride, size in zip(strides, shape, strict=True))
        axis = next(a for a, stride in enumerate(strides) if begin % stride == 0 and stride <= end - begin)
        count = min((end - begin) // strides[axis], shape[axis] - corner[axis])
        yield begin, corner, (*(1,) * axis, count, *shape[axis + 1 :])
        begin += count * strides[axis]
