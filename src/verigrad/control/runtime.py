"""What stays in memory from stage to stage of a control pipeline."""

import functools
import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from verigrad.control.learner import ControlLearner
from verigrad.control.networks import ControlPolicy
from verigrad.control.settings import ControlPipeline
from verigrad.control.simulation import Simulation, episode_seed
from verigrad.loop.runtime import Stages
from verigrad.store.parquet import read_table
from verigrad.store.run_folder import RunFolder
from verigrad.store.tables import as_array
from verigrad.types import PhaseStart
from verigrad.util.hashing import derive_seed

logger = logging.getLogger(__name__)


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
    """One of the copies of the environment that training steps side by side. Its episode goes on from round to round.

    A simulator's state cannot be stored without pickling it. So each episode has a seed of its own, and a resume plays
    its stored actions again.
    """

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
        columns = (as_array(steps, name) for name in ("observation", "action", "reward"))
        for observation, action, reward in zip(*columns, strict=True):
            if not np.array_equal(self.simulation.observation, observation) or self.step(action)[0].reward != reward:
                self.begin(last["episode"] + 1)
                return False
        return True


class ControlRuntime:
    phase = PhaseStart(None, 0)

    def __init__(self, config: ControlPipeline, stages: Stages, folder: RunFolder | None = None) -> None:
        """`folder` holds the rollouts that a resumed episode is played again from."""
        self.config, self.stages = config, stages
        self._folder, self._lanes, self._rounds_stepped = folder, list[Lane](), 0
        first = Simulation(config.environment)
        self._simulations = [first]
        self.threshold = first.threshold
        policy = ControlPolicy(
            first.observation_size,
            config.model.hidden,
            first.actions,
            derive_seed(config.seed, "networks"),
            normalises=config.environment.normalize_observations,
        )
        self.learner = ControlLearner(policy, config)

    def lanes_for(self, round_number: int) -> list[Lane]:
        """As the round before left them. The caller steps them through this one."""
        self._lanes = self._lanes or [Lane(self.config, group) for group in range(self.config.sampler.n_envs)]
        if self._rounds_stepped != round_number - 1:
            read = functools.cache(self._stored_rollouts)
            exact = [lane.catch_up(map(read, range(round_number - 1, 0, -1))) for lane in self._lanes]
            if not all(exact):
                logger.warning(
                    "%s does not repeat itself from a seed, so %d episodes begin anew, and this resume is not exact.",
                    self.config.subject,
                    exact.count(False),
                )
        self._rounds_stepped = round_number
        return self._lanes

    def _stored_rollouts(self, number: int) -> pa.Table:
        assert self._folder
        return read_table(self._folder.round_table("rollouts", number), "rollouts")

    def simulations(self, count: int) -> list[Simulation]:
        """For evaluation, apart from those that training is in the middle of."""
        self._simulations += [Simulation(self.config.environment) for _ in range(count - len(self._simulations))]
        return self._simulations[:count]

    def close(self) -> None:
        for simulation in (*self._simulations, *(lane.simulation for lane in self._lanes)):
            simulation.close()

    # The loop calls these on any runtime. This one has no phases and no servers.

    def enter(self, phase: PhaseStart) -> None: ...

    def sample_ahead(self, round_number: int) -> None: ...
