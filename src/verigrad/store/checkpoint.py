"""A run's state after a round, as one safetensors file. Nothing is pickled."""

import itertools
import json
import logging
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from verigrad.store.files import FORMAT_VERSION, check_format_version, numbered_files, replacing
from verigrad.store.parquet import read_as_stored
from verigrad.store.run_folder import RunFolder
from verigrad.util.hashing import digest

logger = logging.getLogger(__name__)

# The newest, and one to fall back on.
KEPT = 2


@dataclass(frozen=True)
class Checkpoint:
    rounds: int
    # A hash of the settings and of every round so far, which ties the state to the stored tables.
    history: str
    # Such as "policy", "best" and "exp_avg", each with one tensor for every parameter.
    tensors: dict[str, dict[str, torch.Tensor]]
    # What decides the rounding, besides the code and the processor.
    setup: dict[str, Any] = field(default_factory=dict)


def write_checkpoint(folder: Path, checkpoint: Checkpoint) -> None:
    """The older ones are pruned only once this one is whole."""
    flat = {f"{part}/{name}": value for part, values in checkpoint.tensors.items() for name, value in values.items()}
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "course": checkpoint.history,
        "checksum": _checksum(flat),
        "setup": json.dumps(checkpoint.setup),
    }
    with replacing(folder / f"{checkpoint.rounds:07d}.safetensors") as temporary:
        temporary.write_bytes(save(flat, metadata))
    for number, path in numbered_files(folder).items():
        if not checkpoint.rounds - KEPT < number <= checkpoint.rounds:
            path.unlink()


def histories_of(folder: RunFolder, key: str, rounds: int) -> list[str]:
    """A hash for the start and for each round, of all that led to it. A column that is added later changes none."""
    paths = (folder.round_table("metrics", number) for number in range(1, rounds + 1))
    return list(itertools.accumulate((read_as_stored(path).to_pylist()[0] for path in paths), digest, initial=key))


def newest_checkpoint(folder: Path, histories: Sequence[str]) -> Checkpoint | None:
    """The latest one that is whole and belongs to these rounds. `histories[n]` is the hash after round n."""
    for number, path in reversed(numbered_files(folder).items()):
        if number >= len(histories):
            continue
        try:
            checkpoint = _read(path, number)
        except (OSError, SafetensorError, ValueError) as error:
            logger.warning("%s: the checkpoint is damaged (%s), so it is not used.", path, error)
            continue
        if checkpoint.history == histories[number]:
            return checkpoint
    return None


def _read(path: Path, rounds: int) -> Checkpoint:
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        if "format_version" not in metadata:
            raise ValueError("it has no format version")
        check_format_version(metadata["format_version"], path)
        flat = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 - not a dictionary
    if metadata.get("checksum") != _checksum(flat):
        raise ValueError("its checksum does not match")
    tensors: dict[str, dict[str, torch.Tensor]] = {}
    for full_name, value in flat.items():
        part, _, name = full_name.partition("/")
        tensors.setdefault(part, {})[name] = value
    return Checkpoint(rounds, metadata.get("course", ""), tensors, dict(json.loads(metadata.get("setup", "{}"))))


def _checksum(tensors: dict[str, torch.Tensor]) -> str:
    total = 0
    for name in sorted(tensors):
        raw = tensors[name].cpu().reshape(-1).view(torch.uint8).numpy()
        total = zlib.crc32(raw.data, zlib.crc32(name.encode(), total))
    return f"{total:08x}"
