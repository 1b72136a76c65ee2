"""`verigrad` without Prefect, DVC, pandera or Parquet, as the peer of overhead.py. Tables stay in memory, unchecked."""

import sys
from pathlib import Path
from types import ModuleType

import pyarrow as pa

_TABLES: dict[Path, pa.Table] = {}


def write_table(path: Path, name: str, table: pa.Table, key: str) -> None:
    _TABLES[path.resolve()] = table.replace_schema_metadata({"key": key})
    # An empty file, since a run sees from its folder how far it has got.
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()


def stand_in(name: str, **members: object) -> None:
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(members)


def main() -> None:
    stand_in("verigrad.store.schemas", check_table=lambda name, table, place: table)
    stand_in("verigrad.experiments.dvc_record", record_in_dvc=lambda workspace, folder: False)
    stand_in(
        "verigrad.store.parquet",
        write_table=write_table,
        read_table=lambda path, name: _TABLES[path.resolve()],
        key_of=lambda table: table.schema.metadata[b"key"].decode(),
    )
    from verigrad.cli.main import app

    app([*sys.argv[1:], "--no-prefect"], standalone_mode=False)
    if loaded := {"prefect", "dvc", "pandera", "pyarrow.parquet"} & sys.modules.keys():
        sys.exit(f"the bare run imported {loaded}")


if __name__ == "__main__":
    main()
