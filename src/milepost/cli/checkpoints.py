"""The commands download, quantize, convert and export."""

import json
from pathlib import Path
from typing import Annotated

import typer

commands = typer.Typer()

Model = Annotated[Path, typer.Argument(metavar="HF_DIR", help="A Hugging Face folder of safetensors.")]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The folder to write, or to go on writing.")]


@commands.command()
def download(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A hub id, or a local folder.")],
    folder: Folder,
    revision: Annotated[str, typer.Option(help="The branch, tag or commit of a hub model.")] = "main",
    expect: Annotated[str | None, typer.Option(hidden=True)] = None,
    rope: Annotated[str, typer.Option(hidden=True)] = "null",
) -> None:
    """Fetch a model into the hub's cache, and link its files from DIR."""
    from milepost.weights.download import download

    download(source, folder, revision, expect, json.loads(rope))


@commands.command()
def quantize(hf_dir: Model, folder: Folder) -> None:
    """Write a copy of a model in block FP8."""
    from milepost.weights.quantize import quantize

    quantize(hf_dir, folder)


@commands.command()
def convert(hf_dir: Model, folder: Folder) -> None:
    """Write a model as a Megatron torch_dist checkpoint, which loads at any parallel layout."""
    from milepost.weights.convert import convert

    convert(hf_dir, folder)


@commands.command()
def export(
    checkpoint: Annotated[
        Path,
        typer.Argument(metavar="CHECKPOINT", help="A torch_dist checkpoint, from convert or from training."),
    ],
    folder: Folder,
    hf_dir: Annotated[
        Path | None,
        typer.Option(
            "--hf", metavar="HF_DIR", help="The config and tokenizer, if CHECKPOINT has no hf/ folder."
        ),
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(help="bfloat16, float16 or float32. By default, as in the checkpoint.")
    ] = None,
) -> None:
    """Write a Megatron checkpoint as a Hugging Face model."""
    from milepost.weights.export import export

    export(checkpoint, folder, hf_dir, dtype)
