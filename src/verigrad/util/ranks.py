"""The processes that torchrun started, if any.

Rank 0 leads: it runs the loop, takes the optimiser's steps and writes every file. When it has work to share, it
announces a job, and the other ranks call the same function. In a lone process, nothing here does anything.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from verigrad.util.errors import RunError

# Small tensors travel together, since each exchange has a fixed cost.
_BUCKET_VALUES = 2**24


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def own() -> int:
    return dist.get_rank() if count() > 1 else 0


def share(costs: Sequence[int]) -> list[int]:
    """The numbers of this rank's items. Each goes, dearest first, to the rank that has least so far."""
    loads = [0] * count()
    mine = []
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        rank = loads.index(min(loads))
        loads[rank] += costs[item]
        if rank == own():
            mine.append(item)
    return sorted(mine)


def announce(job: str, *arguments: Any) -> None:
    if count() > 1 and own() == 0:
        _from_rank(0, [job, arguments])


def next_job() -> tuple[str, list[Any]]:
    job, arguments = _from_rank(0, None)
    return job, arguments


def gather(value: Any) -> list[Any]:
    """Every rank's value, as JSON would give it back."""
    return [_from_rank(rank, value) for rank in range(count())] if count() > 1 else [value]


def least(number: int) -> int:
    found = torch.tensor(number)
    _exchange(dist.all_reduce, found, dist.ReduceOp.MIN)
    return int(found)


def copy_leaders(tensors: Iterable[torch.Tensor]) -> None:
    _in_buckets(tensors, lambda flat: _exchange(dist.broadcast, flat, 0), receives=own() > 0)


def add_gradients(parameters: Iterable[torch.nn.Parameter]) -> None:
    """Sum the gradients over the ranks. It is not DDP's mean, as each has divided by the whole step's count."""
    if count() == 1:
        return
    trained = list(parameters)
    used = map(any, zip(*gather([each.grad is not None for each in trained]), strict=True))
    for parameter, is_used in zip(trained, used, strict=True):
        if is_used and parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
    gradients = (each.grad for each in trained if each.grad is not None)
    _in_buckets(gradients, lambda flat: _exchange(dist.all_reduce, flat), receives=True)


@torch.no_grad()
def _in_buckets(tensors: Iterable[torch.Tensor], exchange: Callable[[torch.Tensor], None], *, receives: bool) -> None:
    if count() == 1:
        return
    buckets: list[list[torch.Tensor]] = []
    size = _BUCKET_VALUES
    for tensor in tensors:
        size += tensor.numel()
        if size > _BUCKET_VALUES:
            buckets.append([])
            size = tensor.numel()
        buckets[-1].append(tensor)
    for bucket in buckets:
        flat = torch.cat([tensor.flatten() for tensor in bucket])
        exchange(flat)
        if receives:
            for tensor, values in zip(bucket, flat.split([each.numel() for each in bucket]), strict=True):
                tensor.copy_(values.view_as(tensor))


def _from_rank(rank: int, value: Any) -> Any:
    """Broadcast a rank's value as JSON, since torch's own exchange of objects unpickles what it is sent."""
    text = bytearray(json.dumps(value).encode() if rank == own() else b"")
    size = torch.tensor(len(text))
    _exchange(dist.broadcast, size, rank)
    text = text or bytearray(int(size))
    _exchange(dist.broadcast, torch.frombuffer(text, dtype=torch.uint8), rank)
    return json.loads(text)


def _exchange(collective: Callable[..., Any], *arguments: Any) -> None:
    try:
        collective(*arguments)
    except RuntimeError as error:
        raise RunError(f"Rank {own()} has lost the other ranks. The first of them to stop says why.") from error
