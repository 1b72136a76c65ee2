"""Stage 5: update the policy on a round's batch."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from random import Random

import pyarrow as pa

from verigrad.algorithms.attack_schedule import strength_in
from verigrad.algorithms.optimising import summarise, take_steps
from verigrad.algorithms.steps import Stats, over_ranks
from verigrad.store.tables import make_table
from verigrad.text.gradients import Gradient, gradient_for
from verigrad.text.robustness import with_robust_kl
from verigrad.text.runtime import Runtime
from verigrad.text.settings import TextPipeline
from verigrad.types import Row
from verigrad.util import ranks
from verigrad.util.hashing import derive_seed
from verigrad.util.rows import group_by

logger = logging.getLogger(__name__)


def train(runtime: Runtime, round_number: int, batch: pa.Table) -> pa.Table:
    """One row of means over the round's updates. A step with nothing to learn from is skipped."""
    config, training, rows = runtime.config, runtime.config.training, batch.to_pylist()
    done = round_number - runtime.phase.rounds_before - 1
    figures: Row = {}
    if config.robustness:
        # Here, since only the first rank has the solved examples.
        rows = [row | {"question_start": runtime.question_start(row["prompt_ids"])} for row in rows]
        figures = {**strength_in(config, done + 1).figures, "sa_ppo/kl_method": "analytic"}
    per_round = training.epochs * min(training.minibatches, training.prompts_per_round)
    applied = take_steps(runtime.optimizer, step_gradients(runtime, round_number, rows), config, done, per_round)
    runtime.policy_version += len(applied)
    means = summarise(applied, config)
    if config.robustness and config.robustness.adversarial_ratio and means.get("sa_ppo/adversarial_ratio") == 0:
        # The settings were checked against a full batch, which the filter may not leave.
        logger.warning("Round %d attacked no prompt: its minibatches had too few for adversarial_ratio.", round_number)
    return make_table("update", [means | figures])


def step_gradients(runtime: Runtime, round_number: int, batch: Sequence[Row]) -> Iterator[Stats | None]:
    """Leaves each step's whole gradient in the weights, and waits for the leader to take the step."""
    ranks.announce("train", runtime.phase, round_number, batch)
    others = [
        weights[name] for weights in (runtime.reference, runtime.ema) if weights for name in runtime.policy.parameters
    ]
    ranks.copy_leaders([*runtime.trained.values(), *others])
    config, (plain, figures) = runtime.config, gradient_for(runtime, batch)
    for number, step in enumerate(_steps(config, round_number, batch)):
        gradient = plain
        if config.robustness:
            strength = strength_in(config, round_number - runtime.phase.rounds_before)
            gradient = with_robust_kl(
                plain, runtime, strength, derive_seed(config.seed, "attack", round_number, number)
            )
        own = runtime.budget.spend(partial(_from_zero, runtime, gradient, step))
        runtime.policy.wait_for_other_ranks()
        ranks.add_gradients(runtime.trained.values())
        yield None if own is None else over_ranks(own) | figures
        ranks.copy_leaders(runtime.trained.values())


def _from_zero(runtime: Runtime, gradient: Gradient, step: Sequence[Row], tokens: int) -> Stats | None:
    runtime.optimizer.zero_grad()
    return gradient(step, tokens)


def _steps(config: TextPipeline, round_number: int, batch: Sequence[Row]) -> Iterator[list[Row]]:
    """Minibatches of whole groups. Prompts that begin alike go together, so their beginning is computed once."""
    groups = sorted(group_by(batch, "group").values(), key=lambda group: group[0]["prompt_ids"])
    count = min(config.training.minibatches, len(groups))
    minibatches = [groups[len(groups) * i // count : len(groups) * (i + 1) // count] for i in range(count)]
    rng = Random(derive_seed(config.seed, "minibatches", round_number))
    for _ in range(config.training.epochs):
        for minibatch in rng.sample(minibatches, count):
            yield [row for group in minibatch for row in group]
