"""`verigrad` without Prefect, DVC, pandera or Parquet, as the peer of overhead.py. Tables stay in memory, unchecked."""

import json
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import pyarrow as pa

from verigrad.store import parquet
from verigrad.store.files import TableError
from verigrad.store.tables import kind_metadata, kind_of

_TABLES: dict[Path, pa.Table] = {}


def write_table(path: Path, name: str, table: pa.Table, key: str, note: dict[str, Any] | None = None) -> None:
    metadata = {b"verigrad.key": key, b"verigrad.side_inputs": json.dumps(note or {}), **kind_metadata(kind_of(table))}
    _TABLES[path.resolve()] = table.replace_schema_metadata(metadata)
    # An empty file, since a run sees from its folder how far it has got.
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()


def read_as_stored(path: Path) -> pa.Table:
    if path.resolve() not in _TABLES:
        raise TableError(f"{path}: is missing.")
    return _TABLES[path.resolve()]


def main() -> None:
    # Before anything else imports these names.
    unchecked = sys.modules["verigrad.store.schemas"] = ModuleType("verigrad.store.schemas")
    vars(unchecked).update(check_table=lambda name, table, place: table)
    vars(parquet).update(write_table=write_table, read_as_stored=read_as_stored)
    from verigrad.experiments import dvc_record

    vars(dvc_record).update(record_in_dvc=lambda workspace, folder: False)
    from verigrad.cli.main import app

    app([*sys.argv[1:], "--no-prefect"], standalone_mode=False)
    if loaded := {"prefect", "dvc", "pandera"} & sys.modules.keys():
        sys.exit(f"the bare run imported {loaded}")


if __name__ == "__main__":
    main()
