"""The pandera schema of every table."""

import functools
import hashlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any, get_args

import pandera.pyarrow as pandera
import pyarrow as pa
import pyarrow.compute as pc

from verigrad.store.tables import COLUMNS, arrow_schema, columns_of, kind_of
from verigrad.types import FAILURES, KindName, Status, StopReason
from verigrad.util.errors import InputError

if not importlib.util.find_spec("pyspark"):
    # pandera would try to import this again for every column, which is a quarter of a check's time.
    sys.modules.setdefault("pandera.engines.pyspark_engine", None)  # type: ignore[arg-type]


class TableError(InputError):
    """A table is unreadable, or breaks its schema."""


_NULLABLE = frozenset(COLUMNS["update"].keys() - {"updates"}) | frozenset(
    "reward shaped_reward extracted ema_distance validation_accuracy validation_range mean_reward accuracy well_formed "
    "reasoning_steps messages row sampler_logprobs entropy advantage teacher_prompt_ids pair phase teacher_coverage "
    "pairs dropped_pairs given".split()
)
_NULLABLE_IN_CONTROL = (_NULLABLE - {"reward", "advantage"}) | frozenset(
    "correct mean_length validation_return validation_worst_return eval/robustness".split()
)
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

_REMEMBERED = 10_000
_passed: set[tuple[str, KindName, bytes]] = set()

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
def schema_for(name: str, kind: KindName, *, values_only: bool = False) -> pandera.DataFrameSchema:
    """`values_only` is for a table that `_has_its_form`, and leaves out the columns that have nothing more to check."""
    columns, nullable = columns_of(name, kind), _nullable(kind)
    unique = _UNIQUE_IN_CONTROL if kind == "control" else _UNIQUE
    rules = _rules(columns)

    def keeps_rules(data: pandera.PyArrowData) -> bool:
        for description, rule in rules.items():
            if (row := pc.index(rule(data.table), False).as_py()) >= 0:
                raise ValueError(f"row {row}: {description}")
        return True

    return pandera.DataFrameSchema(
        {
            column: pandera.Column(held, _COLUMN_CHECKS.get(column), nullable=column in nullable)
            for column, held in columns.items()
            if not values_only or column in _COLUMN_CHECKS or column in unique.get(name, ())
        },
        checks=pandera.Check(keeps_rules),
        unique=unique.get(name),
        strict=not values_only,
        name=name,
    )


def _nullable(kind: KindName) -> frozenset[str]:
    return _NULLABLE_IN_CONTROL if kind == "control" else _NULLABLE


def _has_its_form(name: str, kind: KindName, table: pa.Table) -> bool:
    """The right columns and types, and no null out of place. Arrow knows at once, and pandera takes long a column."""
    required = (table[column] for column in table.column_names if column not in _nullable(kind))
    return table.schema.equals(arrow_schema(name, kind)) and not any(column.null_count for column in required)


def check_table(name: str, table: pa.Table, place: object) -> pa.Table:
    """A check takes tens of milliseconds at any size, so one of the very same content is not made twice."""
    if (content := (name, kind := kind_of(table), _fingerprint(table))) in _passed:
        return table
    try:
        schema_for(name, kind, values_only=_has_its_form(name, kind, table)).validate(table)
    except (pandera.errors.SchemaError, pandera.errors.SchemaErrors) as error:
        cause = " ".join(str(error).split())[:400]
        if isinstance(column := getattr(error, "schema", None), pandera.Column):
            cause = f"column '{column.name}': {cause}"
        raise TableError(f"{place}: the {name} table fails its schema: {cause}") from error
    if len(_passed) >= _REMEMBERED:
        _passed.clear()
    _passed.add(content)
    return table


def _fingerprint(table: pa.Table) -> bytes:
    """Of the columns' names, types and values, which are all that a schema looks at."""
    total = hashlib.blake2b(table.schema.remove_metadata().serialize(), digest_size=16)
    for batch in table.to_batches():
        total.update(batch.serialize())
    return total.digest()
