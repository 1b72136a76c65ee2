"""Reduce per-token values to one number.

The denominator comes from the whole optimiser step and is passed in, so the micro-batches' results add up
to the same total however the step is cut.
"""

from dataclasses import dataclass

import torch

from verigrad.types import AggregationMode


@dataclass(frozen=True)
class Aggregation:
    mode: AggregationMode
    denominator: int

    @classmethod
    def for_step(cls, mode: AggregationMode, mask: torch.Tensor, max_length: int | None = None) -> "Aggregation":
        """`mask` covers every row of the step, the empty ones too."""
        if mode == "constant_length":
            if max_length is None:
                raise ValueError("constant_length needs max_length")
            return cls(mode, len(mask) * max_length)
        return cls(mode, int(mask.sum() if mode == "token_mean" else mask.any(-1).sum()))

    def __call__(self, values: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        row_totals = torch.where(mask, values, 0).sum(-1)
        if self.mode == "sequence_mean":
            row_totals = row_totals / mask.sum(-1).clamp(min=1)
        return row_totals.sum() / max(self.denominator, 1)
