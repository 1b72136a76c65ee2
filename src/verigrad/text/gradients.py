"""For each algorithm, the function that turns a minibatch of a round into a gradient."""

from collections.abc import Callable, Sequence

from verigrad.algorithms.distillation import Divergence
from verigrad.algorithms.dpo import Pair, accumulate_dpo_gradient
from verigrad.algorithms.gradient import Objective, accumulate_gradient
from verigrad.algorithms.ppo import accumulate_ppo_gradient, estimate, explained_variance
from verigrad.algorithms.rescoring import logprobs_of, sampler_gaps
from verigrad.algorithms.sdpo import Distillation, accumulate_sdpo_gradient
from verigrad.algorithms.steps import Experience, Stats
from verigrad.config.algorithms import Dpo, Ppo, Sdpo, Sft
from verigrad.model.logprobs import Exchange
from verigrad.text.runtime import Runtime
from verigrad.text.settings import TextPipeline
from verigrad.types import Row
from verigrad.util.rows import group_by

# Adds this rank's part to the gradient, in micro-batches of so many tokens. None means that no row teaches anything.
Gradient = Callable[[Sequence[Row], int], Stats | None]
_Experiences = Callable[[Sequence[Row]], list[Experience]]


def gradient_for(runtime: Runtime, batch: Sequence[Row]) -> tuple[Gradient, Stats]:
    """Call it before the round's first update. The figures are of the whole round."""
    config, policy, reference = runtime.config, runtime.policy, runtime.reference
    rule, temperature = config.algorithm, config.sampler.temperature
    if isinstance(rule, Sft):
        return lambda rows, size: runtime.supervisor.accumulate_gradient(list(map(_exchange, rows)), size), {}
    if isinstance(rule, Dpo):
        beta = rule.beta
        return lambda rows, size: accumulate_dpo_gradient(policy, reference, _pairs(rows), beta, temperature, size), {}
    (experiences, gaps), objective = _experiences(runtime, batch), _objective(config)
    if isinstance(rule, Ppo):
        gradient, fit = _ppo(runtime, rule, batch, experiences)
        return gradient, gaps | fit
    taught = _distillation(runtime, rule) if isinstance(rule, Sdpo) and rule.weight else None

    def of_step(rows: Sequence[Row], size: int) -> Stats | None:
        if taught:
            return accumulate_sdpo_gradient(policy, reference, experiences(rows), objective, taught, size)
        return accumulate_gradient(policy, reference, experiences(rows), objective, size)

    return of_step, gaps


def _objective(config: TextPipeline) -> Objective:
    sampler, settings = config.sampler, config.algorithm.model_dump(include=set(Objective.__dataclass_fields__))
    return Objective(sampler.temperature, sampler.max_new_tokens, tis_cap=config.tis_cap, **settings)


def _distillation(runtime: Runtime, rule: Sdpo) -> Distillation:
    return Distillation(
        Divergence(**rule.model_dump(include=set(Divergence.__dataclass_fields__)), tis_cap=runtime.config.tis_cap),
        rule.distill_aggregation,
        rule.weight,
        teacher=runtime.ema if rule.teacher == "ema" and runtime.ema else runtime.reference,
        student_share=runtime.config.ema.tau if rule.teacher == "trust_region" else 0.0,
    )


def _ppo(runtime: Runtime, rule: Ppo, batch: Sequence[Row], experiences: _Experiences) -> tuple[Gradient, Stats]:
    policy, critic, objective = runtime.policy, runtime.critic, _objective(runtime.config)
    assert critic
    if not (active := [row for row in batch if row["in_loss"]]):
        return lambda rows, size: None, {}
    rewards = [row["shaped_reward"] for row in active]
    estimates = estimate(policy, critic, list(map(_exchange, active)), rewards, rule, runtime.budget)
    estimate_of = dict(zip(map(_identity, active), estimates, strict=True))

    def gradient(rows: Sequence[Row], size: int) -> Stats | None:
        step = list(zip(experiences(rows), (estimate_of.get(_identity(row)) for row in rows), strict=True))
        return accumulate_ppo_gradient(policy, critic, runtime.reference, step, objective, rule, size)

    return gradient, {} if (share := explained_variance(estimates)) is None else {"explained_variance": share}


def _experiences(runtime: Runtime, batch: Sequence[Row]) -> tuple[_Experiences, Stats]:
    """Where the sampler is the trainer's own model, its log-probabilities are the old ones, with no second pass."""
    cap, temperature = runtime.config.tis_cap, runtime.config.sampler.temperature
    rescored = [row for row in batch if row["in_loss"]] if cap else []
    found = logprobs_of(runtime.policy, list(map(_exchange, rescored)), temperature, runtime.budget) if rescored else []
    old = dict(zip(map(_identity, rescored), found, strict=True))

    def experience(row: Row) -> Experience:
        sampled = row["sampler_logprobs"]
        given = row["advantage"] or 0.0, row["in_loss"], row["teacher_prompt_ids"], sampled if cap else None
        return Experience(_exchange(row), old.get(_identity(row)) or sampled, *given)

    figures = sampler_gaps(found, [row["sampler_logprobs"] for row in rescored], cap) if cap and found else {}
    return lambda rows: list(map(experience, rows)), figures


def _identity(row: Row) -> tuple[int, int]:
    return row["group"], row["sample"]


def _exchange(row: Row) -> Exchange:
    return Exchange(row["prompt_ids"], row["completion_ids"])


def _pairs(rows: Sequence[Row]) -> list[Pair]:
    paired = group_by((row for row in rows if row["in_loss"] and row["pair"] is not None), "pair")
    return [Pair(*map(_exchange, sorted(sides, key=lambda row: -row["advantage"]))) for sides in paired.values()]
