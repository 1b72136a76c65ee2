"""Check a table: Arrow compares its columns and types, and pandera its values."""

import functools
import hashlib
from collections.abc import Callable, Iterator
from typing import Any, get_args

import numpy as np
import pandera.pyarrow as pandera
import pyarrow as pa
import pyarrow.compute as pc

from verigrad.store.files import TableError
from verigrad.store.tables import NULLABLE, columns_of, is_open_to, kind_of
from verigrad.types import FAILURES, Ending, KindName, Status, StopReason

_SHARES = ("signal_share", "accuracy", "well_formed", "cut_off", "validation_accuracy", "teacher_coverage")
# By column: what its values must be, and the test of that.
_VALUES: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "stop_reason": ("a reason to stop", lambda cells: pc.is_in(cells, pa.array(get_args(StopReason)))),
    "ending": ("an ending", lambda cells: pc.is_in(cells, pa.array([*get_args(Ending), None]))),
    "status": ("a status", lambda cells: pc.is_in(cells, pa.array(get_args(Status)))),
    **dict.fromkeys(("difficulty", "turns"), ("at least 1", lambda cells: pc.greater_equal(cells, 1))),
    "question": ("some text", lambda cells: pc.not_equal(cells, "")),
    **dict.fromkeys(
        ("round", "group", "sample", "policy_version"), ("at least 0", lambda cells: pc.greater_equal(cells, 0))
    ),
    **dict.fromkeys(
        _SHARES, ("from 0 to 1", lambda cells: pc.and_(pc.greater_equal(cells, 0), pc.less_equal(cells, 1)))
    ),
}
_UNIQUE = {
    "split": ["id"],
    "tasks": ["round", "group"],
    "metrics": ["round"],
    "evaluation": ["round", "policy", "task_id", "greedy", "sample"],
    **{name: ["round", "group", "sample"] for name in ("rollouts", "verdicts", "batch")},
}
_UNIQUE_IN_CONTROL = _UNIQUE | {
    "verdicts": ["round", "group", "episode"],
    "evaluation": ["round", "policy", "task_id", "attack", "radius"],
}
# The hashes of the tables whose values have passed. A run reads most of its tables many times.
_passed: set[bytes] = set()


def _each_entry(table: pa.Table, column: str, holds: Callable[[Any], Any]) -> pa.Array:
    """For each row, whether its list has entries and all of them hold."""
    lists = table[column].combine_chunks()
    broken = pc.list_parent_indices(lists).filter(pc.invert(pc.fill_null(holds(pc.list_flatten(lists)), False)))
    whole = pc.invert(pc.is_in(pa.array(range(len(lists)), pa.int64()), broken))
    return pc.and_(whole, pc.greater(pc.list_value_length(lists), 0))


def _rules(table: pa.Table) -> Iterator[tuple[str, Any]]:
    """Each rule that applies to these columns, with false for each row that breaks it."""
    for field, cells in zip(table.schema, table.columns, strict=True):
        if cells.null_count == len(cells):
            continue
        name = field.name
        if pa.types.is_floating(field.type):
            yield f"{name} must be finite", pc.is_finite(cells)
        if name in _VALUES:
            yield f"{name} must be {_VALUES[name][0]}", _VALUES[name][1](cells)
        if name in ("observation", "action"):
            yield f"{name} must hold one or more finite numbers", _each_entry(table, name, pc.is_finite)
        if name in ("prompt_ids", "completion_ids", "teacher_prompt_ids"):
            yield (
                f"{name} must hold one or more token ids",
                _each_entry(table, name, lambda ids: pc.greater_equal(ids, 0)),
            )
    names = table.column_names
    if "sampler_logprobs" in names:
        valid = _each_entry(table, "sampler_logprobs", lambda each: pc.and_(pc.is_finite(each), pc.less_equal(each, 0)))
        yield "sampler_logprobs must be finite and at most 0", valid
        yield from _rules_of_lengths(table)
    if "pair" in names:
        yield (
            "a row with a pair must have an advantage",
            pc.or_(pc.is_null(table["pair"]), pc.is_valid(table["advantage"])),
        )
    if "status" in names:
        failed = pc.is_in(table["status"], pa.array(FAILURES))
        yield "reward may be null only when status is error or timeout", pc.or_(pc.is_valid(table["reward"]), failed)
        yield (
            "an answer whose status is error or timeout must not be correct",
            pc.invert(pc.and_(table["correct"], failed)),
        )


def _rules_of_lengths(table: pa.Table) -> Iterator[tuple[str, Any]]:
    logprobs, ids, flags = (
        pc.list_value_length(table[name]) for name in ("sampler_logprobs", "completion_ids", "sampled")
    )
    sampled = table["sampled"].combine_chunks()
    is_other = pc.invert(pc.fill_null(pc.list_flatten(sampled), False))
    others = pa.array(np.bincount(pc.list_parent_indices(sampled).filter(is_other), minlength=len(table)))
    # Flags that are all true say nothing, so a stage that cuts a single answer short need not cut them too.
    yield "sampled must have one flag for each of completion_ids", pc.or_(pc.equal(others, 0), pc.equal(flags, ids))
    yield "sampled must be true for some token", pc.or_(pc.equal(others, 0), pc.less(others, ids))
    rule = "sampler_logprobs must have one entry for each of completion_ids that was sampled"
    yield rule, pc.equal(logprobs, pc.subtract(ids, others))


def _keeps_rules(table: pa.Table, keys: list[str] | None) -> bool:
    for description, kept in _rules(table):
        if not pc.all(kept, min_count=0).as_py():
            raise ValueError(f"row {pc.index(kept, False).as_py()}: {description}")
    if keys:
        _refuse_repeated_keys(table, keys)
    return True


def _refuse_repeated_keys(table: pa.Table, keys: list[str]) -> None:
    """Pandera's own `unique` takes longer than all the other rules together."""
    counts = table.select(keys).group_by(keys, use_threads=False).aggregate([([], "count_all")])
    if len(counts) < len(table):
        repeated = counts.filter(pc.greater(counts["count_all"], 1)).select(keys).slice(0, 1).to_pylist()[0]
        raise ValueError(f"{', '.join(keys)} must be unique, but several rows have {repeated}")


@functools.cache
def schema_for(name: str, kind: KindName) -> pandera.DataFrameSchema:
    """It has one check, of the whole table, since pandera does not look inside lists, and is slow a check."""
    keys = (_UNIQUE_IN_CONTROL if kind == "control" else _UNIQUE).get(name)
    return pandera.DataFrameSchema(checks=pandera.Check(lambda data: _keeps_rules(data.table, keys)), name=name)


def _fault_of_form(name: str, table: pa.Table) -> str | None:
    kind = kind_of(table)
    columns, present = columns_of(name, kind), set(table.column_names)
    if missing := [column for column in columns if column not in present]:
        return f"column '{missing[0]}' is missing"
    for field, values in zip(table.schema, table.columns, strict=True):
        wanted = columns.get(field.name, pa.float64() if is_open_to(name, field.name) else None)
        if wanted is None:
            return f"column '{field.name}' is not one of its columns"
        if field.type != wanted:
            return f"column '{field.name}' should hold {wanted}, and not {field.type}"
        if values.null_count and field.name in columns and field.name not in NULLABLE[kind]:
            return f"column '{field.name}' has an empty cell"
    return None


def _hash_of(name: str, table: pa.Table) -> bytes:
    """Hash all that the rules depend on, given that the columns are of the right types."""
    hashed = hashlib.sha256(repr((name, kind_of(table), table.column_names)).encode())
    for batch in table.to_batches():
        hashed.update(batch.serialize())
    return hashed.digest()


def check_table(name: str, table: pa.Table, place: object) -> pa.Table:
    if fault := _fault_of_form(name, table):
        raise TableError(f"{place}: the {name} table fails its schema: {fault}")
    hashed = _hash_of(name, table)
    if hashed in _passed:
        return table
    try:
        schema_for(name, kind_of(table)).validate(table)
    except pandera.errors.SchemaError as error:
        # Pandera's own message has a traceback in it.
        cause = error.__cause__ or error
        raise TableError(f"{place}: the {name} table fails its schema: {cause}") from error
    _passed.add(hashed)
    return table
