"""The columns of every table. docs/run-folder.md says what each holds."""

from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from verigrad.store.control_columns import CONTROL_COLUMNS, ROBUSTNESS
from verigrad.types import KindName

_KIND = b"verigrad.kind"
_TEXT, _INT, _FLOAT, _BOOL = pa.string(), pa.int64(), pa.float64(), pa.bool_()
_IDS = pa.list_(pa.int32())
_TASK = {
    "id": _TEXT,
    "question": _TEXT,
    "answer": _TEXT,
    "category": _TEXT,
    "difficulty": _INT,
    "source": _TEXT,
    "reasoning_steps": _TEXT,
    # These two are JSON.
    "messages": _TEXT,
    "row": _TEXT,
}
_KEY = {"round": _INT, "group": _INT, "sample": _INT, "task_id": _TEXT}
_TOKENS = {
    "prompt_ids": _IDS,
    "completion_ids": _IDS,
    "sampler_logprobs": pa.list_(pa.float32()),
    "stop_reason": _TEXT,
    "policy_version": _INT,
}
_VERDICT = {"reward": _FLOAT, "correct": _BOOL, "status": _TEXT, "feedback": _TEXT, "extracted": _TEXT}
_UPDATE = {
    "updates": _INT,
    "loss": _FLOAT,
    "kl": _FLOAT,
    "clip_fraction": _FLOAT,
    "grad_norm": _FLOAT,
    "learning_rate": _FLOAT,
    "horizon": _INT,
    **dict.fromkeys(("logprob_gap", "mean_logprob_gap", "truncated_share"), _FLOAT),
    # SDPO's, PPO's, DPO's and supervised training's own.
    **dict.fromkeys(("distill_loss", "teacher_gap"), _FLOAT),
    **dict.fromkeys(("value_loss", "value_clip_fraction", "explained_variance"), _FLOAT),
    **dict.fromkeys(("margin", "pair_accuracy", "chosen_log_ratio"), _FLOAT),
    "supervised_loss": _FLOAT,
    **ROBUSTNESS,
}
_EMA = {"ema_distance": _FLOAT}
_PLATEAU = {"validation_range": _FLOAT, "plateau": _BOOL}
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
}

COLUMNS: dict[str, dict[str, pa.DataType]] = {
    "split": _TASK,
    "tasks": {"round": _INT, "group": _INT, **_TASK, "given": pa.list_(_TEXT)},
    "rollouts": {**_KEY, **_TOKENS, "completion": _TEXT},
    "verdicts": {**_KEY, **_VERDICT},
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
    },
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


def make_table(name: str, rows: Iterable[Mapping[str, Any]], kind: KindName = "text") -> pa.Table:
    """Keys that the table has no column for are left out."""
    return pa.Table.from_pylist(list(rows), schema=arrow_schema(name, kind))
