"""Give each answer one verdict, from the verifiers of its task's source."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from verigrad.config.reward import BUILT_IN_VERIFIERS, VerifierEntry
from verigrad.config.schema import Pipeline
from verigrad.config.sources import SourceEntry
from verigrad.errors import InputError
from verigrad.problems import FAMILIES
from verigrad.problems.source import OutOfTasksError, Task, TaskSource
from verigrad.rewards.calibration import Sample
from verigrad.rewards.panel import Panel
from verigrad.rewards.protocol import AS_WRITTEN, has_failed
from verigrad.rewards.scorers import Function, Processes, built_in_scorer
from verigrad.sources.mix import task_source
from verigrad.sources.understanding import Interpreter
from verigrad.verifiers.verdict import Answer, Verdict

SAMPLE_SIZE = 200
# No run has this seed, so every run tries its verifiers on the same tasks.
_SAMPLE_SEED = -2
_NEED_A_SAMPLE = ("auto", "json")


class Judge:
    def __init__(self, panels: Mapping[str, Panel], interpreters: Mapping[str, Interpreter] | None = None) -> None:
        """Both are by source. A source with an interpreter has functions, which are given its cells as written."""
        self.panels, self._interpreters = panels, interpreters or {}

    @classmethod
    def of(cls, config: Pipeline) -> "Judge":
        processes = Processes(config.reward, config.total_rounds)
        panels, interpreters = {}, {}
        for source in config.tasks.entries:
            entries = verifiers_of(source, config)
            tasks: list[Task] = []
            if any(entry.name in _NEED_A_SAMPLE or entry.name not in BUILT_IN_VERIFIERS for entry in entries):
                tasks = sample_of(source, config, SAMPLE_SIZE)
            if any(entry.name not in BUILT_IN_VERIFIERS for entry in entries):
                interpreters[source.label] = Interpreter(source.columns, "", needs_question=False)
                tasks = [with_written_answer(task, interpreters[source.label]) for task in tasks]
            sample = Sample(tasks, config.prompt.answer, config.prompt.system or "", is_table(source.name))
            panels[source.label] = make_panel(entries, processes, sample, steps=config.tasks.steps)
            _refuse_broken_functions(panels[source.label])
        return cls(panels, interpreters)

    def __call__(self, task: Mapping[str, Any], answers: Sequence[Answer]) -> list[Verdict]:
        """For the answers to one task."""
        if interpreter := self._interpreters.get(task["source"]):
            task = with_written_answer(task, interpreter)
        return self.panels[task["source"]](task, answers)


def verifiers_of(source: SourceEntry, config: Pipeline) -> list[VerifierEntry]:
    """For a task family, `auto` is its own verifier."""
    entries = source.verifiers or config.reward.verifiers
    own = {"name": source.name if source.name in FAMILIES else "auto"}
    return [entry.model_copy(update=own) if entry.name == "auto" else entry for entry in entries]


def make_panel(entries: Sequence[VerifierEntry], processes: Processes, sample: Sample, *, steps: bool) -> Panel:
    is_stated = any(entry.decides for entry in entries)
    return Panel(
        [
            built_in_scorer(entry, processes, sample, steps=steps)
            if entry.name in BUILT_IN_VERIFIERS
            else Function(
                entry, processes, sample, may_decide=not is_stated if entry.decides is None else entry.decides
            )
            for entry in entries
        ]
    )


def sample_of(source: SourceEntry, config: Pipeline, size: int) -> list[Task]:
    """Distinct training tasks."""
    (own,) = (each for each in task_source(config).sources if each.name == source.label)
    tasks: dict[str, Task] = {}
    try:
        for task in itertools.islice(TaskSource([own], config.tasks.levels).stream("train", _SAMPLE_SEED), size):
            tasks.setdefault(task["id"], task)
    except OutOfTasksError:
        if not tasks:
            raise
    return list(tasks.values())


def with_written_answer(task: Mapping[str, Any], interpreter: Interpreter) -> Task:
    row = json.loads(task.get("row") or "null")
    return {**task, AS_WRITTEN: interpreter.answer_as_written(row) if row else None}


def is_table(name: str) -> bool:
    return bool(re.search(r"\.(?:[ct]sv|xlsx)(?:\.gz)?$", name, re.IGNORECASE))


def _refuse_broken_functions(panel: Panel) -> None:
    """Every answer would count as wrong, and the scores would be those of an outage."""
    for scorer in panel.scorers:
        if isinstance(scorer, Function) and scorer.calibration.reads_answer and scorer in panel.deciders:
            references = [trial.right for trial in (*scorer.calibration.searched, *scorer.calibration.trials)]
            if references[0] and all(map(has_failed, references)):
                raise InputError(
                    f"{scorer.entry.name}: fails on the tasks' own answers, in every form that was tried: "
                    f"{references[0].feedback}\nMend it. If it wants answers in a form of its own, write that in "
                    "prompt.answer, or return a low score for what it cannot read."
                )
