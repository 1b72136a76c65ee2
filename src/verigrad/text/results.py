"""Score a text run beyond its hold-out, and gather what summary.json says of it."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import pyarrow as pa

from verigrad.envs.sources.benchmarks import BENCHMARKS, as_benchmarks_are_asked, benchmark_tasks, count_trained_on
from verigrad.envs.sources.mix import retention_sets
from verigrad.loop.kind import Kind
from verigrad.loop.stopping import ends_phase
from verigrad.store.files import read_json
from verigrad.store.parquet import read_table, read_whole_table
from verigrad.store.run_folder import RunFolder
from verigrad.store.tables import make_table
from verigrad.text.evaluation.diagnosis import Evidence, diagnose
from verigrad.text.evaluation.guessing import score_guessing
from verigrad.text.evaluation.scores import (
    as_retention,
    gain_by_family,
    is_well_formed,
    paired_gain,
    retention_answers,
    score_perturbations,
    score_retention,
    score_split,
)
from verigrad.text.perturbed import evaluate_perturbed
from verigrad.text.progress import patience_of
from verigrad.text.runtime import TextRuntime
from verigrad.text.settings import TextPipeline
from verigrad.types import Finding, Row
from verigrad.util.rows import group_by

logger = logging.getLogger(__name__)

_FIRST_WELL_FORMED = 50


def answer_retention_sets(runtime: TextRuntime, name: str, number: int) -> list[Row]:
    sets = retention_sets(runtime.pipeline)
    logger.info("Scoring the %s policy on %d retention tasks.", name, len(sets.tasks))
    return list(
        runtime.stages.evaluate(runtime.asking(sets.config, sets.examples), number, sets.tasks, name, 0).to_pylist()
    )


def further_answers(runtime: TextRuntime, holdout: pa.Table, name: str, number: int) -> pa.Table:
    """The answers to the retention sets, the benchmarks and the perturbed hold-out."""
    config, tables = runtime.pipeline, []
    if config.retention.sources:
        tables.append(make_table("evaluation", map(as_retention, answer_retention_sets(runtime, name, number))))
    if config.benchmarks.sets:
        tasks = benchmark_tasks(config)
        logger.info("Scoring the %s policy on %d benchmark tasks.", name, len(tasks))
        asking = runtime.asking(as_benchmarks_are_asked(config))
        tables.append(runtime.stages.evaluate(asking, number, tasks, name, config.evaluation.k))
    if config.perturbations:
        logger.info("Scoring the %s policy on the hold-out, perturbed: %s.", name, ", ".join(config.perturbations))
        tables.append(evaluate_perturbed(runtime, number, holdout, name))
    return pa.concat_tables(tables)


def results(
    kind: Kind, config: TextPipeline, folder: RunFolder, baseline: Sequence[Row], policies: Mapping[str, list[Row]]
) -> Row:
    """What a completed run adds to summary.json."""
    metrics, validated = (read_whole_table(folder, name).to_pylist() for name in ("metrics", "evaluation"))
    before, after = (read_table(path, "evaluation").to_pylist() for path in folder.benchmarks.values())
    training = read_json(folder.training)
    stop = training["stop_reason"], patience_of(config)
    sampled = [row for row in metrics if row["entropy"] is not None]
    retention = retention_answers(before), retention_answers(after)
    first_well_formed = _first_well_formed(folder, sampled)
    algorithms = [phase.algorithm for phase in config.by_phase.values()]
    advantages_cancel = all(each.advantages_cancel for each in algorithms if not each.given)
    holdout = read_table(folder.split("holdout"), "split").to_pylist()
    is_from_files = not any(entry.is_generated for entry in config.tasks.entries)
    evidence = Evidence(
        sampled,
        group_by(validated, "round"),
        baseline,
        policies["final"],
        first_well_formed,
        *stop,
        *retention,
        advantages_cancel,
        [Finding(**each) for each in training.get("last_checks", [])],
        [task["answer"] for task in holdout] if is_from_files else (),
    )
    return {
        "baseline": score_split(baseline),
        **{name: {"round": rows[0]["round"], **score_split(rows)} for name, rows in policies.items()},
        "gain": gain_by_family(baseline, policies["final"]),
        "guessing": score_guessing(config, holdout, policies["final"]),
        "phases": _phases(kind, metrics),
        "retention": score_retention(*retention),
        "benchmarks": _benchmarks(config, group_by(before, "source"), group_by(after, "source")),
        "perturbations": score_perturbations(before, after, policies["final"]),
        "diagnosis": [asdict(finding) for finding in diagnose(evidence)],
    }


def _phases(kind: Kind, metrics: Sequence[Row]) -> list[Row]:
    """How each phase ended, with those that never ran."""
    by_phase, done, phases = group_by(metrics, "phase"), 0, []
    for name, phase in kind.config.phases.items():
        done += len(rows := by_phase.get(name, []))
        unrun = kind.lack_of_signal(name, metrics[:done], [])
        phases.append(
            {
                "name": name,
                "algorithm": phase.algorithm.name,
                "rounds": len(rows),
                "stop_reason": (ends_phase(kind, metrics[:done]) if rows else unrun) or "samples",
                "validation_accuracy": rows[-1]["validation_accuracy"] if rows else None,
            }
        )
    return phases


def _first_well_formed(folder: RunFolder, sampled: Sequence[Row]) -> list[bool]:
    """From whole rounds, and no later than the middle of the run."""
    marks: list[bool] = []
    for number in (row["round"] for row in sampled[: len(sampled) // 2]):
        verdicts = read_table(folder.round_table("verdicts", number), "verdicts").to_pylist()
        marks += [row["correct"] for row in verdicts if is_well_formed(row)]
        if len(marks) >= _FIRST_WELL_FORMED:
            break
    return marks


def _benchmarks(
    config: TextPipeline, before: Mapping[str, list[Row]], after: Mapping[str, list[Row]]
) -> dict[str, Any]:
    return {
        name: {
            "title": BENCHMARKS[name].title,
            "baseline": score_split(before[name]),
            "final": score_split(answers),
            "gain": paired_gain(before[name], answers),
            "trained_on": count_trained_on(config, {row["task_id"] for row in answers}),
        }
        for name, answers in after.items()
        if name in BENCHMARKS
    }
