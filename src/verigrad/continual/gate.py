"""The rules that decide on a candidate, from counts alone. docs/continual.md gives the reasons for them."""

import itertools
from collections.abc import Mapping
from typing import Literal, NamedTuple

from verigrad.evaluation.regressions import Tally, clear_losses, sign_test

Outcome = Literal["promoted", "undecided", "refused"]

# With fewer test tasks than this, a loss would go unseen.
FEWEST_TEST_TASKS = 20
# How many test tasks of a category the gate asks for. It catches a loss of 20 points on these four times in five.
TASKS_A_CATEGORY = 50
# A loss of this share of a group's tasks is refused on weaker evidence, since a wrong refusal costs only a night.
_LARGE_LOSS, _SUSPICION = 0.1, 0.1


class Decision(NamedTuple):
    outcome: Outcome
    # The groups that the candidate is worse on.
    losses: list[str]


def decide(test: Tally, guarded: Mapping[str, Tally], significance: float) -> Decision:
    """`test` is a fair sample of the test tasks. `guarded` has every group on which nothing may be lost."""
    clear = clear_losses(guarded)
    if losses := [name for name, each in guarded.items() if name in clear or _is_large_loss(each)]:
        return Decision("refused", losses)
    is_better = test.won > test.lost and 2 * sign_test(test.won, test.lost) < significance
    return Decision("promoted" if is_better else "undecided", [])


def fewest_wins(significance: float) -> int:
    """How many more right answers a candidate needs, if it loses none."""
    return next(wins for wins in itertools.count(1) if 2 * sign_test(wins, 0) < significance)


def _is_large_loss(group: Tally) -> bool:
    is_large = group.lost - group.won >= _LARGE_LOSS * group.tasks
    return is_large and sign_test(group.lost, group.won, mid=True) < _SUSPICION


def next_start(outcome: Outcome, candidate: int, start: int, incumbent: int, *, was_refused: bool) -> int:
    """The generation that the next one trains from. `was_refused` says so of the one before this.

    Going on from an undecided candidate lets small gains add up until they are clear.
    """
    if outcome != "refused":
        return candidate
    # The loss may lie in what both started from.
    return incumbent if was_refused else start
