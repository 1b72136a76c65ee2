"""Try a reward function on answers that are known to be right or wrong.

That shows how it wants to be called, whether it tells the two apart, and what a right answer scores.
"""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from verigrad.config.reward import VerifierEntry
from verigrad.errors import InputError, suggest
from verigrad.problems.source import Task
from verigrad.rewards import forms
from verigrad.rewards.protocol import AS_WRITTEN, Calling, Score, has_failed
from verigrad.rewards.retrying import Retrying
from verigrad.rewards.trl_arguments import OF_THE_TRAINER, answer_columns, columns_of, typed
from verigrad.user_code import file_of, names_function
from verigrad.verifiers.rows import plain_name
from verigrad.verifiers.verdict import spelling

# How many tasks a form is searched on, and how many it is then tried on.
_SEARCHED, _TRIED = 2, 8
# Shares of the gap between a right answer's score and a wrong one's.
_SAME, _SLIGHT = 0.05, 0.2


class Sample(NamedTuple):
    """What is known of a source before anything is scored."""

    tasks: Sequence[Task]
    # `prompt.answer`, and any system prompt.
    form: str = "{answer}"
    system: str = ""
    # Whether its file keeps every cell as text, as a CSV does.
    is_table: bool = False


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
            return float(right.correct and not (wrong and wrong.correct))
        if wrong is None or wrong.value is None:
            return right.value if right.value > 0 else float(wrong is not None and not right.value)
        return right.value - wrong.value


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
    def form(self) -> str | None:
        return self.trials[0].form if self.trials else None

    @property
    def scores(self) -> list[Score]:
        return [score for trial in (*self.searched, *self.trials) for score in (trial.right, trial.wrong) if score]

    @property
    def values(self) -> list[float]:
        return [score.value for score in self.scores if score.value is not None]

    @property
    def highest_wrong(self) -> float:
        return max(_value(trial.wrong) for trial in (*self.searched, *self.trials) if trial.gap > 0)


def calibrate(entry: VerifierEntry, function: Retrying, sample: Sample, *, may_decide: bool) -> Calibration:
    """A function that cannot be the one to say what is right is only tried for how it wants to be called."""
    found = _Calibrator(entry, function, sample, may_decide).run()
    if not may_decide or any(task["answer"] for task in sample.tasks):
        return found
    # One of the columns that it reads may hold right answers under a name of its own, as `sql` does.
    rows = [json.loads(task.get("row") or "{}") for task in sample.tasks]
    for column in [name for name, cell in rows[0].items() if name in found.read and isinstance(cell, str)]:
        tasks = [task | {"answer": str(row.get(column) or "")} for task, row in zip(sample.tasks, rows, strict=True)]
        guessed = _Calibrator(entry, function, sample._replace(tasks=tasks), may_decide).run()
        if guessed.pass_mark is not None and not guessed.is_lenient:
            return guessed
    return found


def wrong_answer_for(task: Task, tasks: Sequence[Task]) -> str:
    """Another task's answer, which has the right form, or else a made-up one."""
    other = other_task(task, tasks)
    return other["answer"] if other else forms.far_miss(task["answer"])


def other_task(task: Task, tasks: Sequence[Task]) -> Task | None:
    own = spelling(task["answer"] or "")
    return next((each for each in tasks if each["answer"] and spelling(each["answer"]) != own), None)


class _Calibrator:
    def __init__(self, entry: VerifierEntry, function: Retrying, sample: Sample, may_decide: bool) -> None:
        self._entry, self._function, self._sample, self._may_decide = entry, function, sample, may_decide
        self._answered = [task for task in sample.tasks if task["answer"]]
        self._code = file_of(entry.name).read_text(errors="replace") if names_function(entry.name) else ""
        self._read = set(function.process.parameters) - {*OF_THE_TRAINER, "completion", "task"}
        self._mishaps = 0

    def run(self) -> Calibration:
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
        return result

    def _callings(self) -> Iterator[Calling]:
        """The likeliest first."""
        tasks, columns = self._sample.tasks, self._columns()
        if not self._function.process.takes_groups:
            yield Calling(columns=columns)
            return
        is_chat = bool(tasks[0].get("messages"))
        cells = [cell for task in tasks for cell in json.loads(task.get("row") or "{}").values()]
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
        """Those of any row. A function that needs another is refused."""
        process, tasks = self._function.process, self._sample.tasks
        own = dict.fromkeys(name for task in tasks for name in json.loads(task.get("row") or "{}"))
        offered = {name for task in tasks for name in columns_of(task, Calling())} | {*own}
        if process.takes_groups:
            offered |= set(OF_THE_TRAINER)
        else:
            offered = (offered - {"solution", "ground_truth"}) | {*own, *map(plain_name, own), "completion", "task"}
        for name, is_required in process.parameters.items():
            if is_required and name not in offered:
                raise InputError(
                    f"{process.name}: needs '{name}', which is no column of the tasks and none of its options. "
                    f"{suggest(name, own or ['question', 'answer'])}"
                )
        return tuple(dict.fromkeys([*own, *map(plain_name, own)]))

    def _reads_answer(self) -> bool:
        names = {name for task in self._answered for name in answer_columns(task)}
        return bool(self._answered) and not {*names, *map(plain_name, names), "answer"}.isdisjoint(self._read)

    def _looks_for_a_form(self) -> bool:
        """What reads nothing of the task cannot tell its answer from another."""
        return self._may_decide and bool(self._answered) and bool(self._read)

    def _search(self, calling: Calling) -> list[Trial]:
        """Each form in turn, on the first tasks that the function applies to."""
        searched: list[Trial] = []
        tasks_tried = 0
        for task in self._answered or self._sample.tasks[:1]:
            messages = json.loads(task.get("messages") or "[]")
            hints = [self._sample.system, task["question"] or "", *(turn["content"] for turn in messages)]
            for number, form in enumerate(forms.likely_forms(self._sample.form, self._code, hints)):
                searched.append(trial := self._try(task, form, calling))
                if trial.right and trial.gap > 0 and (trial.right.value == 1 or trial.right.correct):
                    return searched
                is_enough = number >= 3 and (not self._looks_for_a_form() or self._mishaps >= len(searched))
                if is_enough or (number >= 3 and all(each.right is None for each in searched[-4:])):
                    break
            tasks_tried += searched[-1].right is not None
            is_done = tasks_tried >= (_SEARCHED if self._reads_answer() else 1) or len(searched) > 200
            if is_done or any(trial.gap > 0 for trial in searched):
                break
        return searched

    def _try(self, task: Task, form: str, calling: Calling, wrong: str | None = None) -> Trial:
        right = task["answer"] or "42"
        wrong = wrong or wrong_answer_for(task | {"answer": right}, self._answered)
        reply = self._function(task, [forms.written(form, right), forms.written(form, wrong)], calling, watch=True)
        self._read.update(reply.read)
        self._mishaps += reply.met_wrong_type
        return Trial(task, form, wrong, *reply.scores)

    def _confirm(self, result: Calibration) -> None:
        """Try the best form on more tasks, each with its neighbour's answer and the other way round."""
        best = max(result.searched, key=lambda trial: (trial.gap, _value(trial.right)))
        tasks = [best.task, *(task for task in self._answered if task is not best.task)][:_TRIED]
        for number, task in enumerate(tasks):
            neighbours = [*tasks[number ^ 1 :][:1], *self._answered]
            result.trials.append(
                trial := self._try(task, best.form, result.calling, wrong_answer_for(task, neighbours))
            )
            if trial.wrong and trial.wrong.status == "timeout":
                break
        applying = [trial for trial in result.trials if trial.right]
        leading = [trial for trial in applying if trial.gap > 0]
        # A function that only prefers some texts, such as short ones, leads in half of such pairs.
        has_pairs = len(applying) > 1 or result.reads_answer
        result.is_discerning = has_pairs and len(leading) > len(applying) / 2
        if result.is_discerning:
            self._find_pass_mark(result, leading)
        worked = (leading or applying or [best])[0]
        answers = {worked.task["answer"]: worked.right, worked.wrong_answer: worked.wrong}
        self._function.controls = [
            (worked.task, forms.written(best.form, answer), result.calling)
            for answer, score in answers.items()
            if score and not has_failed(score)
        ]

    def _find_pass_mark(self, result: Calibration, leading: list[Trial]) -> None:
        first = leading[0]
        task, form, answer, wrong = first.task, first.form, first.task["answer"], first.wrong_answer
        top = _value(first.right)
        texts = [forms.near_miss(answer), f"{answer} or {wrong}", f"{wrong} or {answer}"]
        probes = [forms.written(form, text) for text in texts]
        probes.append(forms.written(f"{forms.THOUGHT} {forms.THOUGHT}\n{form}", answer))
        near, *hedges, longer = self._function(task, probes, result.calling).scores

        has_no_partial_credit = abs(_value(near) - _value(first.wrong)) <= _SAME * first.gap
        if has_no_partial_credit and 0 < abs(_value(longer) - top) <= _SLIGHT * first.gap:
            # Pass or fail, shaded by length: no right answer is sure to reach the reference's own score.
            result.pass_mark = 0.0 if top - first.gap < 0 < top else top - first.gap / 2
        elif len({_value(trial.right) for trial in leading}) == 1:
            # A bonus for form lifts right and wrong answers alike, and a right answer does not need it.
            widest = max(trial.gap for trial in result.searched)
            whole = (_value(trial.right) for trial in result.searched if trial.gap >= (1 - _SAME) * widest)
            result.pass_mark = min([top, *whole])

        mark = next(each for each in (self._entry.pass_mark, result.pass_mark, top) if each is not None)
        result.is_lenient = passes(near, mark) or all(passes(hedge, mark) for hedge in hedges)


def passes(score: Score | None, pass_mark: float) -> bool:
    if score is None or score.value is None:
        return False
    # Sums such as 0.1 + 0.2 differ in their last digit.
    return score.value >= pass_mark - 1e-9 * abs(pass_mark) if score.correct is None else score.correct


def _value(score: Any) -> float:
    return 0.0 if score is None or score.value is None else score.value
