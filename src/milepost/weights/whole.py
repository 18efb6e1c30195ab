"""The export of a family that has no table. Its trainer saves Hugging Face's tensors beside each checkpoint's own."""

import shutil
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from milepost.errors import UserError
from milepost.store import MANIFEST, Manifest, hash_file
from milepost.weights.description import with_config
from milepost.weights.output import check_space, claimed, hashes_of
from milepost.weights.plain import PlainTensors
from milepost.weights.shards import Entry, index_of, read_shard

_SHARD_BYTES = 4 << 30


def save_tensors(trained: Iterable[tuple[str, Tensor]], source: Path, folder: Path) -> None:
    """Write the trained tensors, and those of `source` that are not trained as they are."""
    original = PlainTensors(source)
    folder.mkdir(exist_ok=True)
    tensors = chain(trained, ((name, original.read(name)) for name in original.untrained))
    for number, shard in enumerate(_shards(tensors), 1):
        save_file(shard, folder / f"model-{number:05}.safetensors", {"format": "pt"})


def export_saved(checkpoint: Path, saved: Path, description: dict[str, bytes], folder: Path) -> None:
    """Copy what `save_tensors` wrote into `saved`, beside the config and tokenizer."""
    promised = Manifest.read(checkpoint / MANIFEST).outputs
    listed = (checkpoint / name for name in sorted(promised) if name.endswith(".safetensors"))
    if not (files := [file for file in listed if file.parent == saved]):
        raise UserError(
            f"{checkpoint} is of a family that only the trainer can export, and holds no such export. "
            "Train it for one more step."
        )
    for file in (file for file in files if not file.is_file()):
        raise UserError(f"{checkpoint} is not a whole checkpoint: {file} is missing.")
    shards = [read_shard(file) for file in files]
    layout = {shard.path.name: [Entry(t.name, t.dtype, t.shape) for t in shard.tensors] for shard in shards}
    largest = max(chain(*layout.values()), key=lambda entry: entry.nbytes)
    small = index_of(layout) | with_config(description, dtype=largest.dtype.name)
    with claimed(folder, "export", [*layout, *small], [checkpoint]) as output:
        output.remove([*layout, *small])
        check_space(folder, sum(file.stat().st_size for file in files))
        for file in files:
            shutil.copyfile(file, output.partial(file.name))
            if hash_file(output.partial(file.name)) != promised[str(file.relative_to(checkpoint))]:
                raise UserError(f"{file} has changed since it was saved.")
            output.commit(file.name, {})
        manifest = Manifest(
            step="export",
            settings={"dtype": largest.dtype.name},
            inputs={MANIFEST: hash_file(checkpoint / MANIFEST)} | hashes_of(description),
            outputs={file.name: promised[str(file.relative_to(checkpoint))] for file in files},
        )
        output.finish(manifest, small)


def _shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if shard and sum(each.nbytes for each in shard.values()) + tensor.nbytes > _SHARD_BYTES:
            yield shard
            shard = {}
        shard[name] = tensor.to("cpu", copy=True).contiguous()
    yield shard
