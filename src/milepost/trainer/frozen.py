"""One rank of a model that only scores tokens. It has no gradients and no optimiser. Every method is collective."""

from dataclasses import replace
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
from milepost.trainer import checkpoint
from milepost.trainer.microbatch import MicroBatch
from milepost.trainer.model import Model
from milepost.trainer.passes import Passes
from milepost.trainer.shards import BatchShard, Position


class Frozen:
    def __init__(self, recipe: Training, hf: Path, converted: Path | None, device: torch.device) -> None:
        self.model = Model(recipe, hf, device, frozen=True)
        if converted is None:
            self.model.load_hf()
        else:
            checkpoint.load(converted / "release", self.model)
        self.passes = _WithSynonyms(self.model, recipe)
        self.offloaded: Offloaded | None = None

    def position(self) -> Position:
        return self.passes.position

    def logprobs(
        self, shard: BatchShard, temperature: float, synonyms: dict[int, list[int]]
    ) -> list[NDArray[np.float32]] | None:
        """Return, on rank 0, those of each example's scored tokens. A token's includes that of its `synonyms`."""
        self.passes.synonyms, groups = synonyms, self.model.groups
        results = self.passes.run(
            shard, lambda logprobs, *_: {"logprobs": logprobs}, temperature=temperature, backward=False
        )
        own = {index: result["logprobs"].cpu().numpy().tobytes() for index, result in results.items()}
        parts = gather_values(own if groups.tp.rank() == groups.cp.rank() == 0 else {})
        if dist.get_rank() != 0:
            return None
        merged = {index: raw for part in parts for index, raw in part.items()}
        return [np.frombuffer(merged[index], np.float32).copy() for index in range(shard.size)]

    def park(self) -> None:
        """Move the weights to the host."""
        self.offloaded = self.offloaded or Offloaded(self.model.parameters(), keep_values=True)

    def restore(self) -> None:
        if self.offloaded:
            self.offloaded.restore()
        self.offloaded = None

    def close(self) -> None:
        self.model.close()


class _WithSynonyms(Passes):
    synonyms: dict[int, list[int]]

    def _score(
        self, chunk: Any, batch: MicroBatch, temperature: float, **stage: Any
    ) -> tuple[Tensor, Tensor]:
        logprobs, entropy = super()._score(chunk, batch, temperature, **stage)
        for token, others in self.synonyms.items():
            here = batch.targets == token
            for other in others:
                instead = replace(batch, rows=batch.rows[here], targets=batch.targets[here].fill_(other))
                further, _ = super()._score(chunk, instead, temperature, **stage)
                logprobs[here] = torch.logaddexp(logprobs[here], further)
        return logprobs, entropy
