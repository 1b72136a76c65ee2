"""The promotion test: the candidate and the incumbent answer the same tasks, and the gate decides."""

import logging
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from verigrad.experiments.continual.gate import against_records, decide, next_holders
from verigrad.experiments.continual.generation import Generation, PromotionTasks
from verigrad.loop.job import Job
from verigrad.model.loading import untrained_weights
from verigrad.store.files import read_json, write_json
from verigrad.store.parquet import read_table, write_table
from verigrad.store.tables import make_table
from verigrad.text.evaluation.scores import Tally, paired_gain, retention_answers, tally
from verigrad.text.results import answer_retention_sets
from verigrad.text.runtime import TextRuntime
from verigrad.text.shown_examples import adapter_sees_examples
from verigrad.types import Row, Weights
from verigrad.util.rows import group_by

logger = logging.getLogger(__name__)


def compare_with_incumbent(job: Job, generation: Generation) -> bool:
    """The candidate is the last policy. One that was chosen on validation would have an edge in this test."""
    folder, evidence, policies = job.folder, generation.evidence, _Policies(job, generation)
    tasks = make_table("split", evidence.tasks)
    logger.info("Testing the candidate against the incumbent on %d tasks.", len(tasks))
    old, new = (policies.answers(number, tasks) for number in (generation.parent, generation.number))
    write_table(folder.split("promotion"), "split", tasks, key="")
    write_table(folder.promotion_answers, "evaluation", make_table("evaluation", old + new), job.plan.key("train"))

    fair = {task["id"] for task in evidence.sample}
    old_sample, new_sample = ([row for row in rows if row["task_id"] in fair] for rows in (old, new))
    test, significance = tally(old_sample, new_sample), generation.config.promotion.significance
    changes, records, holders = _by_group(policies, generation, old, new, evidence)
    guarded = {"the test tasks": test, **changes, **_by_age(old, new, evidence), **against_records(changes, records)}
    earlier = [event for event in generation.history.tested() if event.parent == generation.parent]
    decision = decide(test, guarded, significance, [name for event in earlier for name in event.losses])

    starting, incumbent, candidate = map(policies.on_holdout, (0, generation.parent, generation.number))
    result = {
        "generation": generation.number,
        "parent": generation.parent,
        "start": generation.start,
        "candidate": "final",
        "round": policies.rounds,
        "incumbent_accuracy": test.before / test.tasks,
        "candidate_accuracy": test.after / test.tasks,
        "gain": paired_gain(old_sample, new_sample),
        "significance": significance,
        "passed": decision.outcome == "promoted",
        **decision._asdict(),
        "record_holders": next_holders(changes, records, holders, generation.parent),
        "test": _counts(test),
        "guarded": {name: _counts(each) for name, each in guarded.items()},
        # It has no say, so it stays a fair measure of the whole line.
        "holdout": _counts(tally(incumbent, candidate)) | {"starting": tally(starting, candidate).before},
    }
    write_json(folder.promotion, result)
    return decision.outcome == "promoted"


def _counts(pair: Tally) -> dict[str, int]:
    return {"tasks": pair.tasks, "incumbent": pair.before, "candidate": pair.after}


def _by_group(
    policies: "_Policies", generation: Generation, old: Sequence[Row], new: Sequence[Row], evidence: PromotionTasks
) -> tuple[dict[str, Tally], dict[str, Tally], dict[str, int]]:
    """For each category and retention set: the change from the incumbent, that from any record, and who holds it."""
    holders = generation.history.record_holders(generation.parent)
    changes, records = {}, {}
    categories = group_by(new, "category")
    for category, rows in categories.items() if len(categories) > 1 else ():
        name = f"the category {category}"
        changes[name] = tally(old, rows)
        if name in holders:
            tasks = make_table("split", [task for task in evidence.tasks if task["category"] == category])
            records[name] = tally(policies.answers(holders[name], tasks), rows)
    for source, rows in group_by(policies.on_retention_sets(generation.number), "source").items():
        name = f"the retention set {source}"
        changes[name] = tally(policies.on_retention_sets(generation.parent), rows)
        if name in holders:
            records[name] = tally(policies.on_retention_sets(holders[name]), rows)
    return changes, records, holders


def _by_age(old: Sequence[Row], new: Sequence[Row], evidence: PromotionTasks) -> dict[str, Tally]:
    """Each category's older tasks alone, since new rows with wrong answers could outvote them."""
    categories, groups = group_by(new, "category"), {}
    for category, rows in categories.items():
        suffix = f" of {category}" if len(categories) > 1 else ""
        size = len(rows)
        for adjective, age in (("earlier", 1), ("first", 2)):
            older = [row for row in rows if evidence.ages[row["task_id"]] >= age]
            if 0 < len(older) < size:
                groups[f"the {adjective} tasks{suffix}"] = tally(old, older)
                size = len(older)
    return groups


class _Policies:
    """The greedy answers of a line's policies, by generation. What the run has scored already is not asked again."""

    def __init__(self, job: Job, generation: Generation) -> None:
        assert isinstance(job.runtime, TextRuntime)
        self._runtime, self._generation = job.runtime, generation
        folder, own = job.folder, (generation.start, generation.number)
        self.rounds: int = read_json(folder.training)["rounds"]
        self._holdout_tasks = read_table(folder.split("holdout"), "split")
        self._holdout = dict(zip(own, map(_stored, (folder.baseline, folder.trained)), strict=True))
        self._retention = {
            number: retention_answers(_stored(path))
            for number, path in zip(own, folder.benchmarks.values(), strict=True)
        }

    def answers(self, number: int, tasks: pa.Table) -> list[Row]:
        rounds = self.rounds if number == self._generation.number else 0
        if number in (self._generation.start, self._generation.number):
            runtime = self._runtime.as_after(rounds)
        else:
            adapter = self._generation.adapter_of(number)
            runtime = self._runtime.showing_examples(adapter_sees_examples(self._runtime.pipeline, adapter))
        with runtime.learner.policy.using(self._weights(number)):
            return list(runtime.stages.evaluate(runtime, rounds, tasks, self._role(number), 0).to_pylist())

    def on_holdout(self, number: int) -> list[Row]:
        if number not in self._holdout:
            self._holdout[number] = self.answers(number, self._holdout_tasks)
        return self._holdout[number]

    def on_retention_sets(self, number: int) -> list[Row]:
        if number not in self._retention:
            with self._runtime.learner.policy.using(self._weights(number)):
                self._retention[number] = answer_retention_sets(self._runtime, self._role(number), 0)
        return self._retention[number]

    def _role(self, number: int) -> str:
        return {self._generation.number: "candidate", self._generation.parent: "incumbent"}.get(number, "earlier")

    def _weights(self, number: int) -> Weights:
        if number == self._generation.start:
            return self._runtime.learner.policy.initial_weights
        adapter = self._generation.adapter_of(number)
        learner = self._runtime.learner
        return learner.read_weights(adapter) if adapter else untrained_weights(learner.policy, learner.config.model)


def _stored(path: Path) -> list[Row]:
    return [row for row in read_table(path, "evaluation").to_pylist() if row["policy"] in ("baseline", "final")]
