"""See how the model uses its tools and its environment, and whether episodes that take no skill are paid."""

import contextlib
import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean

from verigrad.model.sampler import Limits, Request
from verigrad.text.actor import Actor
from verigrad.text.checks.answers import Probe
from verigrad.text.evaluation.diagnosis import BAD_CALLS_ADVICE, MANY_BAD_CALLS, MANY_OUT_OF_TURNS, TURNS_ADVICE
from verigrad.text.evaluation.episode_figures import describe_episodes, played, tool_results
from verigrad.text.runtime import TextRuntime
from verigrad.text.stages import play
from verigrad.types import Completion, Episode, Finding, Task

_TASKS, _MOST_TOOLS = 24, 8
# The share of tasks that a script may get right by luck.
_LUCK_OF_NOTHING, _LUCK_OF_REPEATING = 0.1, 0.5


def check_episodes(runtime: TextRuntime, found: Probe) -> Iterator[Finding]:
    if played(found.rows) and not runtime.config.algorithm.given:
        yield from _use_of_turns(runtime, found)
        yield from _shortcuts(runtime, [each for each in itertools.chain(*found.groups) if each.transcript])


def _use_of_turns(runtime: TextRuntime, found: Probe) -> Iterator[Finding]:
    rows = played(found.rows)
    figures, results = describe_episodes(rows), tool_results(rows)
    calls = ", ".join(f"{name} {count:.1f}" for name, count in figures["calls_by_tool"].items())
    evidence = f"An episode has {figures['turns']:.1f} turns." + (f" Calls an episode: {calls}." if calls else "")
    if runtime.config.episodes.has_tools and not results:
        advice = f"Show it how, with episodes.examples. One of its turns is {rows[0]['completion'][:80]!r}."
        yield Finding("no_calls", "The model never calls a tool.", evidence, advice)
    else:
        yield Finding("turns", "The model plays its episodes.", evidence, alarm=False)
    if figures["bad_calls"] >= MANY_BAD_CALLS:
        bad = next(result for result in results if result["is_error"])
        evidence = f"{figures['bad_calls']:.0%} of {len(results)} calls get an error, such as {bad['content'][:200]!r}."
        # Training soon mends some bad calls, but cannot if there is no good one.
        yield Finding("bad_calls", "Many calls fail.", evidence, BAD_CALLS_ADVICE, alarm=figures["bad_calls"] == 1)
    if (share := figures["out_of_turns"]) >= MANY_OUT_OF_TURNS:
        evidence = f"{share:.0%} of {len(rows)} do, with episodes.max_turns at {runtime.config.episodes.max_turns}."
        is_hopeless = not any(row["correct"] for row in rows)
        yield Finding("out_of_turns", "Episodes run out of turns.", evidence, TURNS_ADVICE, alarm=is_hopeless)


class _Script:
    """A sampler that gives one turn, whatever it is asked."""

    capacity = None

    def __init__(self, turn: Completion) -> None:
        self._turn = turn

    def sample(self, requests: Sequence[Request], limits: Limits) -> list[list[Completion]]:
        return [[self._within(request.room)] * request.count for request in requests]

    def _within(self, room: int | None) -> Completion:
        return Completion(self._turn.ids[:room], [], "length") if room and room < len(self._turn.ids) else self._turn

    def holding(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def forget(self, texts: Iterable[Sequence[int]]) -> None:
        """It keeps no cache."""

    def close(self) -> None:
        """It holds nothing."""


def _shortcuts(runtime: TextRuntime, sampled: Sequence[Episode]) -> Iterator[Finding]:
    tasks: list[Task] = list({each.task_id: each.task for each in sampled if each.task}.values())[:_TASKS]
    right = [each.judged.reward or 0.0 for each in sampled if each.judged.correct]
    full_marks = fmean(right) if right else float("inf")
    scripts = {"Doing nothing": (runtime.renderer.completion_of(tasks[0], ""), _LUCK_OF_NOTHING)}
    scripts |= {f"Repeating {name}": (turn, _LUCK_OF_REPEATING) for name, turn in _usual_turns(runtime, sampled)}
    shares = {}
    for label, (turn, luck) in scripts.items():
        scripted = runtime.replacing(sampler=Actor(_Script(turn), runtime.sampler.decoding))
        verdicts = [each.judged for (each,) in play(scripted, 0, tasks, lambda _, prompt: Request(prompt, 1, 0))]
        paid = [each.correct or (each.reward is not None and each.reward >= full_marks) for each in verdicts]
        if fmean(paid) > luck:
            evidence = f"It earns a right episode's reward on {sum(paid)} of {len(paid)} tasks."
            advice = "Pay for the result, and once: a reward for each step or call can be collected without end."
            yield Finding("episode_shortcut", f"{label} passes.", evidence, advice)
        else:
            shares[label] = fmean(paid)
    if len(shares) == len(scripts):
        evidence = "; ".join(f"{label[0].lower()}{label[1:]} {share:.0%}" for label, share in shares.items())
        headline = "Episodes that take no skill fail."
        yield Finding("episode_shortcuts", headline, f"The share that passes: {evidence}.", alarm=False)


def _usual_turns(runtime: TextRuntime, sampled: Sequence[Episode]) -> Iterator[tuple[str, Completion]]:
    """The model's commonest sound call of each tool, and its commonest action in an environment."""
    counts: dict[str, Counter[tuple[int, ...]]] = defaultdict(Counter)
    for episode in sampled:
        messages = json.loads(episode.transcript or "[]")
        replies = [reply for message, reply in itertools.pairwise(messages) if message["role"] == "assistant"]
        runs = itertools.groupby(zip(episode.completion_ids, episode.sampled or (), strict=True), lambda pair: pair[1])
        turns = [tuple(token for token, _ in run) for is_own, run in runs if is_own]
        for ids, reply in zip(turns, replies, strict=False):
            if not reply.get("is_error"):
                counts[f"one call of {reply['name']}" if reply["role"] == "tool" else "one action"][ids] += 1
    ends = runtime.learner.policy.end_token_ids
    for name in sorted(counts)[:_MOST_TOOLS]:
        ((ids, _),) = counts[name].most_common(1)
        yield name, Completion(list(ids), [], "end_token" if ids[-1] in ends else "stop_text")
