"""`verigrad init`."""

import filecmp
import io
import logging
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML

from verigrad.util.errors import InputError, RunError
from verigrad.util.paths import TEMPLATE

logger = logging.getLogger(__name__)

_COPIED = ("dvc.yaml", "prefect.toml", "flows", "tasks")
_IGNORED = {
    ".gitignore": ("/.venv/", "/dvc_plots/", "__pycache__/", ".work/"),
    ".dvcignore": (".work/", "__pycache__/"),
}
_SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PIPELINES = Path("pipelines.yaml")
_INPUTS = Path("data/inputs")
_HEADING = "# The keys that this leaves out are fitted to the file and the machine. `verigrad check {}` prints them.\n"


class OwnTasks(NamedTuple):
    """A user's task file, and a pipeline that names only it, a model and any verifiers that were given."""

    name: str
    pipeline: dict[str, Any]
    # The originals, by their place in the workspace.
    files: dict[Path, Path]

    @classmethod
    def of(
        cls, file: Path, folder: Path, model: str | None, columns: Sequence[str], verifiers: Sequence[str]
    ) -> "OwnTasks":
        """The file is read first, so that nothing is written for one that has a fault."""
        from verigrad.cli.standalone import entry_from_options, pairs
        from verigrad.config.text_settings import SourceEntry, VerifierEntry
        from verigrad.text.settings import TextPipeline
        from verigrad.text.splits import draw_split

        file, root, mapping = file.expanduser(), folder.expanduser().resolve(), pairs("--column", columns)
        if not file.is_file():
            raise InputError(f"--from {file}: is not a file. Name a folder or a data set in pipelines.yaml.")
        judges = [entry_from_options(VerifierEntry, name=name) for name in verifiers]
        placed, code = _placed_verifiers(verifiers, root)
        entry = entry_from_options(SourceEntry, name=str(file), columns=mapping, verifiers=judges or None)
        config = TextPipeline.model_validate({"model": {"name": _SMALL_MODEL}, "tasks": {"sources": [entry]}})
        for split in ("holdout", "validation"):
            draw_split(config, split)
        place = _place_of(file, root)
        if model and Path(model).expanduser().is_dir():
            model = str(Path(model).expanduser().resolve())
        tasks = {"sources": [{"name": str(place), "columns": mapping}]} if mapping else str(place)
        reward = {"reward": {"verifiers": placed}} if placed else {}
        name = re.sub(r"\W+", "-", file.name.partition(".")[0]).strip("-")[:100] or "mine"
        return cls(name, {"model": model or _SMALL_MODEL, "tasks": tasks, **reward}, {place: file, **code})

    @property
    def text(self) -> str:
        """Of a pipelines.yaml that has only this pipeline."""
        yaml, written = YAML(), io.StringIO()
        yaml.width = sys.maxsize
        yaml.dump({"format_version": 1, "experiment": self.name, "pipelines": {self.name: self.pipeline}}, written)
        return _HEADING.format(self.name) + written.getvalue()

    def refuse_clashes(self, folder: Path) -> None:
        for place, original in self.files.items():
            if (folder / place).exists() and _differs(folder / place, original):
                raise InputError(f"{folder / place}: exists already, and is another file than {original}.")
        pipelines = folder / _PIPELINES
        if pipelines.exists() and not (pipelines.is_file() and pipelines.read_bytes() == self.text.encode()):
            lines = self.text.partition("\npipelines:\n")[2].rstrip()
            raise InputError(
                f"{pipelines}: exists already, and would be replaced. Choose another folder, or put the file in "
                f"data/inputs and add these lines under 'pipelines:'.\n{lines}"
            )


def _place_of(file: Path, root: Path) -> Path:
    """Where a user's file is to be in the workspace. One that is among its inputs already stays."""
    whole = file.parent.resolve() / file.name
    return whole.relative_to(root) if whole.is_relative_to(root / _INPUTS) else _INPUTS / file.name


def _placed_verifiers(names: Sequence[str], root: Path) -> tuple[list[str], dict[Path, Path]]:
    """Their names in the workspace, and the files of the reward functions among them, by their place there."""
    from verigrad.util.user_code import code_files, file_of, names_function, refuse_absent_function

    placed, files = [], dict[Path, Path]()
    for name in names:
        if not names_function(name):
            placed.append(name)
            continue
        file = file_of(name)
        place = _place_of(file, root)
        placed.append(f"{place}:{name.rpartition(':')[2]}")
        for each in code_files(file):
            other = files.setdefault(place.parent / each.relative_to(file.parent), each)
            if not other.samefile(each):
                raise InputError(f"--verifier {name}: {each} and {other} would be one file in {_INPUTS}. Rename one.")
        # It is not run here, since it may read files that only the workspace will have.
        refuse_absent_function(name)
    return placed, files


def init_workspace(folder: Path, own: OwnTasks | None = None) -> None:
    """Write the files that a workspace lacks, and set up git and DVC. Nothing is replaced."""
    folder = folder.expanduser()
    # The examples are for the pipelines that verigrad ships.
    copied = _COPIED if own else (*_COPIED, str(_PIPELINES), "examples/tasks")
    files = {path.relative_to(TEMPLATE): path for name in copied for path in _files_of(TEMPLATE / name)}
    _refuse_clashes(folder, files)
    if own:
        own.refuse_clashes(folder)
        files |= own.files
    if not shutil.which("git"):
        raise RunError("git is not installed, and DVC needs it.")
    try:
        for name, source in files.items():
            if not (folder / name).exists():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, folder / name)
            elif _differs(folder / name, source):
                logger.info("%s: is kept as it is.", folder / name)
        (folder / _INPUTS).mkdir(parents=True, exist_ok=True)
        (folder / _INPUTS / ".gitkeep").touch()
        if own:
            (folder / _PIPELINES).write_text(own.text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be written: {error.strerror}.") from error
    _set_up_git_and_dvc(folder)
    for ignore_file, patterns in _IGNORED.items():
        _add_lines(folder / ignore_file, patterns)

    print(folder.resolve())
    go_there = "" if folder.resolve() == Path.cwd() else f"cd {shlex.quote(str(folder))} && "
    pipeline = own.name if own else "NAME" if _differs(folder / _PIPELINES, TEMPLATE / _PIPELINES) else "quickstart"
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
    return not target.is_file() or not filecmp.cmp(target, source, shallow=False)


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
