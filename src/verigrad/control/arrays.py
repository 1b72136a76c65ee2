"""Control tables to and from arrays. They have too many rows to go through Python's lists."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from verigrad.store.tables import arrow_schema


def as_array(table: pa.Table, name: str) -> np.ndarray:
    """[rows], or [rows, values] for a column of vectors."""
    if pa.types.is_list(table[name].type):
        return np.array(pc.list_flatten(table[name]).to_numpy()).reshape(len(table), -1)
    return np.array(table[name].to_numpy())


def from_arrays(name: str, columns: Mapping[str, Any]) -> pa.Table:
    """Columns that the table does not have are left out."""
    schema = arrow_schema(name, "control")
    return pa.table([_column(columns[field.name], field.type) for field in schema], schema=schema)


def _column(values: Any, kind: pa.DataType) -> Any:
    if isinstance(values, pa.ChunkedArray):
        return values
    if pa.types.is_list(kind):
        rows, width = values.shape
        return pa.ListArray.from_arrays(np.arange(rows + 1) * width, pa.array(values.reshape(-1), kind.value_type))
    return pa.array(values, kind)
