"""summary.json, which says at any moment where a run stands."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from verigrad.control.diagnosis import diagnose_control
from verigrad.control.scores import paired_return_gain, score_episodes
from verigrad.envs.sources.benchmarks import BENCHMARKS, count_trained_on
from verigrad.loop.curves import read_curves
from verigrad.loop.plan import Plan
from verigrad.loop.stopping import ends_phase, lacks_accepted_answers, patience_of, stop_message
from verigrad.store.files import read_json, write_json
from verigrad.store.parquet import read_table
from verigrad.store.run_folder import RunFolder
from verigrad.store.stored_rounds import read_whole_table
from verigrad.text.evaluation.diagnosis import Evidence, diagnose
from verigrad.text.evaluation.gain import gain_by_family, paired_gain
from verigrad.text.evaluation.perturbations import score_perturbations
from verigrad.text.evaluation.retention import retention_answers, score_retention
from verigrad.text.evaluation.scores import is_well_formed, score_split
from verigrad.text.settings import TextPipeline
from verigrad.types import Row
from verigrad.util.errors import InputError, RunError, stop_behind
from verigrad.util.rows import group_by

_FIRST_WELL_FORMED = 50
_RESULTS = (
    "stop_reason",
    "message",
    "trained_weights",
    "fast_path",
    "baseline",
    "final",
    "best",
    "ema",
    "gain",
    "phases",
    "retention",
    "benchmarks",
    "perturbations",
    "checks",
    "diagnosis",
)


def mark_running(plan: Plan, folder: RunFolder) -> None:
    write_json(folder.summary, _unfinished(plan, folder.finished_rounds()))


def mark_stopped(plan: Plan, folder: RunFolder, error: BaseException) -> None:
    failed = isinstance(error, Exception)
    stopped = {"status": "failed" if failed else "interrupted", "message": str(error) if failed else None}
    write_json(folder.summary, _unfinished(plan, folder.finished_rounds()) | stopped)


def mark_completed(plan: Plan, folder: RunFolder, baseline: Sequence[Row], trained: Sequence[Row]) -> None:
    config, training, policies = plan.config, read_json(folder.training), group_by(trained, "policy")
    if isinstance(config, TextPipeline):
        results = _of_answers(config, folder, training, baseline, policies)
    else:
        results = _of_episodes(folder, baseline, policies)
    ending = {
        "status": "completed",
        "message": stop_message(config, training["stop_reason"], training["rounds"]),
        **{name: training.get(name) for name in ("stop_reason", "trained_weights", "fast_path", "checks")},
    }
    write_json(folder.summary, _unfinished(plan, training["rounds"]) | ending | results)


def _of_episodes(folder: RunFolder, baseline: Sequence[Row], policies: Mapping[str, list[Row]]) -> Row:
    scores = {name: {"round": rows[0]["round"], **score_episodes(rows)} for name, rows in policies.items()}
    gain = paired_return_gain(baseline, policies["final"])
    findings = diagnose_control(read_curves(folder), scores["final"], gain)
    return {"baseline": score_episodes(baseline), **scores, "gain": gain, "diagnosis": list(map(asdict, findings))}


def _of_answers(
    config: TextPipeline, folder: RunFolder, training: Row, baseline: Sequence[Row], policies: Mapping[str, list[Row]]
) -> Row:
    metrics, validated = (read_whole_table(folder, name).to_pylist() for name in ("metrics", "evaluation"))
    before, after = (read_table(path, "evaluation").to_pylist() for path in folder.benchmarks.values())
    stop = training["stop_reason"], patience_of(config)
    sampled = [row for row in metrics if row["entropy"] is not None]
    retention = retention_answers(before), retention_answers(after)
    first_well_formed = _first_well_formed(folder, sampled)
    evidence = Evidence(
        sampled, group_by(validated, "round"), baseline, policies["final"], first_well_formed, *stop, *retention
    )
    return {
        "baseline": score_split(baseline),
        **{name: {"round": rows[0]["round"], **score_split(rows)} for name, rows in policies.items()},
        "gain": gain_by_family(baseline, policies["final"]),
        "phases": _phases(config, metrics),
        "retention": score_retention(*retention),
        "benchmarks": _benchmarks(config, group_by(before, "source"), group_by(after, "source")),
        "perturbations": score_perturbations(before, after, policies["final"]),
        "diagnosis": [asdict(finding) for finding in diagnose(evidence)],
    }


def _phases(config: TextPipeline, metrics: Sequence[Row]) -> list[Row]:
    """Those that never ran too."""
    by_phase, done, phases = group_by(metrics, "phase"), 0, []
    for name, phase in config.phases.items():
        done += len(rows := by_phase.get(name, []))
        unrun = lacks_accepted_answers(config.in_phase(name), metrics[:done]) and "nothing_accepted"
        phases.append(
            {
                "name": name,
                "algorithm": phase.algorithm.name,
                "rounds": len(rows),
                "stop_reason": (ends_phase(config, metrics[:done]) if rows else unrun) or "samples",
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


def _unfinished(plan: Plan, rounds: int) -> dict[str, Any]:
    known = {"pipeline": plan.name, "kind": plan.config.kind, "status": "running", "rounds": rounds}
    return known | dict.fromkeys(_RESULTS)


@contextlib.contextmanager
def running(plan: Plan, folder: RunFolder) -> Iterator[None]:
    """Takes down scores and a report that are about to go out of date, and notes a failure."""
    mark_running(plan, folder)
    folder.report.unlink(missing_ok=True)
    try:
        yield
    except BaseException as error:
        stop = stop_behind(error)
        # If the disk is what failed, the first error is the one to report.
        with contextlib.suppress(InputError, RunError):
            mark_stopped(plan, folder, stop or error)
        if stop and stop is not error:
            raise stop from None
        raise
