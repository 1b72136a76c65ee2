"""Models of real sizes with random weights, for a machine that can download nothing."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models

from verigrad.algorithms.learner import Learner
from verigrad.config.text_settings import Lora
from verigrad.model.build import make_policy
from verigrad.model.policy import Policy
from verigrad.text.settings import TextPipeline
from verigrad.types import Episode, PhaseStart, Stats

_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
# The shapes of SmolLM2-135M, and of Qwen3 at 0.6B and 8B. Each ends with a head's width and the vocabulary.
SIZES = {
    "tiny": (128, 256, 2, 4, 2, 32, 1000),
    "small": (256, 768, 4, 4, 2, 64, 4000),
    "135m": (576, 1536, 30, 9, 3, 64, 49152),
    "0.6b": (1024, 3072, 28, 16, 8, 128, 151936),
    "8b": (4096, 12288, 36, 32, 8, 128, 151936),
}


def random_model(size: str, dtype: str) -> Any:
    settings = dict(zip((*_KEYS, "head_dim", "vocab_size"), SIZES[size], strict=True))
    config = transformers.AutoConfig.for_model("qwen3", **settings, tie_word_embeddings=size != "8b")
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))


def endless_tokenizer() -> Any:
    """It has no token that ends an answer."""
    return transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))


def random_policy(size: str, device: str, dtype: str, **options: Any) -> Policy:
    """No token ends an answer, and the adapter is not zero. `options` go to `make_policy`."""
    base = random_model(size, dtype).to(device)
    defaults: dict[str, Any] = {"seed": 0, "fast": True}
    policy = make_policy(base, endless_tokenizer(), Lora(rank=8, alpha=16), **defaults | options)
    policy.load_weights({name: value + 0.003 * torch.randn_like(value) for name, value in policy.weights().items()})
    return policy


def learner_for(policy: Policy, algorithm: dict[str, Any], **sections: Any) -> Learner:
    """The learner of a run with this algorithm and these other settings."""
    config = TextPipeline.model_validate({"model": {"name": "random"}, "algorithm": algorithm, **sections})
    return Learner(policy, config, PhaseStart(None, 0))


def backward(learner: Learner, episodes: Sequence[Episode], micro_batch_tokens: int) -> Stats:
    """Leave the gradient of one step on all these episodes in the weights."""
    return learner.backward(*learner.prepare(episodes), micro_batch_tokens)
