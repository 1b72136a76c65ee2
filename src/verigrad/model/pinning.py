"""Find a model or an adapter and pin its exact version, without loading it."""

import hashlib
import os
from pathlib import Path

from verigrad.util.errors import InputError
from verigrad.util.hashing import hash_file

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
MODEL_WEIGHTS = "model.safetensors"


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


def weights_file(folder: Path) -> Path:
    """The file of a folder's weights: an adapter's, or the whole model's where a run had none."""
    return folder / (MODEL_WEIGHTS if os.path.isfile(folder / MODEL_WEIGHTS) else ADAPTER_WEIGHTS)  # noqa: PTH113


def pin_adapter(folder: Path) -> str:
    """A hash of the trained weights that a folder holds."""
    weights = weights_file(folder)
    for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS) if weights.name == ADAPTER_WEIGHTS else ():
        if not os.path.isfile(folder / name):  # noqa: PTH113 - as above
            raise InputError(f"lora.start: '{folder}' has no {name}, so it is not an adapter's folder.")
    return f"sha256:{hash_file(weights).hex()}"


def _hash_folder(folder: Path) -> str:
    if not (folder / "config.json").is_file():
        raise InputError(f"model.name: the folder '{folder}' has no config.json, so it is not a transformers model.")
    total = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        if path.is_file() and path.suffix in (".json", ".safetensors", ".jinja", ".model", ".txt"):
            total.update(path.name.encode() + hash_file(path))
    return f"sha256:{total.hexdigest()}"
