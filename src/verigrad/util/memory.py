"""How much memory this process has needed, and how to go on when it runs out."""

import ctypes
import gc
import logging
import resource
import sys
from collections.abc import Callable
from typing import TypeVar

import torch

from verigrad.util.errors import RunError

logger = logging.getLogger(__name__)

_T = TypeVar("_T")


def peak_memory(device: torch.device) -> int:
    """The most bytes in use so far: of the GPU if the model is on one, and otherwise of resident memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class TokenBudget:
    """How many tokens are computed at once. It is halved, and stays so, whenever memory runs out."""

    def __init__(self, tokens: int, key: str, *, can_retry: bool = True) -> None:
        self.tokens, self._key, self._can_retry = tokens, key, can_retry

    def spend(self, work: Callable[[int], _T]) -> _T:
        """Call `work` with the budget until memory suffices. It must start from nothing each time."""
        while True:
            try:
                return work(self.tokens)
            except (RuntimeError, MemoryError) as error:
                if not _is_out_of_memory(error):
                    raise
            # Outside the handler, where the traceback no longer holds the failed attempt's tensors.
            gc.collect()
            torch.cuda.empty_cache()
            if not self._can_retry:
                raise RunError(f"Memory ran out, which ranks that share a model cannot retry. Lower {self._key}.")
            if self.tokens == 1:
                raise RunError(
                    "Memory ran out, even for one answer at a time. Try model.activation_checkpointing, "
                    "model.quantization, or a lower sampler.max_new_tokens."
                )
            self.tokens //= 2
            logger.warning("Memory ran out, so %s is halved to %d for the rest of the run.", self._key, self.tokens)


def _is_out_of_memory(error: BaseException) -> bool:
    """Whether an error means that memory ran out. On a CPU, torch has no class for that."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        words in str(error) for words in ("can't allocate memory", "std::bad_alloc", "CUBLAS_STATUS_ALLOC_FAILED")
    )


def return_free_memory() -> None:
    """glibc keeps what was freed in the middle of its heap, where a large block cannot use it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
