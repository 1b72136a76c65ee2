"""Try a reward function on answers that are known to be right or wrong, to find from what score on one is right."""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from verigrad.config.text_settings import VerifierEntry
from verigrad.envs.rewards import forms
from verigrad.envs.rewards.functions import (
    ENVIRONMENTS,
    OF_THE_TRAINER,
    THOUGHTS,
    TRANSCRIPT,
    answer_columns,
    columns_of,
    typed,
)
from verigrad.envs.rewards.protocol import AS_WRITTEN, Calling, Score, has_failed
from verigrad.envs.rewards.retrying import RetryingVerifier
from verigrad.problems.verifiers.cells import plain_name, row_of
from verigrad.problems.verifiers.verdict import spelling
from verigrad.types import Task
from verigrad.util.errors import InputError, suggest
from verigrad.util.user_code import file_of, names_function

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


def _pass_mark(
    searched: Sequence[Trial], leading: Sequence[Trial], misses: list[float], spaced: set[float], longer: set[float]
) -> float | None:
    """The last three are scores on one task: of misses, and of its answer between spaces and after many words."""
    first = leading[0]
    top, gap = value_of(first.right), first.gap
    by_task = {value_of(trial.right) for trial in leading}
    if top > 0:
        # Where a right answer can score more, a 0 is no pass, even if the function raised on the wrong one.
        searched = [trial for trial in searched if value_of(trial.right) or not has_failed(trial.wrong)]
    # A bonus for form lifts right and wrong answers alike, and a right answer does not need it.
    in_full = {value_of(trial.right) for trial in searched if trial.gap >= (1 - _SAME) * gap}
    # One that gets full marks shows leniency, and no partial credit.
    misses = [top - gap, *(value for value in misses if value < top)]
    bottom, highest_miss = min(misses), max(misses)
    if highest_miss - bottom > (_SAME if len(by_task) == 1 else _NOISE) * (top - bottom):
        # It gives partial credit, so only full marks are right. Some take points off for any spaces around the answer.
        is_a_step = len(spaced) == 1 and min(spaced) > highest_miss
        return min({top, *in_full, *(spaced if is_a_step else ())}) if len(by_task) == 1 else None

    by_length = {value for value in longer if value - bottom >= gap / 2 and value != top}
    by_form = {value_of(trial.right) for trial in searched if _MOST * gap <= trial.gap < (1 - _SAME) * gap}
    lowest = min({*by_task, *in_full, *by_length, *by_form})
    if not by_length and len(by_task) == 1 and len(by_form) < 2:
        return lowest
    # Pass or fail, but shaded by length or by chance: a right answer may score under any that was seen.
    if by_length and bottom < 0 < lowest:
        return 0.0
    return min(lowest, max(lowest - _NOISE * gap, (highest_miss + lowest) / 2))


# How many tasks a form is searched on, and how many it is then tried on.
_SEARCHED, _TRIED, _TRIED_OVER_A_NETWORK = 2, 16, 8
# A column with so few values may say what kind of task a row is.
_KINDS = 8


class TaskSample(NamedTuple):
    """What is known of a source before anything is scored."""

    tasks: Sequence[Task]
    # `prompt.answer`, and any system prompt.
    form: str = "{answer}"
    system: str = ""
    # Whether its file keeps every cell as text, as a CSV does.
    is_table: bool = False
    # Whether its answers are episodes with tools or an environment, and whether `episodes.environment` is set.
    has_turns: bool = False
    has_environment: bool = False


@dataclass
class Calibration:
    calling: Calling
    # The parts of a task that the function takes or uses, and whether the answer is among them.
    read: set[str]
    reads_answer: bool
    # Every score of the search, and the trials of the best form on several tasks.
    searched: list[Trial]
    trials: list[Trial]
    # Whether right answers score above wrong ones, and whether a near miss or a hedge passes all the same.
    is_discerning: bool = False
    is_lenient: bool = False
    # The least score of a right answer. None if that differs from task to task, or if nothing showed it.
    pass_mark: float | None = None

    @property
    def all_trials(self) -> list[Trial]:
        return [*self.searched, *self.trials]

    @property
    def scores(self) -> list[Score]:
        return [score for trial in self.all_trials for score in (trial.right, trial.wrong) if score]

    @property
    def values(self) -> list[float]:
        return [score.value for score in self.scores if score.value is not None]

    @property
    def says_correct(self) -> bool:
        """Whether the function itself says if an answer is right."""
        return any(score.correct is not None and not has_failed(score) for score in self.scores)

    @property
    def highest_wrong(self) -> float:
        return max(value_of(trial.wrong) for trial in self.all_trials if trial.gap > 0)


def calibrate(entry: VerifierEntry, function: RetryingVerifier, sample: TaskSample, *, may_decide: bool) -> Calibration:
    """Try a function on a source's tasks. Unless it may decide what is right, only how to call it is found out."""
    found = _Calibrator(entry, function, sample, may_decide).run()
    if not may_decide or not found.searched or any(task["answer"] for task in sample.tasks):
        return found
    # One of the columns that it reads may hold right answers under a name of its own, as `sql` does.
    rows = [row_of(task) for task in sample.tasks]
    for column in [name for name, cell in rows[0].items() if name in found.read and isinstance(cell, str)]:
        tasks = [task | {"answer": str(row.get(column) or "")} for task, row in zip(sample.tasks, rows, strict=True)]
        guessed = _Calibrator(entry, function, sample._replace(tasks=tasks), may_decide).run()
        if guessed.pass_mark is not None:
            return guessed
    return found


def wrong_answer_for(task: Mapping[str, Any], tasks: Sequence[Task]) -> str:
    """Another task's answer, which has the right form, or else a made-up one."""
    return next((other["answer"] for other in other_tasks(task, tasks)), None) or forms.far_miss(task["answer"])


def other_tasks(task: Mapping[str, Any], tasks: Sequence[Task]) -> Iterator[Task]:
    """A task for each answer that is not this task's."""
    seen = {"", spelling(task["answer"] or "")}
    for other in tasks:
        if (answer := spelling(other["answer"] or "")) not in seen:
            seen.add(answer)
            yield other


class _Calibrator:
    def __init__(self, entry: VerifierEntry, function: RetryingVerifier, sample: TaskSample, may_decide: bool) -> None:
        self._entry, self._function, self._sample, self._may_decide = entry, function, sample, may_decide
        self._answered = [task for task in sample.tasks if task["answer"]]
        self._code = file_of(entry.name).read_text(errors="replace") if names_function(entry.name) else ""
        self._read = set(function.process.parameters) - {*OF_THE_TRAINER, "completion", "task"}
        self._answer_columns = {name for task in self._answered for name in answer_columns(task)}
        self._offered = {name for task in sample.tasks for name in columns_of(task, Calling())}
        self._read -= {THOUGHTS} - self._offered
        self._read |= self._offered.intersection(function.process.literals)
        self._mishaps = 0

    def run(self) -> Calibration:
        process = self._function.process
        takes_environments = process.takes_groups and ENVIRONMENTS in (*process.parameters, *process.literals)
        if takes_environments and self._sample.has_environment:
            # No environment can be made up for a reference answer, so there is nothing to try.
            calling = Calling(as_messages=True, columns=self._columns())
            return Calibration(calling, {*self._read, ENVIRONMENTS}, False, [], [])
        found = []
        for calling in self._callings():
            self._mishaps = 0
            searched = self._search(calling)
            is_found = bool(self._answered) and any(trial.gap > 0 for trial in searched)
            found.append(((is_found, -self._mishaps / len(searched)), calling, searched))
            if not self._mishaps and (is_found or not self._looks_for_a_form()):
                break
        (is_found, mishaps), calling, searched = max(found, key=lambda each: each[0])
        if not is_found and all(rank == (False, mishaps) for rank, *_ in found):
            # Nothing showed which form it wants, so it may still get either.
            calling = calling._replace(as_messages=None)
        result = Calibration(calling, self._read, self._reads_answer(), searched, [])
        if self._looks_for_a_form():
            self._confirm(result)
        # What it makes of a reference says little if it also wants to see tools used.
        result.reads_answer &= result.is_discerning or not self._sample.has_turns
        return result

    def _callings(self) -> Iterator[Calling]:
        """The ways in which the function may want to be called, the likeliest first."""
        tasks, columns = self._sample.tasks, self._columns()
        if not self._function.process.takes_groups:
            yield Calling(columns=columns)
            return
        is_chat = bool(tasks[0].get("messages")) or self._sample.has_turns
        cells = [cell for task in tasks for cell in row_of(task).values()]
        typings = [False, True] if any(typed(cell) != cell for cell in cells) else [False]
        has_lists = any(isinstance(typed(cell), list | dict) for cell in cells if isinstance(cell, str))
        if self._sample.is_table and has_lists and not re.search(r"loads\(|literal_eval", self._code):
            typings.reverse()
        differing = [task[AS_WRITTEN] for task in self._answered if task.get(AS_WRITTEN) not in (None, task["answer"])]
        finals = [False, True] if differing else [False]
        # GSM8K's workings have other numbers, which some functions would take for the answer now and then.
        if differing and all(isinstance(cell, str) and "\n#### " in cell for cell in differing):
            finals.reverse()
        for typed_cells, final_answer, as_messages in itertools.product(typings, finals, (is_chat, not is_chat)):
            yield Calling(as_messages, typed_cells, final_answer, columns)

    def _columns(self) -> tuple[str, ...]:
        """The columns of any row. A function that needs another is refused."""
        process, tasks = self._function.process, self._sample.tasks
        own = dict.fromkeys(name for task in tasks for name in row_of(task))
        columns = tuple(dict.fromkeys([*own, *map(plain_name, own)]))
        if process.takes_groups:
            offered = {*self._offered, *own, *OF_THE_TRAINER, *([ENVIRONMENTS] if self._sample.has_environment else [])}
        else:
            offered = (self._offered - {"solution", "ground_truth"}) | {*columns, "completion", "task"}
        for name, is_required in process.parameters.items():
            if is_required and name not in {*offered, THOUGHTS, TRANSCRIPT}:
                raise InputError(
                    f"{process.name}: needs '{name}', which is no column of the tasks and none of its options. "
                    f"{suggest(name, own or ['question', 'answer'])}"
                )
        return columns

    def _reads_answer(self) -> bool:
        names = {*self._answer_columns, *map(plain_name, self._answer_columns), "answer"}
        return bool(self._answered) and not names.isdisjoint(self._read)

    def _looks_for_a_form(self) -> bool:
        """Whether a search is of use. A function that reads nothing of a task cannot tell its answer from another."""
        return self._may_decide and bool(self._answered) and bool(self._read)

    def _kinds(self) -> list[list[Task]]:
        """The tasks that have answers, by the labels that the function reads. It may be meant for only one kind."""
        rows = [row_of(task) | {"category": task["category"]} for task in self._answered]
        labels = {*self._read, "category"} - self._answer_columns
        names = [name for name in labels if len({str(row.get(name)) for row in rows}) <= _KINDS]
        kinds = defaultdict(list)
        for task, row in zip(self._answered, rows, strict=True):
            kinds[tuple(str(row.get(name)) for name in names)].append(task)
        return list(kinds.values())

    def _search(self, calling: Calling) -> list[Trial]:
        """Try each form on one task after another, until the right answer leads in one."""
        searched = self._in_each_form((self._answered or self._sample.tasks)[0], calling)
        if not self._looks_for_a_form():
            return searched
        first, *others = self._kinds()
        further = [*(kind[0] for kind in others[:_KINDS]), *first[1 : _SEARCHED if self._reads_answer() else 1]]
        for task in further:
            if any(trial.gap > 0 for trial in searched):
                break
            searched += self._in_each_form(task, calling)
        return searched

    def _in_each_form(self, task: Task, calling: Calling) -> list[Trial]:
        messages = json.loads(task.get("messages") or "[]")
        hints = [self._sample.system, task["question"] or "", *(turn["content"] for turn in messages)]
        trials: list[Trial] = []
        mishaps = self._mishaps
        for form in forms.likely_forms(self._sample.form, self._code, hints):
            trial = self._try(task, form, calling)
            trials.append(trial)
            # Further forms would show any bonuses, which is not worth a slow or a paid call.
            is_costly = self._function.process.is_networked or (trial.wrong and trial.wrong.status == "timeout")
            if trial.right and trial.gap > 0 and (trial.right.correct or (is_costly and trial.right.value == 1)):
                break
            has_worked = any(each.right and not has_failed(each.right) for each in trials)
            is_hopeless = self._mishaps - mishaps == len(trials) or not any(each.right for each in trials)
            if len(trials) > 3 and (is_hopeless or (has_worked and not self._looks_for_a_form())):
                break
        return trials

    def _try(self, task: Task, form: str, calling: Calling, wrong: str | None = None) -> Trial:
        right = task["answer"] or "42"
        wrong = wrong or wrong_answer_for(task | {"answer": right}, self._answered)
        reply = self._function(task, [forms.written(form, right), forms.written(form, wrong)], calling, watch=True)
        self._read.update(reply.read)
        self._mishaps += reply.met_wrong_type
        return Trial(task, form, wrong, *reply.scores)

    def _confirm(self, result: Calibration) -> None:
        """Try the best form on more tasks, each with its neighbour's answer and the other way round."""
        best = max(result.searched, key=lambda trial: (trial.gap, value_of(trial.right)))
        kind = next(tasks for tasks in self._kinds() if any(task is best.task for task in tasks))
        tasks = list({id(task): task for task in (best.task, *kind, *self._answered)}.values())
        count = _TRIED_OVER_A_NETWORK if self._function.process.is_networked else _TRIED
        planned = [
            (task, wrong_answer_for(task, [*tasks[number ^ 1 :][:1], *self._answered]))
            for number, task in enumerate(tasks[:count])
        ]
        groups = [
            (task, [forms.written(best.form, text) for text in (task["answer"], wrong)]) for task, wrong in planned
        ]
        with self._function.expecting(groups, result.calling):
            for task, wrong in planned:
                trial = self._try(task, best.form, result.calling, wrong)
                result.trials.append(trial)
                if trial.wrong and trial.wrong.status == "timeout":
                    break
        applying = [trial for trial in result.trials if trial.right]
        leading = [trial for trial in applying if trial.gap > 0]
        # A function that only prefers some texts, such as short ones, leads in half of such pairs and trails in half.
        never_trails = result.reads_answer and all(trial.gap >= 0 for trial in applying)
        result.is_discerning = bool(leading) and (never_trails or len(leading) > max(1, len(applying) * 0.6))
        if result.is_discerning:
            result.pass_mark, result.is_lenient = self._find_scale(result, leading)
        worked = (leading or applying or [best])[0]
        for answer, score in ((worked.task["answer"], worked.right), (worked.wrong_answer, worked.wrong)):
            self._function.keep_as_control((worked.task, forms.written(best.form, answer), result.calling), score)

    def _find_scale(self, result: Calibration, leading: Sequence[Trial]) -> tuple[float | None, bool]:
        """Find the pass mark, which is None if it differs from task to task, and whether a near miss or a hedge passes.

        `leading` are the trials of the best form in which the right answer scored higher.
        """
        first = leading[0]
        answer, wrong = first.task["answer"], first.wrong_answer

        def scores(texts: Sequence[str]) -> Sequence[Score | None]:
            answers = [forms.written(first.form, text) for text in texts]
            return self._function(first.task, answers, result.calling).scores

        # A function that stalls on wrong answers would do so on each of these.
        if any(trial.wrong and trial.wrong.status == "timeout" for trial in leading):
            return min(value_of(trial.right) for trial in leading), False
        far, *near = scores([forms.far_miss(answer), *forms.near_misses(answer)])
        hedges = scores([f"{answer} or {wrong}", f"{wrong} or {answer}"])
        spaced = set(map(value_of, scores([f" {answer} ", f"   {answer}   "])))
        padded = [forms.written(f"{forms.THOUGHT} " * count + f"\n{first.form}", answer) for count in _PADDINGS]
        longer = set(map(value_of, self._function(first.task, padded, result.calling).scores))
        misses = [each.value for each in (far, *near) if each and each.value is not None]
        mark = _pass_mark(result.searched, leading, misses, spaced, longer)
        used = next(each for each in (self._entry.pass_mark, mark, value_of(first.right)) if each is not None)
        return mark, any(passes(each, used) for each in (*near, *hedges))
