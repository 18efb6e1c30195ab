"""This rank's part of the live Megatron model, built from a Hugging Face folder."""

import gc
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedObject
from megatron.core.distributed import DistributedDataParallel, finalize_model_grads
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.utils import unwrap_model
from torch import Tensor

from milepost.devices.toolkit import check_cudnn
from milepost.errors import MilepostError, UserError
from milepost.recipe import Training
from milepost.recipe.lora import Lora
from milepost.trainer import overlap
from milepost.trainer.adapter import Adapter
from milepost.trainer.balance import RouterLosses
from milepost.trainer.bridge import HAVE_TRANSFORMER_ENGINE, within_stage
from milepost.trainer.building import builder_for
from milepost.trainer.exchange import Exchange
from milepost.trainer.naming import check_names
from milepost.trainer.settings import configure


class Model:
    """Its weights mean nothing until `load_hf` or a checkpoint has filled them."""

    def __init__(self, recipe: Training, folder: Path, device: torch.device, *, frozen: bool = False) -> None:
        """Build the model. A `frozen` one has no gradients, and serves forward passes alone."""
        self.folder, self.device = folder, device
        self.transformer_engine = uses_transformer_engine(device)
        if self.transformer_engine:
            check_cudnn(import_module("transformer_engine_torch").get_cudnn_version())
        self.parallel_load = recipe.train.parallel_load
        builder = builder_for(folder)
        self.architecture, self.bridge, provider = builder.model, builder.bridge, builder.provider()
        self.exchange = Exchange(self.architecture, device)
        overlapped = recipe.megatron.get("tp_comm_overlap") and self.transformer_engine
        tokens = overlap.row_tokens(recipe) if overlapped else 0
        self.configs = configure(provider, recipe, transformer_engine=self.transformer_engine)
        self.config = self.configs.model
        builder.install(provider)
        provider.initialize_model_parallel(
            seed=recipe.seed % 2**31, distributed_timeout_minutes=recipe.cluster.timeout_minutes
        )
        self.groups = ProcessGroupCollection.use_mpu_process_groups()
        if self.config.tp_comm_overlap:
            overlap.allocate_buffers(self.config, tokens)
        self.adapter = self._plan_adapter(recipe.lora) if recipe.lora and not frozen else None
        if adapter := self.adapter:
            # Layers copy the provider deeply. That would copy a method's object, and leaves a function alone.
            provider.register_pre_wrap_hook(lambda chunks: adapter.attach(chunks))
        if frozen:
            provider.register_pre_wrap_hook(lambda chunks: [chunk.requires_grad_(False) for chunk in chunks])
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self.chunks: list[DistributedDataParallel] = provider.provide_distributed_model(
                ddp_config=self.configs.data_parallel, pg_collection=self.groups
            )
        self.bare: list[Any] = unwrap_model(self.chunks)
        if self.adapter:
            self.adapter.start(recipe.seed)
        if builder.positions:
            builder.positions.apply(self.bare)
        self.router_losses = RouterLosses(self.config, self.bare)
        self._connect_gradient_hooks()

    def as_base(self) -> AbstractContextManager[None]:
        """Hide any adapter for a while. The base's weights are loaded in this state."""
        return self.adapter.removed() if self.adapter else nullcontext()

    def load_hf(self) -> None:
        """Fill the weights. Bridge only warns of a tensor that it cannot find, so unfilled ones are made to show."""
        if self.bridge is None:
            for chunk, state in zip(self.bare, self.sharded_state().values(), strict=True):
                self.exchange.fill(state, self.folder)
                filled = {
                    name: entry.data for name, entry in state.items() if not isinstance(entry, ShardedObject)
                }
                chunk.load_state_dict(filled, strict=False)
            return
        weights = [item for chunk in self.bare for item in chunk.named_parameters()]
        weights += [item for chunk in self.bare for item in chunk.named_buffers() if "expert_bias" in item[0]]
        for _, value in weights:
            value.data.fill_(torch.nan)
        check_names(self._tasks, set(self.bridge.hf_pretrained.state.keys()), self.folder)
        self.bridge.load_hf_weights(self.bare)
        if unfilled := [name for name, value in weights if not value.isfinite().all()]:
            raise UserError(f"{self.folder} has no finite weights for {', '.join(unfilled[:4])}.")

    def sharded_state(self, training: bool = False) -> dict[str, Any]:
        """Return each chunk's sharded state dict. `training` adds what only matters along with the optimiser."""
        metadata = {"dp_cp_group": self.groups.dp_cp, "singleton_local_shards": False}
        states = (chunk.sharded_state_dict(metadata=metadata) for chunk in self.bare)
        return {
            f"model{index}": {
                name: entry for name, entry in state.items() if training or ".training_" not in name
            }
            for index, state in enumerate(states)
        }

    def trained_state(self, training: bool) -> dict[str, Any]:
        """Return what a checkpoint holds of the model: the adapter, or else all weights."""
        return {"adapter": self.adapter.sharded_state()} if self.adapter else self.sharded_state(training)

    def parameters(self) -> list[torch.nn.Parameter]:
        return [parameter for chunk in self.bare for parameter in chunk.parameters()]

    def hf_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yield every whole tensor in turn, by its Hugging Face name, with any adapter merged in.

        All ranks must take them together.
        """
        self.finish_gathering()
        yield from self._converted(self._tasks) if self.bridge else self._gathered(None)

    def stage_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yield those of `hf_tensors` that this pipeline stage holds. Only the stage's ranks take them together."""
        self.finish_gathering()
        if not self.bridge:
            yield from self._gathered(self.groups.tp_dp_cp)
            return
        tasks = self._stage_tasks
        with within_stage():
            yield from self._converted(tasks)

    def finish_gathering(self) -> None:
        """Gather other ranks' new weights now. With `overlap_param_gather` they would come in the next pass."""
        if self.configs.data_parallel.overlap_param_gather:
            for chunk in self.chunks:
                chunk.start_param_sync(force_sync=True)

    def copy_to_host(self) -> list[Tensor]:
        self.finish_gathering()
        return [parameter.detach().to("cpu", copy=True) for parameter in self.parameters()]

    @contextmanager
    def with_weights(self, weights: list[Tensor]) -> Iterator[None]:
        """Run with other weights for a while. This costs host memory, and none on the device."""
        own = self.copy_to_host()
        self._set(weights)
        try:
            yield
        finally:
            self._set(own)

    def reseed(self, seed: int) -> None:
        """Seed the generators for dropout, which a recipe can turn on."""
        torch.manual_seed(seed)
        tensor_parallel.model_parallel_cuda_manual_seed(seed + 100 * self.groups.pp.rank())

    def close(self) -> None:
        parallel_state.destroy_model_parallel()
        self.chunks, self.bare, self.adapter = [], [], None
        gc.collect()

    def _gathered(self, group: Any) -> Iterator[tuple[str, Tensor]]:
        with self.as_base():
            state = self.sharded_state()
        return self.exchange.gather(
            state, self.adapter.merged if self.adapter else lambda weight: weight, group
        )

    def _converted(self, tasks: list[Any]) -> Iterator[tuple[str, Tensor]]:
        tasks = self.adapter.merging(tasks) if self.adapter else tasks
        stream = self.bridge.export_hf_weights(
            self.bare, show_progress=False, conversion_tasks=tasks, merge_adapter_weights=False
        )
        for name, tensor in stream:
            if name == "lm_head.weight" and self.config.share_embeddings_and_output_weights:
                continue
            has_vocabulary = name == "lm_head.weight" or name.endswith(
                ("embed_tokens.weight", ".embeddings.weight")
            )
            yield name, tensor.detach()[: self.config.vocab_size] if has_vocabulary else tensor.detach()

    @cached_property
    def _tasks(self) -> list[Any]:
        return self._new_tasks()

    @cached_property
    def _stage_tasks(self) -> list[Any]:
        """Bridge's tasks for this stage. A task remembers what stages told each other, so `_tasks` cannot serve."""
        return [task for task in self._new_tasks() if task.param_weight is not None]

    def _new_tasks(self) -> list[Any]:
        with self.as_base():
            tasks = self.bridge.get_conversion_tasks(self.bare)
        if any(task is None for task in tasks):
            raise MilepostError("Megatron-Bridge has no Hugging Face name for some of the model's weights.")
        return tasks

    def _plan_adapter(self, lora: Lora) -> Adapter:
        if not self.architecture.adaptable:
            raise UserError(f"Milepost has no LoRA for a {self.architecture.family}. Remove lora.")
        return Adapter(lora, self.config, self.groups, self.architecture)

    def _set(self, weights: list[Tensor]) -> None:
        for parameter, weight in zip(self.parameters(), weights, strict=True):
            parameter.data.copy_(weight)

    def _connect_gradient_hooks(self) -> None:
        # Megatron would divide the gradients by a token count. The loss has done its own dividing.
        self.config.finalize_model_grads_func = lambda chunks, _, **options: finalize_model_grads(
            chunks, None, **options
        )
        if self.configs.data_parallel.overlap_grad_reduce:
            no_sync = [chunk.no_sync for chunk in self.chunks]
            self.config.no_sync_func = no_sync if len(no_sync) > 1 else no_sync[0]


def uses_transformer_engine(device: torch.device) -> bool:
    return HAVE_TRANSFORMER_ENGINE and device.type == "cuda"
