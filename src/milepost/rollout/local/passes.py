"""A transformers model's two kinds of pass: over the new tokens of sequences, and over one token of each row."""

import copy
import re
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from milepost.models.architecture import families
from milepost.rollout.local import cache

type Chunk = tuple[Any, int, tuple[int, ...]]
"""A sequence's memory or None, how many tokens that holds, and its new tokens."""


def passes_of(model: Any) -> Any:
    """Return `Together` or `Alone`. Only the first has routes, as every family that trains is of its kind."""
    # `load_model` has imported transformers by now, in the quicker way.
    from transformers import AttentionInterface, DynamicCache
    from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

    config, family = model.config, families().get(model.config.model_type)
    layers = (
        [None] * config.num_hidden_layers
        if family and family.recurrent
        else DynamicCache(config=config).layers
    )
    usual = {type(layer) for layer in layers} <= {DynamicLayer, DynamicSlidingWindowLayer}
    usual &= bool(layers) and model._supports_attention_backend and config._attn_implementation == "sdpa"
    usual &= config.get_text_config() is config and not getattr(config, "attention_chunk_size", None)
    if not (usual or family):
        return Alone(model)
    AttentionInterface.register("milepost", cache.attend)
    config._attn_implementation = "milepost"
    config.windows = [getattr(layer, "sliding_window", None) for layer in layers]
    return Together(model)


class Together:
    def __init__(self, model: Any) -> None:
        self.model, self.rows = model, cache.Rows()
        self.join, self.memory, self.leave = self.rows.join, self.rows.memory, self.rows.leave
        self.chosen: dict[int, Tensor] = {}
        for name, module in model.named_modules():
            if found := re.fullmatch(r".*layers\.(\d+)\.\w+\.experts", name):
                module.register_forward_pre_hook(partial(self._note, int(found[1])))

    def prefill(self, chunks: list[Chunk]) -> tuple[Tensor, list[Any]]:
        """Return each sequence's next logits, and its new memory."""
        sizes = [len(tokens) for *_, tokens in chunks]
        packed = cache.Prefill([memory or {} for memory, *_ in chunks], sizes)
        tokens = self._tensor([token for *_, new in chunks for token in new])
        positions = self._tensor([held + place for _, held, new in chunks for place in range(len(new))])
        last = self._tensor(list(accumulate(sizes))) - 1
        return self._forward(packed, tokens[None], positions[None], last)[0], packed.memories

    def step(self, tokens: list[int]) -> Tensor:
        positions = self.rows.step(self.model.device)
        return self._forward(self.rows, self._tensor(tokens)[:, None], positions[:, None], 1)[:, 0]

    def routes(self) -> np.ndarray:
        """Return the last pass's experts as [tokens, layers, top-k]. As from SGLang, a dense layer has zeros."""
        none = torch.zeros_like(next(iter(self.chosen.values())))
        layers = [self.chosen.get(layer, none) for layer in range(self.model.config.num_hidden_layers)]
        return torch.stack(layers, 1).to("cpu", torch.int16).numpy()

    def _note(self, layer: int, experts: Any, arguments: tuple[Tensor, ...]) -> None:
        if len(arguments) == 3:  # Hidden states, experts and their weights.
            self.chosen[layer] = arguments[1]

    def _forward(self, memory: Any, tokens: Tensor, positions: Tensor, kept: Tensor | int) -> Tensor:
        previous = cache.CURRENT.set(memory)
        try:
            return self.model(
                input_ids=tokens, position_ids=positions, use_cache=False, logits_to_keep=kept
            ).logits
        finally:
            cache.CURRENT.reset(previous)

    def _tensor(self, values: list[int]) -> Tensor:
        return torch.tensor(values, device=self.model.device)


class Alone:
    """Runs one sequence at a time, for a family with other kinds of layers, which is only evaluated."""

    def __init__(self, model: Any) -> None:
        self.model, self.caches = model, list[Any]()
        self.memory = self.caches.__getitem__

    def prefill(self, chunks: list[Chunk]) -> tuple[Tensor, list[Any]]:
        """Run the new tokens one by one, as such layers may be unable to add several to a cache."""
        outputs = []
        for memory, _, tokens in chunks:
            parts, memory = [(token,) for token in tokens] if memory else [tokens], copy.deepcopy(memory)
            for part in parts:
                memory = (output := self._forward(memory, part)).past_key_values
            outputs.append(output)
        return torch.cat([each.logits[:, -1] for each in outputs]), [each.past_key_values for each in outputs]

    def step(self, tokens: list[int]) -> Tensor:
        rows = zip(self.caches, tokens, strict=True)
        return torch.cat([self._forward(memory, (token,)).logits[:, -1] for memory, token in rows])

    def join(self, memories: list[Any], lengths: list[int]) -> None:
        self.caches += map(copy.deepcopy, memories)

    def leave(self, row: int) -> None:
        self.caches[row] = self.caches[-1]
        self.caches.pop()

    def _forward(self, memory: Any, tokens: tuple[int, ...]) -> Any:
        row = torch.tensor([tokens], device=self.model.device)
        return self.model(input_ids=row, past_key_values=memory, use_cache=True, logits_to_keep=1)
