"""When a run ends, and what to tell the user about it."""

from collections.abc import Sequence

from verigrad.config.schema import Pipeline
from verigrad.tables.columns import Row

_NO_SIGNAL = "For {idle} rounds in a row no group had both better and worse answers"
_MESSAGES = {
    "rounds": "All {rounds} rounds ran.",
    "plateau": "Stopped after round {rounds}: validation accuracy has reached a plateau.",
    "too_hard": f"Stopped after round {{rounds}}: the tasks are too hard. {_NO_SIGNAL}, since every answer was wrong. "
    "Use easier tasks or tasks.levels, or raise prompt.examples or algorithm.group_size.",
    "too_easy": f"Stopped after round {{rounds}}: the tasks are too easy. {_NO_SIGNAL}, since every answer was right. "
    "Use harder tasks or tasks.levels.",
    "no_signal": f"Stopped after round {{rounds}}: each task is either too hard or too easy. {_NO_SIGNAL}. "
    "Raise sampler.temperature, algorithm.group_size or training.prompts_per_round.",
    "verifier_errors": "Stopped after round {rounds}: the verifier failed on every answer. "
    "The feedback column of rounds/verdicts says why.",
}


def stop_reason(config: Pipeline, metrics: Sequence[Row]) -> str | None:
    """Why no round follows these, or None if one does."""
    patience = config.training.max_rounds_without_signal
    recent = metrics[-patience:]
    if len(recent) == patience and not any(row["signal_share"] for row in recent):
        accuracies = {row["accuracy"] for row in recent} - {None}
        if not accuracies:
            return "verifier_errors"
        return "too_hard" if accuracies == {0} else "too_easy" if accuracies == {1} else "no_signal"
    if len(metrics) >= config.rounds:
        return "rounds"
    return "plateau" if metrics and metrics[-1].get("plateau") else None


def stop_message(config: Pipeline, reason: str, rounds: int) -> str:
    return _MESSAGES[reason].format(rounds=rounds, idle=config.training.max_rounds_without_signal)
