"""Decode a step of a prefix tree with `decode_step.c`, which is built for this processor when it is first needed.

With a few rows, torch's products wait on memory and its many small operations on Python. The C has neither wait.
"""

import ctypes
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from ctypes import POINTER, Structure, byref, c_char_p, c_float, c_long, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import torch
from peft.tuners import lora

from verigrad.model.fast.attention import windows_of

_FLAGS = ("-O3", "-march=native", "-fopenmp")
_ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
# A smaller model does not earn back the second that compiling takes.
_LEAST_MLP_WEIGHTS = 2**16
_MOST_LANES = 16
_SECONDS_TO_COMPILE = 120
# In one pass. The activations of more would not stay in a core's cache.
_ROWS = 48
# Packing the weights costs about as much as it saves in so many steps of few rows.
_STEPS_BEFORE_PACKING = 16
_ATTENTION = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "output": "o_proj"}
_MLP = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}


def _structure(*groups: tuple[Any, str]) -> Any:
    fields = [(name, kind) for kind, names in groups for name in names.split()]
    return type("Structure", (Structure,), {"_fields_": fields})


_Matrix = _structure((c_void_p, "weight bias"), (c_long, "inputs outputs"), (c_float, "scale"), (c_void_p, "packed"))
_Linear = _structure((_Matrix, "base down up"))
_Norm = _structure((c_void_p, "weight"), (c_float, "epsilon"))
_Layer = _structure(
    (_Norm, "before_attention of_query of_key before_mlp"),
    (_Linear, "query key value output gate up down"),
    (c_void_p, "keys values"),
    (c_long, "capacity"),
)
_Model = _structure(
    (POINTER(_Layer), "layers"),
    (c_long, "depth head_width widest"),
    (c_float, "scale"),
    (_Norm, "norm"),
    (_Linear, "head"),
)
_Rows = _structure((c_void_p, "paths positions"), (c_long, "count tiles"), (c_void_p, "cosines sines"))


class CompileError(Exception):
    pass


@cache
def library() -> ctypes.CDLL:
    """Compile and load the C. It is never stored, so it cannot be stale or have been built for another processor."""
    if not shutil.which("cc"):
        raise CompileError("there is no C compiler, such as gcc, under the name `cc`")
    try:
        with tempfile.TemporaryDirectory() as folder:
            source, built = Path(__file__).with_name("decode_step.c"), f"{folder}/decode_step.so"
            command = ["cc", *_FLAGS, "-shared", "-fPIC", str(source), "-o", built, "-lm"]
            subprocess.run(command, check=True, capture_output=True, input=b"", timeout=_SECONDS_TO_COMPILE)
            found = ctypes.CDLL(built)
    except subprocess.CalledProcessError as error:
        said = error.stderr.decode(errors="replace").splitlines()
        cause = next((line for line in said if "error" in line), f"exit status {error.returncode}")
        raise CompileError(f"`cc` could not compile the decoder ({cause})") from error
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CompileError(f"the decoder could not be compiled and loaded ({error})") from error
    found.lanes.restype = found.few_rows.restype = c_long
    found.compiler.restype, found.decode_step.restype = c_char_p, None
    found.pack.restype, found.pack.argtypes = c_long, [c_void_p, c_void_p, c_long]
    found.decode_step.argtypes = [*[c_void_p] * 5, c_long]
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


class CompiledSteps:
    """Runs decoding steps in C, with the weights that the model has now, which may be stand-ins."""

    def __init__(self, model: Any) -> None:
        self._library = library()
        self._backbone = model.get_decoder()
        self._held: list[torch.Tensor] = []
        layers, attention = self._backbone.layers, self._backbone.layers[0].self_attn
        self._layers = (_Layer * len(layers))(*map(self._layer, layers))
        linears = [getattr(layer, name) for layer in self._layers for name in _ATTENTION | _MLP]
        widest = max(matrix.outputs for each in linears for matrix in (each.base, each.down))
        norm, head = self._norm(self._backbone.norm), self._linear(model.get_output_embeddings())
        self._model = _Model(self._layers, len(layers), attention.head_dim, widest, attention.scaling, norm, head)
        self._bases = [each.base for each in (*linears, self._model.head)]
        self._steps_of_few_rows = 0

    def run(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        paths: Sequence[int],
        stores: Sequence[Sequence[torch.Tensor]],
    ) -> torch.Tensor:
        """The logits after each row's new token. `paths` are the addresses of the rows' slots, that token's included.

        `stores` has each layer's keys and values, with the earlier tokens' entries and room for these.
        """
        if len(tokens) <= self._library.few_rows():
            self._steps_of_few_rows += 1
            if self._steps_of_few_rows == _STEPS_BEFORE_PACKING:
                self._pack()
        for layer, (keys, values) in zip(self._layers, stores, strict=True):
            layer.keys, layer.values, layer.capacity = keys.data_ptr(), values.data_ptr(), keys.shape[-2]
        logits = stores[0][0].new_empty(len(tokens), self._model.head.base.outputs)
        rows = torch.tensor([tokens, positions, paths]).split(_ROWS, dim=1)
        for part, own in zip(logits.split(_ROWS), rows, strict=True):
            self._run_into(part, *own)
        return logits

    def _pack(self) -> None:
        """Give the weights their copy of half the size, if it is exact. It is freed with the decoder."""
        for matrix in (each for each in self._bases if each.outputs % (2 * _MOST_LANES) == 0):
            copy = torch.empty(matrix.inputs * matrix.outputs // 2, dtype=torch.int32)
            if not self._library.pack(byref(matrix), copy.data_ptr(), torch.get_num_threads()):
                return
            matrix.packed = self._address(copy)

    def _run_into(
        self, logits: torch.Tensor, tokens: torch.Tensor, positions: torch.Tensor, paths: torch.Tensor
    ) -> None:
        count = len(logits)
        lanes = self._library.lanes()
        tiles = -(-count // lanes)
        embeddings = self._backbone.embed_tokens.weight[tokens]
        angles = self._backbone.rotary_emb(embeddings, positions[None])
        states, cosines, sines = (
            torch.nn.functional.pad(each.reshape(count, -1).T, (0, tiles * lanes - count)).contiguous()
            for each in (embeddings, *angles)
        )
        activations = 5 * self._model.widest
        scratch = logits.new_empty(activations + logits.shape[1], tiles * lanes)
        scratch[:activations].zero_()
        rows = _Rows(paths.data_ptr(), positions.data_ptr(), count, tiles, cosines.data_ptr(), sines.data_ptr())
        buffers = states.data_ptr(), scratch.data_ptr(), logits.data_ptr()
        self._library.decode_step(byref(self._model), byref(rows), *buffers, torch.get_num_threads())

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
        return _Matrix(self._address(layer.weight), bias, layer.weight.shape[1], layer.weight.shape[0], 1.0)

    def _address(self, values: torch.Tensor) -> int:
        """A tensor's address for the C. The tensor is kept alive here."""
        self._held.append(values.detach().contiguous())
        return self._held[-1].data_ptr()


def _linears_of(layer: Any) -> dict[str, Any]:
    parts = (layer.self_attn, _ATTENTION), (layer.mlp, _MLP)
    return {name: getattr(part, theirs) for part, names in parts for name, theirs in names.items()}
