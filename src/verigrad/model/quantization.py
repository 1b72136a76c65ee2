"""NF4 weights, through bitsandbytes."""

import importlib.util
import logging
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from verigrad.util.errors import InputError


def import_bitsandbytes() -> bool:
    """Import bitsandbytes, if it is there, and keep it from fetching code. Call it before a library imports it."""
    if "bitsandbytes" not in sys.modules and importlib.util.find_spec("bitsandbytes"):
        fetcher = sys.modules.get("kernels")
        log = logging.getLogger("bitsandbytes.backends.cpu.ops")
        sys.modules["kernels"], log.disabled = None, True  # type: ignore[assignment]
        try:
            importlib.import_module("bitsandbytes")
        finally:
            del sys.modules["kernels"]
            sys.modules.update({"kernels": fetcher} if fetcher else {})
            log.disabled = False
    return "bitsandbytes" in sys.modules


def hidden_from_peft() -> AbstractContextManager[object]:
    """Keep PEFT from importing bitsandbytes, which costs a second and 45 MiB, unless a model in 4 bits has."""
    if "bitsandbytes" in sys.modules:
        return nullcontext()
    return patch.multiple("peft.tuners.lora.model", is_bnb_available=lambda: False, is_bnb_4bit_available=lambda: False)


def loading_options(dtype: str, device: str) -> dict[str, Any]:
    if not import_bitsandbytes():
        raise InputError("model.quantization: nf4 needs the package bitsandbytes, which is not installed.")
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=getattr(torch, dtype)
    )
    return {"quantization_config": config, "device_map": {"": device}}


def keep_trainable(model: Any) -> Any:
    """Keep bitsandbytes from repacking the weights, in evaluation mode, for a bfloat16 kernel with no gradient."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def copy_rounded_weights(rounded: Any, plain: Any) -> None:
    from bitsandbytes.functional import dequantize_4bit

    for name, layer in rounded.named_modules():
        if state := getattr(getattr(layer, "weight", None), "quant_state", None):
            values = dequantize_4bit(layer.weight.data, state)
            target = plain.get_submodule(name)
            target.weight.data.copy_(values.T if isinstance(target, Conv1D) else values)
