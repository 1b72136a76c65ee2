"""`verigrad evaluate`."""

import json
import os
import re
from pathlib import Path
from typing import Any

from verigrad.cli.entries import entry_from_options
from verigrad.cli.stored import enter_workspace_of
from verigrad.config.overrides import apply_overrides, as_overrides, validate, with_overrides
from verigrad.config.tasks import BenchmarkEntry
from verigrad.experiments.kinds import require_text
from verigrad.experiments.plans import resolve_plan
from verigrad.experiments.trained_adapter import TrainedAdapter, find_trained, is_control_policy
from verigrad.experiments.workspace import Workspace
from verigrad.model.pinning import ADAPTER_CONFIG
from verigrad.store.integrity import check_adapter
from verigrad.store.run_folder import LINEAGE, RunFolder
from verigrad.text.planner import pin_policy
from verigrad.text.settings import TextPipeline
from verigrad.util.errors import InputError


def print_scores(
    target: str, which: str | None, pipeline: str | None, split: str, benchmarks: list[str], overrides: list[str]
) -> None:
    if benchmarks and split != "holdout":
        raise InputError(f"--split {split}: a benchmark is one set of tasks, and has no splits. Leave one option out.")
    path, own = Path(target).expanduser(), None
    is_folder = os.path.isdir(path)  # noqa: PTH112 - Path.is_dir raises on a name that is too long for a file
    # First, since their paths start from the current folder.
    sets = [_benchmark_entry(given) for given in benchmarks]
    overrides = [*as_overrides({"benchmarks.sets": sets} if sets else None), *overrides]
    if is_folder and ((path / LINEAGE).exists() or RunFolder(path).is_run()):
        if is_control_policy(trained := find_trained(path, which)):
            _print_returns(trained, split, overrides, has_tasks=bool(pipeline or sets))
            return
        adapter = TrainedAdapter.find(path, which)
        own = None if pipeline else adapter
        pipeline, config = _of_adapter(adapter, pipeline, overrides)
    elif which:
        raise InputError(f"--adapter: {target} is not a run folder.")
    else:
        key = "lora.start" if is_folder and (path / ADAPTER_CONFIG).exists() else "model.name"
        named = as_overrides({key: str(path.resolve()) if is_folder else target})
        if sets and not pipeline and key == "model.name":
            config = pin_policy(
                require_text(validate(*apply_overrides({}, {(): target}, [*named, *overrides])), target)
            )[0]
        else:
            alone = as_overrides({"model.revision": None, "lora.start": None}) if key == "model.name" else []
            pipeline, config = _of_pipeline(pipeline, [*alone, *named, *overrides])

    from verigrad.text.rescore import score_on_benchmarks, score_on_split

    scored = {"model": config.model.name, "revision": config.model.revision, "adapter": config.lora.start}
    scores = score_on_benchmarks(config) if sets else score_on_split(config, split, own)
    print(json.dumps({**scored, "pipeline": pipeline, **scores}, indent=2))


def _print_returns(policy: Path, split: str, overrides: list[str], *, has_tasks: bool) -> None:
    if has_tasks:
        raise InputError(f"{policy}: is a control policy, so --pipeline and --benchmark do not apply. Use --set.")
    check_adapter(policy)
    enter_workspace_of(policy)

    from verigrad.control.rescore import score_policy

    print(json.dumps(score_policy(policy, split, overrides), indent=2))


def _benchmark_entry(given: str) -> dict[str, Any]:
    name, _, path = given.partition("=")
    name = re.sub(r"[\W_]", "", name.lower())
    return entry_from_options(BenchmarkEntry, name=name, path=str(Path(path).absolute()) if path else None).model_dump()


def _of_adapter(adapter: TrainedAdapter, pipeline: str | None, overrides: list[str]) -> tuple[str, TextPipeline]:
    if pipeline:
        own = adapter.config.model_dump(include={"model": {"name", "revision"}, "lora": True})
        return _of_pipeline(pipeline, [*as_overrides(own), *overrides])
    enter_workspace_of(adapter.path)
    config = with_overrides(adapter.config, str(adapter.path / LINEAGE), overrides)
    return adapter.lineage["pipeline"], adapter.pinned(require_text(config, adapter.path))


def _of_pipeline(name: str | None, overrides: list[str]) -> tuple[str, TextPipeline]:
    pipelines = Workspace.enter().pipelines
    if (name := name or pipelines.experiment) is None:
        raise InputError("--pipeline: name the pipeline whose tasks and prompts to use.")
    if pipelines.has_environment(name):
        require_text(pipelines.resolve(name), f"--pipeline {name}")
    return name, require_text(resolve_plan(pipelines, name, overrides).config, name)
