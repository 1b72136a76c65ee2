"""Verdicts, and the verifiers that belong to no task family."""

import functools
import importlib
import inspect
from collections.abc import Mapping
from typing import Any

from verigrad.problems.verifiers.verdict import Verifier
from verigrad.util.errors import InputError, suggest

# The name in `pipelines.yaml`, and the module, which is imported only when it is asked for.
BUILT_IN = {
    "exact": "exact",
    "math": "maths",
    "choice": "choice",
    "regex": "pattern",
    "json": "json_schema",
    "format": "tags",
    "code": "code.verifier",
    "reasoning-gym": "gym_answer",
}
NEED_AN_ANSWER = ("auto", "exact", "choice", "math")
# These take linear time. Any other runs in a process that can be stopped.
QUICK = ("exact", "choice", "format")
# These limit processor time themselves. `reward.timeout` goes by the clock, and would fail a right answer under load.
SELF_TIMED = ("code",)


def load_built_in(name: str, options: Mapping[str, Any]) -> Verifier:
    """A verifier with its options bound, after its module's `prepare` has checked them, if there is one."""
    module = importlib.import_module(f"verigrad.problems.verifiers.{BUILT_IN[name]}")
    known = list(inspect.signature(module.verify).parameters)[2:]
    for option in options:
        if option not in known:
            raise InputError(f"The {name} verifier has no option '{option}'. {suggest(option, known)}")
    return functools.partial(module.verify, **getattr(module, "prepare", dict)(**options))
