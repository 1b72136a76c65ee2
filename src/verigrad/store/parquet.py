"""Tables on disk. Each is checked when it is written and when it is read."""

import json
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from verigrad.store.files import FORMAT_VERSION, TableError, check_format_version, replacing
from verigrad.store.tables import kind_metadata, kind_of, with_later_columns

_VERSION, _KEY = b"verigrad.format_version", b"verigrad.key"
_NOTE = b"verigrad.side_inputs"
_RESTORE = "Restore it, with `dvc checkout --force` if the run was recorded, or run the pipeline in another folder."


def write_table(path: Path, name: str, table: pa.Table, key: str, note: dict[str, Any] | None = None) -> None:
    """`key` says which configuration the table was made under, and `note` what else it depends on."""
    _checked(name, table, path)
    metadata = {_VERSION: str(FORMAT_VERSION), _KEY: key, **kind_metadata(kind_of(table))}
    if note:
        metadata[_NOTE] = json.dumps(note)
    with replacing(path) as temporary:
        pq.write_table(table.replace_schema_metadata(metadata), temporary, write_page_checksum=True)


def read_table(path: Path, name: str) -> pa.Table:
    """With the columns that have been added since it was written."""
    return _checked(name, with_later_columns(name, read_as_stored(path)), path)


def _checked(name: str, table: pa.Table, path: Path) -> pa.Table:
    # pandera is slow to import, and a pipeline is planned, or refused, before any table is read.
    from verigrad.store.schemas import check_table

    return check_table(name, table, path)


def read_as_stored(path: Path) -> pa.Table:
    try:
        table = pq.ParquetFile(path, page_checksum_verification=True).read()
    except FileNotFoundError as error:
        raise TableError(f"{path}: is missing. {_RESTORE}") from error
    except (OSError, ValueError, pa.ArrowException) as error:
        raise TableError(
            f"{path}: is not a readable Parquet file: {str(error).strip().rstrip('.')}. {_RESTORE}"
        ) from error
    check_format_version((table.schema.metadata or {}).get(_VERSION, b"").decode(errors="replace") or None, path)
    return table


def key_of(table: pa.Table) -> str:
    return str(table.schema.metadata.get(_KEY, b"").decode())


def note_of(table: pa.Table) -> dict[str, Any]:
    return dict(json.loads(table.schema.metadata.get(_NOTE, b"{}")))
