"""Saving and loading the trainer's state as a `torch_dist` checkpoint."""

import math
import queue
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.dict_utils import extract_matching_values, nested_values
from megatron.core.dist_checkpointing.mapping import ShardedObject
from megatron.core.dist_checkpointing.strategies import filesystem_async
from megatron.core.dist_checkpointing.strategies.fully_parallel import FullyParallelLoadStrategyWrapper
from megatron.core.dist_checkpointing.strategies.torch import MCoreSavePlanner, TorchDistLoadShardedStrategy
from torch.distributed.checkpoint import default_planner
from torch.distributed.checkpoint.filesystem import FileSystemReader

from milepost.errors import MilepostError, UserError
from milepost.network.collectives import all_gather_values
from milepost.store import hash_file
from milepost.trainer.model import Model
from milepost.trainer.optimizer import Optimizer
from milepost.weights.torch_dist import local_key


def load(folder: Path, model: Model, optimizer: Optimizer | None = None) -> None:
    """Load every tensor, or fail. The `_extra_state` objects, which differ by kind of layer, are not read.

    With an optimiser this loads what training saved, which under LoRA is the adapter. Without, it loads the base.
    """
    weights = model.trained_state(training=True) if optimizer else model.sharded_state()
    if model.config.multi_latent_attention:
        _take_local_keys(weights, folder)
    wanted, _ = extract_matching_values(weights, lambda entry: not isinstance(entry, ShardedObject))
    live = []
    if optimizer is not None:
        wanted["optimizer"] = optimizer.shards(weights)
        live = [shard.data for shard in wanted["optimizer"]]
    strategy = TorchDistLoadShardedStrategy()
    if model.parallel_load:
        strategy = FullyParallelLoadStrategyWrapper(strategy, model.groups.dp_cp)
    loaded = dist_checkpointing.load(wanted, str(folder), strategy, validate_access_integrity=False)
    for target, value in zip(live, loaded.get("optimizer", []) if live else [], strict=True):
        target.copy_(value)
    if "adapter" in weights:
        for name, entry in weights["adapter"].items():
            entry.data.detach().copy_(loaded["adapter"][name])
        return
    for name, chunk in zip(weights, model.bare, strict=True):
        missing = chunk.load_state_dict(loaded[name], strict=False).missing_keys
        if missing := [key for key in missing if not key.endswith("_extra_state")]:
            raise MilepostError(f"{folder} lacks {', '.join(missing[:4])}.")


def _take_local_keys(weights: dict[str, Any], folder: Path) -> None:
    """Read the norms of a checkpoint that has them under the keys of Megatron's own local layers."""
    stored = FileSystemReader(folder).read_metadata().state_dict_metadata
    for entry in nested_values(weights):
        if entry.key not in stored and local_key(entry.key) in stored:
            entry.key = local_key(entry.key)


class Save:
    """One save. Files are written by a thread; both methods are collective."""

    def __init__(self, folder: Path, model: Model, optimizer: Optimizer | None, *, background: bool) -> None:
        self.folder = folder
        self.updates = optimizer.updates if optimizer else 0
        model.finish_gathering()
        state = model.trained_state(training=optimizer is not None)
        if optimizer is not None:
            state["optimizer"] = optimizer.shards(state)
        # The writer is a thread, so it needs no manager process, which would import `__main__` again.
        filesystem_async._results_queue = queue.Queue()
        with (
            patch.object(default_planner, "_validate_global_plan", _check_coverage),
            patch.object(MCoreSavePlanner, "transform_object", lambda _, item, data: _without_base(data)),
        ):
            self.request = dist_checkpointing.save(
                state, str(folder), async_sharded_save=True, async_strategy="mcore"
            )
        buckets = self.request.async_fn_args[1] if self.request.async_fn else []
        buckets = [_on_host(bucket, copy=background) for bucket in buckets]
        pool = ThreadPoolExecutor(1)
        self.written: Future[dict[str, str]] = pool.submit(self._write, buckets)
        pool.shutdown(wait=not background)

    def finish(self) -> dict[str, str]:
        """Wait for all ranks, write the metadata, and return the hash of each of this rank's files."""
        error = self.written.exception()
        if reason := next(filter(None, all_gather_values(error and str(error))), None):
            if shutil.disk_usage(self.folder).free < 1 << 20 or "quota" in reason:
                raise UserError(
                    f"The disk is full, so {self.folder} was not saved. Free some space and run again."
                )
            raise MilepostError(f"Saving {self.folder} failed: {reason}")
        for finalize in self.request.finalize_fns:
            finalize()
        return self.written.result()

    def _write(self, buckets: list[Any]) -> dict[str, str]:
        if buckets:
            rank, _, results = self.request.async_fn_args
            self.request.async_fn(rank, buckets, results)
            if isinstance(outcome := results.queue[0], Exception):
                raise outcome
        return {Path(file).name: hash_file(Path(file)) for file, *_ in buckets}


def _check_coverage(plans: Any, metadata: Any) -> list[str]:
    """Check that chunks add up to their tensors. torch compares all pairs, which takes minutes for 12,000 experts."""
    faults = []
    for key, tensor in metadata.state_dict_metadata.items():
        if chunks := getattr(tensor, "chunks", None):
            inside = all(default_planner._check_box_bounds(tensor.size, chunk) for chunk in chunks)
            distinct = len({tuple(chunk.offsets) for chunk in chunks}) == len(chunks)
            if not (
                inside and distinct and sum(math.prod(c.sizes) for c in chunks) == math.prod(tensor.size)
            ):
                faults.append(f"The ranks' parts of {key} do not add up to it.")
    return faults


def _without_base(data: Any) -> Any:
    """Give a view on the host a storage that holds only its own bytes, without copying them.

    Megatron would clone all views before it writes the first. For an offloaded optimiser that is most of its state.
    """
    if not (isinstance(data, torch.Tensor) and data.is_cpu and data.is_contiguous()):
        return data
    start = int(data.storage_offset()) * data.element_size()
    own = data.untyped_storage()[start : start + data.nbytes]
    return data.new_empty(0).set_(own).view(data.shape)


def _on_host(bucket: Any, copy: bool) -> Any:
    """Bring a file's tensors to the host: with `copy` all of them now, and otherwise each as it is written.

    Megatron's own staging copies nothing that is on the host already, where training would change it.
    """
    file, key, (objects, tensors) = bucket
    staged = ((item, tensor.to("cpu", copy=copy)) for item, tensor in tensors)
    return file, key, (objects, list(staged) if copy else staged)
