"""One episode's environments and tools, in a process that it has to itself. Each method answers one request."""

import asyncio
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from verigrad.envs.episodes.parts import Parts
from verigrad.envs.episodes.plain_data import public_state
from verigrad.envs.episodes.seeding import Seeder
from verigrad.types import MAX_REWARD
from verigrad.util.redaction import REDACTED

_LONGEST_FEEDBACK = 2000


class Instance:
    def __init__(self, parts: Parts, seeder: Seeder, secrets: Sequence[str]) -> None:
        self._parts = parts
        self._seeder = seeder
        self._secrets = secrets
        self._loop: asyncio.AbstractEventLoop | None = None
        # The text environment that is the task's source, and the one of `episodes.environment`.
        self._source: Any = None
        self._source_name = ""
        self._environment: Any = None
        # The `FILE.py:name` whose code ran last, to name in an error.
        self.running = ""

    def schemas(self) -> list[dict[str, Any]]:
        return self._parts.schemas()

    def start(self, seed: int, source: str | None, level: int | None, row: dict[str, Any] | None) -> dict[str, Any]:
        """Make and reset the text environment `source` if there is one, and `episodes.environment` if given a `row`."""
        opening: dict[str, Any] = {"observation": None, "appended": None, "info": {}}
        self._seeder.start(seed)
        if source:
            opening |= self._reset_source(source, seed, level)
        if row is not None:
            # Again, so that what it draws does not depend on the other, and the two can be reset apart.
            self._seeder.start(seed)
            opening["appended"] = self._reset_environment(seed, row)
        return opening

    def peek(self, **start: Any) -> dict[str, Any]:
        """Start an episode only to see how it opens."""
        opening = self.start(**start)
        self.close()
        return opening

    def _reset_source(self, name: str, seed: int, level: int | None) -> dict[str, Any]:
        self.running = self._source_name = name
        self._source = self._parts.classes[name]()
        offered = {"seed": seed} if level is None else {"seed": seed, "options": {"level": level}}
        returned = self._call_with(self._source.reset, offered)
        is_pair = isinstance(returned, tuple | list) and len(returned) == 2
        text: Any
        info: Any
        text, info = returned if is_pair else (returned, None)
        if not (isinstance(text, str) and isinstance(info or {}, Mapping)):
            raise ValueError(f"reset returned {returned!r:.100}, and not a text and a dictionary")
        info = info or {}
        known = {key: self._clean(str(info[key])) for key in ("id", "category", "difficulty") if key in info}
        return {"observation": self._clean(_with_suffix(text, info)), "info": known}

    def _reset_environment(self, seed: int, row: dict[str, Any]) -> str:
        assert self._parts.environment
        self.running = self._parts.environment
        self._environment = self._parts.classes[self.running]()
        if "seed" in inspect.signature(self._environment.reset).parameters:
            row = {"seed": seed} | row
        returned = self._call_with(self._environment.reset, row)
        if not (returned is None or isinstance(returned, str)):
            advice = ". A class with `step` goes in tasks.sources" if isinstance(returned, tuple) else ""
            raise ValueError(f"reset returned {returned!r:.100}, and not a text or None{advice}")
        return self._clean(returned or "")

    def step(self, text: str, most: int) -> dict[str, Any]:
        self.running = self._source_name
        returned = self._awaited(self._source.step(text))
        if not (isinstance(returned, tuple | list) and len(returned) == 5):
            raise ValueError(f"step returned {returned!r:.100}, and not (text, reward, terminated, truncated, info)")
        observation, reward, terminated, truncated, info = returned
        terminated, truncated = _as_truth(terminated, "terminated"), _as_truth(truncated, "truncated")
        info = info or {}
        if not isinstance(info, Mapping):
            raise ValueError(f"step returned {info!r:.100} as its info, and not a dictionary")
        if observation is None and (terminated or truncated):
            observation = ""
        if not isinstance(observation, str):
            raise ValueError(f"step returned {observation!r:.100} as its observation, and not a text")
        said: dict[str, Any] = {}
        if info.get("correct") is not None:
            said["correct"] = _as_truth(info["correct"], "correct")
        if info.get("feedback"):
            said["feedback"] = self._shown(str(info["feedback"]), _LONGEST_FEEDBACK)
        shown = self._shown(_with_suffix(observation, info), most)
        return {"step": [shown, _as_reward(reward, "step"), terminated, truncated], "said": said}

    def call(self, name: str, arguments: dict[str, Any], most: int) -> str:
        self.running = self._parts.origins[name]
        tool = self._parts.functions.get(name) or getattr(self._environment, name)
        return self._shown(str(self._awaited(tool(**arguments))), most)

    def outcome(self) -> dict[str, Any]:
        self.running = self._parts.environment or ""
        # In TRL too, reward functions see the environment before `get_reward` is called.
        state = public_state(self._environment, self._clean)
        reward = self._awaited(self._environment.get_reward()) if hasattr(self._environment, "get_reward") else None
        return {"state": state, "reward": None if reward is None else _as_reward(reward, "get_reward")}

    def close(self) -> None:
        owners = [self._source, None if "close" in self._parts.methods else self._environment]
        self._source = self._environment = None
        for owner in owners:
            if callable(close := getattr(owner, "close", None)):
                self._awaited(close())
        if self._loop:
            self._loop.close()
            self._loop = None

    def _call_with(self, function: Callable[..., Any], offered: Mapping[str, Any]) -> Any:
        """Call it with those of the offered arguments that it takes."""
        parameters = inspect.signature(function).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        return self._awaited(function(**{key: each for key, each in offered.items() if takes_any or key in parameters}))

    def _awaited(self, result: Any) -> Any:
        if not inspect.isawaitable(result):
            return result
        # One loop for the whole episode, since a client or a lock belongs to the first that it meets.
        self._loop = self._loop or asyncio.new_event_loop()
        future = asyncio.ensure_future(result, loop=self._loop)
        try:
            return self._loop.run_until_complete(future)
        finally:
            # Or one that ran out of time would go on during the next call.
            future.cancel()

    def _clean(self, text: str) -> str:
        """Make it storable. Only known keys are taken out, since what merely looks like one may be part of a game."""
        for secret in self._secrets:
            text = text.replace(secret, REDACTED)
        return text.encode(errors="replace").decode()

    def _shown(self, text: str, most: int) -> str:
        return cut(self._clean(text), most)


def cut(text: str, most: int) -> str:
    """The text, or `most` characters in all of its start and of a note that it was cut."""
    if len(text) <= most:
        return text
    note = f"\n[Cut to {most:,} of its {len(text):,} characters.]"
    return text[: most - len(note)] + note


def _with_suffix(observation: str, info: Mapping[str, Any]) -> str:
    """GEM's games give a part of what the player sees, such as the board, as `suffix`."""
    suffix = info.get("suffix")
    return f"{observation}\n{suffix}" if suffix and isinstance(suffix, str) else observation


def _as_truth(value: Any, name: str) -> bool:
    if isinstance(value, str) or value not in (True, False):
        raise ValueError(f"step returned {value!r:.100} as `{name}`, and not True or False")
    return bool(value)


def _as_reward(value: Any, method: str) -> float:
    if not hasattr(value, "__float__") or not math.isfinite(value) or abs(value) > MAX_REWARD:
        raise ValueError(f"{method} gave the reward {value!r:.100}, and not a number within {MAX_REWARD:g} of zero")
    return float(value)
