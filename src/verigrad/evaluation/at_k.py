"""Scores over several samples of one problem."""

import math
from collections import Counter
from collections.abc import Sequence


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a correct one."""
    if k > samples:
        raise ValueError(f"pass@{k} needs at least {k} samples, not {samples}")
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def cons_at_k(answers: Sequence[str | None], correct: Sequence[bool], k: int) -> float:
    """Whether the commonest of the first k answers is correct. None does not vote; a tie goes to the earliest."""
    votes = Counter(answer for answer in answers[:k] if answer is not None)
    return float(correct[answers.index(votes.most_common(1)[0][0])]) if votes else 0.0
