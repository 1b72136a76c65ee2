"""One policy's scores on one split. An answer that the verifier failed on counts, and is not right."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from verigrad.types import FAILURES, Row
from verigrad.util.intervals import share_with_interval
from verigrad.util.rows import group_by, mean_or_none


def greedy_rows(rows: Iterable[Row]) -> list[Row]:
    return [row for row in rows if row["greedy"]]


def is_well_formed(row: Row) -> bool:
    """A verifier's failure says nothing about the answer's form."""
    return bool(row["status"] != "malformed")


def accuracy(rows: Sequence[Row]) -> dict[str, Any]:
    """Greedy accuracy, with its 95% Wilson interval."""
    return share_with_interval([row["correct"] for row in greedy_rows(rows)])


def _sampled_scores(rows: Sequence[Row]) -> dict[str, Any]:
    problems = list(group_by((row for row in rows if not row["greedy"]), "task_id").values())
    k = max(map(len, problems), default=0)
    marks = [[row["correct"] for row in samples] for samples in problems]
    answers = [[row["extracted"] for row in samples] for samples in problems]
    return {
        "k": k,
        "avg_at_k": mean_or_none(map(fmean, marks)),
        "pass_at_k": mean_or_none(pass_at_k(k, sum(correct), k) for correct in marks),
        "cons_at_k": mean_or_none(cons_at_k(*problem, k) for problem in zip(answers, marks, strict=True)),
    }


def score_split(rows: Sequence[Row]) -> dict[str, Any]:
    scored = greedy_rows(rows)
    return {
        **accuracy(rows),
        "well_formed": mean_or_none(map(is_well_formed, scored)),
        "cut_off": mean_or_none(row["stop_reason"] == "length" for row in scored),
        "verifier_errors": sum(row["status"] in FAILURES for row in rows),
        **_sampled_scores(rows),
        "by_family": {
            family: {
                **accuracy(members),
                "by_level": {str(level): accuracy(part) for level, part in group_by(members, "difficulty").items()},
            }
            for family, members in group_by(rows, "category").items()
        },
    }


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a correct one."""
    if k > samples:
        raise ValueError(f"pass@{k} needs at least {k} samples, not {samples}")
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def cons_at_k(answers: Sequence[str | None], correct: Sequence[bool], k: int) -> float:
    """Whether the commonest of the first k answers is correct. None does not vote; a tie goes to the earliest."""
    votes = Counter(answer for answer in answers[:k] if answer is not None)
    return float(correct[answers.index(votes.most_common(1)[0][0])]) if votes else 0.0
