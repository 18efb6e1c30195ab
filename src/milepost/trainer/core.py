"""One rank of the trainer. Every method is collective: all ranks call it.

Their arguments are the same, except that each may be handed its own shard of a batch in place of the whole.
"""

import gc
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from milepost.devices.offload import Offloaded
from milepost.network.collectives import gather_values
from milepost.recipe import Training
from milepost.recipe.schema import Profile
from milepost.rollout.stages import StageSender
from milepost.store import hash_file
from milepost.trainer import checkpoint, tracing
from milepost.trainer.batch import Example, Loss, Update
from milepost.trainer.model import Model
from milepost.trainer.optimizer import Optimizer
from milepost.trainer.passes import Passes
from milepost.trainer.shards import BatchShard, Position

type Batch = Sequence[Example] | BatchShard


class Trainer:
    def __init__(self, recipe: Training, hf: Path, converted: Path | None, device: torch.device) -> None:
        """Starts from the `converted` checkpoint or, without one, from the Hugging Face folder `hf`."""
        self.seed, self.gc_every = recipe.seed, recipe.train.gc_every
        self.model = Model(recipe, hf, device)
        with self.model.as_base():
            if converted is None:
                self.model.load_hf()
            else:
                checkpoint.load(converted / "release", self.model)
        self.passes = Passes(self.model, recipe)
        self.optimizer = Optimizer(self.model, recipe.train)
        self.reference: list[Tensor] = []
        self.offloaded: dict[str, list[Offloaded]] = {}
        self.saves: list[checkpoint.Save] = []
        self.profiler = ExitStack()
        self.since_gc = 0
        if self.gc_every:
            gc.disable()

    def position(self) -> Position:
        return self.passes.position

    def keep_reference(self) -> None:
        """Remember the present weights, for `logprobs(reference=True)`. Under LoRA the base serves, with no copy."""
        if not self.model.adapter:
            self.reference = self.model.copy_to_host()

    def logprobs(
        self, examples: Batch, temperature: float = 1.0, reference: bool = False
    ) -> list[NDArray[np.float32]] | None:
        """Return the log-probabilities of each example's scored tokens. Only rank 0 gets them."""
        with self._as_reference() if reference else nullcontext():
            results = self.passes.run(examples, _keep_logprobs, temperature=temperature, backward=False)
        own = {index: result["logprobs"].cpu().numpy().tobytes() for index, result in results.items()}
        merged = {
            i: np.frombuffer(raw, np.float32).copy() for part in self._gather(own) for i, raw in part.items()
        }
        size = examples.size if isinstance(examples, BatchShard) else len(examples)
        return [merged[index] for index in range(size)] if dist.get_rank() == 0 else None

    def update(self, examples: Batch, loss: Loss) -> Update:
        """Take one optimiser step on the sum of the examples' losses. With no example the gradient is zero."""
        self.model.reseed((self.seed * 1_000_003 + self.optimizer.updates) % 2**31)
        self.optimizer.zero_grad()
        results = self.passes.run(examples, loss, temperature=loss.temperature, backward=True)
        scale = float(self.optimizer.scalers[0].scale) if self.optimizer.scalers else None
        grad_norm, lr = self.optimizer.step()
        self.since_gc += 1
        if self.since_gc == self.gc_every:
            self.since_gc = 0
            gc.collect()
        return Update(self._add_up(results), grad_norm, lr, scale)

    def measure(self, examples: Batch, loss: Loss) -> dict[str, float]:
        """Return the sums that `update` would report, from a forward pass alone."""
        return self._add_up(self.passes.run(examples, loss, temperature=loss.temperature, backward=False))

    def send_weights(self, send: Callable[[Iterator[tuple[str, Tensor]]], Any]) -> Any:
        """Hand the stream of Hugging Face tensors to `send`, which on every rank must take all of it.

        A sender that works by stages gets only this stage's tensors.
        """
        by_stage = isinstance(send, StageSender) and send.stages > 1
        return send(self.model.stage_tensors() if by_stage else self.model.hf_tensors())

    def park(self, parts: Sequence[str]) -> None:
        """Move any of "weights" and "optimizer" to the host. With the optimiser the gradients are freed."""
        if "weights" not in self.offloaded:
            self.model.finish_gathering()
        buffers = [b for chunk in self.model.chunks for b in (*chunk.buffers, *chunk.expert_parallel_buffers)]
        if "optimizer" in parts and "optimizer" not in self.offloaded:
            self.offloaded["optimizer"] = [
                Offloaded(self.optimizer.own_tensors(), keep_values=True),
                Offloaded((buffer.grad_data for buffer in buffers), keep_values=False),
            ]
        if "weights" in parts and "weights" not in self.offloaded:
            frozen = [parameter for parameter in self.model.parameters() if not parameter.requires_grad]
            self.offloaded["weights"] = [
                Offloaded([*(b.param_data for b in buffers), *frozen], keep_values=True)
            ]

    def restore(self, parts: Sequence[str]) -> None:
        for part in parts:
            for offloaded in self.offloaded.pop(part, []):
                offloaded.restore()

    def begin_save(self, folder: Path, optimizer: bool = True, background: bool = False) -> None:
        state = self.optimizer if optimizer else None
        self.saves.append(checkpoint.Save(folder, self.model, state, background=background))

    def save_written(self) -> bool:
        """Say whether `finish_save` would have nothing to wait for on this rank."""
        return self.saves[0].written.done()

    def finish_save(self) -> tuple[dict[str, str], int]:
        """Complete the oldest unfinished save. Returns the hashes of this rank's files, and its updates."""
        save = self.saves.pop(0)
        return save.finish(), save.updates

    def hash_files(self, folder: Path, names: list[str]) -> dict[str, str]:
        """Hash this rank's share of the files that exist."""
        mine = names[dist.get_rank() :: dist.get_world_size()]
        return {name: hash_file(folder / name) for name in mine if (folder / name).is_file()}

    def counters(self) -> dict[str, Any]:
        return self.optimizer.counters()

    def load(self, folder: Path, updates: int, counters: dict[str, Any] | None = None) -> None:
        self.optimizer.prepare_to_load(updates, **counters or {})
        checkpoint.load(folder, self.model, self.optimizer)

    def describe(self) -> dict[str, Any]:
        """Return what was really built, for `Monitor` to hold against the recipe."""
        groups, chunks = self.model.groups, self.model.chunks
        buffers = [b for chunk in chunks for b in (*chunk.buffers, *chunk.expert_parallel_buffers)]
        sizes = {"tp": groups.tp, "pp": groups.pp, "cp": groups.cp, "ep": groups.ep, "etp": groups.expt_tp}
        matrices = [
            parameter
            for chunk in self.model.bare
            for name, parameter in chunk.named_parameters()
            if "linear" in name or "embedding" in name
        ]
        trained = {
            "adapter" if ".adapter." in name else "weights"
            for chunk in self.model.bare
            for name, parameter in chunk.named_parameters()
            if parameter.requires_grad
        }
        return {
            "parameters": _dtypes(matrices),
            "gradients": _dtypes([buffer.grad_data for buffer in buffers]),
            "trained": " and ".join(sorted(trained)),
            "decayed norms and biases": self._decayed_vectors(),
            **{f"parallel.{key}": group.size() for key, group in sizes.items()},
            "parallel.vp": len(chunks),
            "parallel.sequence": self.model.config.sequence_parallel,
        }

    def start_profile(self, profile: Profile, folder: Path) -> list[Path]:
        """Returns the files that `stop_profile` will have written."""
        if profile.ranks is not None and dist.get_rank() not in profile.ranks:
            return []
        if profile.tool == "nsys":
            self.profiler.enter_context(tracing.nsys_range(self.model.device))
            return []
        folder.mkdir(exist_ok=True)
        files = [folder / f"{kind}-rank{dist.get_rank()}.json" for kind in ("host", "device")]
        self.profiler.enter_context(tracing.traced(*files))
        return files

    def stop_profile(self) -> None:
        self.profiler.close()

    def close(self) -> None:
        gc.enable()
        self.model.close()

    def _as_reference(self) -> AbstractContextManager[None]:
        return self.model.adapter.off() if self.model.adapter else self.model.with_weights(self.reference)

    def _decayed_vectors(self) -> list[str]:
        decayed = {
            parameter
            for part in self.optimizer.parts
            for parameter, (group, _) in part.model_param_group_index_map.items()
            if part.optimizer.param_groups[group]["wd_mult"]
        }
        named = (item for chunk in self.model.bare for item in chunk.named_parameters())
        return [
            name for name, value in named if value in decayed and ("norm" in name or name.endswith(".bias"))
        ]

    def _add_up(self, results: dict[int, dict[str, Tensor]]) -> dict[str, float]:
        """Add the results in the order of the examples, so that the layout does not change the rounding."""
        mine = {index: dict(_numbers(result)) for index, result in results.items()}
        sums: Counter[str] = Counter()
        for _, result in sorted(item for part in self._gather(mine) for item in part.items()):
            sums.update(result)
        return dict(sums)

    def _gather(self, results: dict[int, Any]) -> list[dict[int, Any]]:
        """Gather the results of each data-parallel rank on rank 0."""
        groups = self.model.groups
        return gather_values(results if groups.tp.rank() == groups.cp.rank() == 0 else {})


def _numbers(result: dict[str, Tensor]) -> Iterator[tuple[str, float]]:
    """Yield each scalar by its name, and each entry of a vector that is not 0 as `name/index`."""
    for name, value in result.items():
        if value.numel() == 1:
            yield name, float(value)
        else:
            yield from ((f"{name}/{index}", entry) for index, entry in enumerate(value.tolist()) if entry)


def _dtypes(tensors: Sequence[Tensor]) -> str:
    return ", ".join(sorted({str(tensor.dtype).removeprefix("torch.") for tensor in tensors}))


def _keep_logprobs(logprobs: Tensor, entropy: Tensor, example: Example) -> dict[str, Tensor]:
    return {"logprobs": logprobs}
