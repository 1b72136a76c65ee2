"""Make every random choice of an episode's process follow from the episode's seed."""

import inspect
import random
import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from verigrad.util.hashing import derive_seed

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


class Seeder:
    """Seeds the global generators, those that users' modules hold, and any that is made without a seed.

    It changes `random` and NumPy for good, so it is only for a process that runs nothing but users' environments.
    """

    def __init__(self) -> None:
        self._seed = 0
        # The generators of users' modules and classes.
        self._held: list[Any] = []
        self._made_at: Counter[tuple[str, int]] = Counter()
        seed_as_given = random.Random.seed

        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            seed_as_given(generator, self._instead_of_entropy() if a is None else a, version)

        random.Random.seed = seed  # type: ignore[method-assign, assignment]
        vars(random)["seed"] = seed.__get__(random.seed.__self__)  # type: ignore[attr-defined]
        vars(np.random.bit_generator)["randbits"] = lambda bits: self._instead_of_entropy()
        self.start(0)

    def adopt(self, owners: Iterable[object]) -> None:
        """Find the generators of these modules and classes, which would otherwise start alike in every episode."""
        self._held += [value for owner in owners for value in vars(owner).values() if isinstance(value, _GENERATORS)]

    def start(self, seed: int) -> None:
        self._seed = seed
        self._made_at.clear()
        random.seed(seed)
        np.random.seed(seed)
        if torch := sys.modules.get("torch"):
            torch.manual_seed(seed)
        for number, generator in enumerate(self._held):
            own = derive_seed(seed, number) % 2**32
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(own).state
            else:
                generator.seed(own)

    def _instead_of_entropy(self) -> int:
        """Counted for each line that asks, so that a generator which a library makes only once shifts no other."""
        frame = inspect.currentframe()
        while frame and frame.f_globals.get("__name__") in (__name__, "random"):
            frame = frame.f_back
        assert frame
        line = (frame.f_code.co_qualname, frame.f_lineno)
        self._made_at[line] += 1
        return derive_seed(self._seed, line[0], line[1], self._made_at[line])
