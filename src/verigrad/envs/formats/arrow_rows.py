"""Parquet files, and the Arrow files that the `datasets` library saves."""

import json
import struct
from pathlib import Path
from typing import Any

from verigrad.envs.formats.grid import Rows
from verigrad.envs.formats.limits import Allowance, memory_of
from verigrad.util.errors import InputError

# Shorter texts are not worth looking up.
_SHARED_FROM = 200


class ClassLabel(int):
    """A class's number, which also knows the names that its file gives the classes."""

    names: list[str]


class _Texts:
    """Keeps one copy of a long text that many rows have, such as a system prompt."""

    def __init__(self) -> None:
        self._known: dict[str, str] = {}
        self.bytes_saved = 0

    def shared(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.shared(item) for item in value]
        if isinstance(value, dict):
            return {key: self.shared(item) for key, item in value.items()}
        if not isinstance(value, str) or len(value) < _SHARED_FROM:
            return value
        known = self._known.setdefault(value, value)
        if known is not value:
            self.bytes_saved += memory_of(value)
        return known


def arrow_rows(path: Path, name: str, allowance: Allowance, *, is_parquet: bool) -> Rows:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from verigrad.envs.formats.arrow_sizes import check_batch, check_parquet, check_stream, rows_at_once

    try:
        if is_parquet:
            size = rows_at_once(check_parquet(path, name, allowance))
            file = pq.ParquetFile(path)
            schema, batches = file.schema_arrow, file.iter_batches(size)
        else:
            check_stream(path, name, allowance)
            batches = pa.ipc.open_stream(path)
            schema = batches.schema
        classes, texts, first = _class_names(schema), _Texts(), 1
        wanted = {column: index for index, column in enumerate(schema.names) if not column.startswith("__index_level_")}
        for batch in batches:
            memory = check_batch(batch, name, first, allowance)
            step = rows_at_once(memory.sum(axis=0).max(initial=0))
            for start in range(0, len(batch), step):
                columns = []
                for column, index in wanted.items():
                    cells = _values(batch[column].slice(start, step), classes.get(column))
                    sizes, texts.bytes_saved = memory[index, start : start + step], 0
                    columns.append(texts.shared(cells) if sizes.max() >= _SHARED_FROM else cells)
                    allowance.spend(name, first + start, text=int(sizes.sum()) - texts.bytes_saved)
                for number, values in enumerate(zip(*columns, strict=True), start=first + start):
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
