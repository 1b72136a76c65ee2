"""Stage 4: choose the groups to train on, and give each of their rollouts what its algorithm learns from."""

import itertools
import math
from collections.abc import Sequence

import pyarrow as pa
import torch

from verigrad.algorithms.advantages import group_advantages
from verigrad.algorithms.dpo import match_by_reward
from verigrad.algorithms.overlong import overlong_penalty
from verigrad.algorithms.reprompt import hints_for, is_success
from verigrad.config.algorithms import Dpo, GroupRelative, PolicyGradient, Ppo, Sdpo, Sft
from verigrad.store.tables import make_table
from verigrad.text.runtime import Runtime
from verigrad.text.settings import TextPipeline
from verigrad.text.teaching import teacher_prompts
from verigrad.types import Row
from verigrad.util.rows import group_by

Group = list[Row]


def judged_groups(rollouts: pa.Table, verdicts: pa.Table) -> list[Group]:
    verdict_of = {(row["group"], row["sample"]): row for row in verdicts.to_pylist()}
    rows = (row | verdict_of[row["group"], row["sample"]] for row in rollouts.to_pylist())
    return list(group_by(rows, "group").values())


def have_signal(config: TextPipeline, groups: Sequence[Group]) -> list[bool]:
    """Whether each group can teach this algorithm anything, before any shaping for length."""
    rule = config.algorithm
    if isinstance(rule, Sft):
        return [True] * len(groups)
    if isinstance(rule, Ppo):
        # The critic compares answers to different tasks too.
        return [_rewards_differ(list(itertools.chain(*groups)))] * len(groups)
    if isinstance(rule, Sdpo) and rule.weight:
        return [_corrects_a_failure(group, rule) or (rule.weight < 1 and _rewards_differ(group)) for group in groups]
    return list(map(_rewards_differ, groups))


def _rewards_differ(rows: Sequence[Row]) -> bool:
    return len({row["reward"] for row in rows} - {None}) > 1


def _corrects_a_failure(group: Group, rule: Sdpo) -> bool:
    """With feedback, that holds even where every answer failed."""
    hinted = zip(group, hints_for(group, rule.reprompt), strict=True)
    return any(hints and not is_success(row, rule.reprompt) for row, hints in hinted)


def filter_groups(runtime: Runtime, tasks: pa.Table, rollouts: pa.Table, verdicts: pa.Table) -> pa.Table:
    """Takes all of the round's draws so far. The loop refills while the batch is short of groups."""
    config, rule = runtime.config, runtime.config.algorithm
    groups = judged_groups(rollouts, verdicts)
    if isinstance(rule, GroupRelative) and rule.dynamic_sampling:
        groups = list(itertools.compress(groups, have_signal(config, groups)))[: config.training.prompts_per_round]
    rows = list(itertools.chain(*groups))
    for row in rows:
        row.update(shaped_reward=_shaped_reward(row, config), in_loss=_is_in_loss(row, config))

    if isinstance(rule, GroupRelative):
        _add_advantages(rows, rule)
    if isinstance(rule, Sdpo) and rule.weight:
        task_of = {task["group"]: task for task in tasks.to_pylist()}
        for group in groups:
            prompts = teacher_prompts(runtime, task_of[group[0]["group"]], group, rule.reprompt)
            for row, prompt in zip(group, prompts, strict=True):
                row["teacher_prompt_ids"] = prompt if row["in_loss"] else None
    if isinstance(rule, Dpo):
        _add_pairs(groups)
    return make_table("batch", rows)


def _shaped_reward(row: Row, config: TextPipeline) -> float | None:
    rule = config.algorithm
    if row["reward"] is None or not (isinstance(rule, PolicyGradient) and rule.overlong_punishment):
        return row["reward"]
    length = len(row["completion_ids"])
    return row["reward"] + overlong_penalty(length, config.sampler.max_new_tokens, config.overlong_cache)


def _is_in_loss(row: Row, config: TextPipeline) -> bool:
    rule = config.algorithm
    masked_as_overlong = isinstance(rule, PolicyGradient) and rule.overlong_filtering and row["stop_reason"] == "length"
    return isinstance(rule, Sft) or (row["reward"] is not None and not masked_as_overlong)


def _add_advantages(rows: Sequence[Row], rule: GroupRelative) -> None:
    rewards = [math.nan if row["shaped_reward"] is None else row["shaped_reward"] for row in rows]
    advantages = group_advantages(
        torch.tensor(rewards, dtype=torch.float64), [row["group"] for row in rows], divide_by_std=rule.divide_by_std
    )
    for row, advantage in zip(rows, advantages.tolist(), strict=True):
        row["advantage"] = advantage


def _add_pairs(groups: Sequence[Group]) -> None:
    """The chosen side has the advantage 1, and the rejected side -1."""
    numbers = itertools.count()
    for group in groups:
        for better, worse in match_by_reward([row["reward"] for row in group]):
            chosen, rejected, number = group[better], group[worse], next(numbers)
            has_text = bool(chosen["completion"].strip() and rejected["completion"].strip())
            is_usable = has_text and chosen["completion_ids"] != rejected["completion_ids"]
            chosen.update(pair=number, advantage=1.0, in_loss=is_usable)
            rejected.update(pair=number, advantage=-1.0, in_loss=is_usable)
