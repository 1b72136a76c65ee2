"""Compare two policies task by task: the gain overall, and the groups of tasks on which the second got worse."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import scipy

from verigrad.text.evaluation.scores import greedy_rows, is_well_formed
from verigrad.types import Row
from verigrad.util.rows import group_by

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
