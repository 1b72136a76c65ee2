"""Where everything lies in a run folder, the lock that guards it, and the checks that keep it off users' files."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ruamel.yaml import YAML, YAMLError

from verigrad.store.files import REBUILD, DamagedError, files_in, holding, numbered_files, read_json, remove_files
from verigrad.util.errors import InputError

ROUND_TABLES = ("tasks", "rollouts", "verdicts", "batch", "metrics", "evaluation")
# In an adapter's folder.
LINEAGE = "lineage.json"

# What PEFT and transformers save. An adapter's lineage lists its files, but the lineage may be old or lost.
_SAVED = re.compile(
    r"lineage\.json|(adapter_|generation_|tokenizer_)?config\.json|(adapter_)?model\.safetensors|merges\.txt"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab)\.json|vocab\.txt|(tokenizer|spiece|sentencepiece\.bpe)\.model"
    r"|(chat_template|additional_chat_templates/\w+)\.jinja"
)
_ROUND = rf"(rounds/({'|'.join(ROUND_TABLES)})|timings/rounds)/\d{{7}}\.parquet"
# What verigrad may have put in a folder before its plan: a generation's task files, or another arm's baseline.
_EARLY = re.compile(
    r"snapshot/.+|plan/(tasks|holdout|train)\.json|splits/(examples|validation|holdout|promotion)\.parquet"
    r"|(holdout|benchmarks)/baseline\.parquet|timings/baseline\.json"
)
_LATER = re.compile(
    rf"{_ROUND}|(config|training|summary|promotion)\.json|report\.html|promotion\.parquet"
    r"|holdout/trained\.parquet|benchmarks/final\.parquet|timings/trained\.json"
)
# Unfinished writes, the working state, and what DVC, git and file managers leave. Nothing else in .work is touched.
_INCIDENTAL = re.compile(
    r"(.*/)?(\..+\.partial|\.gitignore|\.DS_Store|Thumbs\.db|\.nfs\w+)|\.gitkeep|\.(adapter|best|ema)\.staged/.+"
    rf"|\.work(/(?!checkpoints/|mirror/).+|/checkpoints/\d{{7}}\.safetensors|/mirror/{_ROUND})?"
)


def adapter_files(folder: Path) -> list[str]:
    """The files in an adapter's folder that verigrad saved there."""
    listed = {}
    with suppress(InputError):
        listed = read_json(folder / LINEAGE).get("checksums", {})
    return [name for name in files_in(folder) if name in listed or _SAVED.fullmatch(name)]


def refuse_inside_run(path: Path) -> None:
    for parent in path.resolve().parents:
        if RunFolder(parent).is_run():
            raise InputError(
                f"{path}: is inside the run folder {parent}, which DVC tracks whole. Choose one outside it."
            )


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.json"
        self.training = path / "training.json"
        self.summary = path / "summary.json"
        self.report = path / "report.html"
        self.rounds = path / "rounds"
        self.baseline = path / "holdout" / "baseline.parquet"
        self.trained = path / "holdout" / "trained.parquet"
        self.benchmarks = {name: path / "benchmarks" / f"{name}.parquet" for name in ("baseline", "final")}
        self.adapters = {"final": path / "adapter", "best": path / "best", "ema": path / "ema"}
        # Only in a generation of continual training.
        self.promotion = path / "promotion.json"
        self.promotion_answers = path / "promotion.parquet"
        # Outside DVC's outputs, which DVC deletes before it reruns a stage.
        self.work = path / ".work"
        self.checkpoints = self.work / "checkpoints"
        self.mirror = self.work / "mirror"
        self.set_aside = self.work / "set-aside"

    @classmethod
    def existing(cls, path: Path) -> "RunFolder":
        folder = cls(path)
        if not folder.is_run():
            cause = "is not a run folder, such as data/runs/NAME" if path.exists() else "does not exist"
            raise InputError(f"{path}: {cause}.")
        if not folder.config.is_file():
            raise DamagedError(f"{folder.config}: is missing. {REBUILD}")
        return folder

    def is_run(self) -> bool:
        if self.round_table("evaluation", 0).is_file():
            return True
        for path in (self.plan("train"), self.training):
            with suppress(InputError):
                read_json(path)
                return True
        return False

    def plan(self, concern: str) -> Path:
        return self.path / "plan" / f"{concern}.json"

    def split(self, name: str) -> Path:
        return self.path / "splits" / f"{name}.parquet"

    def table_folder(self, name: str) -> Path:
        return self.path / "timings" / "rounds" if name == "timings" else self.rounds / name

    def round_table(self, name: str, number: int) -> Path:
        return self.table_folder(name) / f"{number:07d}.parquet"

    def timing_of(self, holdout_table: Path) -> Path:
        return self.path / "timings" / f"{holdout_table.stem}.json"

    def finished_rounds(self) -> int:
        """How many rounds are finished. A round's metrics are the last of its tables to be written."""
        return max(numbered_files(self.table_folder("metrics")), default=0)

    def refuse_unfinished_round(self, number: int) -> None:
        finished = self.finished_rounds()
        if not 1 <= number <= finished:
            has = f"rounds 1 to {finished}" if finished else "no finished round"
            raise InputError(f"--round {number}: {self.path} has {has}.")

    def refuse_if_busy(self) -> None:
        if self.work.is_dir():
            with self.locked():
                pass

    def foreign_files(self) -> list[str]:
        """The files in the folder that verigrad did not write."""
        names = [name for name in files_in(self.path) if not _INCIDENTAL.fullmatch(name)]
        if self.is_run():
            saved = {f"{path.name}/{name}" for path in self.adapters.values() for name in adapter_files(path)}
            return [name for name in names if not (name in saved or _EARLY.fullmatch(name) or _LATER.fullmatch(name))]
        with suppress(InputError):
            read_json(self.config)
            names.remove(self.config.name)
        return [name for name in names if not (self.work.is_dir() and _EARLY.fullmatch(name))]

    def refuse_foreign_files(self) -> None:
        """Refuse a folder that holds other files, since a run replaces its own and DVC stores or deletes the rest."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path}: is a file, so it cannot be a run folder.")
        refuse_inside_run(self.path)
        foreign = self.foreign_files()
        if foreign and self.is_run():
            raise InputError(f"{self.path / foreign[0]}: is not a file of this run. Move it out of {self.path}.")
        if foreign:
            raise InputError(f"{self.path}: is not a run folder, and holds '{foreign[0]}'. Choose an empty one.")

    def remove_working_state(self) -> None:
        """Delete the checkpoints and the second names of the rounds, for a run that will not be resumed."""
        remove_files(self.checkpoints, [path.name for path in self.checkpoints.glob("[0-9]" * 7 + ".safetensors")])
        # A round that `dvc checkout` took away has no other copy.
        remove_files(self.mirror, [name for name in files_in(self.mirror) if (self.path / name).is_file()])

    @contextmanager
    def locked(self) -> Iterator[None]:
        # First, so that a folder which is refused gains no lock.
        self.refuse_foreign_files()
        with holding(self.work / "lock", f"{self.path}: another run is using this folder. Wait, or choose another."):
            yield


def refuse_foreign_dvc_file(folder: RunFolder) -> None:
    """Refuse to replace a .dvc file that may track the user's own data, and be all that leads to it in a remote."""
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
    """The files of the folder that a .dvc file stands for, or None if DVC's cache does not have their list."""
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
