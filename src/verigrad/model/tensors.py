"""Make a pass's tensors: without waiting for a GPU, and in few shapes."""

from typing import Any

import torch

_SHORTEST = 64


def on_device(values: Any, device: torch.device, dtype: torch.dtype = torch.long) -> torch.Tensor:
    """Copy numbers from the host. An ordinary copy would first wait until the GPU has done all that it was given."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=True)


def additive_mask(hidden: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """What to add to attention's scores, so that it does not see these keys."""
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)


def padded_length(length: int) -> int:
    """Round up to one of 64, 96, 128, 192, 256 and so on, so that kernels and the allocator meet few shapes."""
    step = 2 ** max(0, (length - 1).bit_length() - 2)
    return max(_SHORTEST, -(-length // step) * step)
