"""Adapter weights as standard PEFT folders."""

import shutil
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file

from verigrad.errors import InputError
from verigrad.policy.policy import Policy, Weights

WEIGHTS_FILE = "adapter_model.safetensors"


def write_adapter(folder: Path, policy: Policy, weights: Weights, scratch: Path) -> None:
    staged = scratch / folder.name
    shutil.rmtree(staged, ignore_errors=True)
    with policy.using(weights):
        policy.model.save_pretrained(staged, save_embedding_layers=False)
    # PEFT's model card is a blank form.
    (staged / "README.md").unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
    staged.rename(folder)


def read_adapter(folder: Path, policy: Policy) -> Weights:
    path = folder / WEIGHTS_FILE
    try:
        stored = load_file(path)
        # PEFT leaves the adapter's name out of what it saves.
        return {name: stored[name.replace(".default.", ".")] for name in policy.parameters}
    except (OSError, SafetensorError, KeyError) as error:
        raise InputError(f"{path}: is not this run's adapter ({error}). Delete its folder and run again.") from error
