"""An episode's world: the tools and the environments that answer the model, each episode's in a process of its own."""

import logging
import threading
import time
from typing import Any, NamedTuple

from verigrad.config.text_settings import PYTHON_TOOL, Episodes, TextSettings
from verigrad.envs.episodes.host import CallError, Fork, Host, Named, host_of
from verigrad.envs.episodes.instance import cut
from verigrad.envs.episodes.opening import opening_of, reset_arguments, seed_of
from verigrad.types import Outcome, Task, ToolCall
from verigrad.util.errors import InputError
from verigrad.util.hashing import digest

logger = logging.getLogger(__name__)

# In seconds, before each further try at starting an environment.
PAUSES = (0.05, 0.25)
_CLOSED = "The episode was closed."


class NotStarted(Exception):
    """The environment could not be made or reset, which is no fault of the model's."""


class Crashed(Exception):
    """The environment has failed on the model's action."""


class Description(NamedTuple):
    # JSON schemas, as transformers makes them: those of `episodes.tools`, and then the environment's by name.
    tools: list[dict[str, Any]]
    # Whether `episodes.environment` has `get_reward`.
    gives_reward: bool


class Step(NamedTuple):
    observation: str
    reward: float
    terminated: bool
    truncated: bool


class ToolResult(NamedTuple):
    content: str
    is_error: bool


def describe(config: TextSettings) -> Description:
    """Load a pipeline's tools and environments, and refuse those that are unfit. It is cached with their files."""
    if not config.has_turns:
        return Description([], False)
    host = _host_for(config)
    return Description(host.schemas, host.about.gives_reward)


def _host_for(config: TextSettings) -> Host:
    if PYTHON_TOOL in config.episodes.tools:
        from verigrad.util.sandbox import require_sandbox

        require_sandbox()
    return host_of(Named.of(config))


class Worlds:
    """Opens a world for each episode. Any thread may call `open`, and no process starts before one is needed."""

    def __init__(self, config: TextSettings) -> None:
        self._settings = config.episodes
        self._host = _host_for(config) if config.has_turns else None
        self._lock = threading.Lock()
        self._open: set[World] = set()
        self._has_reported = False

    def takes_steps(self, task: Task) -> bool:
        """Whether the task's source is a text environment."""
        return self._host is not None and task.get("source") in self._host.named.sources

    def open(self, task: Task) -> "World":
        """Raises `NotStarted`, or an `InputError` if the environment does not open as it did for this task before."""
        host = self._host
        source = task["source"] if self.takes_steps(task) else None
        if not (host and (source or self._settings.has_tools)):
            return World(None, self._settings, {}, set())
        start = {
            "seed": seed_of(task),
            "source": source,
            "level": opening_of(task).level,
            "row": reset_arguments(task) if self._settings.environment else None,
        }
        with self._lock:
            if not self._has_reported and host.about:
                host.report_imported_files()
                self._has_reported = True
        world = World(host, self._settings, start, self._open)
        # With only functions for tools, the first call starts the process.
        if source or self._settings.environment:
            try:
                self._refuse_other_opening(task, world.start())
            except BaseException:
                world.close()
                raise
        return world

    def close(self) -> None:
        """End the host and all open worlds, even those that a thread waits for. A later `open` starts afresh."""
        still_open = list(self._open)
        for world in still_open:
            world.interrupt()
        for world in still_open:
            world.close()
        if self._host:
            self._host.stop_if_idle()

    def _refuse_other_opening(self, task: Task, opened: dict[str, Any]) -> None:
        before = opening_of(task)
        texts = [
            (task.get("source"), opened["observation"], before.observation),
            (self._settings.environment, opened["appended"], before.appended),
        ]
        for name, text, pin in texts:
            # A task that was not drawn with this environment has no hash, but must show the text all the same.
            if text is not None and not (digest(text) == pin if pin else text in task["question"]):
                raise InputError(
                    f"{name}: with the seed {seed_of(task)}, reset gives {text!r:.100}, which is not what it gave when "
                    f"the task {task['id']} was drawn. A task must follow from the seed alone, and not from the time, "
                    "a server or earlier episodes."
                )


class World:
    """One episode's tools and environments. One thread at a time may use it."""

    def __init__(self, host: Host | None, settings: Episodes, start: dict[str, Any], peers: set["World"]) -> None:
        """`start` is for `Instance.start`. It is among `peers` until it is closed."""
        self._takes_steps = bool(start.get("source"))
        self._host = host
        self._settings = settings
        self._start = start
        self._peers = peers
        self._fork: Fork | None = None
        self._in_use = threading.RLock()
        # The requests that have run to their end, each with its value or None, to bring a new process to this state.
        self._history: list[tuple[str, dict[str, Any], Any]] = []
        self._reward = 0.0
        # The last `correct` and `feedback` of the steps.
        self._said: dict[str, Any] = {}
        # Why the environment is of no more use.
        self._failure: str | None = None
        peers.add(self)

    def start(self) -> dict[str, Any]:
        """Make and reset its environments in a clean process, and return how they open."""
        with self._in_use:
            return self._start_patiently()

    def _start_patiently(self) -> dict[str, Any]:
        assert self._host
        pauses = list(PAUSES)
        while True:
            try:
                self._fork = self._host.fork()
                return dict(self._fork.ask("start", self._settings.timeout, **self._start))
            except (CallError, OSError) as error:
                self._end_fork()
                if self._failure or not pauses or getattr(error, "is_late", False):
                    name = self._start["source"] or self._settings.environment or "episodes.tools"
                    raise NotStarted(f"{name} could not start: {error}") from error
                time.sleep(pauses.pop(0))

    def step(self, text: str) -> Step:
        """Give the text environment the model's turn. Raises `Crashed`."""
        try:
            reply = self._ask("step", text=text, most=self._settings.max_result_characters)
        except CallError as error:
            self._failure = self._failure or f"{self._start['source']} failed in step: {error}"
            raise Crashed(self._failure) from error
        step = Step(*reply["step"])
        self._reward += step.reward
        self._said |= reply["said"]
        return step

    def call(self, call: ToolCall) -> ToolResult:
        """Make a call. Whatever goes wrong is a result for the model to read."""
        most = self._settings.max_result_characters
        if call.fault:
            message = call.fault
        elif not self._host or call.name not in self._host.about.tools:
            message = f"Tool {call.name} not found."
        else:
            try:
                return ToolResult(self._ask("call", name=call.name, arguments=call.arguments, most=most), False)
            except CallError as error:
                message = error.for_model
        return ToolResult(cut(str({"error": message}), most), True)

    def outcome(self) -> Outcome:
        """What the environments say of the episode. If both give a reward, it is their sum."""
        rewards = [self._reward] if self._takes_steps else []
        state = None
        if self._host and self._settings.environment and not self._failure:
            try:
                found = self._ask("outcome")
            except CallError as error:
                return Outcome(feedback=f"{self._settings.environment} failed to give its outcome: {error}")
            state = found["state"]
            rewards += [] if found["reward"] is None else [found["reward"]]
        if self._failure:
            return Outcome(feedback=self._failure)
        return Outcome(sum(rewards) if rewards else None, state=state, **self._said)

    def close(self) -> None:
        """Let the environments clean up, and let go of the process."""
        with self._in_use:
            self._peers.discard(self)
            self._end_fork()
            self._failure = self._failure or _CLOSED

    def interrupt(self) -> None:
        """Make a request that another thread is waiting for fail at once."""
        if self._in_use.acquire(blocking=False):
            self._in_use.release()
            return
        self._failure = _CLOSED
        if fork := self._fork:
            fork.kill()

    def _end_fork(self) -> None:
        fork, self._fork = self._fork, None
        if not fork:
            return
        try:
            if not fork.has_ended and (self._takes_steps or self._settings.environment):
                fork.ask("close", self._settings.timeout)
        except CallError as error:
            logger.warning("An environment failed to close: %s", error)
        finally:
            fork.close()

    def _ask(self, method: str, **arguments: Any) -> Any:
        with self._in_use:
            return self._ask_and_note(method, arguments)

    def _ask_and_note(self, method: str, arguments: dict[str, Any]) -> Any:
        if not self._failure and (not self._fork or self._fork.has_ended):
            self._restore()
        if self._failure:
            raise CallError(self._failure, "The tools have stopped working.")
        assert self._fork
        try:
            value = self._fork.ask(method, self._settings.timeout, **arguments)
        except CallError as error:
            # A call may change the state before it raises.
            if self._fork.is_alive and not error.is_late:
                self._history.append((method, arguments, None))
            raise
        self._history.append((method, arguments, value))
        return value

    def _restore(self) -> None:
        """Start a process, and repeat in it what the episode has done. A call may have taken the last one down."""
        try:
            self.start()
        except NotStarted as error:
            self._failure = str(error)
            return
        assert self._fork
        for method, arguments, value in self._history:
            try:
                again = self._fork.ask(method, self._settings.timeout, **arguments)
            except CallError:
                again = None
            if again != value or not self._fork.is_alive:
                self._failure = "The episode's process ended, and repeating its calls in another gave other results."
                return
