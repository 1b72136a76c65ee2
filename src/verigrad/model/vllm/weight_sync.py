"""The policy's weights on disk, where servers read them."""

import hashlib
import shutil
import uuid
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import torch

from verigrad.model.policy import Policy
from verigrad.store.files import replacing_folder

# The newest, and the one that a round sampled ahead may still need.
_KEPT = 2


class Snapshot(NamedTuple):
    # Never used twice, and nor is the path: a server would answer from what it cached for the earlier weights.
    name: str
    # How the names of this run's snapshots begin.
    owner: str
    path_on_server: str
    is_adapter: bool


class Snapshots:
    def __init__(self, folder: Path, folder_on_server: str | None, owner: str) -> None:
        self._folder, self._owner = folder, owner
        self._on_server = PurePosixPath(folder_on_server or folder.resolve())
        self._written: list[tuple[bytes, Snapshot]] = []
        self.remove()

    def of(self, policy: Policy) -> Snapshot:
        """Save the policy's weights if they have changed. They are known by their hash, so no change goes unnoticed."""
        content = _hash_weights(policy)
        if not self._written or self._written[-1][0] != content:
            name = f"{self._owner}-{uuid.uuid4().hex}"
            with replacing_folder(self._folder / name) as staged:
                policy.save(staged)
            snapshot = Snapshot(name, self._owner, str(self._on_server / name), policy.has_adapter)
            self._written.append((content, snapshot))
            if len(self._written) > _KEPT:
                shutil.rmtree(self._folder / self._written.pop(0)[1].name, ignore_errors=True)
        return self._written[-1][1]

    def remove(self) -> None:
        """Delete this run's snapshots, with those that a killed process of it left."""
        for path in self._folder.glob(f"{self._owner}-*"):
            shutil.rmtree(path, ignore_errors=True)


def _hash_weights(policy: Policy) -> bytes:
    total = hashlib.sha256()
    for parameter in policy.parameters.values():
        total.update(parameter.detach().cpu().contiguous().view(torch.uint8).numpy().data)
    return total.digest()
