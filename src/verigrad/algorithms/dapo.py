"""DAPO (Yu et al., 2025): GRPO with a higher upper clip, dynamic sampling, a token mean and shaping for length."""

from verigrad.algorithms.grpo import Grpo
from verigrad.config.values import NotNegative
from verigrad.types import AggregationMode


class Dapo(Grpo):
    name: str = "dapo"
    eps_high: NotNegative = 0.28
    aggregation: AggregationMode = "token_mean"
    beta: NotNegative = 0.0
    dynamic_sampling: bool = True
    overlong_punishment: bool = True
