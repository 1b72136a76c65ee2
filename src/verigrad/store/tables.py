"""The columns of every table. docs/run-folder.md says what each holds, and docs/control.md those of a control run.

A later release may add a column, if it is nullable: tables that lack it get it as they are read.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from verigrad.types import KindName

_KIND = b"verigrad.kind"
_TEXT, _INT, _FLOAT, _BOOL = pa.string(), pa.int64(), pa.float64(), pa.bool_()
_SINGLE = pa.float32()
_IDS, _VECTOR = pa.list_(pa.int32()), pa.list_(_SINGLE)
_TASK = {
    "id": _TEXT,
    "question": _TEXT,
    "answer": _TEXT,
    "category": _TEXT,
    "difficulty": _INT,
    "source": _TEXT,
    "reasoning_steps": _TEXT,
    # These three are JSON.
    "messages": _TEXT,
    "row": _TEXT,
    "transcript": _TEXT,
    "environment_seed": _INT,
}
_KEY = {"round": _INT, "group": _INT, "sample": _INT, "task_id": _TEXT}
_TOKENS = {
    "prompt_ids": _IDS,
    "completion_ids": _IDS,
    "sampler_logprobs": pa.list_(pa.float32()),
    "stop_reason": _TEXT,
    "policy_version": _INT,
    "sampled": pa.list_(_BOOL),
    "turns": _INT,
}
# The last two are JSON.
_PLAYED = {"ending": _TEXT, "transcript": _TEXT, "outcome": _TEXT}
_VERDICT = {"reward": _FLOAT, "correct": _BOOL, "status": _TEXT, "feedback": _TEXT, "extracted": _TEXT}
# JSON objects, since a name may first appear in any round, and pandas reads a folder with its first file's columns.
LOGGED = {"logged_metrics": _TEXT, "logged_extra": _TEXT}
_ROBUSTNESS = {
    "sa_ppo/kl_method": _TEXT,
    **{
        f"sa_ppo/{name}": _FLOAT
        for name in "current_epsilon robust_kl_coef pgd_steps adversarial_ratio kl_divergence robust_kl_penalty".split()
    },
}
# The shipped algorithms' figures are in every run's table, so that the tables of any two runs can be joined.
_OF_ALGORITHMS = dict.fromkeys(
    "distill_loss teacher_gap value_loss value_clip_fraction explained_variance "
    "margin pair_accuracy chosen_log_ratio supervised_loss".split(),
    _FLOAT,
)
_UPDATE = {
    "updates": _INT,
    "loss": _FLOAT,
    "kl": _FLOAT,
    "clip_fraction": _FLOAT,
    "grad_norm": _FLOAT,
    "learning_rate": _FLOAT,
    "horizon": _INT,
    **dict.fromkeys(("logprob_gap", "mean_logprob_gap", "truncated_share"), _FLOAT),
    **_OF_ALGORITHMS,
    **_ROBUSTNESS,
}
_EMA = {"ema_distance": _FLOAT}
_PLATEAU = {"validation_range": _FLOAT, "plateau": _BOOL}
_OF_EPISODES = {
    "mean_turns": _FLOAT,
    "tool_calls": _INT,
    "bad_calls": _INT,
    "out_of_turns": _FLOAT,
    "environment_failures": _INT,
}
_SAMPLING = {
    "groups": _INT,
    "groups_in_batch": _INT,
    "signal_share": _FLOAT,
    "samples": _INT,
    "budget_used": _INT,
    "completion_tokens": _INT,
    "accepted": _INT,
    "masked_samples": _INT,
    "verifier_errors": _INT,
    "verifier_timeouts": _INT,
    "mean_reward": _FLOAT,
    "accuracy": _FLOAT,
    "well_formed": _FLOAT,
    "cut_off": _FLOAT,
    "entropy": _FLOAT,
    "mean_length": _FLOAT,
    "mean_level": _FLOAT,
    "teacher_coverage": _FLOAT,
    "pairs": _INT,
    "dropped_pairs": _INT,
    **_OF_EPISODES,
    "logged_metrics": _TEXT,
}

COLUMNS: dict[str, dict[str, pa.DataType]] = {
    "split": _TASK,
    "tasks": {"round": _INT, "group": _INT, **_TASK, "given": pa.list_(_TEXT), "given_episodes": _TEXT},
    "rollouts": {**_KEY, **_TOKENS, "completion": _TEXT, **_PLAYED},
    "verdicts": {**_KEY, **_VERDICT, **LOGGED},
    "batch": {
        **_KEY,
        **_TOKENS,
        "shaped_reward": _FLOAT,
        "advantage": _FLOAT,
        "in_loss": _BOOL,
        "teacher_prompt_ids": _IDS,
        "pair": _INT,
    },
    # The one-row results of three stages, which are stored side by side in `metrics`.
    "update": _UPDATE,
    "ema": _EMA,
    "plateau": _PLATEAU,
    # Two columns of `metrics`, for the plateau check.
    "history": {"round": _INT, "validation_accuracy": _FLOAT},
    "metrics": {
        "round": _INT,
        "phase": _TEXT,
        **_SAMPLING,
        **_UPDATE,
        **_EMA,
        "validation_accuracy": _FLOAT,
        **_PLATEAU,
    },
    # Apart from the others, so that equal runs give equal tables.
    "timings": {"round": _INT, "seconds": _FLOAT, "peak_memory": _INT},
    "evaluation": {
        "round": _INT,
        "policy": _TEXT,
        "task_id": _TEXT,
        "source": _TEXT,
        "category": _TEXT,
        "difficulty": _INT,
        "greedy": _BOOL,
        "sample": _INT,
        "completion": _TEXT,
        "stop_reason": _TEXT,
        **_VERDICT,
        "turns": _INT,
        **_PLAYED,
    },
}


# A group is one copy of the environment, and a sample one of its steps in the round.
_STEP = {
    "round": _INT,
    "group": _INT,
    "sample": _INT,
    "observation": _VECTOR,
    "action": _VECTOR,
    "sampler_logprob": _SINGLE,
    "value": _SINGLE,
    "discounted_return": _FLOAT,
}
_RETURN = {"reward": _FLOAT, "length": _INT, "terminated": _BOOL, "correct": _BOOL}
_CONTROL_UPDATE = {
    "updates": _INT,
    "horizon": _INT,
    **dict.fromkeys(("loss", "kl", "clip_fraction", "entropy", "grad_norm", "learning_rate", "logprob_gap"), _FLOAT),
    **dict.fromkeys(("value_loss", "value_clip_fraction", "explained_variance"), _FLOAT),
    **_ROBUSTNESS,
}

CONTROL_COLUMNS: dict[str, dict[str, pa.DataType]] = {
    "split": {"id": _TEXT, "seed": _INT},
    "tasks": {"round": _INT, "group": _INT, "seed": _INT},
    "rollouts": {
        **_STEP,
        "episode": _INT,
        "length": _INT,
        "reward": _FLOAT,
        "episode_return": _FLOAT,
        "terminated": _BOOL,
        "truncated": _BOOL,
        "next_value": _SINGLE,
    },
    "verdicts": {"round": _INT, "group": _INT, "episode": _INT, **_RETURN},
    "batch": {**_STEP, "advantage": _SINGLE, "target": _SINGLE},
    "update": _CONTROL_UPDATE,
    "history": {"round": _INT, "validation_return": _FLOAT},
    "metrics": {
        **dict.fromkeys(("round", "samples", "budget_used", "episodes"), _INT),
        **dict.fromkeys(("mean_reward", "accuracy", "mean_length"), _FLOAT),
        **_CONTROL_UPDATE,
        **dict.fromkeys(("validation_return", "validation_worst_return", "eval/robustness"), _FLOAT),
        **dict.fromkeys(("validation_accuracy", "validation_range"), _FLOAT),
        "plateau": _BOOL,
    },
    "evaluation": {"round": _INT, "policy": _TEXT, "task_id": _TEXT, "attack": _TEXT, "radius": _FLOAT, **_RETURN},
}

# How the column of a reward's own score begins, in `verdicts` and `metrics`.
REWARDS = "rewards/"
# These may hold further floats, whose names begin so: any figures of an algorithm's own, and the rewards' scores.
_OPEN_TO = {"update": "", "metrics": "", "verdicts": REWARDS}
# The names that a user's algorithm may not give to a metric.
RESERVED_METRICS = (
    COLUMNS["metrics"].keys()
    - _OF_ALGORITHMS.keys()
    - {"kl", "clip_fraction", "teacher_coverage", "pairs", "dropped_pairs"}
)
_NULLABLE = frozenset((_UPDATE.keys() - {"updates"}) | {*_OF_EPISODES, *_PLAYED, *LOGGED}) | frozenset(
    "reward shaped_reward extracted ema_distance validation_accuracy validation_range mean_reward accuracy well_formed "
    "reasoning_steps messages row sampler_logprobs entropy advantage teacher_prompt_ids pair phase teacher_coverage "
    "pairs dropped_pairs given given_episodes environment_seed sampled turns".split()
)
NULLABLE: dict[KindName, frozenset[str]] = {
    "text": _NULLABLE,
    "control": (_NULLABLE - {"reward", "advantage"})
    | frozenset("correct mean_length validation_return validation_worst_return eval/robustness".split()),
}


def columns_of(name: str, kind: KindName) -> dict[str, pa.DataType]:
    return (COLUMNS | CONTROL_COLUMNS if kind == "control" else COLUMNS)[name]


def arrow_schema(name: str, kind: KindName) -> pa.Schema:
    """A control table says so itself, so that whatever stores or checks one need not be told."""
    return pa.schema(columns_of(name, kind), kind_metadata(kind))


def kind_metadata(kind: KindName) -> dict[bytes, str]:
    return {_KIND: kind} if kind == "control" else {}


def kind_of(table: pa.Table) -> KindName:
    return "control" if (table.schema.metadata or {}).get(_KIND) == b"control" else "text"


def is_open_to(name: str, column: str) -> bool:
    """Whether a table may have this column of floats, beside those that are listed."""
    return name in _OPEN_TO and column.startswith(_OPEN_TO[name])


def reward_scores(row: Mapping[str, Any]) -> dict[str, float | None]:
    """Each reward's own score by its name, from a row of `verdicts` or `metrics`."""
    return {column.removeprefix(REWARDS): value for column, value in row.items() if column.startswith(REWARDS)}


def logged_figures(metrics: Mapping[str, Any]) -> dict[str, float]:
    """The means of what was given to `log_metric` in a round, each as if it had the column logged/NAME."""
    return {f"logged/{name}": mean for name, mean in json.loads(metrics.get("logged_metrics") or "{}").items()}


def make_table(name: str, rows: Iterable[Mapping[str, Any]], kind: KindName = "text") -> pa.Table:
    """Take from the rows the table's own columns, and any others that it is open to."""
    listed, schema = list(rows), arrow_schema(name, kind)
    for key in sorted({key for row in listed for key in row} - {*schema.names}) if name in _OPEN_TO else ():
        if is_open_to(name, key):
            schema = schema.append(pa.field(key, _FLOAT))
    return pa.Table.from_pylist(listed, schema=schema)


def as_array(table: pa.Table, name: str) -> np.ndarray:
    """[rows], or [rows, values] for a column of vectors."""
    if pa.types.is_list(table[name].type):
        return np.array(pc.list_flatten(table[name]).to_numpy()).reshape(len(table), -1)
    return np.array(table[name].to_numpy())


def from_arrays(name: str, columns: Mapping[str, Any]) -> pa.Table:
    """A control table, which has too many rows to go through Python's lists. Columns that it lacks are left out."""
    schema = arrow_schema(name, "control")
    return pa.table([_column(columns[field.name], field.type) for field in schema], schema=schema)


def _column(values: Any, kind: pa.DataType) -> Any:
    if isinstance(values, pa.ChunkedArray):
        return values
    if pa.types.is_list(kind):
        rows, width = values.shape
        return pa.ListArray.from_arrays(np.arange(rows + 1) * width, pa.array(values.reshape(-1), kind.value_type))
    return pa.array(values, kind)


def as_first_stored(tasks: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Tasks to hash, without the empty columns that their tables have gained, which would change a stored hash."""
    later = ("transcript", "environment_seed", "given_episodes")
    return [{key: value for key, value in task.items() if key not in later or value is not None} for task in tasks]


def with_later_columns(name: str, table: pa.Table) -> pa.Table:
    """A stored table with the nullable columns that it lacks, each in its place. Most are left empty."""
    kind, present = kind_of(table), set(table.column_names)
    for index, (column, data_type) in enumerate(columns_of(name, kind).items()):
        if column not in present and column in NULLABLE[kind]:
            field = pa.field(column, data_type)
            table = table.add_column(min(index, table.num_columns), field, _filling(field, table))
    return table


def _filling(field: pa.Field, table: pa.Table) -> pa.Array:
    """What was stored without these columns is an answer of one turn."""
    if field.name == "sampled" and pa.field("completion_ids", _IDS) in list(table.schema):
        lengths = pc.list_value_length(table["completion_ids"]).to_pylist()
        return pa.array([[True] * (length or 0) for length in lengths], field.type)
    value = {"turns": 1, "ending": "finished"}.get(field.name)
    return pa.repeat(pa.scalar(value, field.type), len(table))
