"""Routing replay: each token goes to the experts that the engine chose for it."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from milepost.errors import GuardError
from milepost.trainer.batch import Example


class Replay:
    """Takes the place of one router's `RouterReplay`, which its caller must switch between passes.

    Under recompute the first pass runs without gradients, and the second follows in the same order of
    micro-batches, so the pass can be told from the state of autograd.
    """

    def __init__(self) -> None:
        self.next: Tensor | None = None
        self.again: deque[Tensor] = deque()
        self.recomputed = False

    def get_replay_topk(self, scores: Tensor, top_k: int, *groups_and_default: Any) -> tuple[Tensor, Tensor]:
        if self.next is not None:
            experts, self.next = self.next, None
            if self.recomputed:
                self.again.append(experts)
        elif self.again:
            experts = self.again.popleft()
        else:
            *groups, default = groups_and_default
            return default(scores, top_k, *groups)
        return scores.gather(1, experts), experts


def attach(chunk: torch.nn.Module) -> dict[int, Replay]:
    """Give every router of a model chunk its replay. Returns them by layer, from 0."""
    replays = {}
    for module in chunk.modules():
        if isinstance(module, TopKRouter):
            module.router_replay = replays[module.layer_number - 1] = Replay()
    return replays


def check_recorded(examples: Sequence[Example], columns: dict[int, int]) -> None:
    """Refuse routes that the engine has not recorded. `columns` has each layer's place in them.

    An engine leaves zeros for a layer whose choices it does not record, and some of its kernels record none.
    """
    layers = list(columns)
    for routes in (example.routes for example in examples if example.routes is not None):
        repeated = (np.diff(np.sort(routes[-1, list(columns.values())])) == 0).any(-1)
        if repeated.any():
            raise GuardError(
                f"The engine reports one expert twice for a token in layer {layers[repeated.argmax()]}, so it has "
                "not recorded that layer's routing. Choose another of its MoE backends, or remove "
                "rollout.routing_replay."
            )
