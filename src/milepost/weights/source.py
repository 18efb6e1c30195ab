"""A Hugging Face folder in which every tensor is accounted for, before any of their data is read."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from milepost.errors import UserError
from milepost.models import CONFIG, Architecture, Role, read_config
from milepost.store import MANIFEST, Manifest
from milepost.weights.blocks import BLOCK, scale_shape
from milepost.weights.description import read_description
from milepost.weights.shards import BF16, FLOATS, FP8, SCALE, DType, Shard, Stored, read_shards, some

_COMPUTED = ".rotary_emb.inv_freq"  # Old checkpoints store this buffer, which no loader reads.


@dataclass(frozen=True)
class Source:
    folder: Path
    architecture: Architecture
    description: dict[str, bytes]
    shards: list[Shard]
    weights: dict[str, Stored]
    """Exactly the architecture's tensors."""
    scales: dict[str, Stored]
    """Those of each FP8 weight, by the weight's name."""
    twins: dict[str, Stored]
    """For a stored head that is tied, the embedding that it must equal."""
    dtype: DType
    """What FP8 weights are dequantised to."""
    promised: dict[str, str]
    """The SHA-256 of each file, if the folder's manifest gives it."""
    untrained: dict[str, Stored] = field(default_factory=dict)
    """The tensors outside the text model, with any scales."""

    @classmethod
    def open(cls, folder: Path) -> Self:
        config = read_config(folder)
        architecture = Architecture.from_config(config, str(folder / CONFIG))
        check_quantization(config, folder)
        shards = read_shards(folder)
        specs = architecture.tensors()
        embedding = next(name for name, spec in specs.items() if spec.role is Role.EMBEDDING)
        stored = _by_name(shards)
        aliases = architecture.aliases() | ({architecture.head: embedding} if architecture.tied else {})
        if renames := {alias: name for alias, name in aliases.items() if name not in stored}:
            shards = [_renamed(shard, renames) for shard in shards]
            stored = _by_name(shards)

        weights = {name: stored.pop(name) for name in specs if name in stored}
        untrained = {name: stored.pop(name) for name in list(stored) if architecture.is_untrained(name)}
        fp8 = [name for name, weight in weights.items() if weight.quantized]
        scales = {name: stored.pop(name + SCALE) for name in fp8 if name + SCALE in stored}
        head = stored.pop(architecture.head, None)
        check_accounts(
            folder,
            missing=[*(specs.keys() - weights.keys()), *(name + SCALE for name in fp8 if name not in scales)],
            leftover=[name for name in stored if not name.endswith(_COMPUTED)],
        )
        for name, weight in weights.items():
            _check(weight, specs[name].shape, fp8=len(weight.shape) == 2 and name != embedding)
        for name, scale in scales.items():
            check_scale(scale, weights[name])
        if head:
            _check(head, specs[embedding].shape)
        return cls(
            folder,
            architecture,
            read_description(folder),
            shards,
            weights,
            scales,
            untrained=untrained,
            twins={architecture.head: weights[embedding]} if head else {},
            dtype=FLOATS.get(str(config.get("dtype") or config.get("torch_dtype")), BF16),
            promised=Manifest.read(folder / MANIFEST).outputs if _has_manifest(folder) else {},
        )

    def weights_in(self, shard: Shard) -> list[Stored]:
        return [tensor for tensor in shard.tensors if tensor.name in self.weights]

    def dtype_of(self, weight: Stored) -> DType:
        """Return a tensor's type once it is dequantised."""
        return self.dtype if weight.quantized else weight.dtype

    def files_for(self, shard: Shard) -> set[Path]:
        """Return the files that are read to work on `shard`."""
        others = (self.scales.get(tensor.name) or self.twins.get(tensor.name) for tensor in shard.tensors)
        return {shard.path, *(other.path for other in others if other)}

    def settings(self) -> list[str]:
        """What, besides those files, decides the result."""
        return [repr(self.architecture), self.dtype.name]

    def dropped(self) -> list[str]:
        """Return the stored tensors that say nothing new."""
        names = (tensor.name for shard in self.shards for tensor in shard.tensors)
        kept = self.weights | self.untrained
        return [name for name in names if name not in kept and not name.endswith(SCALE)]


def check_accounts(folder: Path, missing: list[str], leftover: list[str]) -> None:
    faults = [f"lacks {some(missing)}"] if missing else []
    faults += [f"holds {some(leftover)}, which the model has no place for"] if leftover else []
    if faults:
        raise UserError(f"{folder} disagrees with the model's {CONFIG}: it {', and it '.join(faults)}.")


def _has_manifest(folder: Path) -> bool:
    """Other programs write files of that name too."""
    return (folder / MANIFEST).is_file() and b'"milepost"' in (folder / MANIFEST).read_bytes()


def _by_name(shards: list[Shard]) -> dict[str, Stored]:
    stored: dict[str, Stored] = {}
    for shard in shards:
        for tensor in shard.tensors:
            if stored.setdefault(tensor.name, tensor) is not tensor:
                raise UserError(
                    f"{shard.path.parent} holds {tensor.name} twice: alone, and in a fused tensor."
                )
    return stored


def _renamed(shard: Shard, names: dict[str, str]) -> Shard:
    return replace(
        shard, tensors=[replace(t, name=names[t.name]) if t.name in names else t for t in shard.tensors]
    )


def check_quantization(config: dict[str, Any], folder: Path) -> None:
    match config.get("quantization_config"):
        case None:
            pass
        case {"quant_method": "fp8", "weight_block_size": block} if block == [BLOCK, BLOCK]:
            pass
        case {"quant_method": "mxfp4"} if config.get("model_type") == "gpt_oss":
            pass
        case other:
            raise UserError(
                f"{folder / CONFIG} has the quantization_config {str(other)[:200]}. Milepost reads only "
                f"quant_method fp8 in blocks of {BLOCK} × {BLOCK}, and mxfp4. Start from the unquantised model."
            )


def is_mxfp4(config: dict[str, Any]) -> bool:
    quantization = config.get("quantization_config")
    return isinstance(quantization, dict) and quantization.get("quant_method") == "mxfp4"


def check_scale(scale: Stored, weight: Stored) -> None:
    if not weight.packed:
        _check(scale, scale_shape(weight.shape))
    elif (scale.dtype, (*scale.shape, 16)) != (weight.dtype, weight.shape):
        raise UserError(
            f"{scale.path}: {weight.name} does not have a byte of scale for each block of 32 values."
        )


def _check(tensor: Stored, shape: tuple[int, ...], fp8: bool = False) -> None:
    if tensor.plain_shape != shape:
        raise UserError(
            f"{tensor.path}: {tensor.name} has the shape {list(tensor.plain_shape)}, "
            f"but {CONFIG} gives {list(shape)}."
        )
    if tensor.dtype.name not in FLOATS and not (tensor.packed or (fp8 and tensor.dtype == FP8)):
        raise UserError(f"{tensor.path}: {tensor.name} is {tensor.dtype.name}, not {' or '.join(FLOATS)}.")
