"""Call a user's reward function, or one written for TRL, and read what it returns."""

import asyncio
import contextlib
import copy
import functools
import inspect
import json
import math
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from verigrad.envs.rewards.outages import NetworkUse, network_outage_behind, noting_exceptions, outage_behind
from verigrad.envs.rewards.protocol import AS_ASKED, AS_WRITTEN, Calling, Outage, Reply, Score
from verigrad.envs.rewards.reward_log import RewardLog
from verigrad.problems.verifiers.cells import python_literal, row_of, with_columns
from verigrad.problems.verifiers.verdict import Answer, spelling
from verigrad.types import MAX_REWARD, Logged, Message
from verigrad.util.errors import InputError, suggest
from verigrad.util.redaction import redact
from verigrad.util.user_code import describe_failure, file_of, load_function, names_function

# The parameter by which a function asks for an answer's thoughts. A column of that name comes first.
THOUGHTS = "thoughts"
# Likewise for an episode's messages, and in a function written for TRL, for each episode's environment.
TRANSCRIPT, ENVIRONMENTS = "transcript", "environments"
_OF_A_GROUP = {"completions", "completion_ids", "prompts", ENVIRONMENTS}
_VARIADIC = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)
_TRL_NAME = re.compile(r"get_\w+|\w+_reward$")
_LONGEST_TEXT = 2000
_TRUTH = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}


class _Task(dict[str, Any]):
    """A task that notes which of its parts were used."""

    def __init__(self, parts: Mapping[str, Any], read: set[str]) -> None:
        super().__init__(parts)
        self._read = read

    def __getitem__(self, key: str) -> Any:
        self._read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return super().get(key, default)


class RewardFunction:
    """Calls a reward function. Its parameters say how: `completion` for one answer, or TRL's lists for a group."""

    def __init__(self, name: str, options: Mapping[str, Any], rounds: int) -> None:
        self._name, self._rounds = name, rounds
        # One loop for all calls, and before the import: a module's client or semaphore belongs to the first it meets.
        self.loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self.loop)
        self.function = _with_options(name, load_function(name) if names_function(name) else _from_trl(name), options)
        self.network = NetworkUse()
        self._options = options.keys()
        self._parameters = inspect.signature(self.function).parameters
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in self._parameters.values())
        self.takes_groups = not _is_for_one_answer(self._parameters)
        if self.takes_groups and not _is_for_trl(self._parameters):
            raise InputError(
                f"{name}: has no parameter named 'completion', or 'completions' as in TRL. "
                "Write it as, for example, `def reward(completion, answer)`."
            )
        # The parameters that a task is to fill, and whether each must be.
        self.parameters = {
            key: each.default is each.empty
            for key, each in self._parameters.items()
            if key not in options and each.kind not in _VARIADIC
        }
        # The texts in its body, among which are the keys that it takes from `**kwargs`.
        body = inspect.unwrap(getattr(self.function, "func", self.function))
        constants = getattr(getattr(body, "__code__", None), "co_consts", ())
        self.literals = [each for each in constants if isinstance(each, str)] if self._takes_any else []
        self._reads_tags = "think>" in f"{_source_of(name)}{options}"
        # The user's word on whether its calls may overlap.
        self.concurrent: bool | None = getattr(body, "concurrent", None)
        if not isinstance(self.concurrent, bool | None):
            raise InputError(
                f"{name}: its attribute `concurrent` should be True or False, not {self.concurrent!r:.40}."
            )

    def __call__(
        self, task: Mapping[str, Any], answers: Sequence[Answer], calling: Calling, *, watch: bool = False
    ) -> Reply:
        """Score the answers. With `watch`, or if it uses a network, errors that it catches are noticed too."""
        watch = watch or self.network.attempts > 0
        read: set[str] = set()
        raised: list[BaseException] = []
        logged: list[Logged] = []
        if THOUGHTS in self.parameters and THOUGHTS not in calling.columns:
            # Also where the tags are only text to the model, or the answer comes from a file.
            answers = [Answer.split(answer.joined().text, answer.ids) for answer in answers]
        elif self._reads_tags:
            answers = [answer.joined() for answer in answers]
        try:
            with noting_exceptions(raised) if watch else contextlib.nullcontext():
                if self.takes_groups:
                    returned, logged = self._call_as_trl(task, answers, calling, read)
                else:
                    returned = [self._call_alone(task, answer, calling, read) for answer in answers]
            scores = [self._read(value, answer.text) for value, answer in zip(returned, answers, strict=True)]
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            is_mistyped = any(map(_is_of_a_wrong_type, [*raised, error]))
            return Reply([self._failure(error, outage_behind(error))] * len(answers), sorted(read), is_mistyped)
        if self.network.attempts and not watch:
            return self(task, answers, calling)
        # After a full score, an error that was caught was one that the function got over.
        is_low = any(score is None or (score.value or 0.0) < 1 for score in scores)
        lost = [error for error in raised if network_outage_behind(error)] if is_low and self.network.attempts else []
        caught = self._failure(lost[-1], network_outage_behind(lost[-1])) if lost else None
        return Reply(scores, sorted(read), any(map(_is_of_a_wrong_type, raised)), caught, logged)

    def _failure(self, error: BaseException, outage: Outage) -> Score:
        return Score(None, False, "error", _redacted(describe_failure(self._name, error)), outage=outage)

    def _call(self, offered: Mapping[str, Any]) -> Any:
        wanted = {key: value for key, value in offered.items() if self._takes_any or key in self._parameters}
        result = self.function(**{key: value for key, value in wanted.items() if key not in self._options})
        if not inspect.isawaitable(result):
            return result
        if self.loop.is_running():
            # This is one of several calls, each in a thread of its own.
            return asyncio.run_coroutine_threadsafe(_awaited(result), self.loop).result()
        return self.loop.run_until_complete(result)

    def _call_alone(self, task: Mapping[str, Any], answer: Answer, calling: Calling, read: set[str]) -> Any:
        whole = {key: value for key, value in with_columns(task).items() if key not in (AS_WRITTEN, AS_ASKED)}
        lacking = {name: None for name in calling.columns if self.parameters.get(name)}
        extras: dict[str, Any] = {THOUGHTS: answer.thoughts} if THOUGHTS in self.parameters else {}
        if TRANSCRIPT in self.parameters:
            extras[TRANSCRIPT] = transcript_of(answer)
        return self._call({**extras, **lacking, **whole, "task": _Task(whole, read), "completion": answer.text})

    def _call_as_trl(
        self, task: Mapping[str, Any], answers: Sequence[Answer], calling: Calling, read: set[str]
    ) -> tuple[list[Any], list[Logged]]:
        def call(how: Calling) -> tuple[list[Any], list[Logged]]:
            log = RewardLog()
            arguments = trl_arguments(task, answers, how, self._rounds)
            arguments |= {"log_metric": log.log_metric, "log_extra": log.log_extra}
            if THOUGHTS in self.parameters:
                arguments.setdefault(THOUGHTS, [answer.thoughts for answer in answers])
            if TRANSCRIPT in self.parameters:
                arguments.setdefault(TRANSCRIPT, list(map(transcript_of, answers)))
            try:
                returned = list(self._call(arguments))
            finally:
                read.update(name for name, each in arguments.items() if isinstance(each, Column) and each.is_read)
            if len(returned) != len(answers):
                raise ValueError(f"it gave {len(returned)} rewards for {len(answers)} completions")
            return returned, log.by_answer(len(answers), _redacted)

        if calling.as_messages is not None:
            return call(calling)
        is_chat = bool(task.get("messages")) or any(answer.transcript for answer in answers)
        try:
            return call(calling._replace(as_messages=is_chat))
        except (TypeError, AttributeError, IndexError) as error:
            # A function that was written for the other form fails like this.
            with contextlib.suppress(TypeError, AttributeError, IndexError):
                return call(calling._replace(as_messages=not is_chat))
            raise error

    def _read(self, returned: Any, text: str) -> Score | None:
        fields = dict(returned) if isinstance(returned, Mapping) else {"score": returned}
        if isinstance(returned, tuple | list) and len(returned) == 2:
            fields = {"score": returned[0], "feedback": returned[1]}
        correct = _truth(fields, "correct")
        score: Any = fields.get("score", fields.get("reward", correct))
        is_number = hasattr(score, "__float__")
        if self.takes_groups and (returned is None or (is_number and math.isnan(score))):
            return None
        if not is_number or not math.isfinite(score):
            raise ValueError(f"it returned {redact(repr(returned)):.200}, and not a number or a number with feedback")
        if abs(float(score)) > MAX_REWARD:
            raise ValueError(f"it returned {float(score):g}, and a reward may be at most {MAX_REWARD:g} from zero")
        feedback = fields.get("feedback") or f"{self._name.rpartition(':')[2]} gave {float(score):g}."
        status: Any = "malformed" if _truth(fields, "malformed") and not correct else "ok"
        extracted = _redacted(fields["extracted"]) if "extracted" in fields else _storable(spelling(text))
        return Score(float(score), correct, status, _redacted(feedback), extracted)


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


def _source_of(name: str) -> str:
    """The text of a user's whole file, where its patterns and helpers are, or of one of TRL's functions."""
    return file_of(name).read_text(errors="replace") if names_function(name) else inspect.getsource(_from_trl(name))


def _is_of_a_wrong_type(error: BaseException) -> bool:
    # None is what a pattern gives for an answer that it does not match.
    is_about_types = isinstance(error, TypeError | AttributeError) and "NoneType" not in str(error)
    return is_about_types or str(error).startswith("malformed node or string: ")


def _truth(fields: Mapping[str, Any], key: str) -> bool | None:
    """A field as a boolean. A judge's JSON may spell it as text, and the text "false" would count as true."""
    if key not in fields:
        return None
    if not isinstance(value := fields[key], str):
        return bool(value)
    if value.strip().lower() not in _TRUTH:
        raise ValueError(f"it returned {redact(repr(value)):.200} as '{key}', and not true or false")
    return _TRUTH[value.strip().lower()]


def _is_for_one_answer(parameters: Mapping[str, inspect.Parameter]) -> bool:
    return "completion" in parameters or (TRANSCRIPT in parameters and not _is_for_trl(parameters))


def _is_for_trl(parameters: Mapping[str, inspect.Parameter]) -> bool:
    only_keywords = bool(parameters) and all(each.kind in _VARIADIC for each in parameters.values())
    return only_keywords or not _OF_A_GROUP.isdisjoint(parameters)


def _with_options(name: str, function: Callable[..., Any], options: Mapping[str, Any]) -> Callable[..., Any]:
    """Bind the options. A function that takes no completion is a factory, as TRL's `get_*` functions are."""
    try:
        signature = inspect.signature(function)
        signature.bind_partial(**options)
        takes_no_answer = not _is_for_one_answer(signature.parameters) and not _is_for_trl(signature.parameters)
        needs_nothing = all(each.default is not each.empty for each in signature.parameters.values())
        is_factory = takes_no_answer and (options or needs_nothing or not names_function(name))
        if is_factory or inspect.isclass(inspect.unwrap(function)):
            if not callable(made := function(**options)):
                raise TypeError("it has no parameter named 'completion' or 'completions', and makes no function")
            return made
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


def _redacted(value: object) -> str:
    """Redacted before it is cut to length, which could leave half a key."""
    return _storable(redact(str(value)[: 10 * _LONGEST_TEXT]))


def _storable(value: object) -> str:
    return str(value)[:_LONGEST_TEXT].encode(errors="replace").decode()


# Published functions ask for the answer by these names, whatever a file calls it.
ANSWER_NAMES = ("answer", "solution", "ground_truth")
OF_THE_TRAINER = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
# Without leading zeros, so that 007 stays text.
_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,17})(?:\.\d+)?")


class Column(list[Any]):
    """A list that notes whether it was used."""

    is_read = False

    def __iter__(self) -> Iterator[Any]:
        self.is_read = True
        return super().__iter__()

    def __getitem__(self, index: Any) -> Any:
        self.is_read = True
        return super().__getitem__(index)


def columns_of(task: Mapping[str, Any], calling: Calling) -> dict[str, Any]:
    """The columns that a function is given. A row's own cells come before what was understood of them."""
    whole = with_columns(task)
    written = whole.pop(AS_WRITTEN, None)
    whole.pop(AS_ASKED, None)
    row = row_of(task)
    reference = task.get("answer") if written is None else written
    columns = {**dict.fromkeys(calling.columns), **dict.fromkeys(ANSWER_NAMES, reference), **whole, **row}
    if calling.final_answer:
        columns |= dict.fromkeys(answer_columns(task), task.get("answer"))
    if calling.typed_cells:
        columns |= {name: typed(columns[name]) for name in {*row, *ANSWER_NAMES}}
    return {name: value for name, value in columns.items() if name not in ("prompt", "completion")}


def answer_columns(task: Mapping[str, Any]) -> set[str]:
    """The names under which a function gets the task's answer."""
    row = row_of(task)
    written = task.get(AS_WRITTEN)
    own = {name for name, value in row.items() if written is not None and value == written}
    return own | (set(ANSWER_NAMES) - row.keys())


def typed(cell: Any) -> Any:
    """The list, mapping or number that a table's cell spells, or else the cell."""
    if isinstance(cell, str) and (cell.startswith(("[", "{")) or _NUMBER.fullmatch(cell)):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(cell)
        # pandas writes a list as Python would.
        return python_literal(cell)
    return cell


def transcript_of(answer: Answer) -> list[Message]:
    """A copy of an episode's messages. An answer with no tools or environment is an episode of one turn."""
    return copy.deepcopy(list(answer.transcript)) or [{"role": "assistant", "content": answer.text}]


def _as_trl_has_it(message: Message) -> Message:
    own = {key: value for key, value in message.items() if key in ("role", "name", "content")}
    calls = [{"type": "function", **call} for call in message.get("tool_calls") or ()]
    return own | {"tool_calls": calls} if calls else own


class _EndedEnvironment(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"the environment has no attribute '{name}'. A reward is given its plain data as the episode ended, "
            "and none of its methods. Make the method a property, or call it in get_reward."
        )


def trl_arguments(task: Mapping[str, Any], answers: Sequence[Answer], calling: Calling, rounds: int) -> dict[str, Any]:
    messages = task.get(AS_ASKED) or [{"role": "user", "content": task.get("question")}]
    prompt: Any = next(turn["content"] for turn in reversed(messages) if turn["role"] == "user")
    completions: list[Any] = [answer.text for answer in answers]
    if calling.as_messages:
        prompt = [dict(turn) for turn in messages]
        completions = [list(map(_as_trl_has_it, transcript_of(answer))) for answer in answers]
    states = [(answer.outcome or {}).get("state") for answer in answers]
    environments = [_EndedEnvironment(**copy.deepcopy(state or {})) for state in states]
    return {
        **({ENVIRONMENTS: environments} if any(state is not None for state in states) else {}),
        **{name: Column([value] * len(answers)) for name, value in columns_of(task, calling).items()},
        "prompts": Column([prompt] * len(answers)),
        "completions": completions,
        "completion_ids": [list(answer.ids) for answer in answers],
        "trainer_state": SimpleNamespace(global_step=max(0, task.get("round", 0) - 1), max_steps=rounds),
    }
