"""What each step of a control run depends on."""

from importlib.util import find_spec
from typing import Any, ClassVar

from verigrad.control.settings import ControlPipeline
from verigrad.loop.planner import Inputs, Planner, pinning
from verigrad.store.run_folder import RunFolder
from verigrad.util.user_code import file_of, names_function, pin_code


class ControlPlanner(Planner[ControlPipeline]):
    sections: ClassVar = {
        "tasks": {"include": {"evaluation": {"size", "validation_size"}}},
        "holdout": {"include": {"environment": True, "model": True, "evaluation": {"size", "epsilon", "radii"}}},
        "train": {"exclude": {"evaluation": {"size", "radii"}}},
    }

    @property
    def packages(self) -> list[str]:
        return [name for name in ("verigrad", "torch", "numpy", "pyarrow", "gymnasium", "mujoco") if find_spec(name)]

    def settings(self, step: str) -> dict[str, Any]:
        # The untrained networks depend on the run's own seed.
        return super().settings(step) | ({"weights_seed": self.config.seed} if step == "holdout" else {})

    def pin_files(self) -> Inputs:
        """The environment is made too, so that a fault is found before anything is written."""
        from verigrad.control.simulation import Simulation

        name = self.config.environment.name
        with pinning("environment", "name"):
            Simulation(self.config.environment).close()
            files = {str(file_of(name)): pin_code(name)} if names_function(name) else {}
        return {"tasks": files, "reward": {}, "benchmarks": {}, "algorithm": {}}

    def lineage(self, folder: RunFolder, rounds: int, parent: str | None) -> dict[str, Any]:
        return {"parent": None, "data": {"steps": rounds * self.config.samples_a_draw}}
