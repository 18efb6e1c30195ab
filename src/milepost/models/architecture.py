"""A model's sizes and tensors. A subclass for each kind of network says what these are."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any, ClassVar

from milepost.errors import UserError
from milepost.models.bridged import BRIDGED
from milepost.models.config import CONFIG, read_config
from milepost.models.tensors import Parameter, Role, TensorSpec

MAX_LAYERS = 1024
MAX_EXPERTS_IN_ALL = 100_000

type Reader = Callable[[dict[str, Any]], Architecture]
FAMILIES: dict[str, Reader] = {}
"""By `model_type`. The package's `__init__` lists them."""


@dataclass(frozen=True, kw_only=True)
class Architecture(ABC):
    served: ClassVar[bool] = True
    """Whether engines can sample from it."""
    head: ClassVar[str] = "lm_head.weight"
    """What a folder calls the output layer, which it may hold even if that is tied."""

    family: str
    """The `model_type` of `config.json`."""
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    vocab: int
    tied: bool
    context: int
    experts: int = 0
    expert_ffn: int = 0
    top_k: int = 0

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise UserError(f"{self.heads} attention heads do not split over {self.kv_heads} KV heads.")
        if self.top_k > self.experts:
            raise UserError(f"num_experts_per_tok is {self.top_k}, but there are {self.experts} experts.")
        if self.layers > MAX_LAYERS or self.layers * self.experts > MAX_EXPERTS_IN_ALL:
            raise UserError(
                f"{self.layers:,} layers of {self.experts:,} experts are past the limit of "
                f"{MAX_LAYERS:,} layers and {MAX_EXPERTS_IN_ALL:,} experts in all."
            )

    @staticmethod
    def from_config(config: dict[str, Any], origin: str = CONFIG) -> "Architecture":
        if not is_known(config):
            raise UserError(
                f"{origin}: model_type is {config.get('model_type')!r}, and Milepost converts "
                f"{', '.join(FAMILIES)}. With `model.load: bridge` it also trains {', '.join(BRIDGED)}."
            )
        try:
            return FAMILIES[config["model_type"]](config)
        except UserError as error:
            raise UserError(f"{origin}: {error}") from None

    @staticmethod
    def read(folder: Path) -> "Architecture":
        return Architecture.from_config(read_config(folder), str(folder / CONFIG))

    @abstractmethod
    def megatron_parameters(self) -> Iterator[Parameter]:
        """Every tensor of the model, under the keys of Megatron's Transformer Engine layers."""

    @abstractmethod
    def megatron_extra_states(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """The key and the stack of each `_extra_state`, which holds nothing but must be in a checkpoint."""

    def essentials(self, config: dict[str, Any]) -> dict[str, Any]:
        """What of its config a recipe must carry to describe this model."""
        return dict(config)

    def completed(self, config: dict[str, Any]) -> dict[str, Any]:
        """Its config, with whatever else other libraries need in order to build the model."""
        return dict(config)

    def tensor_splits(self) -> dict[str, int]:
        """What tensor parallelism must divide, by the name that a message gives it."""
        widths = {"KV heads": self.kv_heads, "attention heads": self.heads}
        return widths | ({} if self.experts else {"MLP columns": self.ffn})

    def context_splits(self) -> dict[str, int]:
        """What TP × CP must divide: a recurrence needs whole sequences, so its ranks share out channels."""
        return {}

    def activations(self, layer: int) -> int:
        """Roughly how many values a token leaves in this layer for the backward pass."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        mlp = self.top_k * (3 * self.expert_ffn + 2 * self.hidden) if self.experts else 3 * self.ffn
        return 4 * self.hidden + attention + mlp

    def backward_scratch(self, layer: int) -> int:
        """Roughly how many further values a token needs while this layer's gradient is computed."""
        return self.activations(layer)

    @property
    def attention_layers(self) -> int:
        return self.layers

    @property
    def recurrent_state(self) -> int:
        """The values that an engine keeps for a sequence of any length, besides keys and values."""
        return 0

    def aliases(self) -> dict[str, str]:
        """Other names that folders have for some of the tensors."""
        return {}

    def recurrence_flops(self, length: int) -> float:
        """A token's forward FLOPs in scans and convolutions."""
        return 0

    def flops_per_token(self, length: int) -> float:
        """Forward and backward, in sequences of `length`. Neither masked nor recomputed work counts."""
        shares = {Role.EXPERT: self.top_k / (self.experts or 1)}
        shares |= dict.fromkeys((Role.ATTENTION, Role.MLP, Role.MIXER, Role.ROUTER), 1)
        weights = sum(shares.get(spec.role, 0) * prod(spec.shape) for spec in self._tensors.values())
        # Scores and their weighted sum, each over half of the sequence on average.
        attention = self.attention_layers * 2 * self.heads * self.head_dim * length
        return 3 * (2 * (weights + self.vocab * self.hidden) + attention + self.recurrence_flops(length))

    def tensors(self) -> dict[str, TensorSpec]:
        """The tensors of a Hugging Face folder, with a name for each expert."""
        return dict(self._tensors)

    @cached_property
    def parameters(self) -> int:
        return sum(prod(spec.shape) for spec in self._tensors.values())

    @cached_property
    def _tensors(self) -> dict[str, TensorSpec]:
        return {name: spec for each in self.megatron_parameters() for name, spec in each.parts.items()}


def is_known(config: dict[str, Any]) -> bool:
    return str(config.get("model_type")) in FAMILIES
