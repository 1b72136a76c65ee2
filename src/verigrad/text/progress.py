"""What a text run says of each round, and when it has too little signal to go on."""

import logging
from collections.abc import Iterator, Sequence

from verigrad.text.settings import TextPipeline
from verigrad.types import Row

logger = logging.getLogger(__name__)

_NO_SIGNAL = "For {idle} rounds in a row no group had both better and worse answers"


STOP_MESSAGES = {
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


def warn_of_losses(metrics: Row) -> None:
    if metrics["dropped_pairs"]:
        logger.warning("%d pairs had an empty side, or two equal ones, and were dropped.", metrics["dropped_pairs"])
    if metrics["entropy"] is None and metrics["cut_off"]:
        logger.warning("%.0f%% of the given answers were cut off at sampler.max_new_tokens.", 100 * metrics["cut_off"])
    if metrics["verifier_errors"]:
        raised, late = metrics["verifier_errors"] - metrics["verifier_timeouts"], metrics["verifier_timeouts"]
        logger.warning("The verifier failed on %d answers and timed out on %d. None is right.", raised, late)
    if not metrics["updates"]:
        logger.warning("Round %d made no update: %s.", metrics["round"], _why_no_update(metrics))


def progress_figures(metrics: Row) -> Iterator[str]:
    if metrics["phase"]:
        yield metrics["phase"]
    if metrics["accuracy"] is None and metrics["loss"] is not None:
        yield f"loss {metrics['loss']:.3f}"
    shares = {
        "correct": metrics["accuracy"],
        "signal": None if metrics["entropy"] is None else metrics["signal_share"],
        "teacher": metrics["teacher_coverage"],
        "validation": metrics["validation_accuracy"],
    }
    yield from (f"{label} {value:4.0%}" for label, value in shares.items() if value is not None)


def _why_no_update(metrics: Row) -> str:
    if metrics["teacher_coverage"] == 0 and not metrics["masked_samples"]:
        return "no answer had a peer's solution or feedback that fits in algorithm.reprompt.max_tokens"
    if metrics["dropped_pairs"]:
        return "all of its pairs were dropped"
    if metrics["signal_share"] or metrics["masked_samples"] == metrics["samples"]:
        return f"{metrics['masked_samples']} answers were masked as cut off or unscored, and no other had an advantage"
    return "no group had both better and worse answers"


def lack_of_signal(config: TextPipeline, earlier: Sequence[Row], metrics: Sequence[Row]) -> str | None:
    """Why a phase cannot learn, from the rounds before it and its own."""
    if not metrics and config.needs_own_rollouts and not any(row["accepted"] for row in earlier):
        return "nothing_accepted"
    patience = config.training.max_rounds_without_signal
    recent = metrics[-patience:]
    if len(recent) < patience or config.algorithm.given or any(row["signal_share"] for row in recent):
        return None
    if all(row["verifier_errors"] == row["samples"] for row in recent):
        return "verifier_errors"
    accuracies = {row["accuracy"] for row in recent} - {None}
    if accuracies != {0} and all(row.get("teacher_coverage") == 0 for row in recent):
        return "no_teacher"
    return "too_hard" if accuracies == {0} else "too_easy" if accuracies == {1} else "no_signal"


def patience_of(config: TextPipeline) -> int:
    """The rounds in a row without signal that stop the last phase."""
    return [*config.by_phase.values()][-1].training.max_rounds_without_signal
