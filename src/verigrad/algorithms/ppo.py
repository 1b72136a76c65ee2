"""PPO (Schulman et al., 2017): each token's advantage comes from a critic, a value head on the policy's last layer."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import torch
from pydantic import Field

from verigrad.algorithms.algorithm import MAX_GROUP_SIZE, Group, rewards_differ
from verigrad.algorithms.batch import MicroBatch, Round
from verigrad.algorithms.gae import explained_variance, token_gae, whiten
from verigrad.algorithms.losses import VALUE_LOSS, value_loss
from verigrad.algorithms.policy_gradient import PolicyGradient
from verigrad.config.text_settings import TextSettings
from verigrad.config.values import Fraction, Integer, NotNegative, Positive
from verigrad.types import AggregationMode, Episode, Metric

if TYPE_CHECKING:
    from verigrad.model.logprobs import Predictions
    from verigrad.model.policy import Policy
    from verigrad.model.renderer import Renderer


class Critic(torch.nn.Module):
    """The value of the text before each token. It starts at zero, so it sends the policy no noise."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        size = policy.model.get_output_embeddings().weight.shape[1]
        self.weight = torch.nn.Parameter(torch.zeros(size))
        self.bias = torch.nn.Parameter(torch.zeros(()))

    def forward(self, predictions: Predictions) -> torch.Tensor:
        # Normalised, since the size of a model's states would otherwise set the head's learning rate.
        states = torch.nn.functional.layer_norm(predictions.states.float(), self.weight.shape)
        return predictions.at_tokens(states @ self.weight + self.bias)


class Ppo(PolicyGradient):
    name: str = "ppo"
    group_size: Annotated[Integer, Field(ge=1, le=MAX_GROUP_SIZE)] = 16
    aggregation: AggregationMode = "token_mean"
    entropy_coef: NotNegative = 0.01
    gamma: Fraction = 1.0
    gae_lambda: Fraction = 1.0
    value_clip: Positive | None = 0.5
    value_coef: NotNegative = 0.5

    metrics = {"value_loss": VALUE_LOSS, "value_clip_fraction": Metric(), "explained_variance": Metric()}

    def has_signal(self, groups: Sequence[Group]) -> list[bool]:
        # The critic compares answers to different tasks too.
        return [rewards_differ(list(itertools.chain(*groups)))] * len(groups)

    def make_batch(self, groups: Sequence[Group], config: TextSettings, renderer: Renderer) -> list[Episode]:
        return [episode for group in groups for episode in self.shape(group, config)]

    def make_state(self, policy: Policy) -> dict[str, torch.nn.Module | torch.Tensor]:
        return {"critic": Critic(policy)}

    @torch.no_grad()
    def prepare(self, this_round: Round, episodes: Sequence[Episode]) -> Sequence[Episode]:
        """Estimate each token's value, return and advantage. The advantages are whitened over the whole round."""
        from verigrad.model.logprobs import completion_mask
        from verigrad.model.micro_batches import for_each_token

        active = [episode for episode in episodes if episode.in_loss]
        if not active:
            return episodes
        policy, critic = this_round.policy, this_round.state["critic"]
        exchanges = [episode.exchange for episode in active]
        found = for_each_token(policy, exchanges, this_round.budget, lambda rows: critic(policy.predict(rows)))
        values = torch.nn.utils.rnn.pad_sequence(list(map(critic.weight.new_tensor, found)), batch_first=True)
        mask = completion_mask(list(map(len, found))).to(values.device)

        rewards = torch.zeros_like(values)
        rewards[range(len(active)), mask.sum(-1) - 1] = values.new_tensor([each.shaped_reward for each in active])
        advantages, returns = token_gae(rewards, values, mask, self.gamma, self.gae_lambda)
        explained = explained_variance(values[mask], returns[mask])
        if explained is not None:
            this_round.log("explained_variance", explained)

        tables = {"value": values, "return": returns, "advantage": whiten(advantages, mask)}
        estimated = {
            episode: replace(episode, per_token={name: table[row, mask[row]] for name, table in tables.items()})
            for row, episode in enumerate(active)
        }
        return [estimated.get(episode, episode) for episode in episodes]

    def loss(self, batch: MicroBatch) -> torch.Tensor:
        actors_loss = super().loss(batch)
        values = batch.round.state["critic"](batch.predictions)
        per_token, clipped = value_loss(values, batch.per_token("value"), batch.per_token("return"), self.value_clip)
        critics_loss = batch.aggregation(self.aggregation)(per_token, batch.mask)
        batch.log("value_loss", critics_loss)
        batch.log("value_clip_fraction", batch.token_mean(clipped.float()))
        return actors_loss + self.value_coef * critics_loss
