"""Give a model a LoRA adapter, on the layers that the pipeline names or on those that suit its architecture."""

import re
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from verigrad.config.text_settings import Lora
from verigrad.model import quantization
from verigrad.model.architecture import auto_class_for, is_multimodal
from verigrad.util.errors import InputError, suggest

_ATTENTION_PROJECTIONS = {"q_proj", "k_proj", "v_proj", "o_proj"}
# How transformers names the classes that mix tokens: attention, and what hybrid models have in its place.
_TOKEN_MIXER = re.compile(r"(Attention|MLA|DeltaNet|Mixer|MambaLayer|ShortConv|RecurrentBlock)$")


def with_adapter(base: Any, lora: Lora, seed: int, revision: str | None) -> Any:
    layers = {name.rpartition(".")[2]: module for name, module in _text_modules(base).items() if _is_linear(module)}
    targets = lora.targets or _default_targets(base, set(layers))
    if not targets:
        raise InputError(f"lora.targets: no default is known for {type(base).__name__}. Name its linear layers.")
    for target in targets:
        if target not in layers:
            raise InputError(f"lora.targets: the model has no linear layer named '{target}'. {suggest(target, layers)}")
    config = LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=list(targets),
        exclude_modules=_towers(base),
        fan_in_fan_out=isinstance(layers[targets[0]], Conv1D),
        # Without a task, PEFT notes the model's class, and loads the adapter on that one.
        task_type="CAUSAL_LM" if auto_class_for(base.config) is AutoModelForCausalLM else None,
    )
    with torch.random.fork_rng(devices=[]), quantization.hidden_from_peft():
        torch.manual_seed(seed)
        try:
            model: Any = get_peft_model(base, config, revision=revision)
        except ValueError as error:
            raise InputError(
                f"lora.targets: PEFT cannot adapt these layers of {type(base).__name__}: {error}"
            ) from error
    # PEFT keeps sets, which it would save in an order that changes from process to process.
    made = model.peft_config["default"]
    made.target_modules = sorted(targets)
    if made.target_parameters:
        made.target_parameters = sorted(made.target_parameters)
    return model


def _default_targets(base: Any, names: set[str]) -> list[str]:
    """The projections that mix tokens. A model whose attention has other names gets all its linear layers."""
    mixers = [module for module in _text_modules(base).values() if _TOKEN_MIXER.search(type(module).__name__)]
    is_standard = names >= _ATTENTION_PROJECTIONS
    if not (is_standard or any(map(_is_mamba, mixers))):
        return sorted(names)
    targets = set(_ATTENTION_PROJECTIONS) if is_standard else set()
    for mixer in mixers:
        own = {name for name, child in mixer.named_children() if _is_linear(child)}
        if _is_mamba(mixer):
            # Mamba's kernels read the weights of its other layers directly, and would pass their adapters by.
            targets.add("in_proj")
        elif not (is_standard and own & _ATTENTION_PROJECTIONS):
            targets |= own
    return sorted(targets)


def _is_linear(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Linear | Conv1D)


def _is_mamba(mixer: torch.nn.Module) -> bool:
    return hasattr(mixer, "A_log") and hasattr(mixer, "in_proj")


def _text_modules(base: Any) -> dict[str, torch.nn.Module]:
    """The modules of the language model by name, without its output layer."""
    towers = _towers(base)
    return {
        name: module
        for name, module in base.named_modules()
        if module is not base.get_output_embeddings() and not (towers and re.fullmatch(towers, name))
    }


def _towers(base: Any) -> str | None:
    """A pattern for the modules that a multimodal model has beside its language model, if it has any."""
    if not is_multimodal(base.config):
        return None
    text = {*base.get_decoder().modules(), base.get_output_embeddings()}
    # Llama 3.2 Vision's cross-attention runs only when there is an image.
    text -= {part for module in text if type(module).__name__.endswith("CrossAttention") for part in module.modules()}
    towers: list[str] = []
    for name, module in base.named_modules():
        if text.isdisjoint(module.modules()) and not name.startswith(tuple(f"{each}." for each in towers)):
            towers.append(name)
    return rf"({'|'.join(map(re.escape, towers))})(\..*)?" if towers else None
