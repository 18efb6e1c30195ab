"""Log-probabilities and entropies from hidden states, without ever holding all the logits."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_WORDS = 8192
"""Rows of the output layer whose gradient is computed at one time."""


def score_tokens(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    vocab: int,
    temperature: float,
    chunk: int,
    group: dist.ProcessGroup,
    main_grad: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the log-probability of each target and the entropy at each position, both [N] and fp32.

    `hidden` is [N, H]. `weight` is this rank's rows of the output layer, which is split over `group`
    and may be padded past `vocab`. The gradient of `hidden` is this rank's term of a sum over `group`.
    With `main_grad`, the gradient of `weight` is added to that in place, and autograd gets none.
    """
    return _Score.apply(hidden, weight, targets, vocab, temperature, chunk, group, main_grad)


class _Score(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        vocab: int,
        temperature: float,
        chunk: int,
        group: dist.ProcessGroup,
        main_grad: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        first = group.rank() * len(weight)
        real = weight[: max(0, vocab - first)]
        local = targets - first
        mine = (local >= 0) & (local < len(real))
        # Over this rank's words: log Σ exp(logit), the mean logit under softmax, and the target's logit.
        normaliser, mean, chosen = torch.zeros(3, len(hidden), device=hidden.device)
        ctx.logits = None
        for rows in _chunks(len(hidden) if len(real) else 0, chunk):
            logits = _logits(hidden[rows], real, temperature)
            peak = logits.amax(-1, keepdim=True)
            weights = (logits - peak).exp_()
            total = weights.sum(-1)
            normaliser[rows] = total.log() + peak[:, 0]
            mean[rows] = weights.mul_(logits).sum(-1) / total
            chosen[rows] = logits.gather(1, local[rows, None].clamp(0, len(real) - 1))[:, 0] * mine[rows]
            if len(hidden) <= chunk:
                ctx.logits = logits
        if group.size() > 1:
            parts = [torch.empty(3, len(hidden), device=hidden.device) for _ in range(group.size())]
            dist.all_gather(
                parts, torch.stack((normaliser if len(real) else normaliser - torch.inf, mean, chosen)), group
            )
            normalisers, means, chosens = torch.stack(parts, 1)
            normaliser, chosen = normalisers.logsumexp(0), chosens.sum(0)
            mean = (normalisers.softmax(0) * means).sum(0)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight, local, mine, normaliser, mean)
        ctx.real, ctx.temperature, ctx.chunk, ctx.main_grad = len(real), temperature, chunk, main_grad
        return chosen - normaliser, normaliser - mean

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, local, mine, normaliser, mean = ctx.saved_tensors
        of_logprob, of_entropy = gradients
        if of_logprob is None:
            of_logprob = torch.zeros_like(mean)
        real = weight[: ctx.real]
        of_hidden = torch.zeros_like(hidden)
        trained = ctx.needs_input_grad[1]
        returned = trained and ctx.main_grad is None
        of_weight = torch.zeros_like(weight, dtype=torch.float32) if returned else ctx.main_grad
        for rows in _chunks(len(hidden) if ctx.real else 0, ctx.chunk):
            logits = _logits(hidden[rows], real, ctx.temperature) if ctx.logits is None else ctx.logits
            # d logprob = onehot − p, and d entropy = −p × (logit − mean logit).
            factor = of_logprob[rows, None]
            if of_entropy is not None:
                factor = factor + of_entropy[rows, None] * (logits - mean[rows, None])
            of_logits = logits.sub_(normaliser[rows, None]).exp_().mul_(-factor / ctx.temperature)
            at_target = (of_logprob[rows] * mine[rows] / ctx.temperature)[:, None]
            of_logits = of_logits.scatter_add_(1, local[rows, None].clamp(0, ctx.real - 1), at_target)
            of_logits = of_logits.to(hidden.dtype)
            of_hidden[rows] = of_logits @ real
            for words in _chunks(ctx.real if trained else 0, _WORDS):
                of_weight[: ctx.real][words].add_(of_logits[:, words].T @ hidden[rows])
        ctx.logits = None
        return of_hidden, of_weight.to(weight.dtype) if returned else None, *[None] * 6


def _logits(hidden: Tensor, weight: Tensor, temperature: float) -> Tensor:
    logits = (hidden @ weight.T).float()
    return logits if temperature == 1 else logits.div_(temperature)


def _chunks(length: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, length, size)]
