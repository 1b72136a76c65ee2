"""Choose the device that a model runs on, and its precision there."""

import torch

from verigrad.util.errors import InputError


def choose_device(device: str) -> str:
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError("model.device: 'cuda' was asked for, but torch finds no GPU.")
    return device if device != "auto" else "cuda" if torch.cuda.is_available() else "cpu"


def choose_dtype(dtype: str, device: str) -> str:
    """Resolve `auto`: bfloat16 on a GPU that has it natively, and otherwise float32."""
    if dtype != "auto":
        return dtype
    is_native = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bfloat16" if is_native else "float32"
