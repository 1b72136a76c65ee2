"""The rules that decide on a candidate, from counts alone. docs/continual.md gives the reasons for them."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from verigrad.text.evaluation.scores import Tally, clear_losses, sign_test

Outcome = Literal["promoted", "undecided", "refused"]

# With fewer test tasks than this, a loss would go unseen.
FEWEST_TEST_TASKS = 20
# How many test tasks of a category the gate asks for. It catches a loss of 20 points on these four times in five.
TASKS_A_CATEGORY = 50
# A large loss is refused on weaker evidence than a small one.
_SUSPICION = 0.1
# Refusals on one group, after which a candidate may not be behind there at all.
_PROBATION = 2


class Decision(NamedTuple):
    outcome: Outcome
    # The groups that the candidate is worse on.
    losses: list[str]


def decide(
    test: Tally, guarded: Mapping[str, Tally], significance: float, earlier_losses: Sequence[str] = ()
) -> Decision:
    """Promote a candidate, refuse it, or leave it undecided.

    `test` is a fair sample of the test tasks, and `guarded` has every group on which nothing may be lost.
    `earlier_losses` are those of every candidate that this incumbent has been tested against.
    """
    clear = clear_losses(guarded)
    losses = [name for name, each in guarded.items() if name in clear or _is_large_loss(each)]
    if losses:
        return Decision("refused", losses)
    is_better = test.won > test.lost and 2 * sign_test(test.won, test.lost) < significance
    # A loss that comes every night would otherwise slip through on a lucky one.
    is_in_doubt = any(
        each.lost > each.won and earlier_losses.count(name) >= _PROBATION for name, each in guarded.items()
    )
    return Decision("promoted" if is_better and not is_in_doubt else "undecided", [])


def against_records(changes: Mapping[str, Tally], records: Mapping[str, Tally]) -> dict[str, Tally]:
    """The further groups to guard, so that losses which are each too small to see cannot add up.

    `changes` compare the candidate with the incumbent, and `records` with an earlier policy that did better on that
    group. One that is not behind the incumbent passes, or an old loss could bar every candidate.
    """
    return {f"{name}, against its record": records[name] for name in records if changes[name].lost > changes[name].won}


def next_holders(
    changes: Mapping[str, Tally], records: Mapping[str, Tally], holders: Mapping[str, int], incumbent: int
) -> dict[str, int]:
    """Once the candidate is promoted: for each group on which it is behind the record, the generation that holds it."""
    behind = [name for name, each in {**changes, **records}.items() if each.lost > each.won]
    return {name: holders.get(name, incumbent) for name in behind}


def fewest_wins(significance: float) -> int:
    """How many more right answers a candidate needs, if it loses none."""
    return next(wins for wins in itertools.count(1) if 2 * sign_test(wins, 0) < significance)


def _is_large_loss(group: Tally) -> bool:
    """Whether a group lost a tenth of its tasks, and at least five of them unless that is over three quarters."""
    is_large = group.lost - group.won >= max(group.tasks / 10, min(5, 0.75 * group.tasks))
    return is_large and sign_test(group.lost, group.won, mid=True) < _SUSPICION


def next_start(outcome: Outcome, candidate: int, start: int, incumbent: int, *, was_refused: bool) -> int:
    """The generation that the next one trains from. `was_refused` says so of the one before this.

    Going on from an undecided candidate lets small gains add up until they are clear.
    """
    if outcome != "refused":
        return candidate
    # The loss may lie in what both started from.
    return incumbent if was_refused else start
