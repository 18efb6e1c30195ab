"""Decoding one batch. Each prompt is computed once, and a finished sample leaves the batch at once."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from milepost.rollout.engine import Completion, Request, Sampling
from milepost.rollout.local.attention import new_cache
from milepost.rollout.local.mamba import HybridCache, is_hybrid
from milepost.rollout.local.sampler import draw


@torch.inference_mode()
def decode(model: Any, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
    prompts = {prompt: row for row, prompt in enumerate(dict.fromkeys(r.prompt for r in requests))}
    generators = [torch.Generator(model.device).manual_seed(request.seed) for request in requests]
    limits = [sampling.limit(request.prompt) for request in requests]
    tokens: list[list[int]] = [[] for _ in requests]
    logprobs: list[list[float]] = [[] for _ in requests]
    with _Rows(model, sampling.routes).recording() as rows:
        logits = rows.prefill(list(prompts))
        order = [prompts[request.prompt] for request in requests]
        rows.keep(order)
        logits, active, routes = logits[order], list(range(len(requests))), rows.routes
        while True:
            drawn, chosen = draw(logits, [generators[index] for index in active], sampling)
            going = []
            for row, (index, token, logprob) in enumerate(
                zip(active, drawn.tolist(), chosen.tolist(), strict=True)
            ):
                tokens[index].append(token)
                logprobs[index].append(logprob)
                if token not in sampling.stop_tokens and len(tokens[index]) < limits[index]:
                    going.append(row)
            if not going:
                break
            if len(going) < len(active):
                going = _fill_gaps(going)
                rows.keep(going, copy=False)
                active = [active[row] for row in going]
            logits = rows.feed(drawn[going, None])
    return [
        Completion(
            tokens=tokens[index],
            logprobs=np.array(logprobs[index], dtype=np.float32),
            cut=tokens[index][-1] not in sampling.stop_tokens,
            routes=np.concatenate(routes[index]) if sampling.routes else None,
        )
        for index in range(len(requests))
    ]


def _fill_gaps(rows: list[int]) -> list[int]:
    """The same rows, with the last ones in the places of those that left. The others need not move."""
    last, staying = list(rows), set(rows)
    return [place if place in staying else last.pop() for place in range(len(rows))]


class _Rows:
    """The sequences in the batch: their cache, which of its columns are real, and the experts they used."""

    def __init__(self, model: Any, with_routes: bool) -> None:
        self.model, self.with_routes = model, with_routes
        self.cache = HybridCache() if is_hybrid(model) else new_cache(model)
        self.real = torch.ones(1, 0, dtype=torch.bool, device=model.device)
        self.routes: list[list[np.ndarray]] = [[]]
        self.chosen: dict[int, Tensor] = {}

    @contextmanager
    def recording(self) -> Iterator["_Rows"]:
        with ExitStack() as hooks:
            for name, module in self.model.named_modules():
                if self.with_routes and (found := re.fullmatch(r".*layers\.(\d+)\.\w+\.experts", name)):
                    hooks.enter_context(module.register_forward_pre_hook(partial(self._note, int(found[1]))))
            yield self

    def _note(self, layer: int, experts: Any, arguments: tuple[Tensor, ...]) -> None:
        _, self.chosen[layer], _ = arguments  # Hidden states, experts and their weights.

    def prefill(self, prompts: list[tuple[int, ...]]) -> Tensor:
        """What all prompts begin with, such as the system message, is computed once for all."""
        columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
        common = sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))
        # Padding then falls between that part and the rest, where a sliding window would count it.
        if len(prompts) == 1 or any(self.cache.is_sliding):
            common = 0
        if common:
            self.feed(torch.tensor([prompts[0][:common]]))
        self.keep([0] * len(prompts))
        width = max(map(len, prompts)) - common
        padded = torch.tensor([(-1,) * (width - len(p) + common) + p[common:] for p in prompts])
        return self.feed(padded)

    def feed(self, tokens: Tensor) -> Tensor:
        """From [rows, new] tokens, with -1 as padding on the left, to each row's next logits."""
        tokens = tokens.to(self.model.device)
        real = tokens >= 0
        positions = self.real.sum(1, keepdim=True) + real.cumsum(1) - 1
        self.real = torch.cat((self.real, real), 1)
        logits = self.model(
            input_ids=tokens.clamp(min=0),
            attention_mask=self.real,
            position_ids=positions.clamp(min=0),
            past_key_values=self.cache,
            use_cache=True,
            logits_to_keep=1,
        ).logits[:, -1]
        if self.with_routes:
            # As from SGLang, a layer that has no experts has zeros.
            none = torch.zeros_like(next(iter(self.chosen.values())))
            layers = [self.chosen.get(layer, none) for layer in range(self.model.config.num_hidden_layers)]
            chosen = torch.stack(layers, 1).unflatten(0, tokens.shape).to("cpu", torch.int16).numpy()
            for routes, experts, kept in zip(self.routes, chosen, real.cpu().numpy(), strict=True):
                routes.append(experts[kept])
            self.chosen.clear()
        return logits

    def keep(self, rows: list[int], copy: bool = True) -> None:
        """Go on with these rows. With `copy` a row may be named more than once."""
        index = torch.tensor(rows, device=self.model.device)
        self.cache.batch_select_indices(index)
        self.real = self.real[index]
        self.routes = [list(self.routes[row]) if copy else self.routes[row] for row in rows]
