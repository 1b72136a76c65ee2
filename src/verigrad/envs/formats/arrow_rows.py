"""Parquet files, and the Arrow files that the `datasets` library saves. Each is measured before it is expanded."""

import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from verigrad.envs.formats import limits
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
    if "arguments: " in str(column.type):
        return [_with_own_arguments(value) for value in values]
    if not names:
        return values
    labels = {value: ClassLabel(value) for value in column.unique().to_pylist() if isinstance(value, int)}
    for label in labels.values():
        label.names = names
    return [labels.get(value, value) for value in values]


def _with_own_arguments(value: Any, *, in_call: bool = False) -> Any:
    """A column has one type, so each tool call in it comes back with a null for every argument of the others."""
    if isinstance(value, list):
        return [_with_own_arguments(item, in_call=in_call) for item in value]
    if not isinstance(value, dict):
        return value
    own = {}
    for key, item in value.items():
        if in_call and key == "arguments":
            # Arrow gives a map as a list of pairs.
            is_map = isinstance(item, list) and all(isinstance(pair, tuple) for pair in item)
            own[key] = dict(item) if is_map else without_nulls(item)
        else:
            own[key] = _with_own_arguments(item, in_call=in_call or key in ("tool_calls", "function_call"))
    return own


def without_nulls(value: Any) -> Any:
    """The value without the keys that hold null, at any depth."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


_DELTAS = {"DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"}
_TEXTS = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_VIEWS = (pa.string_view(), pa.binary_view())
_LISTS = (pa.ListType, pa.LargeListType, pa.ListViewType, pa.LargeListViewType, pa.FixedSizeListType)
_BATCH_ROWS = 4096
_BATCH_BYTES = 2**26


def rows_at_once(row_bytes: float) -> int:
    """How many rows of this size may be expanded together."""
    return int(np.clip(_BATCH_BYTES // (row_bytes + 1), 1, _BATCH_ROWS))


def check_parquet(path: Path, name: str, allowance: Allowance) -> float:
    """Gives the most bytes that the repeated texts of one row may take.

    The footer has most sizes. Text that is stored once for many rows is read without being repeated.
    """
    metadata = pq.read_metadata(path)
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    limits.check_row_count(sum(group.num_rows for group in groups), name)
    leaves = range(metadata.num_columns)
    _check_schema(metadata.schema.to_arrow_schema(), name)
    chunks = [(index, leaf, group.column(leaf)) for index, group in enumerate(groups) for leaf in leaves]
    stored = sum(chunk.total_uncompressed_size for _, _, chunk in chunks)
    allowance.check(name, text=stored, values=sum(chunk.num_values for _, _, chunk in chunks), rows=metadata.num_rows)

    coded = {leaf for _, leaf, chunk in chunks if _DELTAS.intersection(chunk.encodings)}
    options = {"metadata": metadata, "arrow_extensions_enabled": False}
    reader = pq.ParquetFile(path, read_dictionary=[leaf for leaf in leaves if leaf not in coded], **options).reader
    text = fixed = 0.0
    widest = np.zeros(len(leaves))
    for index, leaf, chunk in chunks:
        place = f"{name}: column '{chunk.path_in_schema}'"
        # A page's header may repeat its values, and a number takes up to 12 bytes.
        if chunk.total_uncompressed_size > 4 * limits.MAX_CELL * (groups[index].num_rows + 1) + 16 * chunk.num_values:
            first = 1 + sum(group.num_rows for group in groups[:index])
            raise InputError(f"{place}: from record {first} on, {limits.CELL_TOO_LARGE}")
        if chunk.physical_type == "FIXED_LEN_BYTE_ARRAY":
            fixed += chunk.num_values * metadata.schema.column(leaf).length
        elif chunk.physical_type == "BYTE_ARRAY" and set(chunk.encodings) <= {"PLAIN", "RLE", "BIT_PACKED"}:
            text += chunk.total_uncompressed_size
        elif chunk.physical_type == "BYTE_ARRAY":
            # Arrow cannot read a delta encoding as a dictionary, and there each row may repeat the whole chunk.
            room = min(allowance.text_left, 2**29)
            rows = room // (chunk.total_uncompressed_size + 1) if leaf in coded else limits.MAX_ROWS
            for batch in reader.iter_batches(max(rows, 1), [index], column_indices=[leaf], use_threads=False):
                sizes = _sizes(batch.column(0))[2]
                text += sizes.sum()
                widest[leaf] = sizes.max(initial=widest[leaf])
                allowance.check(place, repeated=text)
        allowance.check(place, text=fixed, repeated=text)
    return float(widest.sum())


def check_stream(path: Path, name: str, allowance: Allowance) -> None:
    """Each message of an Arrow stream states its rows, its values and the size of its buffers once unpacked."""
    rows = values = stored = 0
    with pa.OSFile(str(path)) as file:
        for message in pa.ipc.MessageReader.open_stream(file):
            if message.type == "schema":
                _check_schema(pa.ipc.read_schema(message), name)
                continue
            data = message.metadata.to_pybytes()
            header = _Table(data, struct.unpack_from("<I", data)[0]).table(2)
            batch = header.table(1) if message.type == "dictionary" else header
            rows += 0 if message.type == "dictionary" else batch.number(0)
            limits.check_row_count(rows, name)
            values += sum(length for length, _ in batch.pairs(1))
            for offset, length in batch.pairs(2):
                # A compressed buffer starts with its full length.
                full = struct.unpack_from("<q", message.body, offset)[0] if length and batch.has(3) else 0
                stored += max(full, length)
            allowance.check(name, text=stored, values=values, rows=rows)
    text = values = 0
    with pa.ipc.open_stream(path) as batches:
        for each in batches:
            each.validate(full=True)
            sizes = sum((_sizes(column).sum(axis=1) for column in each.columns), np.zeros(3))
            text, values = text + sizes[2], values + sizes[1]
            allowance.check(name, repeated=text, values=values)


def check_batch(batch: pa.RecordBatch, name: str, first: int, allowance: Allowance) -> np.ndarray:
    """Check each cell, and count the batch against the allowance. `first` is the number of its first row.

    Gives [columns, rows]: the memory that the text of each cell takes.
    """
    memory = np.zeros((batch.num_columns, len(batch)))
    for index, (column, cells) in enumerate(zip(batch.column_names, batch.columns, strict=True)):
        text, values, memory[index] = _sizes(cells)
        too_large = np.flatnonzero(text + limits.ITEM_BYTES * (values - 1) > limits.MAX_CELL)
        if len(too_large):
            raise InputError(f"{name}:{first + too_large[0]}: in column '{column}', {limits.CELL_TOO_LARGE}")
        allowance.spend(name, first, repeated=int(memory[index].sum()), values=int(values.sum()))
    return memory


def _check_schema(schema: pa.Schema, name: str) -> None:
    limits.check_column_count(len(schema), f"{name}:1")
    kinds = schema.types
    for _ in range(limits.MAX_DEPTH + 1):
        kinds = [kind.field(index).type for kind in kinds for index in range(kind.num_fields)]
    if kinds:
        raise InputError(f"{name}:1: {limits.TOO_DEEP}")


def _sizes(array: Any) -> np.ndarray:
    """[3, rows]: each row's bytes of text, its values, and its text's `memory_of`. Floats cannot overflow."""
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return _sizes(array.storage)
    if isinstance(kind, pa.RunEndEncodedType):
        rows = np.arange(array.offset, array.offset + len(array))
        return _sizes(array.values)[:, np.searchsorted(array.run_ends.to_numpy(), rows, side="right")]
    if isinstance(kind, pa.DictionaryType):
        # The last entry stands for a null.
        entries = np.append(_sizes(array.dictionary), [[0], [1], [0]], axis=1)
        return entries[:, _numbers(array.indices.cast(pa.int64()), null=-1)]

    sizes = np.zeros((3, len(array)))
    sizes[1] = 1
    if not len(array):
        return sizes
    if kind in _TEXTS:
        sizes[0] = sizes[2] = _numbers(pc.binary_length(array))
        if kind in (pa.string(), pa.large_string()):
            characters = _numbers(pc.utf8_length(array))
            sizes[2] = np.where(characters == sizes[0], characters, 4.0 * characters)
    elif kind in _VIEWS:
        # A view is four numbers, of which the first is its length.
        views = np.frombuffer(array.buffers()[1], np.uint32, 4 * len(array), 16 * array.offset)
        sizes[0] = views[::4] * array.is_valid().to_numpy(zero_copy_only=False)
        is_ascii = all(np.frombuffer(data, np.uint8).max(initial=0) < 128 for data in array.buffers()[2:])
        sizes[2] = sizes[0] * (1 if is_ascii else 4)
    elif pa.types.is_fixed_size_binary(kind):
        sizes[0] = sizes[2] = kind.byte_width
    elif isinstance(kind, pa.StructType):
        for index in range(kind.num_fields):
            sizes += _sizes(array.field(index))
    elif isinstance(kind, pa.UnionType):
        for index, code in enumerate(kind.type_codes):
            own = array.type_codes.to_numpy() == code
            places = array.offsets.to_numpy()[own] if kind.mode == "dense" else own
            sizes[:, own] = _sizes(array.field(index))[:, places]
    elif isinstance(kind, _LISTS):
        starts, ends = _spans(array)
        before = np.zeros((3, len(array.values) + 1))
        np.cumsum(_sizes(array.values), axis=1, out=before[:, 1:])
        sizes += before[:, ends] - before[:, starts]
    return sizes


def _spans(lists: Any) -> tuple[np.ndarray, np.ndarray]:
    """Where each list starts and ends among the items of all."""
    if isinstance(lists.type, pa.FixedSizeListType):
        starts = np.arange(lists.offset, lists.offset + len(lists)) * lists.type.list_size
        return starts, starts + lists.type.list_size
    offsets = _numbers(lists.offsets)
    if isinstance(lists.type, pa.ListViewType | pa.LargeListViewType):
        return offsets, offsets + _numbers(lists.sizes)
    return offsets[:-1], offsets[1:]


def _numbers(array: Any, null: int = 0) -> np.ndarray:
    # `np.asarray` would have pyarrow import pandas.
    return np.from_dlpack(array.fill_null(null) if array.null_count else array)


class _Table:
    """A table of a FlatBuffer, in which Arrow writes a message's header. pyarrow does not show these fields."""

    def __init__(self, data: bytes, at: int) -> None:
        self._data, self._at = data, at

    def has(self, field: int) -> bool:
        return self._offset(field) > 0

    def number(self, field: int) -> int:
        return self._read("<q", self._at + self._offset(field)) if self.has(field) else 0

    def table(self, field: int) -> "_Table":
        return _Table(self._data, self._target(field))

    def pairs(self, field: int) -> Iterator[tuple[int, int]]:
        """A vector whose items are two 64-bit numbers."""
        if self.has(field):
            at = self._target(field)
            yield from struct.iter_unpack("<QQ", self._data[at + 4 : at + 4 + 16 * self._read("<I", at)])

    def _target(self, field: int) -> int:
        at = self._at + self._offset(field)
        return at + self._read("<I", at)

    def _offset(self, field: int) -> int:
        offsets = self._at - self._read("<i", self._at)
        entry = 4 + 2 * field
        return self._read("<H", offsets + entry) if entry < self._read("<H", offsets) else 0

    def _read(self, layout: str, at: int) -> int:
        return int(struct.unpack_from(layout, self._data, at)[0])
