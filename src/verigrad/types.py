"""The types that every part of verigrad shares. Read this first."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

if TYPE_CHECKING:
    import torch

# One row of a table, by column. store/tables.py lists the columns.
Row = dict[str, Any]
# A row of the `split` table: a question, its answer and where it came from.
Task = dict[str, Any]
# A value for each trained parameter, by its name.
Weights = dict[str, "torch.Tensor"]

# What a pipeline trains: a language model, or a policy in an environment.
KindName = Literal["text", "control"]
# From the least guarded to the most.
Split = Literal["train", "validation", "holdout"]
SPLITS: tuple[Split, ...] = get_args(Split)
StopReason = Literal["end_token", "stop_text", "length"]
Status = Literal["ok", "malformed", "error", "timeout"]
FAILURES: tuple[Status, ...] = ("error", "timeout")
AggregationMode = Literal["sequence_mean", "token_mean", "constant_length"]
# Rewards are weighted and then squared in float32, which ends at 3e38.
MAX_REWARD = 1e12


@dataclass(frozen=True)
class Completion:
    """What a sampler drew after one prompt."""

    # Through the token that ended it.
    ids: list[int]
    # At the request's temperature and before any truncation, which is what the trainer computes.
    logprobs: list[float]
    stop_reason: StopReason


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
