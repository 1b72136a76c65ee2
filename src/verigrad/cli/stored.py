"""The commands that read what runs stored: `verigrad inspect`, `replay`, `export`, `evaluate` and `history`."""

import contextlib
import json
import logging
import os
import re
import reprlib
from collections import Counter
from pathlib import Path
from typing import Any

from verigrad.cli.standalone import entry_from_options
from verigrad.config.overrides import apply_overrides, as_overrides, validate
from verigrad.config.text_settings import BenchmarkEntry
from verigrad.experiments.continual.line import History, history_rows
from verigrad.experiments.plans import (
    find_adapter,
    find_trained,
    kind_of,
    read_plan,
    require_text,
    resolve_plan,
    settings_of,
)
from verigrad.experiments.workspace import Workspace
from verigrad.model.pinning import ADAPTER_CONFIG
from verigrad.orchestration.workspace_stages import workspace_stages
from verigrad.report.view import RolloutFilter, name_of
from verigrad.store.files import read_json
from verigrad.store.run_folder import LINEAGE, RunFolder, refuse_inside_run
from verigrad.text.inputs import pin_policy
from verigrad.text.settings import TextPipeline
from verigrad.util.errors import InputError, RunError, suggest
from verigrad.util.paths import find_root
from verigrad.util.terminal import plain_table, results_console

logger = logging.getLogger(__name__)

_DIFFERENCES_SHOWN = 10


def enter_workspace_of(path: Path) -> None:
    """Change to the workspace around a run, or else the current one. The run's relative paths start there."""
    for start in (path, Path.cwd()):
        with contextlib.suppress(InputError):
            os.chdir(find_root(start))
            return


def print_rollouts(run: Path, wanted: RolloutFilter, *, as_json: bool) -> None:
    folder = RunFolder.existing(run.expanduser())
    for number in wanted.rounds:
        folder.refuse_unfinished_round(number)
    read_plan(folder).kind.view.print_rollouts(folder, wanted, as_json=as_json)


def print_replay(run: Path, number: int, stage: str) -> None:
    folder = RunFolder(RunFolder.existing(run.expanduser()).path.resolve())
    folder.refuse_unfinished_round(number)
    enter_workspace_of(folder.path)

    from verigrad.experiments.stage_replay import Replay, differences

    plan = read_plan(folder, trains=True)
    with workspace_stages(plan.kind) as stages:
        stored, replayed = getattr(Replay(folder, number, plan, stages), stage)()
    found = list(differences(stored, replayed))
    if not found:
        print(f"The {stage} stage of round {number} gives exactly what was stored. Rows compared: {len(stored)}.")
        return
    for row, column, old, new in found[:_DIFFERENCES_SHOWN]:
        print(f"{row}: {column} was {reprlib.repr(old)}, is {reprlib.repr(new)}")
    counts = ", ".join(f"{column} in {count}" for column, count in Counter(change.column for change in found).items())
    raise RunError(f"The {stage} stage of round {number} differs from the {len(stored)} stored rows: {counts}.")


def export_model(run: Path, out: Path, which: str | None) -> None:
    adapter = find_adapter(run.expanduser(), which)
    out = out.expanduser().resolve()
    refuse_inside_run(out)
    enter_workspace_of(adapter.path)
    if adapter.run and adapter.run.promotion.exists() and not read_json(adapter.run.promotion)["passed"]:
        logger.warning("This generation was not promoted. Its line's `promoted` is the adapter that was.")

    from verigrad.experiments.export import export_merged

    with workspace_stages(kind_of(adapter.config)) as stages:
        export_merged(adapter, out, stages)
    print(out)


def print_served_scores(
    target: str, which: str | None, split: str, url: str, model: str | None, concurrency: int
) -> None:
    from verigrad.model.chat_server import ChatServer

    with contextlib.closing(ChatServer(url)) as server:
        adapter = find_adapter(Path(target).expanduser(), which, "so --url does not apply.")
        if adapter.config.has_turns:
            raise InputError(f"--url: {target} plays episodes, and a chat request has no tools or environment.")
        enter_workspace_of(adapter.path)
        model = server.choose_model(model)

        from verigrad.text.served import score_served

        with workspace_stages(kind_of(adapter.config)) as stages:
            print(json.dumps(score_served(adapter, stages, split, server, model, concurrency), indent=2))


def print_scores(
    target: str, which: str | None, pipeline: str | None, split: str, benchmarks: list[str], overrides: list[str]
) -> None:
    if benchmarks and split != "holdout":
        raise InputError(f"--split {split}: a benchmark is one set of tasks, and has no splits. Leave one option out.")
    path = Path(target).expanduser()
    # Path.is_dir raises on a name that is too long for a file.
    is_trained = os.path.isdir(path) and ((path / LINEAGE).exists() or RunFolder(path).is_run())  # noqa: PTH112
    if which and not is_trained:
        raise InputError(f"--adapter: {target} is not a run folder.")
    if is_trained and not pipeline and not benchmarks:
        policy = find_trained(path, which)
        enter_workspace_of(policy)
        kind = kind_of(settings_of(policy))
        with workspace_stages(kind) as stages:
            print(json.dumps(kind.rescore(stages, policy, split, overrides), indent=2))
        return

    # First, since their paths start from the current folder.
    sets = [_benchmark_entry(given) for given in benchmarks]
    overrides = [*as_overrides({"benchmarks.sets": sets} if sets else None), *overrides]
    if is_trained:
        adapter = find_adapter(path, which, "so --pipeline and --benchmark do not apply. Use --set.")
        if pipeline:
            own = adapter.config.model_dump(include={"model": {"name", "revision"}, "lora": True})
            pipeline, config = _of_pipeline(pipeline, [*as_overrides(own), *overrides])
        else:
            enter_workspace_of(adapter.path)
            pipeline, config = adapter.lineage["pipeline"], adapter.pinned(overrides)
    else:
        pipeline, config = _of_model(target, pipeline, overrides, needs_tasks=not sets)

    from verigrad.text.rescore import score_policy

    with workspace_stages(kind_of(config)) as stages:
        print(json.dumps(score_policy(config, stages, pipeline, None if sets else split), indent=2))


def _benchmark_entry(given: str) -> dict[str, Any]:
    name, _, path = given.partition("=")
    name = re.sub(r"[\W_]", "", name.lower())
    return entry_from_options(BenchmarkEntry, name=name, path=str(Path(path).absolute()) if path else None).model_dump()


def _of_model(
    target: str, pipeline: str | None, overrides: list[str], *, needs_tasks: bool
) -> tuple[str | None, TextPipeline]:
    """The pipeline and settings that score a model, or an adapter that verigrad did not train."""
    path = Path(target).expanduser()
    is_folder = os.path.isdir(path)  # noqa: PTH112 - as above
    name = str(path.resolve()) if is_folder else target
    if is_folder and (path / ADAPTER_CONFIG).exists():
        return _of_pipeline(pipeline, [*as_overrides({"lora.start": name}), *overrides])
    overrides = [*as_overrides({"model.name": name}), *overrides]
    if pipeline or needs_tasks:
        return _of_pipeline(pipeline, [*as_overrides({"model.revision": None, "lora.start": None}), *overrides])
    config = validate(TextPipeline, *apply_overrides(TextPipeline, {}, {(): target}, overrides))
    return None, pin_policy(config)[0]


def _of_pipeline(name: str | None, overrides: list[str]) -> tuple[str, TextPipeline]:
    pipelines = Workspace.enter().pipelines
    name = name or pipelines.experiment
    if name is None:
        raise InputError("--pipeline: name the pipeline whose tasks and prompts to use.")
    if pipelines.kind_of(name) != "text":
        require_text(pipelines.resolve(name), f"--pipeline {name}")
    return name, require_text(resolve_plan(pipelines, name, overrides).config, name)


def print_history(name: str) -> None:
    history = existing_history(name)
    history.mend_link()
    results_console().print(plain_table(history_rows(history.events())))
    print("Counts go from the incumbent's right answers to the candidate's, on the same tasks.")
    where = f": {history.promoted.absolute()}" if history.incumbent() else "."
    print(f"The incumbent is {name_of(history.incumbent())}{where}")


def existing_history(name: str) -> History:
    workspace = Workspace.enter()
    history = History(workspace.line_of(name))
    if history.events():
        return history
    if name not in workspace.pipelines.names:
        raise InputError(f"There is no pipeline '{name}'. {suggest(name, workspace.pipelines.names)}")
    raise InputError(f"{history.path}: has no finished generation. A schedule or `verigrad run --continual` makes one.")
