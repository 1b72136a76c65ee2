"""Dr. GRPO (Liu et al., 2025): GRPO without the two divisions that favour long wrong answers and extreme tasks."""

from verigrad.algorithms.grpo import Grpo
from verigrad.config.values import NotNegative
from verigrad.types import AggregationMode


class DrGrpo(Grpo):
    name: str = "dr-grpo"
    aggregation: AggregationMode = "constant_length"
    divide_by_std: bool = False
    beta: NotNegative = 0.0
