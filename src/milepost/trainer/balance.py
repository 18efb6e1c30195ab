"""Megatron's own losses on a mixture's routers, at the scale that their coefficients mean.

Megatron multiplies each by its tokens, and expects the gradients to be divided by the update's. Milepost's losses
do their own dividing, so these are divided here. Padding counts for nothing.
"""

from typing import Any

import torch
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor


class RouterLosses:
    def __init__(self, config: Any, chunks: list[Any]) -> None:
        self.config, self.tokens = config, 1
        """Those of the whole update."""
        coefficients = torch.tensor(config.moe_aux_loss_coeff or 0.0)
        self.on = bool(config.num_moe_experts and (coefficients.any() or config.moe_z_loss_coeff))
        if self.on and config.calculate_per_token_loss:
            config.moe_grad_scale_func = self._scale
        for router in (
            m for chunk in chunks for m in chunk.modules() if self.on and isinstance(m, TopKRouter)
        ):
            _count_real_tokens(router)

    def _scale(self) -> Tensor:
        scale = torch.full([1], 1 / max(1, self.tokens), device=torch.cuda.current_device())
        return self.config.grad_scale_func(scale) if self.config.grad_scale_func else scale


def _count_real_tokens(router: Any) -> None:
    attach, count_for_bias = router.attach_and_log_load_balancing_loss, router._apply_expert_bias

    def attach_once(activation: Tensor, *loss: Any, valid_token_count: Any, **options: Any) -> Tensor:
        """Attach the loss with one rank's count of tokens. Under a padding mask Megatron has summed that over all."""
        if not valid_token_count:  # A row of padding alone has a loss of 0 / 0.
            return activation
        share = valid_token_count / router.tp_cp_group.size()
        return attach(activation, *loss, valid_token_count=share, **options)

    router.attach_and_log_load_balancing_loss = attach_once
    # Its mask lacks an axis.
    router._apply_expert_bias = lambda routes, padding_mask: count_for_bias(routes, padding_mask[:, None])
