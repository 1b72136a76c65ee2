"""Stable hashes. Every random choice is seeded from one, so a run has no generator state to save."""

import hashlib
import json


def digest(*parts: object) -> str:
    """Sixteen hex digits that depend on `parts` alone, in any process and on any machine."""
    text = json.dumps(parts, sort_keys=True, separators=(",", ":"))
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def derive_seed(*parts: object) -> int:
    """A 63-bit seed. Neighbouring inputs give unrelated streams, unlike `seed + index`."""
    return int(digest(*parts), 16) >> 1
