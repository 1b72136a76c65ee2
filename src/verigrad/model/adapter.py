"""Give a model a LoRA adapter."""

from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers.pytorch_utils import Conv1D

from verigrad.config.text_settings import Lora
from verigrad.model import quantization
from verigrad.util.errors import InputError, suggest

_ATTENTION_PROJECTIONS = ["k_proj", "o_proj", "q_proj", "v_proj"]


def with_adapter(base: Any, lora: Lora, seed: int, revision: str | None) -> Any:
    layers = {
        name.rpartition(".")[2]: module
        for name, module in base.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and module is not base.get_output_embeddings()
    }
    targets = lora.targets or (_ATTENTION_PROJECTIONS if set(_ATTENTION_PROJECTIONS) <= set(layers) else list(layers))
    for target in targets:
        if target not in layers:
            raise InputError(f"lora.targets: the model has no linear layer named '{target}'. {suggest(target, layers)}")
    config = LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=list(targets),
        fan_in_fan_out=isinstance(layers[targets[0]], Conv1D),
        task_type="CAUSAL_LM",
    )
    with torch.random.fork_rng(devices=[]), quantization.hidden_from_peft():
        torch.manual_seed(seed)
        model: Any = get_peft_model(base, config, revision=revision)
    # PEFT keeps a set, which it would save in an order that changes from process to process.
    model.peft_config["default"].target_modules = sorted(targets)
    return model
