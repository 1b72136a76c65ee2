"""Each verifier of a pipeline, built in or a function, behind one interface."""

import contextlib
import enum
import functools
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from verigrad.config.text_settings import ENVIRONMENT, Reward, VerifierEntry
from verigrad.envs.rewards import forms
from verigrad.envs.rewards.calibration import TaskSample, calibrate, other_tasks, passes, value_of, wrong_answer_for
from verigrad.envs.rewards.functions import answer_columns
from verigrad.envs.rewards.outcomes import judged_by_environment
from verigrad.envs.rewards.process_pool import POOLED, ProcessPool
from verigrad.envs.rewards.protocol import AS_WRITTEN, Calling, Group, Reply, Score, judged_by
from verigrad.envs.rewards.retrying import RetryingVerifier
from verigrad.envs.rewards.verifier_process import VerifierProcess
from verigrad.problems import FAMILIES, LOGIC_FAMILIES, VERIFIERS
from verigrad.problems.inference import step_by_step
from verigrad.problems.verifiers import QUICK, load_built_in
from verigrad.problems.verifiers.auto import Auto
from verigrad.problems.verifiers.cells import plain_name, row_of, with_columns
from verigrad.problems.verifiers.verdict import Answer
from verigrad.types import Task
from verigrad.util.errors import InputError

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
    ENVIRONMENT = enum.auto()
    HAS_PASS_MARK = enum.auto()
    NAMED_SO = enum.auto()
    READS_TASK = enum.auto()
    READS_COMPLETION = enum.auto()
    NONE = enum.auto()


class VerifierProcesses:
    """The verifiers' processes, which sources share."""

    def __init__(self, reward: Reward, rounds: int) -> None:
        self.reward, self._rounds = reward, rounds
        self._started: dict[str, VerifierProcess] = {}

    def of(self, entry: VerifierEntry) -> RetryingVerifier:
        key = repr((entry.name, entry.options))
        if key not in self._started:
            kind = ProcessPool if entry.name in POOLED else VerifierProcess
            self._started[key] = kind(entry, self.reward.timeout, self._rounds)
        return RetryingVerifier(self._started[key], self.reward.retry_seconds, self.reward.concurrency)


class Scorer:
    """One verifier, for the tasks of one source."""

    evidence = Evidence.DISCERNING
    # What a wrong answer is known to score, which a failure must not beat.
    lowest = -1.0
    # Whether it is given the thoughts too, in their tags.
    reads_tags = False
    # Whether it can say nothing of a reference answer, for which no episode was played.
    needs_episodes = False

    def __init__(self, entry: VerifierEntry, function: Callable[..., Reply]) -> None:
        self.entry, self._function, self._calling = entry, function, Calling()

    def __call__(self, task: Mapping[str, Any], answers: Sequence[Answer]) -> list[Score | None]:
        """Score each answer, with None where the verifier does not apply."""
        return self.reply(task, answers).scores

    def reply(self, task: Mapping[str, Any], answers: Sequence[Answer]) -> Reply:
        """The scores, with what the verifier logged."""
        return self._function(task, self._as_read(answers), self._calling)

    def expecting(self, groups: Iterable[Group]) -> contextlib.AbstractContextManager[None]:
        """Say which groups will be scored next, in order, so that their calls can overlap."""
        if not isinstance(self._function, RetryingVerifier):
            return contextlib.nullcontext()
        return self._function.expecting(((task, self._as_read(answers)) for task, answers in groups), self._calling)

    def _as_read(self, answers: Sequence[Answer]) -> Sequence[Answer]:
        return [answer.joined() for answer in answers] if self.reads_tags else answers

    def is_right(self, task: Mapping[str, Any], answer: Answer, score: Score) -> bool:
        return bool(score.correct)

    def describe(self) -> str:
        return self.entry.name


class AutoScorer(Scorer):
    """`auto`: the built-in verifier that suits each task's reference."""

    def __init__(self, entry: VerifierEntry, processes: VerifierProcesses, sample: TaskSample) -> None:
        choose = Auto(sample.tasks)
        self._choose, self._sample = choose, sample
        self._named = named = functools.cache(lambda name: _built_in(VerifierEntry(name=name), processes))
        super().__init__(entry, lambda task, *others: named(choose(with_columns(task)))(task, *others))
        self._has_pooled = any(choose(with_columns(task)) in POOLED for task in sample.tasks)

    @contextlib.contextmanager
    def expecting(self, groups: Iterable[Group]) -> Iterator[None]:
        chosen = [(self._choose(with_columns(group[0])), group) for group in groups] if self._has_pooled else []
        with contextlib.ExitStack() as expectations:
            for name in {name for name, _ in chosen}.intersection(POOLED):
                verifier = self._named(name)
                assert isinstance(verifier, RetryingVerifier)
                own = [group for each, group in chosen if each == name]
                expectations.enter_context(verifier.expecting(own, self._calling))
            yield

    def describe(self) -> str:
        counts = Counter(self._choose(with_columns(task)) for task in self._sample.tasks).most_common()
        shares = [name if len(counts) == 1 else f"{name} for {n} of {len(self._sample.tasks)}" for name, n in counts]
        return f"auto, which chooses {', '.join(shares)} from the references"


class EnvironmentScorer(Scorer):
    """`environment`: the reward that an episode's environment gave."""

    # Its reward may only shape, so a verifier that compares with the reference knows better what is right.
    evidence = Evidence.ENVIRONMENT
    needs_episodes = True

    def __init__(self, entry: VerifierEntry) -> None:
        super().__init__(entry, functools.partial(judged_by_environment, entry.pass_mark))

    def describe(self) -> str:
        mark = 1 if self.entry.pass_mark is None else self.entry.pass_mark
        return f"the environment, or where it does not say, by a reward of {mark:g} or more"


class FunctionScorer(Scorer):
    """A user's function, or one of TRL's, with what trying it on the references has shown."""

    _function: RetryingVerifier

    def __init__(
        self, entry: VerifierEntry, processes: VerifierProcesses, sample: TaskSample, *, may_decide: bool
    ) -> None:
        super().__init__(entry, processes.of(entry))
        self._sample = sample
        self.calibration = calibrate(entry, self._function, sample, may_decide=may_decide)
        self._calling = self.calibration.calling
        self.evidence = self._evidence()
        self.needs_episodes = sample.has_turns and not self.calibration.is_discerning
        self._only_sleeps = self._function.process.has_slept and not self._function.process.obstacle
        self.lowest = min([0.0, *self.calibration.values])
        if self.pass_mark is not None and self.lowest >= self.pass_mark:
            self.lowest = self.pass_mark - 1
        # The last task's own pass mark, for the answers of one group.
        self._last_mark: tuple[object, float] = None, 0.0

    def reply(self, task: Mapping[str, Any], answers: Sequence[Answer]) -> Reply:
        if self.needs_episodes and not self.calibration.values and not any(each.transcript for each in answers):
            # It has never worked without an episode, and these are a check's answers, which have none.
            return Reply([None] * len(answers), [])
        return super().reply(task, answers)

    def restart(self) -> None:
        """Have the function's file loaded anew for the next call."""
        self._function.process.restart()

    @property
    def pass_mark(self) -> float | None:
        return self.calibration.pass_mark if self.entry.pass_mark is None else self.entry.pass_mark

    @property
    def _is_slow(self) -> bool:
        """Whether to spare it the calls that only double-check a pass."""
        return self._function.process.is_networked or self._only_sleeps

    def is_right(self, task: Mapping[str, Any], answer: Answer, score: Score) -> bool:
        assert score.value is not None
        if not self.calibration.is_discerning:
            if self.pass_mark is None:
                self.refuse_unknown_scale(score)
            return passes(score, 1.0 if self.pass_mark is None else self.pass_mark)
        if self.pass_mark is not None and not passes(score, self.pass_mark):
            return False
        key = task["question"], task["answer"], task.get("row")
        if self._last_mark[0] != key:
            self._last_mark = key, self._mark_of(task)
        mark = self._last_mark[1]
        if mark == math.inf or not passes(score, mark):
            return False
        is_stated = score.correct is not None or self.entry.pass_mark is not None
        return is_stated or self.pass_mark is None or not self._is_only_a_bonus(task, answer, score.value)

    def _is_only_a_bonus(self, task: Mapping[str, Any], answer: Answer, value: float) -> bool:
        """Whether bonuses for form lifted a wrong answer to the mark, as they then do on any other task too."""
        known = self.calibration
        is_usual = known.highest_wrong < value <= max(known.values) and not 0 < value < 1
        if is_usual and (len({value, *known.values}) <= 2 or self._is_slow):
            return False
        others = list(itertools.islice(other_tasks(task, self._sample.tasks), 2))
        if task["answer"] and not others:
            others = self._made_up(task)
        is_compared = False
        for elsewhere in (self(other, [answer])[0] for other in others):
            if elsewhere and (elsewhere.value is None or elsewhere.value < value):
                return False
            is_compared |= elsewhere is not None
        return is_compared or value <= known.highest_wrong

    def _made_up(self, task: Mapping[str, Any]) -> list[Task]:
        """For want of another task, this one with a wrong answer, if the function takes that for its answer."""
        right, wrong = task["answer"], forms.far_miss(task["answer"])
        row = row_of(task)
        row |= {name: str(row[name]).replace(right, wrong) for name in answer_columns(task) & row.keys()}
        other = {**task, "answer": wrong, "row": json.dumps(row), AS_WRITTEN: wrong}
        return [other] if value_of(self._score_of(other, right)) < value_of(self._score_of(task, right)) else []

    def _score_of(self, task: Mapping[str, Any], text: str) -> Score | None:
        """The score of a text as an answer, in the form that the function wants."""
        trials = self.calibration.trials
        return self(task, [forms.written(trials[0].form if trials else "{answer}", text)])[0]

    def refuse_unknown_scale(self, score: Score) -> None:
        """Refuse a score above 1 from a function whose full marks no reference has shown."""
        if score.correct is None and score.value is not None and score.value > 1 + 1e-9:
            raise InputError(
                f"{self.entry.name}: gave {score.value:g}, and no reference answer showed what a right answer scores. "
                f'Set its pass_mark, the least score that is right, as in {{name: "{self.entry.name}", '
                "pass_mark: NUMBER}."
            )

    def _mark_of(self, task: Mapping[str, Any]) -> float:
        """This task's pass mark, or infinity if any answer gets full marks, as when a reference cannot be parsed."""
        known = self.calibration
        usual = max(known.values) if self.pass_mark is None else self.pass_mark
        is_costly = self._is_slow or any(score.status == "timeout" for score in known.scores)
        is_sound = self.pass_mark is not None and not any(passes(trial.wrong, usual) for trial in known.trials)
        if not task["answer"] or (is_costly and is_sound):
            return usual
        if self.pass_mark is None and (own := self._score_of(task, task["answer"])) and own.value is not None:
            usual = value_of(own)
        wrong = (forms.far_miss(task["answer"]), wrong_answer_for(task, self._sample.tasks))
        references = (value_of(trial.right) for trial in known.trials if trial.gap > 0)
        in_full = usual if self.pass_mark is None else min(references)
        return math.inf if all(passes(self._score_of(task, text), in_full) for text in wrong) else usual

    def _evidence(self) -> Evidence:
        found, name = self.calibration, plain_name(self.entry.name.rpartition(":")[2])
        if found.is_discerning:
            return Evidence.LENIENT if found.is_lenient else Evidence.DISCERNING
        if _NAMED_FOR_FORM.search(name) and not _NAMED_FOR_CORRECTNESS.search(name):
            return Evidence.NONE
        if self.entry.pass_mark is not None or found.says_correct:
            return Evidence.HAS_PASS_MARK
        if _NAMED_FOR_CORRECTNESS.search(name):
            return Evidence.NAMED_SO
        if found.read:
            return Evidence.READS_TASK
        # It cannot tell a task's answer from another, so it is not the judge of tasks that have one.
        return Evidence.NONE if any(task["answer"] for task in self._sample.tasks) else Evidence.READS_COMPLETION

    def describe(self) -> str:
        if self.calibration.says_correct:
            return self.entry.name
        if self.pass_mark is None and self.calibration.is_discerning:
            return f"{self.entry.name}, where a right answer scores as much as its task's reference"
        mark = 1 if self.pass_mark is None else self.pass_mark
        return f"{self.entry.name}, where a right answer scores {mark:g} or more"


def built_in_scorer(entry: VerifierEntry, processes: VerifierProcesses, sample: TaskSample, *, steps: bool) -> Scorer:
    if entry.name == "auto":
        return AutoScorer(entry, processes, sample)
    if entry.name == ENVIRONMENT:
        return EnvironmentScorer(entry)
    scorer = Scorer(entry, _built_in(entry, processes, steps=steps))
    scorer.reads_tags = entry.name == "format" or "think>" in str(entry.options.get("pattern"))
    if entry.name == "format":
        scorer.evidence = Evidence.NONE
    elif _checks_only_shape(entry, sample):
        scorer.evidence = Evidence.READS_COMPLETION
    return scorer


def _built_in(entry: VerifierEntry, processes: VerifierProcesses, *, steps: bool = False) -> Callable[..., Reply]:
    """A family's verifier and one that takes linear time run here. One that an answer could stall has a process."""
    if entry.name in LOGIC_FAMILIES and steps:
        return functools.partial(judged_by, step_by_step(FAMILIES[entry.name], processes.reward.partial_credit).verify)
    if entry.name in FAMILIES:
        return functools.partial(judged_by, VERIFIERS[entry.name])
    if entry.name in QUICK:
        return functools.partial(judged_by, load_built_in(entry.name, entry.options))
    return processes.of(entry)


def _checks_only_shape(entry: VerifierEntry, sample: TaskSample) -> bool:
    if entry.name == "regex":
        return "pattern" in entry.options and "(?P<answer>" not in str(entry.options["pattern"])
    return entry.name == "json" and not any(task["answer"] for task in sample.tasks)
