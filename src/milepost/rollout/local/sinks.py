"""Attention in which each head may give part of its weight to nothing."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention


def attend_with_sinks(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, sinks: Tensor | None, **options: Any
) -> Tensor:
    """Attend to the keys and, with `sinks`, to one more, whose logit is the sink and whose value is zero.

    `sinks` broadcasts to [batch, heads, queries, 1]. Without a `mask`, the queries belong to the last keys.
    """
    if sinks is None:
        return scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, **options)
    *rows, queries, _ = query.shape
    if mask is None:
        mask = torch.ones(queries, key.shape[2], dtype=torch.bool, device=key.device).tril_(
            key.shape[2] - queries
        )
    bias = torch.where(mask, 0, -torch.inf).to(query.dtype).expand(*rows, queries, -1)
    bias = torch.cat((bias, sinks.to(query.dtype).expand(*rows, queries, 1)), -1)
    return scaled_dot_product_attention(
        query, pad(key, (0, 0, 0, 1)), pad(value, (0, 0, 0, 1)), bias, **options
    )
