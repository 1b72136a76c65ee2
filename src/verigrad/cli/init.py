"""`verigrad init`."""

import logging
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from verigrad.util.errors import InputError, RunError
from verigrad.util.paths import TEMPLATE

logger = logging.getLogger(__name__)

_COPIED = ("pipelines.yaml", "dvc.yaml", "prefect.toml", "flows", "tasks", "examples/tasks")
_IGNORED = {
    ".gitignore": ("/.venv/", "/dvc_plots/", "__pycache__/", ".work/"),
    ".dvcignore": (".work/", "__pycache__/"),
}


def init_workspace(folder: Path) -> None:
    """Write the files that a workspace lacks, and set up git and DVC. Nothing is replaced."""
    folder = folder.expanduser()
    files = {path.relative_to(TEMPLATE): path for name in _COPIED for path in _files_of(TEMPLATE / name)}
    _refuse_clashes(folder, files)
    if not shutil.which("git"):
        raise RunError("git is not installed, and DVC needs it.")
    try:
        for name, source in files.items():
            if not (folder / name).exists():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, folder / name)
            elif _differs(folder / name, source):
                logger.info("%s: is kept as it is.", folder / name)
        (folder / "data" / "inputs").mkdir(parents=True, exist_ok=True)
        (folder / "data" / "inputs" / ".gitkeep").touch()
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be written: {error.strerror}.") from error
    _set_up_git_and_dvc(folder)
    for ignore_file, patterns in _IGNORED.items():
        _add_lines(folder / ignore_file, patterns)

    print(folder.resolve())
    go_there = "" if folder.resolve() == Path.cwd() else f"cd {shlex.quote(str(folder))} && "
    pipeline = "NAME" if _differs(folder / "pipelines.yaml", TEMPLATE / "pipelines.yaml") else "quickstart"
    logger.info("The workspace is ready. To try it:\n  %sverigrad run %s", go_there, pipeline)


def _files_of(path: Path) -> list[Path]:
    return sorted([*path.glob("*.py"), *path.glob("*.jsonl")]) if path.is_dir() else [path]


def _refuse_clashes(folder: Path, files: dict[Path, Path]) -> None:
    """Refuse another project's files under our names. A workspace's own are the user's to edit."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: is a file, so it cannot be a workspace.")
    is_workspace = (folder / "pipelines.yaml").is_file()
    has_flows = is_workspace and (folder / "flows" / "train.py").is_file()
    for name, source in files.items():
        target = folder / name
        is_own = target.is_file() and (has_flows if name.suffix == ".py" else is_workspace)
        if target.exists() and not is_own and _differs(target, source):
            raise InputError(f"{target}: exists already, and would be replaced. Move it, or choose another folder.")


def _differs(target: Path, source: Path) -> bool:
    return not target.is_file() or target.read_bytes() != source.read_bytes()


def _set_up_git_and_dvc(folder: Path) -> None:
    """Make a repository and a DVC project. A repository around the folder is joined, unless it ignores it."""

    def call(*command: str, check: bool = True) -> subprocess.CompletedProcess[str]:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if check and done.returncode:
            raise RunError(f"{folder}: `{shlex.join(command)}` failed: {done.stderr.strip()}")
        return done

    # 1 means inside a repository and not ignored.
    if call("git", "check-ignore", "--quiet", ".dvc/config", check=False).returncode != 1:
        call("git", "init", "--quiet")
    dvc = (sys.executable, "-P", "-m", "dvc", "--quiet")
    if not (folder / ".dvc").is_dir():
        call(*dvc, "init", *([] if (folder / ".git").exists() else ["--subdir"]))
        call(*dvc, "config", "core.analytics", "false")
        call(*dvc, "config", "core.check_update", "false")


def _add_lines(path: Path, lines: tuple[str, ...]) -> None:
    present = path.read_bytes() if path.exists() else b""
    missing = [line.encode() + b"\n" for line in lines if line.encode() not in present.splitlines()]
    if missing:
        with path.open("ab") as file:
            file.writelines([b"" if not present or present.endswith(b"\n") else b"\n", *missing])
