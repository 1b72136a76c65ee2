"""REINFORCE (Williams, 1992), as an algorithm of your own. docs/own-algorithm.md explains each part.

verigrad run quickstart --set algorithm.name=examples/algorithms/reinforce.py:Reinforce
"""

from torch import Tensor

from verigrad.algorithms import Algorithm, Metric, MicroBatch


class Reinforce(Algorithm):
    # A field is a setting, which a pipeline gives as algorithm.baseline.
    baseline: bool = True

    metrics = {"surprise": Metric("Surprise", "Nats per token of the answers that were trained on.")}

    def advantages(self, rewards: Tensor) -> Tensor:
        """From the rewards of one task's answers."""
        return rewards - rewards.mean() if self.baseline else rewards

    def loss(self, batch: MicroBatch) -> Tensor:
        batch.log("surprise", batch.token_mean(-batch.logprobs))
        return batch.sequence_mean(-batch.advantages * batch.sampler_weights * batch.logprobs)
