"""Parquet files, and the Arrow files that the `datasets` library saves."""

import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from verigrad.errors import InputError
from verigrad.formats.limits import Allowance


class ClassLabel(int):
    """A class's number, which also knows the names that its file gives the classes."""

    names: list[str]


def arrow_rows(
    path: Path, name: str, allowance: Allowance, *, is_parquet: bool
) -> Iterator[tuple[int, dict[str, Any]]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from verigrad.formats.arrow_sizes import check_batch, check_parquet, check_stream

    try:
        (check_parquet if is_parquet else check_stream)(path, name, allowance)
        file = pq.ParquetFile(path) if is_parquet else pa.ipc.open_stream(path)
        classes = _class_names(file.schema_arrow if is_parquet else file.schema)
        first = 1
        for batch in file.iter_batches(4096) if is_parquet else file:
            check_batch(batch, name, first, allowance)
            wanted = [column for column in batch.column_names if not column.startswith("__index_level_")]
            columns = [_values(batch[column], classes.get(column)) for column in wanted]
            for number, values in enumerate(zip(*columns, strict=True), start=first):
                yield number, dict(zip(wanted, values, strict=True))
            first += len(batch)
    except (pa.ArrowException, OSError, KeyError, UnicodeError, struct.error) as error:
        raise InputError(f"{name}: is not a readable {'Parquet' if is_parquet else 'Arrow'} file: {error}") from error


def _class_names(schema: Any) -> dict[str, list[str]]:
    """By column, from the features that `datasets` writes into a file's metadata."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        labels = {column: kind for column, kind in features.items() if isinstance(kind, dict)}
        return {
            column: [str(name) for name in kind["names"]]
            for column, kind in labels.items()
            if kind.get("_type") == "ClassLabel"
        }
    except (TypeError, KeyError, ValueError, AttributeError):
        return {}


def _values(column: Any, names: list[str] | None) -> list[Any]:
    if column.type == "float":
        # By way of its text, so that a float32 0.1 does not become 0.10000000149.
        column = column.cast("string").cast("double")
    values: list[Any] = column.to_pylist()
    if not names:
        return values
    labels = {value: ClassLabel(value) for value in column.unique().to_pylist() if isinstance(value, int)}
    for label in labels.values():
        label.names = names
    return [labels.get(value, value) for value in values]
