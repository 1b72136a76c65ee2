"""Check a table: Arrow compares its columns and types, and pandera its values."""

import functools
from collections.abc import Callable
from typing import Any, get_args

import pandera.pyarrow as pandera
import pyarrow as pa
import pyarrow.compute as pc

from verigrad.store.tables import NULLABLE, OPEN_TABLES, columns_of, kind_of
from verigrad.types import FAILURES, KindName, Status, StopReason
from verigrad.util.errors import InputError


class TableError(InputError):
    """A table is unreadable, or breaks its schema."""


_SHARES = ("signal_share", "accuracy", "well_formed", "cut_off", "validation_accuracy", "teacher_coverage")
_COLUMN_CHECKS = {
    "stop_reason": pandera.Check.isin(get_args(StopReason)),
    "status": pandera.Check.isin(get_args(Status)),
    "difficulty": pandera.Check.ge(1),
    "question": pandera.Check.str_length(min_value=1),
    **{name: pandera.Check.ge(0) for name in ("round", "group", "sample", "policy_version")},
    **{name: pandera.Check.in_range(0, 1) for name in _SHARES},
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


# A rule gives true for each row that keeps it.
_Rule = Callable[[pa.Table], Any]


def _each_entry(column: str, holds: Callable[[Any], Any]) -> _Rule:
    """pandera does not look inside lists."""

    def rule(table: pa.Table) -> Any:
        lists = table[column].combine_chunks()
        broken = pc.list_parent_indices(lists).filter(pc.invert(pc.fill_null(holds(pc.list_flatten(lists)), False)))
        whole = pc.invert(pc.is_in(pa.array(range(len(lists)), pa.int64()), broken))
        return pc.and_(whole, pc.fill_null(pc.greater(pc.list_value_length(lists), 0), True))

    return rule


def _finite(column: str) -> _Rule:
    return lambda table: pc.fill_null(pc.is_finite(table[column]), True)


def _rules(columns: dict[str, pa.DataType]) -> dict[str, _Rule]:
    rules = {f"{name} must be finite": _finite(name) for name, kind in columns.items() if pa.types.is_floating(kind)}
    for name in columns.keys() & {"observation", "action"}:
        rules[f"{name} must hold one or more finite numbers"] = _each_entry(name, pc.is_finite)
    if "completion_ids" in columns:
        for name in (name for name in columns if name.endswith("_ids")):
            rules[f"{name} must hold one or more token ids"] = _each_entry(name, lambda ids: pc.greater_equal(ids, 0))
        rules["sampler_logprobs must be finite and at most 0"] = _each_entry(
            "sampler_logprobs", lambda values: pc.and_(pc.is_finite(values), pc.less_equal(values, 0))
        )
        rules["sampler_logprobs must have one entry for each of completion_ids"] = lambda table: pc.equal(
            pc.list_value_length(table["sampler_logprobs"]), pc.list_value_length(table["completion_ids"])
        )
    if "pair" in columns:
        rules["a row with a pair must have an advantage"] = lambda table: pc.or_(
            pc.is_null(table["pair"]), pc.is_valid(table["advantage"])
        )
    if "status" in columns:
        rules["reward may be null only when status is error or timeout"] = lambda table: pc.or_(
            pc.is_valid(table["reward"]), pc.is_in(table["status"], pa.array(FAILURES))
        )
        rules["an answer whose status is error or timeout must not be correct"] = lambda table: pc.invert(
            pc.and_(table["correct"], pc.is_in(table["status"], pa.array(FAILURES)))
        )
    return rules


@functools.cache
def schema_for(name: str, kind: KindName) -> pandera.DataFrameSchema:
    columns = columns_of(name, kind)
    unique = (_UNIQUE_IN_CONTROL if kind == "control" else _UNIQUE).get(name)
    checked = {
        column: pandera.Column(held, _COLUMN_CHECKS.get(column), nullable=column in NULLABLE[kind])
        for column, held in columns.items()
        if column in _COLUMN_CHECKS or column in (unique or ())
    }
    return pandera.DataFrameSchema(checked, checks=pandera.Check(_keeps_rules), unique=unique, name=name)


def _keeps_rules(data: pandera.PyArrowData) -> bool:
    table = data.table
    for description, rule in _rules(dict(zip(table.column_names, table.schema.types, strict=True))).items():
        row = pc.index(rule(table), False).as_py()
        if row >= 0:
            raise ValueError(f"row {row}: {description}")
    return True


def _fault_of_form(name: str, table: pa.Table) -> str | None:
    kind = kind_of(table)
    columns = columns_of(name, kind)
    if missing := [column for column in columns if column not in table.column_names]:
        return f"column '{missing[0]}' is missing"
    for field, values in zip(table.schema, table.columns, strict=True):
        wanted = columns.get(field.name, pa.float64() if name in OPEN_TABLES else None)
        if wanted is None:
            return f"column '{field.name}' is not one of its columns"
        if field.type != wanted:
            return f"column '{field.name}' should hold {wanted}, and not {field.type}"
        if values.null_count and field.name in columns and field.name not in NULLABLE[kind]:
            return f"column '{field.name}' has an empty cell"
    return None


def check_table(name: str, table: pa.Table, place: object) -> pa.Table:
    if fault := _fault_of_form(name, table):
        raise TableError(f"{place}: the {name} table fails its schema: {fault}")
    try:
        schema_for(name, kind_of(table)).validate(table)
    except (pandera.errors.SchemaError, pandera.errors.SchemaErrors) as error:
        cause = " ".join(str(error).split())[:400]
        if isinstance(column := getattr(error, "schema", None), pandera.Column):
            cause = f"column '{column.name}': {cause}"
        raise TableError(f"{place}: the {name} table fails its schema: {cause}") from error
    return table
