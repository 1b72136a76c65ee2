"""Find a model and pin its exact version, without loading it."""

import hashlib
import os
from pathlib import Path

from verigrad.errors import InputError


def pin_model(name: str, revision: str | None) -> str:
    """The commit of a model on the Hugging Face Hub, or a hash of a model folder's files."""
    if os.path.isdir(name):  # noqa: PTH112 - Path.is_dir raises on a name that is too long for a file
        return _hash_folder(Path(name))

    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
    except Exception as error:
        at = f" at revision '{revision}'" if revision else ""
        raise InputError(
            f"model.name: '{name}' is not a folder, and the Hugging Face Hub gave no such model{at} "
            f"({type(error).__name__}). Check the spelling and the connection; a private or gated model "
            "also needs `hf auth login`."
        ) from error


def _hash_folder(folder: Path) -> str:
    if not (folder / "config.json").is_file():
        raise InputError(f"model.name: the folder '{folder}' has no config.json, so it is not a transformers model.")
    total = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        if path.is_file() and path.suffix in (".json", ".safetensors", ".jinja", ".model", ".txt"):
            with path.open("rb") as file:
                total.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return f"sha256:{total.hexdigest()}"
