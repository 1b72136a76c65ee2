"""What kind of model this is, and how transformers has to load it."""

import copy
import re
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
from transformers.utils.quantization_config import Mxfp4Config


def auto_class_for(config: Any) -> Any:
    """The auto class that loads a model as it was stored.

    `AutoModelForCausalLM` refuses some multimodal models, and takes others out of their wrapper. Their layers then have
    other names than in the stored model, so vLLM would match none of an adapter's keys.
    """
    wrapper = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    if wrapper in (None, causal) or causal in (config.architectures or ()) or config.is_encoder_decoder:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText


def without_weights(config: Any) -> Any:
    """The model that a transformers configuration describes, with the shapes of its weights and no values."""
    with torch.device("meta"):
        return auto_class_for(config).from_config(copy.deepcopy(config))


def is_multimodal(config: Any) -> bool:
    return config.get_text_config() is not config


def has_experts(model: Any) -> bool:
    return any(re.search(r"Experts|Mo[eE](Block)?$", type(module).__name__) for module in model.modules())


def cached_values_a_token(model: Any) -> int:
    """How many numbers a token adds to the key-value cache. Layers may differ in width, share a cache, or have none."""
    layers = model.get_decoder().named_modules()
    if counted := sum(2 * int(layer.out_features) for name, layer in layers if name.endswith(".k_proj")):
        return counted
    text = model.config.get_text_config()
    heads = getattr(text, "num_attention_heads", None)
    if not heads:
        return 0
    width = getattr(text, "head_dim", None) or text.hidden_size // heads
    return int(2 * text.num_hidden_layers * (getattr(text, "num_key_value_heads", None) or heads) * width)


def reads_ahead(config: Any) -> bool:
    """Whether a text token attends to later ones, as in PaliGemma's prompts. Gemma 4's do so only within an image."""
    return getattr(config.get_text_config(), "use_bidirectional_attention", None) in (True, "all")


def trainable_form(config: Any) -> dict[str, Any]:
    """Loading options that unpack gpt-oss's MXFP4 experts, whose kernels come from the Hub and have no gradient."""
    stored = getattr(config, "quantization_config", None) or {}
    if stored.get("quant_method") != "mxfp4":
        return {}
    return {"quantization_config": Mxfp4Config(dequantize=True)}
