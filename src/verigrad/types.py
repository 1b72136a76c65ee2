"""The types that every part of verigrad shares. Read this first, and begin with `Episode`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

if TYPE_CHECKING:
    import torch

# One row of a table, by column. store/tables.py lists the columns.
Row = dict[str, Any]
# A row of the `split` table: a question, its answer and where it came from.
Task = dict[str, Any]
# One message of a conversation, in OpenAI's form. `Episode.transcript` says which keys each role has.
Message = dict[str, Any]
# A value for each trained parameter, by its name.
Weights = dict[str, "torch.Tensor"]
# Figures of an update, by their column of the `metrics` table.
Stats = dict[str, float]

# What a pipeline trains: a language model, or a policy in an environment.
KindName = Literal["text", "control"]
# From the least guarded to the most.
Split = Literal["train", "validation", "holdout"]
SPLITS: tuple[Split, ...] = get_args(Split)
# With "long_prompt", a held-back task did not fit the model, and was not asked.
StopReason = Literal["end_token", "stop_text", "length", "long_prompt"]
# Why an episode ended. An environment that has "crashed" failed on the model's action, and is no fault of the model's
# if it has "not_started".
Ending = Literal["finished", "out_of_turns", "out_of_tokens", "crashed", "not_started"]
Status = Literal["ok", "malformed", "error", "timeout"]
FAILURES: tuple[Status, ...] = ("error", "timeout")
AggregationMode = Literal["sequence_mean", "token_mean", "constant_length"]
# Rewards are weighted and then squared in float32, which ends at 3e38.
MAX_REWARD = 1e12


class Exchange(NamedTuple):
    """All that the model needs to score an answer."""

    prompt_ids: Sequence[int]
    completion_ids: Sequence[int]
    # For each of the completion's ids, whether it is the model's own. None means that all are.
    sampled: Sequence[bool] | None = None

    @property
    def own_ids(self) -> Sequence[int]:
        """The model's own tokens, which are the only ones that are predicted and trained on."""
        return self.completion_ids if self.sampled is None else list(compress(self.completion_ids, self.sampled))


@dataclass(frozen=True)
class Completion:
    """What a sampler drew after one prompt: one turn."""

    # Through the token that ended it.
    ids: list[int]
    # At the request's temperature and before any truncation, which is what the trainer computes.
    logprobs: list[float]
    stop_reason: StopReason


class ToolCall(NamedTuple):
    """A call that the model wrote."""

    name: str
    arguments: dict[str, Any]
    # Why it could not be read, in words for the model. Such a call is not made.
    fault: str | None = None
    # The text of such a call, for people to read.
    written: str = ""


class Outcome(NamedTuple):
    """What an environment said of an episode."""

    # The sum of its steps' rewards, or what `get_reward` gave. None if it gives none, or has failed.
    reward: float | None = None
    # None if it did not say.
    correct: bool | None = None
    # If it has failed, this is why.
    feedback: str = ""
    # Its public attributes that are plain data, for reward functions that take `environments`.
    state: dict[str, Any] | None = None


class Logged(NamedTuple):
    """What reward functions gave to TRL's `log_metric` and `log_extra` as they scored one answer."""

    # Every value, by its name.
    metrics: Mapping[str, Sequence[float]] = {}
    extra: Mapping[str, Any] = {}


@dataclass(frozen=True, slots=True)
class Verdict:
    """What a verifier says about one answer."""

    # None from a verifier means that it failed. In a run's tables, it means that no reward applies to the answer.
    reward: float | None
    correct: bool
    status: Status
    feedback: str
    # One spelling for every way to say the same answer, so that samples can vote.
    extracted: str | None = None
    # Each reward's own score by its name, before its weight. It is None where that reward gave none, or failed.
    scores: Mapping[str, float | None] = field(default_factory=dict, compare=False)
    # The two parts of a `Logged`.
    logged_metrics: Mapping[str, Sequence[float]] = field(default_factory=dict, compare=False)
    logged_extra: Mapping[str, Any] = field(default_factory=dict, compare=False)


@dataclass(frozen=True, eq=False)
class Episode:
    """One attempt at one task. Each stage fills in more of it, and stores its part in a table.

    It is one row of ids that only grows: a prompt, and then the model's turns with what it was told between them.
    A single answer is an episode of one turn. The episodes of one task form a group.
    """

    # From `roll_out`, in the `rollouts` table.
    prompt_ids: Sequence[int]
    completion_ids: Sequence[int]
    round: int = 0
    group: int = 0
    sample: int = 0
    task_id: str = ""
    # For each of `completion_ids`, whether it is the model's own. None means that all are.
    sampled: Sequence[bool] | None = None
    turns: int = 1
    # One for each of `own_ids`. None for an answer that was given, and not sampled.
    sampler_logprobs: Sequence[float] | None = None
    # Of the last turn, or "length" if the episode ran out of tokens.
    stop_reason: StopReason = "end_token"
    # How many optimiser steps the policy had taken when it answered.
    policy_version: int = 0

    # The last turn as text, the task, and what `verify` said. The batch leaves these out, so a loss cannot read them.
    # Whatever marks a model's thoughts, in the text they are between <think> and </think>.
    completion: str | None = None
    ending: Ending = "finished"
    # With tools or an environment, all that followed the prompt, as a JSON list of messages. The model's have
    # `content` and perhaps `tool_calls`, each with a `function` of `name` and `arguments`. A tool's have `name`,
    # `content` and `is_error`. An environment's have the role "user", `content` and `reward`.
    transcript: str | None = None
    # An `Outcome` as a JSON object.
    outcome: str | None = None
    task: Task | None = None
    verdict: Verdict | None = None

    # From `filter_groups`, in the `batch` table.
    shaped_reward: float | None = None
    advantage: float | None = None
    # False masks the whole completion.
    in_loss: bool = True
    teacher_prompt_ids: Sequence[int] | None = None
    pair: int | None = None

    # From `train`, and not stored: the log-probability of each of `own_ids` before the round's first update, and
    # any other value for each of them that the algorithm has prepared.
    old_logprobs: Sequence[float] | None = None
    per_token: Mapping[str, "torch.Tensor"] = field(default_factory=dict)

    @property
    def exchange(self) -> Exchange:
        has_others = self.sampled is not None and not all(self.sampled)
        return Exchange(self.prompt_ids, self.completion_ids, self.sampled if has_others else None)

    @cached_property
    def own_ids(self) -> Sequence[int]:
        return self.exchange.own_ids

    @property
    def judged(self) -> Verdict:
        """The verdict, for code that runs after `verify` and before `train`."""
        if self.verdict is None:
            raise ValueError("this episode has no verdict. In a loss, read its shaped_reward or its advantage")
        return self.verdict


def by_group(episodes: Iterable[Episode]) -> dict[int, list[Episode]]:
    groups: dict[int, list[Episode]] = {}
    for episode in episodes:
        groups.setdefault(episode.group, []).append(episode)
    return groups


class Metric(NamedTuple):
    """A figure that an algorithm adds to the `metrics` table. One with a title is also a curve of the report."""

    title: str = ""
    caption: str = ""
    is_share: bool = False


class PhaseStart(NamedTuple):
    """A phase of a run, and where it began."""

    # None in a pipeline that names no phases.
    name: str | None
    rounds_before: int


@dataclass(frozen=True)
class Finding:
    """One thing that `verigrad check` or a run's diagnosis has to say."""

    kind: str
    headline: str
    evidence: str
    advice: str = ""
    alarm: bool = True
