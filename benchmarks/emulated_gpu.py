"""A GPU that is not there: tensors on the CPU that say they are on CUDA, and keep CUDA's rules.

It refuses to mix devices, and counts what would cost a real one: waits of the host, attention shapes and memory.
It runs no CUDA kernel, so it says nothing about their speed or their rounding.
"""

import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.attention.bias import CausalBias
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.checkpoint import _allowed_determinism_checks_to_fns

_CUDA = torch.device("cuda", 0)
_aten = torch.ops.aten
# The host needs their values, or at least their sizes.
_WAITING = {
    _aten._local_scalar_dense,
    _aten.item,
    _aten.is_nonzero,
    _aten.equal,
    _aten.nonzero,
    _aten._unique2,
    _aten.masked_select,
    _aten.bincount,
}
_INDEXING = {_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_}
_ACROSS_DEVICES = {_aten.copy_, _aten.set_, _aten._has_compatible_shallow_copy_type}


class MixedDevicesError(AssertionError):
    pass


@dataclass
class Usage:
    synchronisations: int = 0
    operations: int = 0
    # Inside operations. The rest of the time is the host's, the emulation's included.
    device_seconds: float = 0.0
    bytes_from_host: int = 0
    # The queries and the keys of a row.
    attention_shapes: set[tuple[int, int]] = field(default_factory=set)
    largest_mask: int = 0
    memory: int = 0
    peak_memory: int = 0

    def reset(self) -> None:
        vars(self).update(vars(Usage(memory=self.memory, peak_memory=self.memory)))


def _is_on_gpu(value: Any) -> bool:
    with torch._C.DisableTorchFunction():
        return isinstance(value, torch.Tensor) and hasattr(value.untyped_storage(), "on_gpu")


def _tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    """An operation's arguments and results nest only in lists and tuples, and torch's `tree_leaves` is slow."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += _tensors_in(value)
    return found


class _Operations(TorchDispatchMode):
    def __init__(self, usage: Usage) -> None:
        super().__init__()
        self.usage = usage
        # What is made meanwhile belongs to a kernel or to a copy, and is not checked.
        self.is_paused = False

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        if not _is_on_gpu(tensor):
            with torch._C.DisableTorchFunction():
                storage: Any = tensor.untyped_storage()
            storage.on_gpu = True
            self._count(storage.nbytes())
            weakref.finalize(storage, self._count, -storage.nbytes())
        return tensor

    def _count(self, size: int) -> None:
        self.usage.memory += size
        self.usage.peak_memory = max(self.usage.peak_memory, self.usage.memory)

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = _tensors_in((*args, *(kwargs or {}).values()))
        if self.is_paused or not any(map(_is_on_gpu, tensors)):
            return operation(*args, **kwargs or {})
        kind, on_host = operation.overloadpacket, [each for each in tensors if each.dim() and not _is_on_gpu(each)]
        waits = kind in _WAITING
        if kind in _INDEXING and _is_on_gpu(args[0]):
            indices = [each for each in args[1] if each is not None]
            waits = any(each.dtype == torch.bool or not _is_on_gpu(each) for each in indices)
            on_host = [each for each in on_host if not any(each is index for index in indices)]
        elif kind in _ACROSS_DEVICES:
            waits, on_host = kind == _aten.copy_ and bool(on_host), []
        # Autograd's formulas make their zeros where torch knows the tensors to be.
        if on_host and torch._C._current_autograd_node() is None:
            raise MixedDevicesError(f"{operation} was given a tensor of shape {tuple(on_host[0].shape)} on the CPU")
        self.usage.synchronisations += waits
        self.usage.operations += not operation.is_view
        started = time.perf_counter()
        result = operation(*args, **kwargs or {})
        self.usage.device_seconds += time.perf_counter() - started
        for each in () if kind in _ACROSS_DEVICES else _tensors_in([result]):
            self.place(each)
        return result


class _Functions(TorchFunctionMode):
    def __init__(self, operations: _Operations) -> None:
        super().__init__()
        self._operations, self._usage = operations, operations.usage

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        on_gpu = bool(args) and _is_on_gpu(args[0][0] if name == "pad_sequence" else args[0])
        if name == "__get__" and on_gpu:
            answers = {"device": _CUDA, "is_cuda": True, "is_cpu": False}
            if (attribute := getattr(function.__self__, "__name__", "")) in answers:
                return answers[attribute]
        if name in ("to", "cpu", "cuda"):
            return self._moved(args[0], *(args[1:] if name == "to" else [name]), **kwargs)
        if name in ("numpy", "__array__") and on_gpu:
            raise MixedDevicesError("NumPy was given a tensor on the GPU")
        if name == "scaled_dot_product_attention" and on_gpu:
            return self._attend(function, *args, **kwargs)
        self._usage.synchronisations += name == "tolist" and on_gpu
        is_of_host_values = name in ("tensor", "as_tensor", "new_tensor")
        if kwargs.get("device") is not None:
            on_gpu = torch.device(kwargs["device"]).type == "cuda"
            kwargs |= {"device": "cpu"} if on_gpu else {}
            if on_gpu and kwargs.get("generator") is not None:
                raise MixedDevicesError("a tensor on the GPU was drawn from a generator on the CPU")
            with self._operations.paused():
                made = function(*args, **kwargs)
                made = made.clone() if args and made is args[0] and on_gpu != _is_on_gpu(made) else made
        elif on_gpu and name in ("new_tensor", "pad_sequence"):
            with self._operations.paused():
                made = function(*args, **kwargs)
        else:
            return function(*args, **kwargs)
        if not (on_gpu and isinstance(made, torch.Tensor)):
            return made
        if is_of_host_values:
            self._usage.synchronisations += 1
            self._usage.bytes_from_host += made.nbytes
        return self._operations.place(made)

    def _moved(self, tensor: Any, *args: Any, copy: bool = False, **kwargs: Any) -> torch.Tensor:
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        like = args[0] if args and isinstance(args[0], torch.Tensor) else None
        to_gpu = _is_on_gpu(like) if like is not None else device.type == "cuda" if device else _is_on_gpu(tensor)
        if not (to_gpu or _is_on_gpu(tensor)):
            return tensor.to(*args, copy=copy, **kwargs)
        if to_gpu == _is_on_gpu(tensor):
            return tensor.to(dtype or tensor.dtype, copy=copy)
        self._usage.synchronisations += not (to_gpu and non_blocking)
        self._usage.bytes_from_host += tensor.nbytes * to_gpu
        with self._operations.paused():
            moved = tensor.to(dtype or tensor.dtype, copy=True)
        return self._operations.place(moved) if to_gpu else moved

    def _attend(self, function: Any, query: Any, key: Any, value: Any, attn_mask: Any = None, **options: Any) -> Any:
        """As a fused kernel, which keeps no scores, and takes a causal bias as a flag."""
        if not (_is_on_gpu(key) and _is_on_gpu(value)):
            raise MixedDevicesError("attention was given keys on the CPU")
        self._usage.attention_shapes.add((query.shape[-2], key.shape[-2]))
        if isinstance(attn_mask, CausalBias):
            attn_mask = attn_mask._materialize()
        elif attn_mask is not None:
            if not _is_on_gpu(attn_mask):
                raise MixedDevicesError("attention was given a mask on the CPU")
            self._usage.largest_mask = max(self._usage.largest_mask, attn_mask.numel())
        started = time.perf_counter()
        with self._operations.paused():
            output = function(query, key, value, attn_mask=attn_mask, **options)
        self._usage.device_seconds += time.perf_counter() - started
        self._usage.operations += 1
        return self._operations.place(output)


def _outside_modes(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            return function(*args)

    return call


@contextmanager
def emulated_gpu(gibibytes: float = 80) -> Iterator[Usage]:
    usage = Usage()
    operations = _Operations(usage)
    functions, run_backward, autocast = _Functions(operations), torch.autograd._engine_run_backward, torch.autocast

    def backward(*args: Any, **kwargs: Any) -> Any:
        # torch has left the mode by now, and a checkpoint runs forward code again.
        with functions:
            return run_backward(*args, **kwargs)

    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "get_device_name": "an emulated GPU",
        "get_device_properties": SimpleNamespace(total_memory=int(gibibytes * 2**30)),
        "synchronize": None,
    }
    stand_ins = {f"torch.cuda.{name}": lambda *_, answer=answer, **__: answer for name, answer in answers.items()} | {
        "torch.cuda.max_memory_reserved": lambda *_: usage.peak_memory,
        "torch.autograd._engine_run_backward": backward,
        "torch.autocast": lambda device_type, *args, **kwargs: autocast("cpu", *args, **kwargs),
        "torch.nn.attention.bias.CausalBias.__new__": _outside_modes(lambda kind, *_: torch.Tensor.__new__(kind)),
    }
    with ExitStack() as stack:
        # A checkpoint compares what it computes again with the first time, when it could not see the device.
        stack.enter_context(patch.dict(_allowed_determinism_checks_to_fns, default=lambda x: (x.shape, x.dtype)))
        for name, stand_in in stand_ins.items():
            stack.enter_context(patch(name, stand_in))
        with functions, operations:
            yield usage
