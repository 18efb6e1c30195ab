"""Data sets on the hub. Only the files of the split that is used are downloaded."""

from pathlib import Path

from huggingface_hub import HfApi, hf_hub_download

from milepost.data.splits import CARD, choose_files
from milepost.recipe import Data
from milepost.store.hub import explained


def fetch(data: Data, usual_split: str) -> list[Path]:
    """Download the files of the split into the hub's cache, and return them."""

    def download(name: str) -> Path:
        return Path(hf_hub_download(data.source, name, repo_type="dataset", revision=data.revision))

    with explained(data.source, "dataset"):
        info = HfApi().dataset_info(data.source, revision=data.revision)
        names = [file.rfilename for file in info.siblings or []]
        card = download(CARD) if CARD in names else None
        return [download(name) for name in choose_files(names, card, data, usual_split)]
