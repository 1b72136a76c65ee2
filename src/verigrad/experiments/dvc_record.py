"""Tell DVC of a run: the files that the experiment reads, and the results of one that has finished."""

import json
import logging
import os
import shutil
import subprocess
import time
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from verigrad.config.credentials import OPTION_PIN
from verigrad.config.pipelines_file import MAX_BYTES
from verigrad.config.yaml_document import parse_yaml
from verigrad.experiments.workspace import Workspace
from verigrad.store.files import read_json, write_text
from verigrad.store.run_folder import RunFolder, refuse_foreign_dvc_file
from verigrad.store.side_inputs import changed_side_input, files_read_by_result, pin_modules, side_inputs_of_rounds
from verigrad.util.errors import InputError
from verigrad.util.redaction import hide
from verigrad.util.text_file import read_text
from verigrad.util.user_code import code_files
from verigrad.util.user_code.file_use import OwnFiles

logger = logging.getLogger(__name__)

_WAIT_SECONDS = 60


def record_in_dvc(workspace: Workspace, folder: Path) -> bool:
    """Record the experiment's folder in dvc.lock, as if `dvc repro` had made it, and any other in a .dvc file."""
    if not folder.resolve().is_relative_to(workspace.root):
        logger.info("Not recorded in DVC: %s is outside the workspace.", folder)
        return False
    if not (workspace.root / ".dvc").is_dir():
        logger.info("Not recorded in DVC: the workspace is not a DVC project. `dvc init` makes it one.")
        return False
    if obstacle := _obstacle(workspace, RunFolder(folder)):
        logger.warning("Not recorded in DVC: %s", obstacle)
        return False

    import dvc.repo  # noqa: F401 - sets the level that is changed below

    dvc_logger = logging.getLogger("dvc")
    level = dvc_logger.level
    # DVC prints its advice to standard output, which is for results.
    dvc_logger.setLevel(logging.CRITICAL)
    try:
        _record(workspace, folder)
    except Exception as error:
        # The run itself is whole, so a busy or misconfigured DVC must not fail it.
        logger.warning("The run is saved, but DVC did not record it: %s Run the command again to retry.", error)
        return False
    finally:
        dvc_logger.setLevel(level)
    logger.info("Recorded in DVC.")
    return True


def _obstacle(workspace: Workspace, folder: RunFolder) -> str | None:
    """Why DVC would store the run beside files that it was not made with, if it would."""
    if workspace.is_experiment_folder(folder.path):
        if workspace.pipelines.was_edited():
            return "pipelines.yaml changed during the run. `dvc repro` brings it up to date."
        stored = side_inputs_of_rounds(folder)
        modules = [name.removesuffix(".py").replace("/", ".") for name in stored.stages] if stored else []
        if changed := changed_side_input(folder, pin_modules(workspace.flows_root(), ["tasks.stages", *modules])):
            return f"the run was not made with {changed} as it is now."
    if foreign := folder.foreign_files():
        return f"{folder.path / foreign[0]} is not a file of this run. Move it out, and run the command again."
    return None


def _record(workspace: Workspace, folder: Path) -> None:
    """Commit or add the folder. Without relinking, DVC only reads its files, so a kill here cannot harm them."""
    from dvc.lock import LockError
    from dvc.repo import Repo

    if workspace.is_experiment_folder(folder):
        watch_inputs(workspace, RunFolder(folder))
    else:
        refuse_foreign_dvc_file(RunFolder(folder))
    deadline = time.monotonic() + _WAIT_SECONDS
    while True:
        try:
            with Repo(str(workspace.root)) as repo:
                if workspace.is_experiment_folder(folder):
                    workspace.inputs.mkdir(exist_ok=True)
                    repo.commit(f"{workspace.graph}:report", with_deps=True, force=True, relink=False)
                else:
                    repo.add(str(folder.resolve()), relink=False)
            return
        except LockError:
            # Two pipelines may finish together.
            if time.monotonic() > deadline:
                raise
            time.sleep(1)


def refuse_key_in_dvc_lock(workspace: Workspace) -> None:
    """Raise if dvc.yaml has pipelines.yaml among a stage's `params`, as in release 0.1.0, and that holds a key."""
    if not workspace.graph.exists():
        return
    pipelines = parse_yaml(read_text(workspace.root / "pipelines.yaml", MAX_BYTES), "pipelines.yaml").data
    graph = parse_yaml(read_text(workspace.graph, MAX_BYTES), "dvc.yaml").data
    with suppress(KeyError, TypeError):
        if {"pipelines.yaml": None} in graph["stages"]["plan"]["params"] and hide(pipelines) != pipelines:
            raise InputError(
                "dvc.yaml: would copy a key from pipelines.yaml into dvc.lock. Give the key as {env: NAME}, or "
                "move pipelines.yaml from the plan stage's `params` to its `deps`."
            )


_MARK = "  # Added by verigrad.\n"
_ALWAYS = f"always_changed: true{_MARK}"
# More files than this in one folder are listed as that folder.
_MOST_FILES = 10


def watch_inputs(workspace: Workspace, folder: RunFolder) -> set[str]:
    """List the run's inputs in dvc.yaml, and return those that cannot be listed, which the caller has to check."""
    if not workspace.graph.exists():
        return set()
    plan = read_json(folder.config)
    _add_dependencies(workspace, "plan", _planned_inputs(workspace, plan))
    # These are no part of the plan, so each stage that runs the user's code has to depend on them itself.
    files = {name for pins in files_read_by_result(folder) for name in pins}
    if stored := side_inputs_of_rounds(folder):
        _add_dependencies(workspace, "train", stored.stages)
    local = _local_files(workspace, files)
    for stage in ("tasks", "baseline", "train", "evaluate"):
        _add_dependencies(workspace, stage, _by_folder(files - local, folder.path))
    has_variables = any(name.startswith(OPTION_PIN) for name in plan["inputs"]["reward"])
    _always_plan(workspace, is_needed=bool(local) or has_variables)
    return local


def _local_files(workspace: Workspace, files: Collection[str]) -> set[str]:
    """The files that no clone gets: those outside the workspace, or kept by neither git nor DVC."""
    outside = {name for name in files if Path(name).is_absolute()}
    inside = [name for name in files if name not in outside]
    if not (inside and shutil.which("git")):
        return outside
    command, listed = ["git", "check-ignore", "--stdin", "-z"], b"\0".join(map(os.fsencode, inside))
    answer = subprocess.run(command, input=listed, cwd=workspace.root, capture_output=True, check=False).stdout
    ignored = [Path(os.fsdecode(name)) for name in answer.split(b"\0") if name]
    return outside | {
        str(path)
        for path in ignored
        if not any((workspace.root / f"{each}.dvc").is_file() for each in (path, *path.parents))
    }


def _always_plan(workspace: Workspace, *, is_needed: bool) -> None:
    """Mark `plan` to run every time, or unmark it. It checks variables and local files, which DVC cannot watch."""
    before = workspace.graph.read_text(encoding="utf-8")
    lines = [line for line in before.splitlines(keepends=True) if not line.endswith(_ALWAYS)]
    if is_needed:
        try:
            stage = YAML().load("".join(lines))["stages"]["plan"]
            number, column = stage.lc.key("cmd")
        except (YAMLError, LookupError, TypeError, AttributeError) as error:
            raise InputError("dvc.yaml: has no stage 'plan' with a `cmd`.") from error
        if "always_changed" not in stage and not stage.fa.flow_style():
            lines.insert(number, " " * column + _ALWAYS)
    if "".join(lines) != before:
        write_text(workspace.graph, "".join(lines))


def _planned_inputs(workspace: Workspace, plan: dict[str, Any]) -> set[str]:
    """The local files and folders that the plan names, with the modules that its code imports."""
    names = [name for pins in plan["inputs"].values() for name in pins]
    names += [plan["config"]["model"].get("name"), plan["config"].get("lora", {}).get("start")]
    paths = [workspace.root / name for name in names if name and (workspace.root / name).exists()]
    paths += [module for path in paths if path.suffix == ".py" for module in code_files(path)]
    return {str(path.relative_to(workspace.root) if path.is_relative_to(workspace.root) else path) for path in paths}


def _add_dependencies(workspace: Workspace, stage: str, paths: Iterable[str]) -> None:
    """Add paths to a stage's `deps`, and drop the added lines whose files are gone, which DVC would fail on."""
    before = workspace.graph.read_text(encoding="utf-8")
    lines = [line for line in before.splitlines(keepends=True) if not _is_gone(workspace, line)]
    if paths := sorted(paths):
        try:
            listed = YAML().load("".join(lines))["stages"][stage]["deps"]
            number, column = listed.lc.item(0)
        except (YAMLError, LookupError, TypeError, AttributeError) as error:
            raise InputError(f"dvc.yaml: has no stage '{stage}' with `deps`, to list {paths[0]} in.") from error
        missing = [path for path in paths if not any(map(Path(path).is_relative_to, listed))]
        if missing and listed.fa.flow_style():
            raise InputError(f"dvc.yaml:{number + 1}: add {', '.join(missing)} to these `deps`.")
        lines[number:number] = [f"{lines[number][:column]}{json.dumps(path)}{_MARK}" for path in missing]
        if missing:
            logger.info("dvc.yaml: the stage %s now depends on %s.", stage, ", ".join(missing))
    if "".join(lines) != before:
        write_text(workspace.graph, "".join(lines))


def _is_gone(workspace: Workspace, line: str) -> bool:
    if not line.endswith(_MARK) or line.endswith(_ALWAYS):
        return False
    (path,) = YAML().load(line)
    return not (workspace.root / path).exists() or OwnFiles().is_rewritten(str(workspace.root / path))


def _by_folder(files: Iterable[str], run: Path) -> set[str]:
    """Replace many files by their folder, unless it holds the run, in which DVC would find a cycle."""
    paths = [Path(name) for name in files]
    counts = Counter(parent for path in paths for parent in path.parents)
    crowded = {
        each for each in counts if counts[each] > _MOST_FILES and not run.resolve().is_relative_to(each.resolve())
    }
    return {str(next((parent for parent in path.parents if parent in crowded), path)) for path in paths}
