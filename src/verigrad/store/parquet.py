"""Tables on disk. Each is checked when it is written and when it is read."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from verigrad.store.files import FORMAT_VERSION, check_format_version, replacing
from verigrad.tables.columns import kind_metadata, kind_of
from verigrad.tables.schemas import TableError, check_table

_VERSION, _KEY = b"verigrad.format_version", b"verigrad.key"


def write_table(path: Path, name: str, table: pa.Table, key: str) -> None:
    """`key` says which configuration the table was made under."""
    check_table(name, table, path)
    metadata = {_VERSION: str(FORMAT_VERSION), _KEY: key, **kind_metadata(kind_of(table))}
    with replacing(path) as temporary:
        pq.write_table(table.replace_schema_metadata(metadata), temporary)


def read_table(path: Path, name: str) -> pa.Table:
    try:
        table = pq.ParquetFile(path).read()
    except FileNotFoundError as error:
        raise TableError(f"{path}: is missing. Restore it, with `dvc checkout` if the run was recorded.") from error
    except (OSError, pa.ArrowException) as error:
        raise TableError(f"{path}: is not a readable Parquet file: {error}") from error
    check_format_version((table.schema.metadata or {}).get(_VERSION, b"").decode(errors="replace") or None, path)
    return check_table(name, table, path)


def key_of(table: pa.Table) -> str:
    return str(table.schema.metadata.get(_KEY, b"").decode())
