"""Tiny random models of today's architectures, stored as their makers store the real ones."""

import torch
import transformers
from tiny import BOS, EOS, VOCABULARY

_TEXT = {
    "vocab_size": VOCABULARY,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
    "initializer_range": 0.1,
    "max_position_embeddings": 1024,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
_WINDOW = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA_NET = _HYBRID | {
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_SHARED_EXPERT = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}}

# The settings of each one's language model.
ARCHITECTURES = {
    "qwen3_moe": _EXPERTS | {"moe_intermediate_size": 16},
    "mixtral": _EXPERTS,
    "gpt_oss": _EXPERTS | _WINDOW,
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "moe_intermediate_size": 16,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    },
    "gemma3": _WINDOW,
    "gemma4": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "sliding_window": 16,
        "layer_types": _WINDOW["layer_types"] * 2,
        "global_head_dim": 16,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 8,
        "final_logit_softcapping": 30.0,
    },
    "mistral3": {"model_type": "mistral"},
    "qwen3_vl": {},
    "qwen3_5": _DELTA_NET,
    "qwen3_5_moe": _DELTA_NET | _SHARED_EXPERT,
    "qwen3_next": _DELTA_NET | _SHARED_EXPERT,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": _HYBRID
    | _EXPERTS
    | {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16},
}
# What a multimodal model has around its language model.
WRAPPERS = {
    "gemma3": {"vision_config": _TOWER | {"image_size": 32}, "mm_tokens_per_image": 4, "image_token_index": VOCABULARY},
    "gemma4": {
        "vision_config": _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
        "audio_config": _TOWER | {"output_proj_dims": 16},
    },
    "mistral3": {"vision_config": _TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 32}},
    "qwen3_vl": _QWEN_TOWER,
    "qwen3_5": _QWEN_TOWER,
    "qwen3_5_moe": _QWEN_TOWER,
}


def make_architecture(kind, **changes):
    text = _TEXT | ARCHITECTURES[kind] | changes
    torch.manual_seed(0)
    if kind not in WRAPPERS:
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **text))
    config = transformers.AutoConfig.for_model(kind, text_config=text, **WRAPPERS[kind])
    return transformers.AutoModelForImageTextToText.from_config(config)


def save_architecture(kind, folder, tokenizer, **changes):
    make_architecture(kind, **changes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
