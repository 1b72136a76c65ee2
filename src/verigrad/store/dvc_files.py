"""Tell a run's .dvc file from one that tracks the user's own data."""

import json
from contextlib import suppress
from pathlib import Path

from ruamel.yaml import YAML, YAMLError

from verigrad.store.run_folder import RunFolder
from verigrad.util.errors import InputError


def refuse_foreign_dvc_file(folder: RunFolder) -> None:
    """Recording a run replaces the .dvc file of its folder, which may be all that leads to the data in a remote."""
    path = Path(f"{folder.path.resolve()}.dvc")
    if not path.is_file():
        return
    tracked = _tracked_files(path)
    if tracked is None:
        # As in a clone before `dvc pull`. Only the place can tell then.
        is_own = folder.is_run() or path.parent.match("data/runs") or path.parent.match("data/continual/*")
    else:
        is_own = "plan/train.json" in tracked
    if not is_own:
        raise InputError(
            f"{folder.path}.dvc: may track data of yours, and a run in {folder.path} would replace it. "
            "Choose another folder with --out, or delete that file."
        )


def _tracked_files(path: Path) -> list[str] | None:
    """Those of the folder that a .dvc file stands for, or None if DVC's cache does not have their list."""
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    try:
        (output,) = YAML().load(path)["outs"]
        checksum = output["md5"]
    except (OSError, YAMLError, LookupError, TypeError, ValueError):
        return []
    if not str(checksum).endswith(".dir") or output.get("path") != path.stem:
        return []
    with suppress(DvcException, OSError, ValueError), Repo(Repo.find_root(str(path.parent))) as repo:
        listing = Path(repo.cache.local.oid_to_path(checksum))
        return [entry["relpath"] for entry in json.loads(listing.read_bytes())]
    return None
