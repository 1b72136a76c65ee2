"""Stage 5: update the adapter on a round's batch."""

from collections.abc import Iterator
from dataclasses import asdict
from random import Random
from statistics import fmean

import pyarrow as pa
import torch

from verigrad.algorithms.gradient import Experience, Objective, accumulate_gradient
from verigrad.algorithms.schedule import learning_rate_factor
from verigrad.config.schema import Pipeline
from verigrad.errors import DivergedError
from verigrad.evaluation.scores import group_by
from verigrad.hashing import derive_seed
from verigrad.policy.scoring import Exchange
from verigrad.stages.runtime import Runtime
from verigrad.tables.columns import Row, make_table


def train(runtime: Runtime, round_number: int, batch: pa.Table) -> pa.Table:
    """One row of means over the round's updates. A step with nothing to learn from is skipped."""
    config, training = runtime.config, runtime.config.training
    per_round = training.epochs * min(training.minibatches, training.prompts_per_round)
    applied: list[Row] = []
    for update, step in enumerate(_steps(config, round_number, batch), start=(round_number - 1) * per_round):
        runtime.optimizer.zero_grad()
        stats = accumulate_gradient(runtime.policy, step, objective_of(config), training.micro_batch_tokens)
        if stats is None:
            continue
        norm = torch.nn.utils.clip_grad_norm_(runtime.policy.parameters.values(), training.max_grad_norm)
        if not norm.isfinite():
            raise DivergedError("the gradient")
        total = config.rounds * per_round
        rate = training.learning_rate * learning_rate_factor(
            update, total, training.warmup_updates, training.decay_fraction
        )
        runtime.optimizer.param_groups[0]["lr"] = rate
        runtime.optimizer.step()
        runtime.policy_version += 1
        applied.append({**asdict(stats), "grad_norm": norm.item(), "learning_rate": rate})

    row: Row = {"updates": len(applied), "horizon": config.rounds if training.decay_fraction else None}
    if applied:
        row |= {name: fmean(stats[name] for stats in applied) for name in applied[0]}
        # Only before the first update are the sampler and the trainer the same policy.
        row["logprob_gap"] = applied[0]["logprob_gap"]
        row["kl"] = row["kl"] if config.algorithm.beta else None
    return make_table("update", [row])


def objective_of(config: Pipeline) -> Objective:
    settings = config.algorithm.model_dump(include=set(Objective.__dataclass_fields__))
    return Objective(temperature=config.sampler.temperature, max_length=config.sampler.max_new_tokens, **settings)


def _steps(config: Pipeline, round_number: int, batch: pa.Table) -> Iterator[list[Experience]]:
    """Minibatches of whole groups. Prompts that begin alike go together, so their beginning is computed once."""
    groups = sorted(group_by(batch.to_pylist(), "group").values(), key=lambda group: group[0]["prompt_ids"])
    count = min(config.training.minibatches, len(groups))
    minibatches = [groups[len(groups) * i // count : len(groups) * (i + 1) // count] for i in range(count)]
    rng = Random(derive_seed(config.seed, "minibatches", round_number))
    for _ in range(config.training.epochs):
        for minibatch in rng.sample(minibatches, count):
            yield [_experience(row) for group in minibatch for row in group]


def _experience(row: Row) -> Experience:
    # The sampler is the trainer's own model, so its log-probabilities are the old ones and need no second pass.
    exchange = Exchange(row["prompt_ids"], row["completion_ids"])
    return Experience(exchange, row["sampler_logprobs"], row["advantage"], row["in_loss"])
