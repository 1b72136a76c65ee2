"""A run's state after a round, as one safetensors file. Nothing is pickled."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from verigrad.errors import InputError
from verigrad.store.files import FORMAT_VERSION, check_format_version, replacing


@dataclass(frozen=True)
class Checkpoint:
    key: str
    rounds: int
    # Such as "policy", "best" and "exp_avg", each with one tensor for every parameter.
    tensors: dict[str, dict[str, torch.Tensor]]


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    flat = {f"{part}/{name}": value for part, values in checkpoint.tensors.items() for name, value in values.items()}
    metadata = {"format_version": str(FORMAT_VERSION), "key": checkpoint.key, "rounds": str(checkpoint.rounds)}
    with replacing(path) as temporary:
        temporary.write_bytes(save(flat, metadata))


def read_checkpoint(path: Path) -> Checkpoint | None:
    if not path.exists():
        return None
    tensors: dict[str, dict[str, torch.Tensor]] = {}
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            check_format_version(metadata.get("format_version"), path)
            for full_name in file.keys():  # noqa: SIM118 - not a dictionary
                part, _, name = full_name.partition("/")
                tensors.setdefault(part, {})[name] = file.get_tensor(full_name).clone()
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path}: the checkpoint is damaged ({error}). Delete it to train from the start.") from error
    return Checkpoint(metadata["key"], int(metadata["rounds"]), tensors)
