"""A workspace is a folder with a pipelines.yaml."""

from collections.abc import Sequence
from pathlib import Path

from verigrad.config.pipelines_file import PipelinesFile
from verigrad.errors import InputError

_PACKAGE = Path(__file__).resolve().parent


class Workspace:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.graph = self.root / "dvc.yaml"
        self._experiments = self.root / "data" / "experiments"
        self.pipelines = PipelinesFile(shown(self.root / "pipelines.yaml"))

    @classmethod
    def find(cls) -> "Workspace":
        return cls(find_root())

    def experiment(self) -> tuple[str, Path]:
        """The pipeline that `dvc repro` runs, and its folder."""
        if self.pipelines.experiment is None:
            raise InputError("pipelines.yaml: has no 'experiment:' key to name the pipeline that DVC runs.")
        return self.pipelines.experiment, shown(self._experiments / self.pipelines.experiment)

    def is_experiment_folder(self, folder: Path) -> bool:
        return folder.resolve().is_relative_to(self._experiments.resolve())

    def folder_for(self, name: str, overrides: Sequence[str], out: Path | None) -> Path:
        """The experiment shares its folder with `dvc repro`. Other runs keep out, since DVC outputs may not overlap."""
        is_experiment = name == self.pipelines.experiment and not overrides and self.graph.exists()
        default = self._experiments / name if is_experiment else self.root / "data" / "runs" / name
        if out is not None and self.is_experiment_folder(out) and out.resolve() != default.resolve():
            raise InputError(f"--out {shown(out)}: data/experiments belongs to `dvc repro`. Choose data/runs/NAME.")
        return shown(out or default)

    def flows_root(self) -> Path:
        """The folder that holds flows/ and tasks/: the workspace's own, or else verigrad's."""
        candidates = (self.root, _PACKAGE / "template", _PACKAGE.parents[1])
        return next(folder for folder in candidates if (folder / "flows" / "train.py").exists())


def find_root() -> Path:
    for folder in (Path.cwd(), *Path.cwd().parents):
        if (folder / "pipelines.yaml").exists():
            return folder
    raise InputError(f"There is no pipelines.yaml in {Path.cwd()} or in a folder above it.")


def shown(path: Path) -> Path:
    """Relative where it can be, to keep messages short."""
    absolute = path.resolve()
    return absolute.relative_to(Path.cwd()) if absolute.is_relative_to(Path.cwd()) else absolute
