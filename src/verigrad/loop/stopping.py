"""When a phase or a run ends. All of it follows from the stored metrics, so a resume decides the same."""

from collections.abc import Sequence

from verigrad.config.schema import Pipeline
from verigrad.loop.kind import Kind
from verigrad.types import PhaseStart, Row


def phase_of(config: Pipeline, metrics: Sequence[Row]) -> PhaseStart:
    """The phase of the last of these rounds, or else the first."""
    if not (metrics and config.phases):
        return PhaseStart(next(iter(config.by_phase)), 0)
    names = [row["phase"] for row in metrics]
    return PhaseStart(names[-1], names.index(names[-1]))


def phase_after(kind: Kind, metrics: Sequence[Row]) -> PhaseStart:
    """The phase of the round that follows these. After the last phase has ended, that one still."""
    names, phase = list(kind.config.by_phase), phase_of(kind.config, metrics)
    while phase.name != names[-1] and _end_of(kind, phase, metrics):
        phase = PhaseStart(names[names.index(phase.name) + 1], len(metrics))
    return phase


def ends_phase(kind: Kind, metrics: Sequence[Row]) -> str | None:
    """Why the phase of the last of these rounds has no more, or None if it has."""
    return _end_of(kind, phase_of(kind.config, metrics), metrics)


def stop_reason(kind: Kind, metrics: Sequence[Row]) -> str | None:
    """Why no round follows these, or None if one does."""
    return _end_of(kind, phase_after(kind, metrics), metrics) or (None if draws_allowed(kind, metrics) else "samples")


def draws_allowed(kind: Kind, metrics: Sequence[Row]) -> int:
    """How often the next round may draw tasks. `max_samples` is never overdrawn."""
    config = kind.config.in_phase(phase_after(kind, metrics).name)
    if config.max_samples is None:
        return int(config.algorithm.draws)
    return int(min(config.algorithm.draws, (config.max_samples - budget_used(metrics)) // config.samples_a_draw))


def budget_used(metrics: Sequence[Row]) -> int:
    return int(metrics[-1]["budget_used"]) if metrics else 0


def _end_of(kind: Kind, phase: PhaseStart, so_far: Sequence[Row]) -> str | None:
    earlier, own = so_far[: phase.rounds_before], so_far[phase.rounds_before :]
    if reason := kind.lack_of_signal(phase.name, earlier, own):
        return reason
    if len(own) >= kind.config.in_phase(phase.name).rounds:
        return "rounds"
    return "plateau" if own and own[-1].get("plateau") else None
