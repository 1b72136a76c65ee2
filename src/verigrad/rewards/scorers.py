"""Each verifier of a pipeline, built in or a function, behind one interface."""

import enum
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from verigrad.config.reward import Reward, VerifierEntry
from verigrad.errors import InputError
from verigrad.problems import FAMILIES, VERIFIERS
from verigrad.problems.steps import LOGIC_FAMILIES, step_by_step
from verigrad.rewards import forms
from verigrad.rewards.built_in import QUICK, load_built_in, scores_of
from verigrad.rewards.calibration import Sample, calibrate, other_task, passes, wrong_answer_for
from verigrad.rewards.guarded import Guarded
from verigrad.rewards.protocol import Calling, Score
from verigrad.rewards.retrying import Retrying
from verigrad.verifiers.auto import Auto
from verigrad.verifiers.rows import plain_name, with_columns
from verigrad.verifiers.verdict import Answer, Verifier

_NAMED_FOR_FORM = re.compile(
    r"(?<![a-z])(?:format(?:s|ted|ting)?|tags?|xml\w*|len|length|\w*long|brevity|repetition|penalty|punishment|style)"
    r"(?![a-z])"
)
_NAMED_FOR_CORRECTNESS = re.compile(r"(?<![a-z])(?:acc|accuracy|correct|correctness)(?![a-z])")


class Evidence(enum.IntEnum):
    """Why a verifier might be the one that says whether an answer is right, from the strongest reason."""

    STATED = enum.auto()
    DISCERNING = enum.auto()
    LENIENT = enum.auto()
    HAS_PASS_MARK = enum.auto()
    NAMED_SO = enum.auto()
    READS_TASK = enum.auto()
    READS_COMPLETION = enum.auto()
    NONE = enum.auto()


class Processes:
    """The verifiers' processes, which sources share."""

    def __init__(self, reward: Reward, rounds: int) -> None:
        self.reward, self._rounds = reward, rounds
        self._started: dict[str, Guarded] = {}

    def of(self, entry: VerifierEntry) -> Retrying:
        key = entry.model_dump_json(include={"name", "options"})
        if key not in self._started:
            self._started[key] = Guarded(entry, self.reward.timeout, self._rounds)
        return Retrying(self._started[key], self.reward.retry_seconds)


class Scorer:
    """One verifier, for the tasks of one source."""

    entry: VerifierEntry
    evidence = Evidence.DISCERNING
    # What a wrong answer is known to score, which a failure must not beat.
    lowest = -1.0

    def __call__(self, task: Mapping[str, Any], answers: Sequence[Answer]) -> list[Score | None]:
        """None where it does not apply."""
        raise NotImplementedError

    def is_right(self, task: Mapping[str, Any], answer: Answer, score: Score) -> bool:
        return bool(score.correct)

    def describe(self) -> str:
        return self.entry.name


class InProcess(Scorer):
    """A task family's verifier, or a built-in one that takes linear time."""

    def __init__(self, entry: VerifierEntry, verifier: Verifier) -> None:
        self.entry, self._verifier = entry, verifier

    def __call__(self, task: Mapping[str, Any], answers: Sequence[Answer]) -> list[Score | None]:
        return scores_of(self._verifier, task, answers)


class InOwnProcess(Scorer):
    """A built-in verifier that an answer could stall."""

    def __init__(self, entry: VerifierEntry, processes: Processes) -> None:
        self.entry, self._function = entry, processes.of(entry)

    def __call__(self, task: Mapping[str, Any], answers: Sequence[Answer]) -> list[Score | None]:
        return self._function(task, answers, Calling()).scores


class Chosen(Scorer):
    """`auto`: the built-in verifier that suits each task's reference."""

    def __init__(self, entry: VerifierEntry, processes: Processes, sample: Sample) -> None:
        self.entry, self._processes, self._sample = entry, processes, sample
        self._choose = Auto(sample.tasks)
        self._scorers: dict[str, Scorer] = {}

    def __call__(self, task: Mapping[str, Any], answers: Sequence[Answer]) -> list[Score | None]:
        name = self._choose(with_columns(task))
        if name not in self._scorers:
            self._scorers[name] = built_in_scorer(VerifierEntry(name=name), self._processes, self._sample)
        return self._scorers[name](task, answers)

    def describe(self) -> str:
        counts = Counter(self._choose(with_columns(task)) for task in self._sample.tasks).most_common()
        shares = [name if len(counts) == 1 else f"{name} for {n} of {len(self._sample.tasks)}" for name, n in counts]
        return f"auto, which chooses {', '.join(shares)} from the references"


class Function(Scorer):
    """A user's function, or one of TRL's, with what trying it on the references has shown."""

    def __init__(self, entry: VerifierEntry, processes: Processes, sample: Sample, *, may_decide: bool) -> None:
        self.entry, self._function, self._sample = entry, processes.of(entry), sample
        self.calibration = calibrate(entry, self._function, sample, may_decide=may_decide)
        self.evidence = self._evidence()
        self.lowest = min([0.0, *self.calibration.values])
        if self.pass_mark is not None and self.lowest >= self.pass_mark:
            self.lowest = self.pass_mark - 1
        self._last_mark: tuple[str, float] = "", 0.0

    def __call__(self, task: Mapping[str, Any], answers: Sequence[Answer]) -> list[Score | None]:
        return self._function(task, answers, self.calibration.calling).scores

    @property
    def pass_mark(self) -> float | None:
        return self.calibration.pass_mark if self.entry.pass_mark is None else self.entry.pass_mark

    def is_right(self, task: Mapping[str, Any], answer: Answer, score: Score) -> bool:
        assert score.value is not None
        if score.correct is not None or self.entry.pass_mark is not None:
            return passes(score, self.entry.pass_mark or 0.0)
        if not self.calibration.is_discerning:
            self.refuse_unknown_scale(score)
            return passes(score, 1.0)
        if self.pass_mark is None:
            return passes(score, self._mark_of(task))
        if not passes(score, self.pass_mark):
            return False
        # A bonus for form may lift a wrong answer this far, but then it does so on any other task too.
        known = self.calibration
        is_doubtful = not known.highest_wrong < score.value <= max(known.values) or 0 < self.pass_mark < 1
        other = other_task(dict(task), self._sample.tasks) if is_doubtful else None
        elsewhere = other and self(other, [answer])[0]
        if not elsewhere or elsewhere.value is None:
            return score.value > known.highest_wrong
        return score.value > elsewhere.value

    def refuse_unknown_scale(self, score: Score) -> None:
        """For a function that no reference has shown the full marks of. Up to 1, they are taken to be 1."""
        if score.correct is None and score.value is not None and score.value > 1 + 1e-9:
            raise InputError(
                f"{self.entry.name}: gave {score.value:g}, and no reference answer showed what a right answer scores. "
                f'Set its pass_mark, the least score that is right, as in {{name: "{self.entry.name}", '
                f"pass_mark: {score.value:g}}}."
            )

    def _mark_of(self, task: Mapping[str, Any]) -> float:
        """What this task's own reference scores, where full marks differ from task to task."""
        key, form = f"{task['question']}\n{task['answer']}", self.calibration.form
        assert form
        if self._last_mark[0] != key:
            mark = max(self.calibration.values)
            if task["answer"]:
                texts = task["answer"], wrong_answer_for(dict(task), self._sample.tasks)
                right, wrong = self(task, [forms.written(form, text) for text in texts])
                if right and right.value is not None and not passes(wrong, right.value):
                    mark = right.value
            self._last_mark = key, mark
        return self._last_mark[1]

    def _evidence(self) -> Evidence:
        found, name = self.calibration, plain_name(self.entry.name.rpartition(":")[2])
        if found.is_discerning:
            return Evidence.LENIENT if found.is_lenient else Evidence.DISCERNING
        if _NAMED_FOR_FORM.search(name) and not _NAMED_FOR_CORRECTNESS.search(name):
            return Evidence.NONE
        if self.entry.pass_mark is not None or any(score.correct is not None for score in _unfailed(found.scores)):
            return Evidence.HAS_PASS_MARK
        if _NAMED_FOR_CORRECTNESS.search(name):
            return Evidence.NAMED_SO
        if found.read:
            return Evidence.READS_TASK
        # It cannot tell a task's answer from another, so it is not the judge of tasks that have one.
        return Evidence.NONE if any(task["answer"] for task in self._sample.tasks) else Evidence.READS_COMPLETION

    def describe(self) -> str:
        if any(score.correct is not None for score in _unfailed(self.calibration.scores)):
            return self.entry.name
        if self.pass_mark is None and self.calibration.is_discerning:
            return f"{self.entry.name}, where a right answer scores as much as its task's reference"
        mark = 1 if self.pass_mark is None else self.pass_mark
        return f"{self.entry.name}, where a right answer scores {mark:g} or more"


def _unfailed(scores: Sequence[Score]) -> list[Score]:
    return [score for score in scores if score.value is not None]


def built_in_scorer(entry: VerifierEntry, processes: Processes, sample: Sample, *, steps: bool = False) -> Scorer:
    if entry.name == "auto":
        return Chosen(entry, processes, sample)
    if entry.name in LOGIC_FAMILIES and steps:
        return InProcess(entry, step_by_step(FAMILIES[entry.name], processes.reward.partial_credit).verify)
    if entry.name in FAMILIES:
        return InProcess(entry, VERIFIERS[entry.name])
    is_quick = entry.name in QUICK
    scorer = InProcess(entry, load_built_in(entry.name, entry.options)) if is_quick else InOwnProcess(entry, processes)
    if entry.name == "format":
        scorer.evidence = Evidence.NONE
    elif _checks_only_shape(entry, sample):
        scorer.evidence = Evidence.READS_COMPLETION
    return scorer


def _checks_only_shape(entry: VerifierEntry, sample: Sample) -> bool:
    if entry.name == "regex":
        return "pattern" in entry.options and "(?P<answer>" not in str(entry.options["pattern"])
    return entry.name == "json" and not any(task["answer"] for task in sample.tasks)
