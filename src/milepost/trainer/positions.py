"""Rotary scaling and sliding windows, as transformers computes them.

Bridge passes on only some of their settings, and Transformer Engine's fused rotation of packed rows silently drops
YaRN's attention factor. So Megatron builds a plain rotary embedding, which then gets transformers' frequencies.
"""

from typing import Any

from megatron.core.models.common.embeddings import RotaryEmbedding
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from milepost.models.positions import UNSCALED, read_rope, sliding_window


class Positions:
    def __init__(self, config: dict[str, Any], hf_config: Any) -> None:
        """Take the scaling out of `hf_config`, from which Bridge then describes the model."""
        self.window, self.rope = sliding_window(config), read_rope(config)
        self.frequencies, self.factor = None, 1.0
        if (kind := self.rope["rope_type"]) != "default":
            self.frequencies, self.factor = ROPE_INIT_FUNCTIONS[kind](hf_config)
            plain = {key: value for key, value in hf_config.rope_parameters.items() if key in UNSCALED}
            hf_config.rope_parameters = plain | {"rope_type": "default"}

    def configure(self, provider: Any) -> None:
        provider.window_size = None
        if self.window:
            # Transformer Engine's ring of keys knows no window.
            provider.window_size, provider.cp_comm_type = (self.window[0] - 1, 0), "a2a"
            provider.window_attn_skip_freq = list(map(int, self.window[1]))
        if provider.multi_latent_attention:  # It scales its own scores by these two.
            provider.rope_type, provider.mscale_all_dim = "rope", self.rope.get("mscale_all_dim", 0)
            provider.rotary_scaling_factor = self.rope.get("factor", 1)
        elif self.factor != 1:  # It multiplies both queries and keys.
            size = provider.kv_channels or provider.hidden_size // provider.num_attention_heads
            provider.softmax_scale = self.factor**2 * size**-0.5

    def apply(self, chunks: list[Any]) -> None:
        for module in (module for chunk in chunks for module in chunk.modules()):
            if self.frequencies is not None and isinstance(module, RotaryEmbedding):
                module.inv_freq.copy_(self.frequencies)
