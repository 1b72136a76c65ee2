"""`verigrad evaluate`, `replay` and `export`, which load a stored run's model again."""

import contextlib
import json
import os
import reprlib
from collections import Counter
from pathlib import Path

from verigrad.config.overrides import as_overrides, with_overrides
from verigrad.errors import InputError, RunError
from verigrad.loop.plan import Plan
from verigrad.policy.locate import ADAPTER_CONFIG
from verigrad.results.adapter import TrainedAdapter
from verigrad.store.run_folder import LINEAGE, RunFolder
from verigrad.workspace import Workspace, find_root

_DIFFERENCES_SHOWN = 10


def print_scores(target: str, which: str | None, pipeline: str | None, split: str, overrides: list[str]) -> None:
    path = Path(target).expanduser()
    is_folder = os.path.isdir(path)  # noqa: PTH112 - Path.is_dir raises on a name that is too long for a file
    if is_folder and ((path / LINEAGE).exists() or RunFolder(path).plan("train").exists()):
        plan = _plan_for_adapter(TrainedAdapter.find(path, which), pipeline, overrides)
    elif which:
        raise InputError(f"--adapter: {target} is not a run folder.")
    else:
        key = "lora.start" if is_folder and (path / ADAPTER_CONFIG).exists() else "model.name"
        named = {key: str(path.resolve()) if is_folder else target}
        alone = {"model.revision": None, "lora.start": None} if key == "model.name" else {}
        plan = _plan_from_pipeline(pipeline, [*as_overrides(alone | named), *overrides])

    from verigrad.results.scoring import score_policy

    print(json.dumps(score_policy(plan, split), indent=2))


def _plan_for_adapter(adapter: TrainedAdapter, pipeline: str | None, overrides: list[str]) -> Plan:
    if pipeline:
        own = adapter.config.model_dump(include={"model": {"name", "revision"}, "lora": True})
        return _plan_from_pipeline(pipeline, [*as_overrides(own), *overrides])
    _enter_workspace_of(adapter.path)
    return adapter.plan(with_overrides(adapter.config, str(adapter.path / LINEAGE), overrides))


def _plan_from_pipeline(name: str | None, overrides: list[str]) -> Plan:
    pipelines = Workspace.enter().pipelines
    if (name := name or pipelines.experiment) is None:
        raise InputError("--pipeline: name the pipeline whose tasks and prompts to use.")
    return Plan.resolve(pipelines, name, overrides)


def print_replay(run: Path, number: int, stage: str) -> None:
    folder = RunFolder(RunFolder.existing(run.expanduser()).path.resolve())
    folder.refuse_unfinished_round(number)
    _enter_workspace_of(folder.path)

    from verigrad.results.replay import Replay, differences

    stored, replayed = getattr(Replay(folder, number), stage)()
    found = list(differences(stored, replayed))
    if not found:
        print(f"The {stage} stage of round {number} gives exactly what was stored. Rows compared: {len(stored)}.")
        return
    for row, column, old, new in found[:_DIFFERENCES_SHOWN]:
        print(f"{row}: {column} was {reprlib.repr(old)}, is {reprlib.repr(new)}")
    counts = ", ".join(f"{column} in {count}" for column, count in Counter(change.column for change in found).items())
    raise RunError(f"The {stage} stage of round {number} differs from the {len(stored)} stored rows: {counts}.")


def export_model(run: Path, out: Path, which: str | None) -> None:
    adapter, out = TrainedAdapter.find(run.expanduser(), which), out.expanduser().resolve()
    _enter_workspace_of(adapter.path)

    from verigrad.results.export import export_merged

    export_merged(adapter, out)
    print(out)


def _enter_workspace_of(path: Path) -> None:
    """A run's relative paths start from its workspace: the one around it, or else the current one."""
    for start in (path, Path.cwd()):
        with contextlib.suppress(InputError):
            os.chdir(find_root(start))
            return
