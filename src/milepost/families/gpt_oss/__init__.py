"""gpt-oss: attention with sinks and, in every other layer, a window; then a mixture. Every projection has a bias."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

from milepost.errors import UserError
from milepost.models import parts
from milepost.models.tensors import Parameter, Role
from milepost.models.transformer import Transformer, read_experts, read_sizes


class GptOss(Transformer):
    bridge = "gpt_oss.gpt_oss_bridge"
    quantizable = sglang_on_cpu = False
    engines = ("local", "sglang")
    unsplit: ClassVar[Mapping[str, str]] = {"etp": "Megatron does not split the biased experts"}
    keys = (
        "attention_bias",
        "num_local_experts",
        "num_experts_per_tok",
        "experts_per_token",
        "initial_context_length",
    )
    # transformers has this limit whatever the config says.
    fixed: ClassVar[Mapping[str, Any]] = {
        "swiglu_limit": 7,
        "attention_bias": True,
        "tie_word_embeddings": False,
    }

    @classmethod
    def of(cls, config: dict[str, Any]) -> Self:
        experts = read_experts(config, "num_local_experts", "intermediate_size")
        return cls(**read_sizes(config, head_dim=64), **experts, qkv_bias=True, output_bias=True)

    @classmethod
    def check(cls, config: dict[str, Any]) -> None:
        super().check(config)
        stated = config | {"rope_scaling": config.get("rope_scaling") or config.get("rope_parameters")}
        for key in (key for key in ("rope_scaling", "layer_types", "sliding_window") if not stated.get(key)):
            raise UserError(f"{key} is missing, and transformers would assume a value for it. State it.")

    def completed(self, config: dict[str, Any]) -> dict[str, Any]:
        return {"swiglu_limit": 7.0, "attention_bias": True} | super().completed(config)

    def shrunken(self, config: dict[str, Any], layers: int, narrow: bool) -> dict[str, Any]:
        kinds = ["full_attention" if layer % 2 else "sliding_attention" for layer in range(layers)]
        sizes = super().shrunken(config, layers, narrow) | {"layer_types": kinds}
        return sizes | ({"experts_per_token": 2} if "experts_per_token" in sizes else {})

    def mixer(self, layer: int) -> Iterator[Parameter]:
        yield from super().mixer(layer)
        yield parts.tensor(
            "self_attention.core_attention.softmax_offset", "self_attn.sinks", Role.BIAS, self.heads
        )

    def mixture(self) -> Iterator[Parameter]:
        """Yield the router and the experts. Each of the experts' tensors holds all of them."""
        yield parts.tensor("mlp.router.weight", "mlp.router.weight", Role.ROUTER, self.experts, self.hidden)
        yield parts.tensor("mlp.router.bias", "mlp.router.bias", Role.ROUTER, self.experts)
        shapes = {"gate_up": (self.hidden, 2 * self.expert_ffn), "down": (self.expert_ffn, self.hidden)}
        for number, (module, shape) in enumerate(shapes.items(), 1):
            key, name = f"mlp.experts.experts.linear_fc{number}", f"mlp.experts.{module}_proj"
            weight = parts.tensor(f"{key}.weight", name, Role.EXPERT, self.experts, *shape)
            bias = parts.tensor(f"{key}.bias", f"{name}_bias", Role.EXPERT, self.experts, shape[1])
            yield replace(weight, transposed=True, alternating=number == 1)
            yield replace(bias, alternating=number == 1)

    def megatron_extra_states(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        for key, stack in super().megatron_extra_states():
            yield key, (self.experts,) if ".experts." in key else stack


FAMILIES = {"gpt_oss": GptOss}
