"""summary.json, which says at any moment where a run stands."""

from collections.abc import Sequence
from typing import Any

from verigrad.evaluation.gain import gain_by_family
from verigrad.evaluation.scores import group_by, score_split
from verigrad.loop.plan import Plan
from verigrad.loop.stopping import stop_message
from verigrad.store.files import read_json, write_json
from verigrad.store.run_folder import RunFolder
from verigrad.tables.columns import Row

_RESULTS = ("stop_reason", "message", "trained_weights", "fast_path", "baseline", "final", "best", "ema", "gain")


def mark_running(plan: Plan, folder: RunFolder) -> None:
    write_json(folder.summary, _unfinished(plan, folder.finished_rounds()))


def mark_stopped(plan: Plan, folder: RunFolder, error: BaseException) -> None:
    failed = isinstance(error, Exception)
    stopped = {"status": "failed" if failed else "interrupted", "message": str(error) if failed else None}
    write_json(folder.summary, _unfinished(plan, folder.finished_rounds()) | stopped)


def mark_completed(plan: Plan, folder: RunFolder, baseline: Sequence[Row], trained: Sequence[Row]) -> None:
    training, policies = read_json(folder.training), group_by(trained, "policy")
    summary = _unfinished(plan, training["rounds"]) | {
        "status": "completed",
        "message": stop_message(plan.config, training["stop_reason"], training["rounds"]),
        **{name: training[name] for name in ("stop_reason", "trained_weights", "fast_path")},
        "baseline": score_split(baseline),
        **{name: {"round": rows[0]["round"], **score_split(rows)} for name, rows in policies.items()},
        "gain": gain_by_family(baseline, policies["final"]),
    }
    write_json(folder.summary, summary)


def _unfinished(plan: Plan, rounds: int) -> dict[str, Any]:
    return {"pipeline": plan.name, "status": "running", "rounds": rounds, **dict.fromkeys(_RESULTS)}
