"""Give each answer one verdict, from the verifiers of its task's source."""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from verigrad.config.text_settings import BUILT_IN_VERIFIERS, Prompt, TextSettings, VerifierEntry
from verigrad.envs.rewards.calibration import TaskSample
from verigrad.envs.rewards.listing import RewardNames, verifiers_of
from verigrad.envs.rewards.protocol import AS_ASKED, AS_WRITTEN, Group, Score, has_failed
from verigrad.envs.rewards.scorers import Evidence, FunctionScorer, Scorer, VerifierProcesses, built_in_scorer
from verigrad.envs.sources.mix import task_source
from verigrad.envs.sources.row_reader import RowReader
from verigrad.problems.task_source import OutOfTasksError, TaskSource
from verigrad.problems.verifiers.cells import row_of
from verigrad.problems.verifiers.verdict import CUT_OFF_THOUGHT, Answer, spelling
from verigrad.types import Logged, Task, Verdict
from verigrad.util.errors import InputError

# Each verifier that applies to an answer, with its score.
Parts = Mapping[Scorer, Score]


class Rubric:
    """Scores a task's answers with each of a source's verifiers, and combines the scores into verdicts."""

    def __init__(self, scorers: Sequence[Scorer], names: Sequence[str] = ()) -> None:
        self.scorers = scorers
        # What each one's own score is called.
        self.names = names or RewardNames().of(scorer.entry for scorer in scorers)
        # The first of these in which any applies to an answer says whether it is right.
        self._ranks = _ranked(scorers)

    @property
    def deciders(self) -> list[Scorer]:
        return next(iter(self._ranks.values()))

    @property
    def needs_episodes(self) -> bool:
        """Whether only a played episode can be right, so that an answer alone, such as a reference, shows nothing."""
        return all(scorer.needs_episodes for scorer in self.deciders)

    def __call__(self, task: Mapping[str, Any], answers: Sequence[Answer]) -> list[Verdict]:
        """No verifier sees an answer that ended inside a thought. It scores as low as any answer could."""
        finished = [answer for answer in answers if not answer.is_cut_off]
        replies = {scorer: scorer.reply(task, finished) for scorer in self.scorers} if finished else {}
        group = [
            {scorer: score for scorer, score in zip(replies, scores, strict=True) if score}
            for scores in zip(*(reply.scores for reply in replies.values()), strict=True)
        ]
        verdicts = [
            self._itemised(verdict, group[number], [reply.logged_for(number) for reply in replies.values()])
            for number, verdict in enumerate(self._verdicts(task, finished, group))
        ]
        if len(finished) == len(answers):
            return verdicts
        cut_off, others = self._cut_off(group, verdicts), iter(verdicts)
        return [cut_off if answer.is_cut_off else next(others) for answer in answers]

    def _itemised(self, verdict: Verdict, parts: Parts, logs: Sequence[Logged]) -> Verdict:
        """The verdict with each reward's own score, and all that they logged. As in TRL, a metric's name is shared."""
        named = zip(self.names, self.scorers, strict=True)
        scores = {name: parts[scorer].value if scorer in parts else None for name, scorer in named}
        metrics: dict[str, list[float]] = {}
        for log in logs:
            for name, values in log.metrics.items():
                metrics.setdefault(name, []).extend(values)
        extra = {name: value for log in logs for name, value in log.extra.items()}
        return replace(verdict, scores=scores, logged_metrics=metrics, logged_extra=extra)

    def _cut_off(self, group: Sequence[Parts], others: Sequence[Verdict]) -> Verdict:
        total = 0.0
        for scorer in self.scorers:
            given = (parts[scorer].value or 0.0 for parts in group if scorer in parts)
            total += min(scorer.entry.weight * value for value in (0.0, scorer.lowest, *given))
        rewards = (verdict.reward for verdict in others if verdict.reward is not None)
        return Verdict(min([total, *rewards]), False, "malformed", CUT_OFF_THOUGHT)

    def _verdicts(self, task: Mapping[str, Any], answers: Sequence[Answer], group: Sequence[Parts]) -> list[Verdict]:
        sound = {
            number: self._verdict(task, answers[number], parts)
            for number, parts in enumerate(group)
            if not any(map(has_failed, parts.values()))
        }
        worst = [verdict.reward for verdict in sound.values() if verdict.reward is not None]
        return [
            sound.get(number) or self._failure(answers[number], parts, group, worst)
            for number, parts in enumerate(group)
        ]

    def _verdict(self, task: Mapping[str, Any], answer: Answer, parts: Parts) -> Verdict:
        if not parts:
            # As in TRL, it is left out of its group's baseline and of the loss.
            return Verdict(None, False, "error", "No reward applies: each returned None.", spelling(answer.text))
        total = sum(scorer.entry.weight * (score.value or 0.0) for scorer, score in parts.items())
        feedback = " ".join(filter(None, (score.feedback for score in parts.values())))
        evidence, deciders = self._deciding(parts)
        passed = [scorer for scorer in deciders if scorer.is_right(task, answer, parts[scorer])]
        # Verifiers that refuse wrong answers differ only in the forms that they can read.
        correct = bool(passed) and (evidence is Evidence.DISCERNING or passed == deciders)
        if not deciders:
            feedback += " None of these says whether the answer is right."
        is_malformed = any(
            score.status == "malformed" and not (scorer in passed and score.correct is None)
            for scorer, score in parts.items()
        )
        extracted = parts[(passed or deciders)[0]].extracted if deciders else spelling(answer.text)
        return Verdict(total, correct, "malformed" if is_malformed else "ok", feedback, extracted)

    def _deciding(self, parts: Parts) -> tuple[Evidence, list[Scorer]]:
        for evidence, scorers in self._ranks.items():
            if applying := [scorer for scorer in scorers if scorer in parts]:
                if len(applying) > 1 and evidence > Evidence.LENIENT:
                    raise _cannot_tell(applying)
                return evidence, applying
        return Evidence.NONE, []

    def _failure(self, answer: Answer, parts: Parts, group: Sequence[Parts], others: Sequence[float]) -> Verdict:
        """The verdict where a verifier failed: as for a wrong answer, and no higher than any other of its group."""
        total = 0.0
        for scorer, score in parts.items():
            possible = [score.value or 0.0]
            if has_failed(score) or scorer in self.deciders:
                given = (each[scorer].value for each in group if scorer in each)
                possible = [scorer.lowest, *(value for value in given if value is not None)]
            total += min(scorer.entry.weight * value for value in possible)
        failure = next(filter(has_failed, parts.values()))
        return Verdict(min([total, *others]), False, failure.status, failure.feedback, spelling(answer.text))


def _ranked(scorers: Sequence[Scorer]) -> dict[Evidence, list[Scorer]]:
    stated = [scorer for scorer in scorers if scorer.entry.decides]
    free = [scorer for scorer in scorers if scorer.entry.decides is None]
    if stated or len(free) == 1:
        return {Evidence.STATED: stated or free}
    ranks: dict[Evidence, list[Scorer]] = {}
    for scorer in sorted(free, key=lambda scorer: scorer.evidence):
        # One that sees only the completion cannot stand in where a better one does not apply.
        is_outranked = scorer.evidence is Evidence.READS_COMPLETION and ranks.keys() - {scorer.evidence}
        if scorer.evidence is not Evidence.NONE and not is_outranked:
            ranks.setdefault(scorer.evidence, []).append(scorer)
    if not ranks:
        raise _cannot_tell(scorers)
    return ranks


def _cannot_tell(scorers: Sequence[Scorer]) -> InputError:
    names = ", ".join(scorer.entry.name for scorer in scorers)
    return InputError(
        f"reward.verifiers: it cannot be told which of these says whether an answer is right: {names}. "
        'Set `decides` on that one, as in {name: "FILE.py:function", decides: true}.'
    )


SAMPLE_SIZE = 200
# No run has this seed, so every run tries its verifiers on the same tasks.
_SAMPLE_SEED = -2
_NEED_A_SAMPLE = ("auto", "json")

Preparer = Callable[[Mapping[str, Any]], Task]


class Judge:
    """Gives a task's answers their verdicts, with the rubric of the task's source."""

    def __init__(self, rubrics: Mapping[str, Rubric], preparers: Mapping[str, Preparer] | None = None) -> None:
        """Both are by source. Only a source with reward functions has a preparer."""
        self.rubrics, self._preparers = rubrics, preparers or {}
        self.reward_names = list(dict.fromkeys(name for rubric in rubrics.values() for name in rubric.names))

    @classmethod
    def of(cls, config: TextSettings, stored: Sequence[Task] = ()) -> "Judge":
        """Make a pipeline's judge. A run's `stored` tasks stand in for a source that can no longer be read."""
        processes = VerifierProcesses(config.reward, config.total_rounds)
        # Making it hashes every task file, so that is done once, and only if a sample is needed.
        mix = functools.cache(lambda: task_source(config))
        rubrics: dict[str, Rubric] = {}
        preparers: dict[str, Preparer] = {}
        names = RewardNames()
        for source in config.tasks.entries:
            entries = verifiers_of(source, config)
            tasks: list[Task] = []
            if any(entry.name in _NEED_A_SAMPLE or entry.name not in BUILT_IN_VERIFIERS for entry in entries):
                try:
                    tasks = sample_of(mix(), source.label, SAMPLE_SIZE)
                except InputError:
                    tasks = [task for task in stored if task["source"] == source.label][:SAMPLE_SIZE]
                    if not tasks:
                        raise
            if any(entry.name not in BUILT_IN_VERIFIERS for entry in entries):
                interpreter = RowReader(source.columns, "", needs_question=False)
                preparers[source.label] = functools.partial(for_functions, interpreter, config.prompt)
                tasks = list(map(preparers[source.label], tasks))
            sample = TaskSample(
                tasks,
                config.prompt.answer,
                config.prompt.system or "",
                is_table(source.name),
                has_turns=source.is_environment or config.episodes.has_tools,
                has_environment=bool(config.episodes.environment),
            )
            own_names = names.of_source(source, config)
            rubrics[source.label] = make_rubric(entries, processes, sample, steps=config.tasks.steps, names=own_names)
            _refuse_broken_functions(rubrics[source.label])
        return cls(rubrics, preparers)

    def __call__(self, task: Mapping[str, Any], answers: Sequence[Answer]) -> list[Verdict]:
        """Judge the answers to one task."""
        return self.many([(task, answers)])[0]

    def many(self, groups: Sequence[Group]) -> list[list[Verdict]]:
        """Judge the answers to several tasks. The verdicts are those that judging one task after another gives."""
        prepared = [(self._prepared(task), answers) for task, answers in groups]
        # No verifier sees an answer that ended inside a thought.
        seen = [(task, [answer for answer in answers if not answer.is_cut_off]) for task, answers in prepared]
        with contextlib.ExitStack() as expectations:
            for source, rubric in self.rubrics.items():
                own = [(task, answers) for task, answers in seen if answers and task["source"] == source]
                for scorer in rubric.scorers:
                    expectations.enter_context(scorer.expecting(own))
            return [self.rubrics[task["source"]](task, answers) for task, answers in prepared]

    def _prepared(self, task: Mapping[str, Any]) -> Mapping[str, Any]:
        prepare = self._preparers.get(task["source"])
        return prepare(task) if prepare else task


def make_rubric(
    entries: Sequence[VerifierEntry],
    processes: VerifierProcesses,
    sample: TaskSample,
    *,
    steps: bool,
    names: Sequence[str] = (),
) -> Rubric:
    is_stated = any(entry.decides for entry in entries)
    scorers: list[Scorer] = []
    for entry in entries:
        if entry.name in BUILT_IN_VERIFIERS:
            scorers.append(built_in_scorer(entry, processes, sample, steps=steps))
        else:
            may_decide = not is_stated if entry.decides is None else entry.decides
            scorers.append(FunctionScorer(entry, processes, sample, may_decide=may_decide))
    return Rubric(scorers, names)


def sample_of(mix: TaskSource, label: str, size: int) -> list[Task]:
    """Distinct training tasks of one of the sources."""
    (own,) = (each for each in mix.sources if each.name == label)
    tasks: dict[str, Task] = {}
    try:
        for task in itertools.islice(TaskSource([own], mix.levels).stream("train", _SAMPLE_SEED), size):
            tasks.setdefault(task["id"], task)
    except OutOfTasksError:
        if not tasks:
            raise
    return list(tasks.values())


def for_functions(interpreter: RowReader, prompt: Prompt, task: Mapping[str, Any]) -> Task:
    """The task with what a function written for TRL expects of it: its answer's cell, and its whole prompt."""
    row = row_of(task)
    turns = json.loads(task.get("messages") or "null") or [{"role": "user"}]
    last = max(number for number, turn in enumerate(turns) if turn["role"] == "user")
    turns[last]["content"] = prompt.asked(task)
    if prompt.system and turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": prompt.system})
    return {**task, AS_WRITTEN: interpreter.answer_as_written(row) if row else None, AS_ASKED: turns}


def is_table(name: str) -> bool:
    return bool(re.search(r"\.(?:[ct]sv|xlsx)(?:\.gz)?$", name, re.IGNORECASE))


def _refuse_broken_functions(rubric: Rubric) -> None:
    """Refuse deciding functions that never work, with which every answer would count as wrong."""
    if rubric.needs_episodes:
        return
    functions = [scorer for scorer in rubric.deciders if isinstance(scorer, FunctionScorer)]
    if len(functions) == len(rubric.deciders) and not any(scorer.calibration.scores for scorer in functions):
        names = ", ".join(scorer.entry.name for scorer in functions)
        raise InputError(
            f"{names}: gives None for every answer that was tried, so no answer could be right. It may be down, "
            "or meant for other tasks. If it wants answers in a form of its own, write that in prompt.answer."
        )
    for scorer in functions:
        references = [trial.right for trial in scorer.calibration.all_trials if trial.right]
        if not (scorer.calibration.reads_answer and references and all(map(has_failed, references))):
            continue
        # One that raises for different reasons is reading the answers, and a task's answer may be only its target.
        reasons = {": ".join(score.feedback.split(": ")[:2]) for score in references}
        if len(reasons) == 1 or any(score.outage for score in references):
            cause = next((score for score in references if score.outage), references[0])
            raise InputError(
                f"{scorer.entry.name}: fails on the tasks' own answers, in every form that was tried: "
                f"{cause.feedback}\nMend it. If it wants answers in a form of its own, write that in "
                "prompt.answer, or return a low score for what it cannot read."
            )
