"""Stage 4: choose the groups to train on, and give each of their rollouts its advantage."""

import math
from collections.abc import Sequence

import pyarrow as pa
import torch

from verigrad.algorithms.advantages import group_advantages
from verigrad.algorithms.overlong import overlong_penalty
from verigrad.config.schema import Pipeline
from verigrad.evaluation.scores import group_by
from verigrad.stages.runtime import Runtime
from verigrad.tables.columns import Row, make_table


def has_signal(group: Sequence[Row]) -> bool:
    """Whether the verifier, before any shaping for length, told the group's answers apart."""
    return len({row["reward"] for row in group} - {None}) > 1


def filter_groups(runtime: Runtime, rollouts: pa.Table, verdicts: pa.Table) -> pa.Table:
    """Takes all of the round's draws so far. The loop refills while the batch is short of groups."""
    config, algorithm = runtime.config, runtime.config.algorithm
    reward_of = {(row["group"], row["sample"]): row["reward"] for row in verdicts.to_pylist()}
    scored = (row | {"reward": reward_of[row["group"], row["sample"]]} for row in rollouts.to_pylist())
    groups = list(group_by(scored, "group").values())
    if algorithm.dynamic_sampling:
        groups = list(filter(has_signal, groups))[: config.training.prompts_per_round]
    rows = [row for group in groups for row in group]

    shaped = [_shaped_reward(row, config) for row in rows]
    advantages = group_advantages(
        torch.tensor([math.nan if reward is None else reward for reward in shaped], dtype=torch.float64),
        [row["group"] for row in rows],
        divide_by_std=algorithm.divide_by_std,
    )
    for row, reward, advantage in zip(rows, shaped, advantages.tolist(), strict=True):
        masked_as_overlong = algorithm.overlong_filtering and row["stop_reason"] == "length"
        row.update(shaped_reward=reward, advantage=advantage, in_loss=reward is not None and not masked_as_overlong)
    return make_table("batch", rows)


def _shaped_reward(row: Row, config: Pipeline) -> float | None:
    if row["reward"] is None or not config.algorithm.overlong_punishment:
        return row["reward"]
    length = len(row["completion_ids"])
    return row["reward"] + overlong_penalty(length, config.sampler.max_new_tokens, config.overlong_cache)
