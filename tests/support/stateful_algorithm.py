"""A user's algorithm with state of both sorts, whose gradient is wrong on any rank that lacks either."""

import torch

from verigrad.algorithms import Algorithm, Metric


class Stateful(Algorithm):
    metrics = {"rounds_seen": Metric(), "drift": Metric()}  # noqa: RUF012

    def make_state(self, policy):
        return {"rounds": torch.zeros((), dtype=torch.int64), "scale": torch.nn.Linear(1, 1)}

    def prepare(self, this_round, episodes):
        this_round.state["rounds"] += 1
        this_round.log("rounds_seen", this_round.state["rounds"])
        return episodes

    def loss(self, batch):
        state, reference = batch.round.state, batch.reference_logprobs
        drift = batch.token_mean((batch.logprobs - reference) ** 2)
        batch.log("drift", drift)
        weights = state["rounds"] * state["scale"](batch.advantages)
        return batch.token_mean(-weights * batch.logprobs) + drift
