"""Stable hashes. Every random choice is seeded from one, so a run has no generator state to save."""

import functools
import hashlib
import json
from pathlib import Path


def digest(*parts: object) -> str:
    """Sixteen hex digits that depend on `parts` alone, in any process and on any machine."""
    text = json.dumps(parts, sort_keys=True, separators=(",", ":"))
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def derive_seed(*parts: object) -> int:
    """A 63-bit seed. Neighbouring inputs give unrelated streams, unlike `seed + index`."""
    return int(digest(*parts), 16) >> 1


def hash_file(path: Path) -> bytes:
    stat = path.stat()
    return _hash_version(path.resolve(), (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


@functools.lru_cache(maxsize=1024)
def _hash_version(path: Path, version: tuple[int, ...]) -> bytes:
    """Hash one version of a file, once: a run pins its model and data, which may be gigabytes, several times."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
