"""What kind of model this is, and how transformers has to load it."""

import re
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)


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


def is_multimodal(config: Any) -> bool:
    return config.get_text_config() is not config


def has_experts(model: Any) -> bool:
    return any(re.search(r"Experts|Mo[eE](Block)?$", type(module).__name__) for module in model.modules())


def trainable_form(config: Any) -> dict[str, Any]:
    """Loading options that unpack gpt-oss's MXFP4 experts, whose kernels come from the Hub and have no gradient."""
    stored = getattr(config, "quantization_config", None) or {}
    if stored.get("quant_method") != "mxfp4":
        return {}
    return {"quantization_config": transformers.Mxfp4Config(dequantize=True)}
