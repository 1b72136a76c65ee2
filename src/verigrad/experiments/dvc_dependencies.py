"""List in dvc.yaml the files that the experiment reads, so that DVC notices a change to any of them."""

import json
import logging
import os
import shutil
import subprocess
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from verigrad.config.function_options import OPTION_PIN
from verigrad.experiments.workspace import Workspace
from verigrad.store.files import read_json, write_text
from verigrad.store.run_folder import RunFolder
from verigrad.store.side_inputs import files_read_by_result, side_inputs_of_rounds
from verigrad.util.errors import InputError
from verigrad.util.user_code import code_files
from verigrad.util.user_code.own_files import OwnFiles

logger = logging.getLogger(__name__)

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
