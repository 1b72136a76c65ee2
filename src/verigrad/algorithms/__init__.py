"""The algorithms, each a class in a file of its name, and the learner that runs any of them.

The names here are public: docs/own-algorithm.md builds on them. Shapes: B episodes, T completion positions.
"""

from verigrad.algorithms.algorithm import Algorithm
from verigrad.algorithms.batch import MicroBatch
from verigrad.algorithms.grpo import Grpo
from verigrad.types import Episode, Metric

__all__ = ["Algorithm", "Episode", "Grpo", "Metric", "MicroBatch"]
