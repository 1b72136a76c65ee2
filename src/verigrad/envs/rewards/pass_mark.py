"""From what score on a function's answer is right, as references, near misses and longer answers show."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from verigrad.envs.rewards import forms
from verigrad.envs.rewards.protocol import Score, has_failed
from verigrad.problems.verifiers.verdict import Answer
from verigrad.types import Task

# Shares of the gap between a right answer's score and a wrong one's: next to nothing, and most of it.
_SAME, _MOST = 0.05, 0.6
# How far a judge that is not steady may score a near miss above a wrong answer, or a right one below those seen.
_NOISE = 0.4
_PADDINGS = (2, 40)


class Trial(NamedTuple):
    """A task's own answer and a wrong one, in one form."""

    task: Task
    form: str
    wrong_answer: str
    right: Score | None
    wrong: Score | None

    @property
    def gap(self) -> float:
        """By how much the right one leads."""
        right, wrong = self.right, self.wrong
        if right is None or right.value is None:
            return 0.0
        if right.correct is not None:
            return float(right.correct) - float(bool(wrong and wrong.correct))
        if wrong is None or wrong.value is None:
            return right.value if right.value > 0 else float(wrong is not None and not right.value)
        return right.value - wrong.value


def value_of(score: Score | None) -> float:
    return 0.0 if score is None or score.value is None else score.value


def passes(score: Score | None, pass_mark: float) -> bool:
    if score is None or score.value is None:
        return False
    # Sums such as 0.1 + 0.2 differ in their last digit.
    return score.value >= pass_mark - 1e-9 * abs(pass_mark) if score.correct is None else score.correct


def find_scale(
    score: Callable[[Task, Sequence[Answer]], Sequence[Score | None]],
    in_other_forms: Sequence[Trial],
    leading: Sequence[Trial],
    stated: float | None,
) -> tuple[float | None, bool]:
    """Find the pass mark, which is None if it differs from task to task, and whether a near miss or a hedge passes.

    `leading` are the trials of the best form in which the right answer scored higher.
    """
    first = leading[0]
    answer, wrong = first.task["answer"], first.wrong_answer

    def scores(texts: Sequence[str]) -> Sequence[Score | None]:
        return score(first.task, [forms.written(first.form, text) for text in texts])

    # A function that stalls on wrong answers would do so on each of these.
    if any(trial.wrong and trial.wrong.status == "timeout" for trial in leading):
        return min(value_of(trial.right) for trial in leading), False
    far, *near = scores([forms.far_miss(answer), *forms.near_misses(answer)])
    hedges = scores([f"{answer} or {wrong}", f"{wrong} or {answer}"])
    spaced = set(map(value_of, scores([f" {answer} ", f"   {answer}   "])))
    padded = [forms.written(f"{forms.THOUGHT} " * count + f"\n{first.form}", answer) for count in _PADDINGS]
    longer = set(map(value_of, score(first.task, padded)))
    misses = [each.value for each in (far, *near) if each and each.value is not None]
    mark = _pass_mark(in_other_forms, leading, misses, spaced, longer)
    used = next(each for each in (stated, mark, value_of(first.right)) if each is not None)
    return mark, any(passes(each, used) for each in (*near, *hedges))


def _pass_mark(
    in_other_forms: Sequence[Trial],
    leading: Sequence[Trial],
    misses: list[float],
    spaced: set[float],
    longer: set[float],
) -> float | None:
    """The last three are scores on one task: of misses, and of its answer between spaces and after many words."""
    first = leading[0]
    top, gap = value_of(first.right), first.gap
    by_task = {value_of(trial.right) for trial in leading}
    if top > 0:
        # Where a right answer can score more, a 0 is no pass, even if the function raised on the wrong one.
        in_other_forms = [trial for trial in in_other_forms if value_of(trial.right) or not has_failed(trial.wrong)]
    # A bonus for form lifts right and wrong answers alike, and a right answer does not need it.
    in_full = {value_of(trial.right) for trial in in_other_forms if trial.gap >= (1 - _SAME) * gap}
    # One that gets full marks shows leniency, and no partial credit.
    misses = [top - gap, *(value for value in misses if value < top)]
    bottom, highest_miss = min(misses), max(misses)
    if highest_miss - bottom > (_SAME if len(by_task) == 1 else _NOISE) * (top - bottom):
        # It gives partial credit, so only full marks are right. Some take points off for any spaces around the answer.
        is_a_step = len(spaced) == 1 and min(spaced) > highest_miss
        return min({top, *in_full, *(spaced if is_a_step else ())}) if len(by_task) == 1 else None

    by_length = {value for value in longer if value - bottom >= gap / 2 and value != top}
    by_form = {value_of(trial.right) for trial in in_other_forms if _MOST * gap <= trial.gap < (1 - _SAME) * gap}
    lowest = min({*by_task, *in_full, *by_length, *by_form})
    if not by_length and len(by_task) == 1 and len(by_form) < 2:
        return lowest
    # Pass or fail, but shaded by length or by chance: a right answer may score under any that was seen.
    if by_length and bottom < 0 < lowest:
        return 0.0
    return min(lowest, max(lowest - _NOISE * gap, (highest_miss + lowest) / 2))
