"""Whether a policy has got worse on some group of tasks, such as a category or a retention set."""

from collections.abc import Mapping, Sequence
from math import comb
from typing import NamedTuple, TypeVar

from verigrad.text.evaluation.gain import pair_up
from verigrad.types import Row
from verigrad.util.rows import group_by

Name = TypeVar("Name")

_SIGNIFICANCE = 0.05
# With fewer changed answers than this, even losing them all could be chance.
_FEWEST_CHANGES = 5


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
    ways = 2 * sum(comb(flips, count) for count in range(fewer + 1)) - mid * comb(flips, fewer)
    return float(ways / 2 ** (flips + 1))


def clear_losses(tallies: Mapping[Name, Tally]) -> list[Name]:
    """The groups that fell by more than chance would give, when so many are looked at (Bonferroni's correction)."""
    tested = {name: each for name, each in tallies.items() if each.won + each.lost >= _FEWEST_CHANGES}
    return [name for name, each in tested.items() if sign_test(each.lost, each.won) < _SIGNIFICANCE / len(tested)]
