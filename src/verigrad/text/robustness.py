"""`algorithm.robustness`: attack some of a minibatch's prompts, and add their robust KL to its gradient."""

from collections.abc import Sequence
from random import Random

from verigrad.algorithms.attack_schedule import Strength
from verigrad.algorithms.embedding_attack import EmbeddingAttack, Pgd
from verigrad.algorithms.steps import Stats
from verigrad.model.logprobs import Exchange
from verigrad.text.gradients import Gradient
from verigrad.text.runtime import Runtime
from verigrad.types import Row
from verigrad.util import ranks
from verigrad.util.rows import group_by


def with_robust_kl(gradient: Gradient, runtime: Runtime, strength: Strength, seed: int) -> Gradient:
    """For one step. Its rows have `question_start`."""

    def both(rows: Sequence[Row], tokens: int) -> Stats | None:
        if (stats := gradient(rows, tokens)) is None:
            return None
        robust = _accumulate(runtime, rows, strength, seed, tokens)
        return stats | robust | {"loss": stats.get("loss", 0.0) + robust["sa_ppo/robust_kl_penalty"]}

    return both


def _accumulate(runtime: Runtime, step: Sequence[Row], strength: Strength, seed: int, tokens: int) -> Stats:
    """This rank's part, and its part of the figures."""
    config, rule = runtime.config, runtime.config.robustness
    assert rule
    groups = list(group_by((row for row in step if row["in_loss"]), "group").values())
    attacked = Random(seed).sample(groups, rule.attacked_of(len(groups)))
    divergence = 0.0
    if attacked and strength.epsilon:
        rows = [Exchange(row["prompt_ids"], row["completion_ids"]) for group in attacked for row in group]
        starts = {tuple(row["prompt_ids"]): row["question_start"] for group in attacked for row in group}
        scale, width = runtime.embedding_size
        pgd = Pgd(strength.epsilon * scale, width, strength.pgd_steps, rule.step_size, config.sampler.temperature, seed)
        attack, count = EmbeddingAttack(runtime.policy, rows, starts, pgd, tokens), sum(len(ids) for _, ids in rows)
        for total in attack.divergences(attack.worst_shift()):
            (strength.robust_kl_coef * total / count).backward()
            divergence += total.item() / count
    return {
        "sa_ppo/adversarial_ratio": len(attacked) / len(groups) / ranks.count(),
        "sa_ppo/kl_divergence": divergence,
        "sa_ppo/robust_kl_penalty": strength.robust_kl_coef * divergence,
    }
