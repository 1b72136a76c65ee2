"""Record a finished run in the workspace's DVC project."""

import logging
import time
from contextlib import suppress
from pathlib import Path

from verigrad.config.pipelines_file import MAX_BYTES
from verigrad.config.yaml_document import parse_yaml
from verigrad.experiments.dvc_dependencies import watch_inputs
from verigrad.experiments.workspace import Workspace
from verigrad.store.run_folder import RunFolder, refuse_foreign_dvc_file
from verigrad.store.side_inputs import changed_side_input, pin_modules, side_inputs_of_rounds
from verigrad.util.errors import InputError
from verigrad.util.redaction import hide
from verigrad.util.text_file import read_text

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
