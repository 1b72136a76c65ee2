"""Build the C in `kernels/` for this processor when it is first needed, and describe a model and its rows to it.

In torch, products of few rows wait on memory, and the many small operations on Python. The C has neither wait.
"""

import ctypes
import math
import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Sequence
from ctypes import POINTER, Structure, byref, c_char_p, c_float, c_long, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft.tuners import lora

from verigrad.model.fast.attention import windows_of
from verigrad.util.memory import return_free_memory

# With -O3 it runs no faster, and takes over twice as long to compile.
_FLAGS = ("-O2", "-fpeel-loops", "-march=native", "-fopenmp")
_ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
# A smaller model does not earn back the second that compiling takes.
_LEAST_MLP_WEIGHTS = 2**16
_MOST_LANES = 16
_SECONDS_TO_COMPILE = 120
_ATTENTION = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "output": "o_proj"}
_MLP = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}


def _structure(*groups: tuple[Any, str]) -> Any:
    fields = [(name, kind) for kind, names in groups for name in names.split()]
    return type("Structure", (Structure,), {"_fields_": fields})


_Matrix = _structure(
    (c_void_p, "weight bias"), (c_long, "inputs outputs size"), (c_float, "scale"), (c_void_p, "packed gradient")
)
_Linear = _structure((_Matrix, "base down up"))
_Norm = _structure((c_void_p, "weight"), (c_float, "epsilon"))
_Heads = _structure((c_long, "heads key_heads width"), (c_float, "scale"))
_Layer = _structure(
    (_Norm, "before_attention of_query of_key before_mlp"),
    (_Linear, "query key value output gate up down"),
    (c_void_p, "store"),
    (c_long, "slots"),
    (c_void_p, "store_gradient"),
)
_Model = _structure(
    (POINTER(_Layer), "layers"), (c_long, "depth hidden widest"), (_Heads, "heads"), (_Norm, "norm"), (_Linear, "head")
)
_Rows = _structure((c_long, "count tiles"), (c_void_p, "paths positions starts keys"))
_Buffers = _structure((c_void_p, "states cosines sines kept scratch"))
# For each function, how many pointers it takes, and then how many integers.
_ARGUMENTS = {
    "lanes": (0, 0),
    "few_rows": (0, 0),
    "parts": (0, 0),
    "scratch_features": (1, 1),
    "kept_features": (1, 0),
    "list_keys": (2, 0),
    "pack": (2, 1),
    "forward": (3, 2),
    "backward": (4, 1),
    "predict": (4, 1),
}


class CompileError(Exception):
    pass


@cache
def library() -> ctypes.CDLL:
    """Compile and load the C. It is never stored, so it cannot be stale or have been built for another processor."""
    if not shutil.which("cc"):
        raise CompileError("there is no C compiler, such as gcc, under the name `cc`")
    try:
        with tempfile.TemporaryDirectory() as folder:
            source, built = Path(__file__).with_name("kernels") / "passes.c", f"{folder}/passes.so"
            command = ["cc", *_FLAGS, "-shared", "-fPIC", str(source), "-o", built, "-lm"]
            subprocess.run(command, check=True, capture_output=True, input=b"", timeout=_SECONDS_TO_COMPILE)
            found = ctypes.CDLL(built)
    except subprocess.CalledProcessError as error:
        said = error.stderr.decode(errors="replace").splitlines()
        cause = next((line for line in said if "error" in line), f"exit status {error.returncode}")
        raise CompileError(f"`cc` could not compile the model's passes ({cause})") from error
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CompileError(f"the model's passes could not be compiled and loaded ({error})") from error
    for name, (pointers, integers) in _ARGUMENTS.items():
        function = getattr(found, name)
        function.restype, function.argtypes = c_long, [c_void_p] * pointers + [c_long] * integers
    found.compiler.restype = c_char_p
    return found


def compiler_version() -> str:
    return str(library().compiler().decode())


def is_compilable(model: Any) -> bool:
    """Whether the C is meant for this model. Only a probe shows that it computes the same."""
    config = model.config
    if config.model_type not in _ARCHITECTURES or config.hidden_act != "silu" or any(windows_of(config)):
        return False
    layers = model.get_decoder().layers
    linears = [model.get_output_embeddings(), *(each for layer in layers for each in _linears_of(layer).values())]
    return (
        config.hidden_size * config.intermediate_size >= _LEAST_MLP_WEIGHTS
        and layers[0].self_attn.head_dim % _MOST_LANES == 0
        and all(type(each.base_layer if type(each) is lora.Linear else each) is torch.nn.Linear for each in linears)
        and all(each.is_cpu and each.dtype == torch.float32 for each in model.parameters())
    )


def zeros(*shape: int) -> torch.Tensor:
    """Floats that begin on a line of the cache. NumPy asks for large pages, which are much quicker to touch first."""
    values = np.zeros(math.prod(shape) + _MOST_LANES, dtype=np.float32)
    first = -(values.ctypes.data // values.itemsize) % _MOST_LANES
    return torch.from_numpy(values[first : first + math.prod(shape)].reshape(shape))


# The memory of a pass that has ended. Touching new memory for each would take a tenth of training's time.
_spare: list[torch.Tensor] = []


def free_spare_memory() -> None:
    _spare.clear()


def _recycled(size: int) -> torch.Tensor:
    """Floats with any values, which become spare when the last reference to them goes."""
    whole = next((each for each in _spare if len(each) >= size), None)
    free_spare_memory()
    if whole is None:
        return_free_memory()
        whole = zeros(size)
    weakref.finalize(part := whole.numpy()[:size], _spare.append, whole)
    return torch.from_numpy(part)


class Rows:
    """The tokens of one pass, each after any of the others that it attends to."""

    def __init__(self, model: "CompiledModel", positions: Sequence[int], paths: Sequence[int]) -> None:
        """`paths` has, for each token, the address of its text's slots as 64-bit integers, up to its own."""
        self._given, self._starts = torch.tensor([paths, positions]), np.zeros(len(paths) + 1, dtype=np.int64)
        self.padded = _padded(len(paths))
        pointers = self._given[0].data_ptr(), self._given[1].data_ptr(), self._starts.ctypes.data
        self.described = _Rows(len(paths), self.padded // library().lanes(), *pointers)
        arguments = byref(model.described.heads), byref(self.described)
        self._keys = np.zeros((library().list_keys(*arguments), 2), dtype=np.int32)
        self.described.keys = self._keys.ctypes.data
        library().list_keys(*arguments)
        angles = model.backbone.rotary_emb(zeros(1), self._given[1:])
        self.cosines, self.sines = (each.contiguous() for each in angles)


def _padded(rows: int) -> int:
    return rows + -rows % library().lanes()


class CompiledModel:
    """A model as the C sees it, with the weights that it has now, which may be stand-ins."""

    def __init__(self, model: Any) -> None:
        self.backbone = model.get_decoder()
        self._held: list[torch.Tensor] = []
        layers, attention = self.backbone.layers, self.backbone.layers[0].self_attn
        self._layers = (_Layer * len(layers))(*map(self._layer, layers))
        first, width, head = self._layers[0], attention.head_dim, self._linear(model.get_output_embeddings())
        self._linears = [getattr(layer, name) for layer in self._layers for name in _ATTENTION | _MLP]
        widths = (matrix.outputs for each in self._linears for matrix in (each.base, each.down))
        heads = _Heads(first.query.base.outputs // width, first.key.base.outputs // width, width, attention.scaling)
        sizes = len(layers), head.base.inputs, max(head.down.outputs, *widths)
        self.described = _Model(self._layers, *sizes, heads, self._norm(self.backbone.norm), head)
        # In the order of `backward`'s gradients.
        self.adapters: list[Any] = [
            part["default"].weight
            for layer in layers
            for each in _linears_of(layer).values()
            if type(each) is lora.Linear
            for part in (each.lora_A, each.lora_B)
        ]

    def store_shape(self, slots: int) -> tuple[int, ...]:
        """Of one layer's keys and values."""
        return 2, self.described.heads.key_heads, slots, self.described.heads.width

    def use_stores(self, stores: Sequence[torch.Tensor] | torch.Tensor) -> None:
        """Say where each layer's keys and values are. The caller keeps them alive."""
        for layer, store in zip(self._layers, stores, strict=True):
            layer.store, layer.slots = store.data_ptr(), store.shape[2]

    def forward(
        self, rows: Rows, embeddings: torch.Tensor, *, keeps: bool = False
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The last layer's output, and what `backward` needs if it `keeps` that."""
        states, model = embeddings.clone(memory_format=torch.contiguous_format), byref(self.described)
        a_layer = library().kept_features(model) * rows.padded
        kept = _recycled(len(self._layers) * a_layer) if keeps else zeros(a_layer)
        scratch = zeros(library().scratch_features(model, False), rows.padded)
        buffers = _Buffers(*(each.data_ptr() for each in (states, rows.cosines, rows.sines, kept, scratch)))
        library().forward(model, byref(rows.described), byref(buffers), keeps, torch.get_num_threads())
        return states, kept

    def backward(
        self, rows: Rows, kept: torch.Tensor, of_output: torch.Tensor, of_stores: torch.Tensor
    ) -> list[torch.Tensor]:
        """The gradients of the embeddings and of each adapter's weight. That of the stores is added to `of_stores`."""
        gradients = [of_output.clone(memory_format=torch.contiguous_format), *map(torch.empty_like, self.adapters)]
        matrices = [matrix for each in self._linears if each.down.weight for matrix in (each.down, each.up)]
        for matrix, gradient in zip(matrices, gradients[1:], strict=True):
            matrix.gradient = gradient.data_ptr()
        for layer, gradient in zip(self._layers, of_stores, strict=True):
            layer.store_gradient = gradient.data_ptr()
        model, parts = byref(self.described), zeros(library().parts(), *of_stores.shape[1:])
        scratch = zeros(library().scratch_features(model, True), rows.padded)
        buffers = _Buffers(*(each.data_ptr() for each in (gradients[0], rows.cosines, rows.sines, kept, scratch)))
        library().backward(model, byref(rows.described), byref(buffers), parts.data_ptr(), torch.get_num_threads())
        return gradients

    def predict(self, states: torch.Tensor, logits: torch.Tensor) -> None:
        """Write the logits that follow these outputs of the last layer."""
        padded = _padded(len(states))
        rows = _Rows(len(states), padded // library().lanes())
        by_token, scratch = states.new_empty(logits.shape[1], padded), zeros(2 * self.described.widest, padded)
        buffers = _Buffers(states.data_ptr(), kept=by_token.data_ptr(), scratch=scratch.data_ptr())
        pointers = byref(self.described), byref(rows), byref(buffers), logits.data_ptr()
        library().predict(*pointers, torch.get_num_threads())

    def pack(self) -> None:
        """Give the weights their copy for few rows, if bfloat16 holds them exactly. It is freed with this."""
        bases = (each.base for each in (*self._linears, self.described.head))
        matrices = [matrix for matrix in bases if matrix.outputs % (2 * _MOST_LANES) == 0]
        sizes = [matrix.inputs * matrix.outputs // 2 for matrix in matrices]
        # In one piece, which the system gets back. The allocator would keep many small ones through training.
        for matrix, copy in zip(matrices, zeros(sum(sizes)).split(sizes), strict=True):
            if not library().pack(byref(matrix), copy.data_ptr(), torch.get_num_threads()):
                return
            matrix.packed = self._address(copy)

    def _layer(self, layer: Any) -> Any:
        of_heads = (getattr(layer.self_attn, name, None) for name in ("q_norm", "k_norm"))
        norms = map(self._norm, (layer.input_layernorm, *of_heads, layer.post_attention_layernorm))
        return _Layer(*norms, **{name: self._linear(each) for name, each in _linears_of(layer).items()})

    def _norm(self, norm: Any) -> Any:
        return _Norm() if norm is None else _Norm(self._address(norm.weight), norm.variance_epsilon)

    def _linear(self, layer: Any) -> Any:
        if type(layer) is not lora.Linear:
            return _Linear(self._matrix(layer))
        down, up = self._matrix(layer.lora_A["default"]), self._matrix(layer.lora_B["default"])
        up.scale = layer.scaling["default"]
        return _Linear(self._matrix(layer.base_layer), down, up)

    def _matrix(self, layer: Any) -> Any:
        bias = None if layer.bias is None else self._address(layer.bias)
        outputs, inputs = layer.weight.shape
        return _Matrix(self._address(layer.weight), bias, inputs, outputs, layer.weight.itemsize, 1.0)

    def _address(self, values: torch.Tensor) -> int:
        """A tensor's address for the C. The tensor is kept alive here."""
        self._held.append(values.detach().contiguous())
        return self._held[-1].data_ptr()


def _linears_of(layer: Any) -> dict[str, Any]:
    parts = (layer.self_attn, _ATTENTION), (layer.mlp, _MLP)
    return {name: getattr(part, theirs) for part, names in parts for name, theirs in names.items()}
