"""A verdict as a row of its table, where each reward has a column, and the means of those columns over a round."""

import json
from collections.abc import Collection, Iterable, Sequence

from verigrad.store.tables import LOGGED, REWARDS, reward_scores
from verigrad.types import Row, Verdict
from verigrad.util.rows import mean_of, mean_or_none

_PLAIN = ("reward", "correct", "status", "feedback", "extracted")


def as_row(verdict: Verdict, reward_names: Iterable[str]) -> Row:
    """Every row has a column for each of the pipeline's rewards, so that all rounds have the same."""
    return {
        **{name: getattr(verdict, name) for name in _PLAIN},
        **{name: _as_json(getattr(verdict, name)) for name in LOGGED},
        **{REWARDS + name: verdict.scores.get(name) for name in reward_names},
    }


def verdict_in(row: Row) -> Verdict:
    logged = {name: json.loads(row[name]) for name in LOGGED if row.get(name)}
    return Verdict(**{name: row[name] for name in _PLAIN}, scores=reward_scores(row), **logged)


def reward_metrics(reward_names: Iterable[str], verdicts: Sequence[Row]) -> Row:
    """As in TRL, each reward's mean over the answers that it scored, and each logged metric's over all its values."""
    scores = [verdict["scores"] for verdict in verdicts]
    logged: dict[str, list[float]] = {}
    for verdict in verdicts:
        for name, values in verdict["logged_metrics"].items():
            logged.setdefault(name, []).extend(values)
    return {
        **{REWARDS + name: mean_of(scores, name) for name in reward_names},
        "logged_metrics": _as_json({name: mean_or_none(values) for name, values in logged.items()}),
    }


def are_worth_showing(reward_names: Collection[str]) -> bool:
    """The default verifier alone gives the whole reward, which the reports have already."""
    return any(name != "auto" for name in reward_names)


def _as_json(named: Row) -> str | None:
    return json.dumps(named, sort_keys=True) if named else None
