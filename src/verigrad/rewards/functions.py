"""Call a user's reward function, or one written for TRL, and read what it returns."""

import asyncio
import functools
import inspect
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from verigrad.errors import InputError, suggest
from verigrad.user_code import describe_failure, load_function, names_function
from verigrad.verifiers.rows import with_columns
from verigrad.verifiers.verdict import Answer, Verdict, failed

_OF_A_GROUP = {"completions", "completion_ids", "prompts"}
_TRL_NAME = re.compile(r"get_\w+|\w+_reward$")
_LONGEST_TEXT = 2000


class RewardFunction:
    """Its parameters' names say what it is given: `completion` for one answer, or TRL's lists for a group."""

    def __init__(self, name: str, options: Mapping[str, Any], pass_mark: float, rounds: int) -> None:
        self._name, self._pass_mark, self._rounds = name, pass_mark, rounds
        self._function = _with_options(name, load_function(name) if names_function(name) else _from_trl(name), options)
        self._options = options.keys()
        self._parameters = _parameters(self._function)
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in self._parameters.values())
        self.takes_groups = "completion" not in self._parameters
        if self.takes_groups and not _is_for_trl(self._function):
            raise InputError(
                f"{name}: has no parameter named 'completion', or 'completions' as in TRL. "
                "Write it as, for example, `def reward(completion, answer)`."
            )

    def __call__(self, task: Mapping[str, Any], answers: Sequence[Answer]) -> list[Verdict | None]:
        try:
            if self.takes_groups:
                returned = list(self._call_as_trl(task, answers))
                if len(returned) != len(answers):
                    raise ValueError(f"it gave {len(returned)} rewards for {len(answers)} completions")
            else:
                whole = with_columns(task)
                returned = [self._call({**whole, "task": whole, "completion": answer.text}) for answer in answers]
            return [self._read(value, answer.text) for value, answer in zip(returned, answers, strict=True)]
        except (Exception, SystemExit) as error:
            return [failed(_storable(describe_failure(self._name, error)))] * len(answers)

    def _call(self, offered: Mapping[str, Any]) -> Any:
        wanted = {key: value for key, value in offered.items() if self._takes_any or key in self._parameters}
        result = self._function(**{key: value for key, value in wanted.items() if key not in self._options})
        return asyncio.run(result) if inspect.iscoroutine(result) else result

    def _call_as_trl(self, task: Mapping[str, Any], answers: Sequence[Answer]) -> Any:
        """TRL passes a data set's columns as they are, and text or messages as its prompts are."""
        own = json.loads(task.get("row") or "{}")
        columns = {"solution": task.get("answer"), **with_columns(task), **own}
        shared = {
            **{key: [value] * len(answers) for key, value in columns.items() if key not in ("prompt", "completion")},
            "completion_ids": [list(answer.ids) for answer in answers],
            "trainer_state": SimpleNamespace(global_step=max(0, task.get("round", 0) - 1), max_steps=self._rounds),
            "log_extra": _ignore,
            "log_metric": _ignore,
        }
        messages = json.loads(task.get("messages") or "null") or [{"role": "user", "content": task.get("question")}]
        as_text = {"prompts": [task.get("question")] * len(answers), "completions": [each.text for each in answers]}
        as_chat = {
            "prompts": [messages] * len(answers),
            "completions": [[{"role": "assistant", "content": answer.text}] for answer in answers],
        }
        first, second = (as_chat, as_text) if task.get("messages") else (as_text, as_chat)
        try:
            return self._call(shared | first)
        except (TypeError, AttributeError, IndexError) as error:
            # A function that was written for the other form fails like this.
            try:
                return self._call(shared | second)
            except (TypeError, AttributeError, IndexError):
                raise error from None

    def _read(self, returned: Any, text: str) -> Verdict | None:
        if returned is None and self.takes_groups:
            return None
        fields = dict(returned) if isinstance(returned, Mapping) else {"score": returned}
        if isinstance(returned, tuple | list) and len(returned) == 2:
            fields = {"score": returned[0], "feedback": returned[1]}
        score: Any = fields.get("score", fields.get("reward"))
        if not hasattr(score, "__float__") or not math.isfinite(score):
            cause = f"it returned {returned!r:.200}, and not a number or a number with feedback."
            return failed(_storable(f"{self._name}: {cause}"))
        correct = bool(fields.get("correct", float(score) >= self._pass_mark))
        feedback = fields.get("feedback") or f"{self._name.rpartition(':')[2]} gave {float(score):g}."
        status: Any = "malformed" if fields.get("malformed") and not correct else "ok"
        extracted = fields.get("extracted", " ".join(text.casefold().split()))
        return Verdict(float(score), correct, status, _storable(feedback), _storable(extracted))


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def _is_for_trl(function: Callable[..., Any]) -> bool:
    parameters = _parameters(function)
    only_keywords = bool(parameters) and all(
        each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL) for each in parameters.values()
    )
    return only_keywords or not _OF_A_GROUP.isdisjoint(parameters)


def _with_options(name: str, function: Callable[..., Any], options: Mapping[str, Any]) -> Callable[..., Any]:
    """A function that takes no completion, such as TRL's `get_soft_overlong_punishment`, makes the one that does."""
    try:
        inspect.signature(function).bind_partial(**options)
        is_maker = "completion" not in _parameters(function) and not _is_for_trl(function)
        if is_maker and (options or not names_function(name)):
            return function(**options)
    except Exception as error:
        raise InputError(describe_failure(name, error)) from error
    return functools.partial(function, **options)


def _from_trl(name: str) -> Callable[..., Any]:
    try:
        from trl import rewards
    except ImportError as error:
        raise InputError(f"{name}: needs TRL. Install it with `pip install trl`.") from error
    wanted, known = name[len("trl.rewards.") :], [each for each in dir(rewards) if _TRL_NAME.match(each)]
    if wanted not in known:
        raise InputError(f"trl.rewards has no '{wanted}'. {suggest(wanted, known)}")
    return getattr(rewards, wanted)


def _storable(value: object) -> str:
    return str(value)[:_LONGEST_TEXT].encode(errors="replace").decode()


def _ignore(*given: object, **named: object) -> None:
    pass
