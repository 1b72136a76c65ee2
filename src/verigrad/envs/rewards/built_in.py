"""The verifiers that belong to no family, by name."""

import functools
import importlib
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from verigrad.envs.rewards.protocol import Score
from verigrad.problems.verifiers import BUILT_IN
from verigrad.problems.verifiers.cells import with_columns
from verigrad.problems.verifiers.verdict import Answer, Verifier, judge
from verigrad.util.errors import InputError, suggest

# These take linear time. Any other runs in a process that can be stopped.
QUICK = ("exact", "choice", "format")


def load_built_in(name: str, options: Mapping[str, Any]) -> Verifier:
    """A verifier with its options bound, after its module's `prepare` has checked them, if there is one."""
    module = importlib.import_module(f"verigrad.problems.verifiers.{BUILT_IN[name]}")
    known = list(inspect.signature(module.verify).parameters)[2:]
    for option in options:
        if option not in known:
            raise InputError(f"The {name} verifier has no option '{option}'. {suggest(option, known)}")
    return functools.partial(module.verify, **getattr(module, "prepare", dict)(**options))


def scores_of(verifier: Verifier, task: Mapping[str, Any], answers: Sequence[Answer]) -> list[Score | None]:
    whole = with_columns(task)
    verdicts = (judge(verifier, whole, answer.text) for answer in answers)
    return [Score(each.reward, each.correct, each.status, each.feedback, each.extracted) for each in verdicts]
