"""What stays in memory from stage to stage of a control pipeline."""

import functools
import logging
from collections.abc import Sequence

import pyarrow as pa

from verigrad.control.lanes import Lane
from verigrad.control.learner import ControlLearner
from verigrad.control.networks import ControlPolicy
from verigrad.control.settings import ControlPipeline
from verigrad.control.simulation import Simulation
from verigrad.loop.runtime import Stages
from verigrad.store.parquet import read_table
from verigrad.store.run_folder import RunFolder
from verigrad.types import PhaseStart, Row
from verigrad.util.hashing import derive_seed

logger = logging.getLogger(__name__)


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

    # The loop calls these on any runtime. This one has no phases, no curriculum and no servers.

    def enter(self, phase: PhaseStart) -> None: ...

    def note_validation(self, round_number: int, answers: Sequence[Row]) -> list[str]:
        return []

    def sample_ahead(self, round_number: int) -> None: ...
