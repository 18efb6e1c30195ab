"""A model's sizes and tensors. A subclass for each kind of network says what these are."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from importlib.util import find_spec
from math import prod
from pathlib import Path
from pkgutil import iter_modules
from typing import Any, ClassVar, Self

from milepost.errors import UserError
from milepost.models.config import CONFIG, read_config, text_model
from milepost.models.tensors import Parameter, Role, TensorSpec

MAX_LAYERS = 1024
MAX_EXPERTS_IN_ALL = 100_000


@dataclass(frozen=True, kw_only=True)
class Architecture(ABC):
    bridge: ClassVar[str | None] = None
    """The module in `megatron.bridge.models` from which the trainer's settings are derived."""
    converted_by_bridge: ClassVar[bool] = False
    """Whether Bridge, and not the table, moves weights into and out of the live model."""
    recurrent: ClassVar[bool] = False
    """Whether some layer reads a sequence as one run, so that sequences cannot share a context."""
    unsplit: ClassVar[Mapping[str, str]] = {}
    """The keys of `parallel` that must be 1, each with the reason."""
    adaptable: ClassVar[tuple[str, ...]] = ("attention", "mlp")
    """What `lora.targets` may name."""
    stretchable: ClassVar[bool] = True
    """Whether a recipe may set its rope scaling."""
    served: ClassVar[bool] = True
    """Whether engines can sample from it."""
    engines: ClassVar[tuple[str, ...]] = ("local", "sglang", "vllm")
    """Those that take its weight updates."""
    sglang_on_cpu: ClassVar[bool] = True
    quantizable: ClassVar[bool] = True
    """Whether engines read it in block FP8."""
    inseparable: ClassVar[tuple[str, ...]] = ()
    """The endings of tensors that an engine must get together with the one before them."""
    exact: ClassVar[Mapping[str, Any] | None] = {}
    """The settings under which transformers computes it exactly, or None if transformers lacks it."""
    has_untrained: ClassVar[bool] = False
    """Whether `is_untrained` holds for any name."""
    stacks_experts: ClassVar[bool] = False
    """Whether its published files hold a layer's experts in one tensor."""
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
    shared_ffn: int = 0
    """The width of the expert that every token goes through."""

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
                f"{origin}: model_type is {config.get('model_type')!r}, and Milepost has {', '.join(families())}."
            )
        try:
            return families()[config["model_type"]].of(text_model(config))
        except UserError as error:
            raise UserError(f"{origin}: {error}") from None

    @staticmethod
    def read(folder: Path) -> "Architecture":
        return Architecture.from_config(read_config(folder), str(folder / CONFIG))

    @classmethod
    @abstractmethod
    def of(cls, config: dict[str, Any]) -> Self:
        """Read the sizes in a config of this family."""

    @classmethod
    @abstractmethod
    def check(cls, config: dict[str, Any]) -> None:
        """Refuse, by its key, whatever the trainer would compute differently from transformers."""

    @classmethod
    @abstractmethod
    def known_keys(cls, config: dict[str, Any]) -> set[str]:
        """Return the keys that the family honours or refuses, besides those of every family."""

    @classmethod
    def loaded_as(cls, model_type: str) -> str:
        """Return the `model_type` of transformers' class for the text model."""
        return model_type

    @classmethod
    def part(cls, name: str) -> Any:
        """Import a module of the family's folder. Return None if it has no such module."""
        module = f"{cls.__module__}.{name}"
        return import_module(module) if find_spec(module) else None

    @abstractmethod
    def shrunken(self, config: dict[str, Any], layers: int, narrow: bool) -> dict[str, Any]:
        """Return the config of a small model like this one, as `shrink_sizes` describes it."""

    @abstractmethod
    def megatron_parameters(self) -> Iterator[Parameter]:
        """Yield every tensor of the model, under the keys of Megatron's Transformer Engine layers."""

    @abstractmethod
    def megatron_extra_states(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Yield the key and the stack of each `_extra_state`, which is empty but must be in a checkpoint."""

    def essentials(self, config: dict[str, Any]) -> dict[str, Any]:
        """Return what of its config a recipe must carry to describe this model."""
        return dict(config)

    def completed(self, config: dict[str, Any]) -> dict[str, Any]:
        """Return its config, with whatever else other libraries need in order to build the model."""
        return dict(config)

    def tensor_splits(self) -> dict[str, int]:
        """Return what tensor parallelism must divide, by the name that a message gives it."""
        widths = {"KV heads": self.kv_heads, "attention heads": self.heads}
        return widths | ({} if self.experts else {"MLP columns": self.ffn})

    def context_splits(self, ranks: int = 1) -> dict[str, int]:
        """Return what `ranks`, TP × CP, must divide. A recurrence's ranks share out channels, and not tokens."""
        return {}

    def is_untrained(self, name: str) -> bool:
        """Say whether a folder's tensor lies outside the text model, and is carried along unchanged."""
        return False

    def cached_values(self, ranks: int) -> int:
        """Count the values that a token adds to the cache of each of an engine's attention ranks."""
        return 2 * self.attention_layers * max(1, self.kv_heads // ranks) * self.head_dim

    def activations(self, layer: int) -> int:
        """Estimate how many values a token leaves in this layer for the backward pass."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        mlp = self.top_k * (3 * self.expert_ffn + 2 * self.hidden) if self.experts else 3 * self.ffn
        return 4 * self.hidden + attention + mlp

    def backward_scratch(self, layer: int) -> int:
        """Estimate how many further values a token needs while this layer's gradient is computed."""
        return self.activations(layer)

    @property
    def attention_layers(self) -> int:
        return self.layers

    @property
    def attention_width(self) -> int:
        """The mean width of a token's queries and of their results."""
        return self.heads * self.head_dim

    @property
    def dense_layers(self) -> int:
        """How many of a mixture's layers have a plain MLP."""
        return 0

    @property
    def recurrent_state(self) -> int:
        """The values that an engine keeps for a sequence of any length, besides keys and values."""
        return 0

    def aliases(self) -> dict[str, str]:
        """Other names that folders have for some of the tensors."""
        return {}

    def recurrence_flops(self, length: int) -> float:
        """Count a token's forward FLOPs in scans and convolutions."""
        return 0

    def flops_per_token(self, length: int) -> float:
        """Count both passes' FLOPs, in sequences of `length`. Neither masked nor recomputed work counts."""
        shares = {Role.EXPERT: self.top_k / (self.experts or 1)}
        shares |= dict.fromkeys((Role.ATTENTION, Role.MLP, Role.MIXER, Role.ROUTER), 1)
        weights = sum(shares.get(spec.role, 0) * prod(spec.shape) for spec in self._tensors.values())
        # Scores and their weighted sum, each over half of the sequence on average.
        attention = self.attention_layers * 2 * self.attention_width * length
        return 3 * (2 * (weights + self.vocab * self.hidden) + attention + self.recurrence_flops(length))

    def tensors(self) -> dict[str, TensorSpec]:
        """Return the tensors of a Hugging Face folder, with a name for each expert."""
        return dict(self._tensors)

    def has_tensor(self, name: str) -> bool:
        return name in self._tensors

    @cached_property
    def parameters(self) -> int:
        return sum(prod(spec.shape) for spec in self._tensors.values())

    @cached_property
    def _tensors(self) -> dict[str, TensorSpec]:
        return {name: spec for each in self.megatron_parameters() for name, spec in each.parts.items()}


@cache
def families() -> dict[str, type[Architecture]]:
    """Return the class of each `model_type`, from the folders of `milepost.families`."""
    package = import_module("milepost.families")
    folders = (import_module(f"{package.__name__}.{each.name}") for each in iter_modules(package.__path__))
    return {name: family for folder in folders for name, family in folder.FAMILIES.items()}


def family_of(config: dict[str, Any]) -> type[Architecture] | None:
    return families().get(str(config.get("model_type")))


def is_known(config: dict[str, Any]) -> bool:
    return family_of(config) is not None
