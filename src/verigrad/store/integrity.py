"""Notice a stored result that is no longer as it was written."""

import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from verigrad.store.files import REBUILD, DamagedError, TableError, files_in, read_json
from verigrad.store.parquet import read_table
from verigrad.store.run_folder import LINEAGE, RunFolder
from verigrad.util.errors import InputError
from verigrad.util.hashing import hash_file

logger = logging.getLogger(__name__)


def checksums_of(folder: Path) -> dict[str, str]:
    return {name: hash_file(folder / name).hex() for name in files_in(folder)}


def check_adapter(folder: Path) -> None:
    """Raise unless an adapter's files are those that its lineage lists. Another tool's has no lineage, and passes."""
    run = RunFolder(folder.resolve().parent)
    is_in_run = folder.resolve() in run.adapters.values() and run.is_run()
    if not (is_in_run or (folder / LINEAGE).exists()):
        return
    cure = REBUILD if is_in_run else f"Copy it from its run again, or delete {LINEAGE} if you changed it on purpose."
    for name, checksum in read_json(folder / LINEAGE).get("checksums", {}).items():
        if not (folder / name).is_file():
            raise DamagedError(f"{folder / name}: is missing. {cure}")
        if hash_file(folder / name).hex() != checksum:
            raise DamagedError(f"{folder / name}: is damaged or was edited: its checksum does not match. {cure}")


def discard_damaged(folder: RunFolder) -> None:
    """Delete the damaged files that a run makes again from its rounds."""
    for path, error in _damaged(folder):
        logger.warning("%s It is made again.", cause_of(error))
        path.unlink()


def is_whole(folder: RunFolder) -> bool:
    """Whether a finished run's adapters, scores and records are all there, and as they were written."""
    try:
        for adapter in folder.adapters.values():
            if adapter == folder.adapters["final"] or files_in(adapter):
                check_adapter(adapter)
    except DamagedError:
        return False
    return all(path.exists() for path in _results(folder)) and not any(_damaged(folder))


def cause_of(error: InputError) -> str:
    """An error's message without its advice."""
    return str(error).removesuffix(f" {REBUILD}").partition(" Restore it")[0]


def _results(folder: RunFolder) -> list[Path]:
    scores = [folder.baseline, folder.trained]
    records = [folder.config, folder.training, folder.summary, *map(folder.timing_of, scores)]
    return [*records, *scores, *folder.benchmarks.values()]


def _damaged(folder: RunFolder) -> Iterator[tuple[Path, InputError]]:
    for path in filter(Path.exists, _results(folder)):
        read = read_json if path.suffix == ".json" else partial(read_table, name="evaluation")
        try:
            read(path)
        except (DamagedError, TableError) as error:
            yield path, error
