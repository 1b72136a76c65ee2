"""Play episodes: the model takes a turn, its tools or its environment answer, and so on until the episode ends.

All episodes take their turns in step, so what is sampled never depends on how long a tool took.
"""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from verigrad.config.text_settings import TextSettings
from verigrad.envs.episodes.worlds import Crashed, NotStarted, World, Worlds
from verigrad.model.fast.prefix_tree import shared_length
from verigrad.model.renderer import Renderer
from verigrad.model.sampler import Request
from verigrad.model.turns import Turn
from verigrad.text.actor import Actor
from verigrad.text.recorded import RecordedWorld
from verigrad.types import Completion, Ending, Episode, Message, Outcome, Row, StopReason, ToolCall
from verigrad.util.hashing import derive_seed

# Each has a process of its own.
_MOST_ALIVE = 256
# The length that a turn is taken to have until one has been sampled.
_FIRST_GUESS = 64
# Episodes grow, so new ones begin only while less than this share of the sampler's cache is in use.
_ROOM_TO_BEGIN = 0.6


@dataclass(eq=False)
class _Attempt:
    """An episode that is being played."""

    task: Row
    # The group's request for its first turns.
    request: Request
    sample: int
    # The most tokens that may follow the prompt.
    budget: int | None
    ids: list[int] = field(default_factory=list)
    sampled: list[bool] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    transcript: list[Message] = field(default_factory=list)
    # The ids that the model was given since its last turn.
    told: Sequence[int] = ()
    turns: int = 0
    text: str = ""
    stop_reason: StopReason = "length"
    world: World | RecordedWorld | None = None
    # None while it goes on.
    ending: Ending | None = None
    outcome: Outcome | None = None

    @property
    def row(self) -> tuple[int, ...]:
        return (*self.request.prompt_ids, *self.ids)

    def next_request(self) -> Request:
        row, seed = self.row, derive_seed(self.request.seed, self.sample, self.turns)
        room = self.budget and self.budget - len(self.ids)
        return replace(self.request, prompt_ids=row, count=1, seed=seed, known=len(row) - len(self.told), room=room)

    def add_turn(self, completion: Completion, turn: Turn) -> None:
        self.ids += completion.ids
        self.sampled += [True] * len(completion.ids)
        self.logprobs += completion.logprobs
        self.turns += 1
        self.text, self.stop_reason = turn.text, completion.stop_reason
        calls = list(map(_as_stored, turn.calls))
        self.transcript.append(
            {"role": "assistant", "content": turn.content, **({"tool_calls": calls} if calls else {})}
        )

    def add_told(self, ids: Sequence[int]) -> None:
        """If they leave the model no room to answer, the row ends at its last token."""
        if self.budget and len(self.ids) + len(ids) >= self.budget:
            self.ending, self.stop_reason = "out_of_tokens", "length"
            return
        self.ids += ids
        self.sampled += [False] * len(ids)
        self.told = ids

    def as_episode(self, version: int) -> Episode:
        assert self.ending
        has_outcome = self.outcome is not None and self.outcome != Outcome()
        return Episode(
            self.request.prompt_ids,
            self.ids,
            round=self.task["round"],
            group=self.task["group"],
            sample=self.sample,
            task_id=self.task["id"],
            sampled=self.sampled,
            turns=self.turns,
            sampler_logprobs=self.logprobs or None,
            stop_reason=self.stop_reason,
            policy_version=version,
            completion=self.text,
            ending=self.ending,
            transcript=json.dumps(self.transcript) if self.world or self.ending == "not_started" else None,
            outcome=json.dumps(self.outcome._asdict()) if self.outcome and has_outcome else None,
        )


class Player:
    """Plays a pipeline's episodes. With neither tools nor an environment, each ends after its first turn."""

    def __init__(self, config: TextSettings) -> None:
        self._config, self.worlds = config, Worlds(config)
        # For a replay: by group and sample, stored episodes whose replies stand in for the tools and the environment.
        self.recorded: Mapping[tuple[int, int], Row] | None = None

    def play(self, actor: Actor, renderer: Renderer, tasks: Sequence[Row], version: int) -> list[Episode]:
        """Each task's episodes, in order. `version` is that of the policy as it is now."""
        sampler, requests = actor.engine, [actor.decoding(task, renderer.prompt_ids(task)) for task in tasks]
        version = actor.version_for(requests, version)
        groups = [self._group(task, request, renderer) for task, request in zip(tasks, requests, strict=True)]
        attempts = [attempt for group in groups for attempt in group]
        has_turns = self._config.has_turns
        schedule = _Schedule(groups, sampler.capacity, renderer.limits.max_new_tokens) if has_turns else None
        with ExitStack() as stack:
            each: Callable[..., Iterator[list[Message]]] = map
            if has_turns:
                stack.enter_context(sampler.holding())
                pool = ThreadPoolExecutor(self._config.reward.concurrency)
                # On a stop, closing the worlds comes first, and frees the threads that wait for them.
                stack.callback(pool.shutdown, cancel_futures=True)
                stack.push(lambda kind, *_: self.worlds.close() if kind else None)
                each = pool.map
            for going_on, beginning in schedule or [([], groups)]:
                asked = [*(attempt.next_request() for attempt in going_on), *(group[0].request for group in beginning)]
                playing = [*going_on, *(attempt for group in beginning for attempt in group)]
                completions = [one for group in actor.sample(asked, renderer.limits) for one in group]
                self._take_turns(renderer, playing, completions, each)
                if has_turns:
                    sampler.forget(attempt.row for attempt in playing if attempt.ending)
        return [attempt.as_episode(version) for attempt in attempts]

    def _group(self, task: Row, request: Request, renderer: Renderer) -> list[_Attempt]:
        budget = None
        if self._config.has_turns:
            budget = renderer.room_after(request.prompt_ids, self._config.episodes.max_tokens)
            request = replace(request, room=budget, group=task["group"])
        return [_Attempt(task, request, sample, budget) for sample in range(request.count)]

    def _take_turns(
        self,
        renderer: Renderer,
        attempts: Sequence[_Attempt],
        completions: Sequence[Completion],
        each: Callable[..., Iterator[list[Message]]],
    ) -> None:
        turns = []
        for attempt, completion in zip(attempts, completions, strict=True):
            turns.append(renderer.read_turn(attempt.task, attempt.told or attempt.request.prompt_ids, completion))
            attempt.add_turn(completion, turns[-1])
        actions = [renderer.split(turn.content).text.strip() for turn in turns]
        answered = list(each(self._answer, attempts, (turn.calls for turn in turns), actions))
        for attempt, completion, replies in zip(attempts, completions, answered, strict=True):
            attempt.transcript += replies
            if not attempt.ending:
                attempt.add_told(renderer.between_turns(attempt.task, completion, replies))
        list(each(_finish, [attempt for attempt in attempts if attempt.ending and attempt.world]))

    def _answer(self, attempt: _Attempt, calls: Sequence[ToolCall], action: str) -> list[Message]:
        """What the model is told after a turn. It sets the ending if that turn is the last."""
        takes_steps = self.worlds.takes_steps(attempt.task)
        if not (takes_steps or self._config.episodes.has_tools):
            attempt.ending = "finished"
            return []
        try:
            world = attempt.world = attempt.world or self._open(attempt)
            if attempt.stop_reason == "length" and len(attempt.ids) == attempt.budget:
                attempt.ending = "out_of_tokens"
                return []
            if calls:
                replies = [_result_of(world, call) for call in calls]
            elif takes_steps:
                step = world.step(action)
                replies = [{"role": "user", "content": step.observation, "reward": step.reward}]
                attempt.ending = "finished" if step.terminated else "out_of_turns" if step.truncated else None
            else:
                replies, attempt.ending = [], "finished"
        except (NotStarted, Crashed) as error:
            attempt.ending = "not_started" if isinstance(error, NotStarted) else "crashed"
            attempt.outcome = Outcome(feedback=str(error))
            return []
        if attempt.turns == self._config.episodes.max_turns:
            attempt.ending = attempt.ending or "out_of_turns"
        return replies

    def _open(self, attempt: _Attempt) -> World | RecordedWorld:
        if self.recorded is None:
            return self.worlds.open(attempt.task)
        return RecordedWorld(self.recorded.get((attempt.task["group"], attempt.sample)))


def _as_stored(call: ToolCall) -> Row:
    entry = {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    return {**entry, "written": call.written} if call.written else entry


def _result_of(world: World | RecordedWorld, call: ToolCall) -> Message:
    content, is_error = world.call(call)
    return {"role": "tool", "name": call.name, "content": content, "is_error": is_error}


def _finish(attempt: _Attempt) -> list[Message]:
    assert attempt.world
    attempt.outcome = attempt.outcome or attempt.world.outcome()
    attempt.world.close()
    return []


class _Schedule:
    """For each call to the sampler, the episodes that go on and the groups that begin.

    Only as many play as its cache holds, the oldest first. If all did, each would be read again at every turn.
    """

    def __init__(self, groups: Iterable[list[_Attempt]], capacity: int | None, longest_turn: int) -> None:
        self._waiting, self._capacity, self._longest_turn = deque(groups), capacity or float("inf"), longest_turn
        # The turns that have been sampled, and their tokens.
        self._turns = self._tokens = 0

    def __iter__(self) -> Iterator[tuple[list[_Attempt], list[list[_Attempt]]]]:
        alive: list[_Attempt] = []
        while alive or self._waiting:
            self._used, self._last_prompt, a_turn = 0.0, tuple[int, ...](), self._usual_turn()
            going_on: list[_Attempt] = []
            for attempt in alive:
                if self._with(attempt, a_turn) > self._capacity and going_on:
                    break
                going_on.append(attempt)
            beginning = []
            while self._waiting:
                group = self._waiting[0]
                needed = self._with(group[0], len(group) * a_turn)
                if alive and (needed > _ROOM_TO_BEGIN * self._capacity or len(alive) + len(group) > _MOST_ALIVE):
                    break
                beginning.append(self._waiting.popleft())
                alive += group
            playing = [*going_on, *(attempt for group in beginning for attempt in group)]
            tokens_before = _own_tokens(playing)
            yield going_on, beginning
            self._turns += len(playing)
            self._tokens += _own_tokens(playing) - tokens_before
            alive = [attempt for attempt in alive if not attempt.ending]

    def _with(self, attempt: _Attempt, growth: float) -> float:
        """Count the tokens that this episode adds to the cache, and return the total so far."""
        prompt = attempt.request.prompt_ids
        if prompt is not self._last_prompt:
            self._used += len(prompt) - shared_length(prompt, self._last_prompt)
        self._used += len(attempt.ids) + growth
        self._last_prompt = prompt
        return self._used

    def _usual_turn(self) -> float:
        return self._tokens / self._turns if self._turns else min(_FIRST_GUESS, self._longest_turn)


def _own_tokens(attempts: Iterable[_Attempt]) -> int:
    return sum(len(attempt.logprobs) for attempt in attempts)
