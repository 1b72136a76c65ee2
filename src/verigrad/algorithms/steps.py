"""What the gradient of one optimiser step is made from, whatever the algorithm."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from verigrad.algorithms.aggregation import Aggregation
from verigrad.algorithms.micro_batches import micro_batches_for, own_micro_batches
from verigrad.model.logprobs import Exchange, completion_mask
from verigrad.model.policy import Policy
from verigrad.types import AggregationMode
from verigrad.util import ranks

# Columns of the `update` table.
Stats = dict[str, float]


class Experience(NamedTuple):
    exchange: Exchange
    old_logprobs: Sequence[float]
    advantage: float
    # False masks the whole completion.
    in_loss: bool
    teacher_prompt_ids: Sequence[int] | None = None
    # From a sampler that is not the trainer's own model. The old ones are then the trainer's.
    sampler_logprobs: Sequence[float] | None = None


def pieces_of(policy: Policy, exchanges: Sequence[Exchange], budget: int) -> Iterator[tuple[list[int], list[Exchange]]]:
    """Each micro-batch's row numbers and rows."""
    for piece in micro_batches_for(policy, exchanges, budget):
        yield piece, [exchanges[index] for index in piece]


def own_pieces(policy: Policy, rows: Sequence[Exchange], budget: int) -> Iterator[tuple[list[int], list[Exchange]]]:
    """The same, for this rank's share of the rows."""
    for piece in own_micro_batches(policy, rows, budget):
        yield piece, [rows[index] for index in piece]


def each_own_piece(
    policy: Policy, rows: Sequence[Exchange], budget: int, work: Callable[[list[int], list[Exchange]], None]
) -> None:
    """A call for each, so that one's graph is gone before the next begins.

    The nodes of a spent graph are small, but they keep the allocator from using the room between them again.
    """
    for piece, exchanges in own_pieces(policy, rows, budget):
        work(piece, exchanges)


def over_ranks(own: Stats) -> Stats:
    """Figures add up over ranks as they do over micro-batches."""
    shares = ranks.gather(own)
    names = {name for share in shares for name in share}
    return {name: (max if name == "logprob_gap" else sum)(share.get(name, 0.0) for share in shares) for name in names}


def mask_of(exchanges: Sequence[Exchange], device: torch.device) -> torch.Tensor:
    return completion_mask([len(exchange.completion_ids) for exchange in exchanges]).to(device)


def padded(rows: Sequence[Sequence[float] | torch.Tensor], like: torch.Tensor) -> torch.Tensor:
    return pad_sequence([torch.as_tensor(row).to(like) for row in rows], batch_first=True)


def aggregation_over(mode: AggregationMode, lengths: Sequence[int], max_length: int | None = None) -> Aggregation:
    """`lengths` has every row of the step, with zero for one that is masked."""
    return Aggregation.for_step(mode, completion_mask(lengths), max_length)
