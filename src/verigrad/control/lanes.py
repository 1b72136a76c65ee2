"""The copies of the environment that training steps side by side. Their episodes go on from round to round.

A simulator's state cannot be stored without pickling it. So each episode has a seed of its own, and a resume plays
its stored actions again.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from verigrad.control.arrays import as_array
from verigrad.control.settings import ControlPipeline
from verigrad.control.simulation import Simulation, episode_seed


class Outcome(NamedTuple):
    """Columns of the rollouts table."""

    episode: int
    length: int
    reward: float
    episode_return: float
    discounted_return: float
    terminated: bool
    truncated: bool


class Lane:
    def __init__(self, config: ControlPipeline, group: int) -> None:
        self.simulation = Simulation(config.environment)
        self._seed, self._gamma, self._group = config.seed, config.algorithm.gamma, group
        self.begin(0)

    def begin(self, episode: int) -> None:
        self.simulation.reset(episode_seed("train", self._seed, self._group, episode))
        self._episode, self._discounted = episode, 0.0

    def step(self, action: np.ndarray) -> tuple[Outcome, np.ndarray]:
        """With the observation that followed, from before any reset."""
        simulation = self.simulation
        reward, terminated, truncated = simulation.step(action)
        self._discounted = self._gamma * self._discounted + reward
        sums = simulation.total_reward, self._discounted
        found = Outcome(self._episode, simulation.length, reward, *sums, terminated, truncated), simulation.observation
        if terminated or truncated:
            self.begin(self._episode + 1)
        return found

    def catch_up(self, rounds: Iterator[pa.Table]) -> bool:
        """Go to the end of these rollouts, which come newest first. False if the episode went otherwise this time."""
        own = (table.filter(pc.field("group") == self._group) for table in rounds)
        if (steps := next(own, None)) is None:
            self.begin(0)
            return True
        last = steps.slice(len(steps) - 1).to_pylist()[0]
        if last["terminated"] or last["truncated"]:
            self.begin(last["episode"] + 1)
            return True
        while len(steps) < last["length"]:
            steps = pa.concat_tables([next(own), steps])
        steps = steps.slice(len(steps) - last["length"])
        self.begin(last["episode"])
        for observation, action, reward in zip(*(as_array(steps, name) for name in _REPLAYED), strict=True):
            if not np.array_equal(self.simulation.observation, observation) or self.step(action)[0].reward != reward:
                self.begin(last["episode"] + 1)
                return False
        return True


_REPLAYED = ("observation", "action", "reward")
