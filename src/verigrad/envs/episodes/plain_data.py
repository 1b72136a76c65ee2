"""Copy the attributes of an environment that JSON can hold, for reward functions in another process."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

# In characters, roughly. The state is stored with every episode.
MOST_FOR_ONE = 20_000
MOST_IN_ALL = 100_000


def public_state(environment: object, clean: Callable[[str], str]) -> dict[str, Any]:
    """Its public attributes and properties that are plain data and not too large. `clean` is applied to each text."""
    state = {}
    left = MOST_IN_ALL
    for name in dir(environment):
        if name.startswith("_"):
            continue
        copier = _Copier(min(left, MOST_FOR_ONE), clean)
        # A property may raise anything.
        with contextlib.suppress(Exception):
            state[name] = copier.copy(getattr(environment, name))
            left -= copier.size
    return state


class _Copier:
    """Raises as soon as a value proves unfit, so that a large data set in an attribute costs little."""

    def __init__(self, most: int, clean: Callable[[str], str]) -> None:
        self.size = 0
        self._most = most
        self._clean = clean

    def copy(self, value: Any) -> Any:
        self.size += 2 + (len(value) if isinstance(value, str) else 0)
        is_container = isinstance(value, list | tuple | set | frozenset | dict)
        if self.size + (len(value) if is_container else 0) > self._most:
            raise ValueError("it is too large")
        if isinstance(value, str):
            return self._clean(value)
        if isinstance(value, np.generic | np.ndarray) and value.size <= self._most and value.dtype.kind in "biufU":
            return self.copy(value.tolist())
        if value is None or isinstance(value, int | float):
            self.size += len(repr(value))
            return value
        if isinstance(value, list | tuple):
            return [self.copy(each) for each in value]
        if isinstance(value, set | frozenset):
            return sorted(self.copy(each) for each in value)
        # JSON would turn any other key into text, and a look-up would then miss without a word.
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            return {self.copy(key): self.copy(each) for key, each in value.items()}
        raise TypeError("it is not plain data")
