"""The built-in tasks as a Gymnasium environment. Importing this module registers `verigrad/Logic-v0`."""

import string
from collections.abc import Sequence
from typing import Any, get_args

import gymnasium
from gymnasium.spaces import Text

from verigrad.problems import FAMILIES, LOGIC_FAMILIES
from verigrad.problems.family import LEVELS
from verigrad.problems.inference import step_by_step
from verigrad.problems.task_source import TaskSource
from verigrad.types import Split, Task
from verigrad.util.errors import InputError, suggest

_LONGEST_TEXT = 1000


class LogicEnv(gymnasium.Env[str, str]):
    """An episode is one question and one answer."""

    def __init__(
        self,
        families: Sequence[str] = LOGIC_FAMILIES,
        levels: Sequence[int] = LEVELS,
        split: Split = "train",
        steps: bool = False,
    ) -> None:
        families = [families] if isinstance(families, str) else families
        choices: list[tuple[str, Sequence[Any], Any]] = [
            ("families", families, FAMILIES),
            ("levels", levels, LEVELS),
            ("split", [split], get_args(Split)),
        ]
        for argument, given, known in choices:
            for value in given or ["nothing"]:
                if value not in known:
                    raise InputError(f"{argument}: {value!r} is unknown. {suggest(str(value), map(str, known))}")
        self._families = {name: step_by_step(FAMILIES[name], 1) if steps else FAMILIES[name] for name in families}
        self._source, self._split = TaskSource(list(self._families.values()), levels), split
        self._task: Task | None = None
        self.observation_space = Text(_LONGEST_TEXT, charset=string.printable)
        self.action_space = Text(_LONGEST_TEXT, min_length=0, charset=string.printable)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        """Draw a question, at `options["level"]` if that is one of the environment's levels."""
        super().reset(seed=seed)
        task_seed, position = self.np_random.integers(2**62, size=2).tolist()
        asked = (options or {}).get("level")
        levels = [level for level in self._source.levels if level == asked]
        source = TaskSource(self._source.sources, levels) if levels else self._source
        (self._task,) = source.take(self._split, task_seed, 1, start=position)
        return self._task["question"], {name: self._task[name] for name in ("id", "category", "difficulty")}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if (task := self._task) is None:
            raise gymnasium.error.ResetNeeded("An episode has one answer. Call reset() for the next question.")
        verdict, self._task = self._families[task["category"]].verify(task, action), None
        assert verdict.reward is not None
        info = {
            **{name: task[name] for name in ("id", "category", "difficulty", "answer")},
            "correct": verdict.correct,
            "status": verdict.status,
            "explanation": verdict.feedback,
            "feedback": verdict.feedback,
        }
        return task["question"], verdict.reward, True, False, info


gymnasium.register("verigrad/Logic-v0", entry_point="verigrad.environment:LogicEnv")
