"""When a phase or a run ends, and what to tell the user about it."""

from collections.abc import Sequence

from verigrad.config.algorithms import Sft
from verigrad.config.schema import Pipeline
from verigrad.text.settings import TextPipeline
from verigrad.types import PhaseStart, Row

_NO_SIGNAL = "For {idle} rounds in a row no group had both better and worse answers"
_MESSAGES = {
    "rounds": "All {rounds} rounds ran.",
    "samples": "Stopped after round {rounds}: the budget of samples is spent.",
    "plateau": "Stopped after round {rounds}: validation {score} has reached a plateau.",
    "too_hard": f"Stopped after round {{rounds}}: the tasks are too hard. {_NO_SIGNAL}, since every answer was wrong. "
    "Use easier tasks or tasks.levels, or raise prompt.examples or algorithm.group_size.",
    "too_easy": f"Stopped after round {{rounds}}: the tasks are too easy. {_NO_SIGNAL}, since every answer was right. "
    "Use harder tasks or tasks.levels.",
    "no_signal": f"Stopped after round {{rounds}}: each task is either too hard or too easy. {_NO_SIGNAL}. "
    "Raise sampler.temperature, algorithm.group_size or training.prompts_per_round.",
    "no_teacher": "Stopped after round {rounds}: for {idle} rounds in a row no answer had a teacher. "
    "See algorithm.reprompt.threshold and max_tokens.",
    "nothing_accepted": "Stopped after round {rounds}: no sampled answer was both right and finished, "
    "so the last phase had nothing to train on.",
    "verifier_errors": "Stopped after round {rounds}: the verifier failed on every answer. "
    "Either it is broken, or it raises on wrong answers and the tasks are too hard. "
    "`verigrad inspect RUN --verdict error --verdict timeout` shows why.",
}


def phase_after(config: Pipeline, metrics: Sequence[Row]) -> PhaseStart:
    """The phase of the round that follows these. After the last phase has ended, that one still."""
    names, phase = list(config.by_phase), phase_of(config, metrics)
    while phase.name != names[-1] and _end_of(config, phase, metrics):
        phase = PhaseStart(names[names.index(phase.name) + 1], len(metrics))
    return phase


def phase_of(config: Pipeline, metrics: Sequence[Row]) -> PhaseStart:
    """The phase of the last of these rounds, or else the first."""
    if not (metrics and config.phases):
        return PhaseStart(next(iter(config.by_phase)), 0)
    return PhaseStart(name := metrics[-1]["phase"], [row["phase"] for row in metrics].index(name))


def ends_phase(config: Pipeline, metrics: Sequence[Row]) -> str | None:
    """Why the phase of the last of these rounds has no more, or None if it has."""
    return _end_of(config, phase_of(config, metrics), metrics)


def stop_reason(config: Pipeline, metrics: Sequence[Row]) -> str | None:
    """Why no round follows these, or None if one does."""
    reason = _end_of(config, phase_after(config, metrics), metrics)
    return reason or (None if draws_allowed(config, metrics) else "samples")


def draws_allowed(config: Pipeline, metrics: Sequence[Row]) -> int:
    """In the next round. `max_samples` is never overdrawn."""
    phase = config.in_phase(phase_after(config, metrics).name)
    if config.max_samples is None:
        return phase.algorithm.draws
    return min(phase.algorithm.draws, (config.max_samples - budget_used(metrics)) // phase.samples_a_draw)


def budget_used(metrics: Sequence[Row]) -> int:
    return int(metrics[-1]["budget_used"]) if metrics else 0


def lacks_accepted_answers(config: Pipeline, earlier: Sequence[Row]) -> bool:
    """Whether a phase needs accepted rollouts of the rounds before it, and they have none."""
    rule = config.algorithm
    needs_them = isinstance(rule, Sft) and rule.data == "rollouts" and not rule.run
    return needs_them and not any(row["accepted"] for row in earlier)


def _end_of(pipeline: Pipeline, phase: PhaseStart, so_far: Sequence[Row]) -> str | None:
    config, metrics = pipeline.in_phase(phase.name), so_far[phase.rounds_before :]
    if not metrics and lacks_accepted_answers(config, so_far):
        return "nothing_accepted"
    if isinstance(config, TextPipeline) and (reason := _lack_of_signal(config, metrics)):
        return reason
    if len(metrics) >= config.rounds:
        return "rounds"
    return "plateau" if metrics and metrics[-1].get("plateau") else None


def _lack_of_signal(config: TextPipeline, metrics: Sequence[Row]) -> str | None:
    patience = config.training.max_rounds_without_signal
    recent = metrics[-patience:]
    if len(recent) < patience or config.algorithm.is_given_answers or any(row["signal_share"] for row in recent):
        return None
    if all(row["verifier_errors"] == row["samples"] for row in recent):
        return "verifier_errors"
    accuracies = {row["accuracy"] for row in recent} - {None}
    if accuracies != {0} and all(row.get("teacher_coverage") == 0 for row in recent):
        return "no_teacher"
    return "too_hard" if accuracies == {0} else "too_easy" if accuracies == {1} else "no_signal"


def stop_message(config: Pipeline, reason: str, rounds: int) -> str:
    if isinstance(config, TextPipeline):
        return _MESSAGES[reason].format(rounds=rounds, idle=patience_of(config), score="accuracy")
    return _MESSAGES[reason].format(rounds=rounds, score="return")


def patience_of(config: TextPipeline) -> int:
    """The rounds in a row without signal that stop the last phase."""
    return [*config.by_phase.values()][-1].training.max_rounds_without_signal
