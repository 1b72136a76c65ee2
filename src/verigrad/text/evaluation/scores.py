"""A policy's scores on a set of tasks, and how two policies compare task by task.

An answer that the verifier failed on counts, and is not right.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

import scipy

from verigrad.text.evaluation.episode_figures import describe_episodes, played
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
    too_long = sum(row["stop_reason"] == "long_prompt" for row in scored)
    return {
        **({"too_long": too_long} if too_long else {}),
        **({"episodes": describe_episodes(played(scored))} if played(scored) else {}),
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


Name = TypeVar("Name")
_SIGNIFICANCE = 0.05
# With fewer changed answers than this, even losing them all could be chance.
_FEWEST_CHANGES = 5


def pair_up(before: Sequence[Row], after: Sequence[Row]) -> list[tuple[Row, Row]]:
    earlier = {row["task_id"]: row for row in greedy_rows(before)}
    return [(earlier[row["task_id"]], row) for row in greedy_rows(after) if row["task_id"] in earlier]


def paired_gain(before: Sequence[Row], after: Sequence[Row]) -> dict[str, Any] | None:
    """The change in greedy accuracy, with Agresti and Min's 95% interval and McNemar's exact test.

    A change on a task whose answer was malformed on either side is put down to format. That is generous to
    format, since the malformed answer may have been wrong as well.
    """
    pairs = pair_up(before, after)
    if not pairs:
        return None
    changes = [new["correct"] - old["correct"] for old, new in pairs]
    by_format = sum(change for change, pair in zip(changes, pairs, strict=True) if not all(map(is_well_formed, pair)))
    won, lost, n = changes.count(1), changes.count(-1), len(pairs)
    centre = (won - lost) / (n + 2)
    margin = float(scipy.stats.norm.ppf(0.975)) * math.sqrt(((won + lost + 1) / (n + 2) - centre**2) / (n + 2))
    return {
        "difference": (won - lost) / n,
        "n": n,
        "interval": [max(-1.0, centre - margin), min(1.0, centre + margin)],
        "p_value": float(scipy.stats.binomtest(won, won + lost).pvalue) if won + lost else 1.0,
        "from_format": by_format / n,
        "from_content": (won - lost - by_format) / n,
    }


def clear_direction(gain: dict[str, Any] | None, significance: float = _SIGNIFICANCE) -> int:
    """1 for a gain and -1 for a loss that is larger than chance would give, or else 0."""
    # With few changed answers the interval is approximate, so the exact test has to agree with it.
    if gain is None or gain["interval"][0] <= 0 <= gain["interval"][1] or gain["p_value"] >= significance:
        return 0
    return 1 if gain["difference"] > 0 else -1


def gain_by_family(before: Sequence[Row], after: Sequence[Row]) -> dict[str, Any] | None:
    overall = paired_gain(before, after)
    families = {family: paired_gain(before, rows) for family, rows in group_by(after, "category").items()}
    return overall and {**overall, "by_family": families}


class Tally(NamedTuple):
    """Two policies' greedy answers to the same tasks."""

    tasks: int
    # Right under the first policy.
    before: int
    # Right under the second alone, and under the first alone.
    won: int
    lost: int

    @property
    def after(self) -> int:
        return self.before + self.won - self.lost

    def __str__(self) -> str:
        return f"{self.before:,} to {self.after:,} right of {self.tasks:,}"


def tally(before: Sequence[Row], after: Sequence[Row]) -> Tally:
    marks = [(old["correct"], new["correct"]) for old, new in pair_up(before, after)]
    right = sum(old for old, _ in marks)
    return Tally(len(marks), right, marks.count((False, True)), marks.count((True, False)))


def tallies_by(column: str, before: Sequence[Row], after: Sequence[Row]) -> dict[str, Tally]:
    earlier = group_by(before, column)
    return {name: tally(earlier.get(name, []), rows) for name, rows in group_by(after, column).items()}


def sign_test(more: int, fewer: int, *, mid: bool = False) -> float:
    """The chance that a fair coin favours one side this much. With `mid`, the outcome that was seen counts half."""
    flips = more + fewer
    ways = 2 * sum(math.comb(flips, count) for count in range(fewer + 1)) - mid * math.comb(flips, fewer)
    return float(ways / 2 ** (flips + 1))


def clear_losses(tallies: Mapping[Name, Tally]) -> list[Name]:
    """The groups that fell by more than chance would give, when so many are looked at (Bonferroni's correction)."""
    tested = {name: each for name, each in tallies.items() if each.won + each.lost >= _FEWEST_CHANGES}
    return [name for name, each in tested.items() if sign_test(each.lost, each.won) < _SIGNIFICANCE / len(tested)]


_RETENTION, _PERTURBED = "retention/", "holdout/"


def as_retention(row: Row) -> Row:
    return row | {"source": _RETENTION + row["source"]}


def as_perturbed(row: Row, name: str) -> Row:
    return row | {"source": _PERTURBED + name, "task_id": f"{name}/{row['task_id']}"}


def retention_answers(rows: Sequence[Row]) -> list[Row]:
    """Those among `rows`, each with its set's name as its source."""
    return _among(rows, _RETENTION)


def by_perturbation(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """Each perturbation's answers, with the ids that the tasks have in the hold-out."""
    return group_by((row | {"task_id": row["task_id"].partition("/")[2]} for row in _among(rows, _PERTURBED)), "source")


def _among(rows: Sequence[Row], prefix: str) -> list[Row]:
    return [row | {"source": row["source"].removeprefix(prefix)} for row in rows if row["source"].startswith(prefix)]


def score_retention(before: Sequence[Row], after: Sequence[Row]) -> dict[str, Any]:
    earlier = group_by(before, "source")
    return {name: _change(earlier[name], answers) for name, answers in group_by(after, "source").items()}


def score_perturbations(before: Sequence[Row], after: Sequence[Row], clean: Sequence[Row]) -> dict[str, Any]:
    """`clean` is the final policy on the hold-out as it is."""
    earlier, scores = by_perturbation(before), {}
    for name, answers in by_perturbation(after).items():
        asked = {row["task_id"] for row in answers}
        unchanged = [row for row in clean if row["task_id"] in asked]
        scores[name] = _change(earlier[name], answers) | {"final_clean": accuracy(unchanged)}
    return scores


def _change(before: Sequence[Row], after: Sequence[Row]) -> dict[str, Any]:
    return {"baseline": accuracy(before), "final": accuracy(after), "gain": paired_gain(before, after)}
