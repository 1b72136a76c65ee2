"""PPO: a value head on the policy's last layer, and the gradient of one optimiser step."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from verigrad.algorithms.gae import token_gae, whiten
from verigrad.algorithms.gradient import Objective, PolicyTerms
from verigrad.algorithms.losses import ClippedLoss
from verigrad.algorithms.rescoring import for_each_token
from verigrad.algorithms.steps import Experience, Stats, each_own_piece, mask_of, padded
from verigrad.model.logprobs import Exchange, Predictions
from verigrad.model.policy import Policy
from verigrad.types import Weights
from verigrad.util.memory import TokenBudget

if TYPE_CHECKING:
    from verigrad.config.algorithms import Ppo


class Critic(torch.nn.Module):
    """Starts at zero, so it draws no random numbers and sends the policy no noise."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        size, device = policy.model.get_output_embeddings().weight.shape[1], policy.model.device
        self.weight = torch.nn.Parameter(torch.zeros(size, device=device))
        self.bias = torch.nn.Parameter(torch.zeros((), device=device))

    def forward(self, predictions: Predictions) -> torch.Tensor:
        """[B, T]: the value of the text before each token."""
        # Normalised, since the size of a model's states would otherwise set the head's learning rate.
        states = torch.nn.functional.layer_norm(predictions.states.float(), self.weight.shape)
        return predictions.at_tokens(states @ self.weight + self.bias)


class Estimate(NamedTuple):
    """For each token of one completion, as things stood before the round's first update."""

    values: torch.Tensor
    advantages: torch.Tensor
    returns: torch.Tensor


def value_loss(
    values: torch.Tensor, old_values: torch.Tensor, returns: torch.Tensor, clip: float | None
) -> ClippedLoss:
    free = (values - returns) ** 2
    if clip is None:
        return ClippedLoss(0.5 * free, torch.zeros_like(free, dtype=torch.bool))
    limited = (values.clamp(old_values - clip, old_values + clip) - returns) ** 2
    return ClippedLoss(0.5 * torch.maximum(free, limited), limited > free)


@torch.no_grad()
def estimate(
    policy: Policy,
    critic: Critic,
    exchanges: Sequence[Exchange],
    rewards: Sequence[float],
    rule: "Ppo",
    budget: TokenBudget,
) -> list[Estimate]:
    """Takes the whole round's unmasked rows, over which the advantages are whitened."""
    mask = mask_of(exchanges, policy.model.device)
    values = padded(for_each_token(policy, exchanges, budget, lambda rows: critic(policy.predict(rows))), critic.weight)
    token_rewards, lengths = torch.zeros_like(values), mask.sum(-1)
    token_rewards[range(len(rewards)), lengths - 1] = values.new_tensor(rewards)
    advantages, returns = token_gae(token_rewards, values, mask, rule.gamma, rule.gae_lambda)
    by_row = zip(values, whiten(advantages, mask), returns, strict=True)
    return [Estimate(*(part[:length] for part in row)) for row, length in zip(by_row, lengths.tolist(), strict=True)]


def explained_variance(estimates: Sequence[Estimate]) -> float | None:
    values, _, returns = (torch.cat(parts) for parts in zip(*estimates, strict=True))
    variance = returns.var(correction=0).item()
    return 1 - (returns - values).var(correction=0).item() / variance if variance > 1e-8 else None


def accumulate_ppo_gradient(
    policy: Policy,
    critic: Critic,
    reference: Weights,
    step: Sequence[tuple[Experience, Estimate | None]],
    objective: Objective,
    rule: "Ppo",
    micro_batch_tokens: int,
) -> Stats | None:
    """A masked row has no estimate."""
    if not (active := [(row, estimate) for row, estimate in step if estimate]):
        return None
    terms = PolicyTerms(objective, [row for row, _ in step])

    def add_piece(piece: list[int], exchanges: list[Exchange]) -> None:
        rows, estimates = zip(*(active[index] for index in piece), strict=True)
        reference_logprobs = terms.reference_logprobs(policy, reference, rows)
        predictions = policy.predict(exchanges)
        scores = predictions.scores(objective.temperature, entropy=bool(rule.entropy_coef))
        old_values, advantages, returns = (padded(parts, scores.logprobs) for parts in zip(*estimates, strict=True))

        mask = mask_of(exchanges, returns.device)
        per_token, clipped = value_loss(critic(predictions), old_values, returns, rule.value_clip)
        critics_loss = terms.aggregate(per_token, mask)
        loss = terms.loss(rows, scores, reference_logprobs, advantages) + rule.value_coef * critics_loss
        terms.backward(loss, rows, scores.logprobs)
        terms.stats["value_loss"] += critics_loss.item()
        terms.stats["value_clip_fraction"] += terms.token_mean(clipped.float(), mask).item()

    each_own_piece(policy, [row.exchange for row, _ in active], micro_batch_tokens, add_piece)
    return dict(terms.stats)
