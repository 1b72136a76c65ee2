"""RLOO (Ahmadian et al., 2024): a whole answer is one action, and its baseline is the mean of the others' rewards."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from verigrad.algorithms.batch import MicroBatch, Round
from verigrad.algorithms.grpo import Grpo
from verigrad.algorithms.losses import policy_loss
from verigrad.config.values import NotNegative
from verigrad.types import Episode, by_group


class Rloo(Grpo):
    name: str = "rloo"
    # For an answer's whole KL, which is taken off its reward.
    beta: NotNegative = 0.0

    not_inherited = frozenset({"beta"})

    def advantages(self, rewards: torch.Tensor) -> torch.Tensor:
        # Each reward's mean lead over the others, which is exactly zero where all are equal.
        return (rewards[:, None] - rewards).sum(-1) / max(len(rewards) - 1, 1)

    def prepare(self, this_round: Round, episodes: Sequence[Episode]) -> Sequence[Episode]:
        """Advantages are linear in the rewards, so those of the KL penalty can be taken off here."""
        active = [episode for episode in episodes if episode.in_loss]
        if not (self.beta and active):
            return episodes
        references = zip(active, this_round.reference_logprobs(active), strict=True)
        kl = {episode: sum(episode.old_logprobs or ()) - sum(reference) for episode, reference in references}
        this_round.log("kl", sum(kl.values()) / sum(len(episode.own_ids) for episode in active))
        penalised = {}
        for group in by_group(active).values():
            leads = self.advantages(torch.tensor([kl[episode] for episode in group])).tolist()
            for episode, lead in zip(group, leads, strict=True):
                penalised[episode] = replace(episode, advantage=(episode.advantage or 0.0) - self.beta * lead)
        return [penalised.get(episode, episode) for episode in episodes]

    def has_gradient(self, episode: Episode) -> bool:
        return episode.in_loss and bool(episode.advantage)

    def loss(self, batch: MicroBatch) -> torch.Tensor:
        log_ratio = (batch.logprobs - batch.old_logprobs).sum(-1, keepdim=True)
        losses, clipped = policy_loss(log_ratio, batch.advantages, self.eps_low, self.eps_high, self.dual_clip)
        batch.log("clip_fraction", batch.sequence_mean(clipped.float()))
        return batch.sequence_mean(losses * batch.sampler_weights)
