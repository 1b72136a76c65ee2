"""The policy that a pipeline starts from, on this machine."""

import logging
from pathlib import Path
from typing import Any

import transformers

from verigrad.config.text_settings import Model, TextSettings
from verigrad.model.adapters import read_adapter
from verigrad.model.build import choose_device, choose_dtype, load_base, load_dequantized, make_policy
from verigrad.model.policy import Policy, context_length_of
from verigrad.types import Weights
from verigrad.util import ranks
from verigrad.util.errors import InputError
from verigrad.util.hashing import derive_seed

logger = logging.getLogger(__name__)

_FAST_FOR_ALL = 2e-4


def load_policy(config: TextSettings, *, dequantized: bool = False) -> Policy:
    """With `dequantized`, a base in 4 bits has the same values in ordinary layers."""
    model, lora = config.model, config.lora
    device = choose_device(model.device)
    dtype = choose_dtype(model.dtype, device, adapter=lora.enabled)
    is_sharded = model.parallel == "fsdp" and ranks.count() > 1
    commit = _commit_of(model)
    if model.quantization and dequantized:
        base = load_dequantized(model.name, commit, dtype)
    else:
        base = load_base(model.name, commit, dtype, "cpu" if is_sharded else device, nf4=bool(model.quantization))
    policy = make_policy(
        *base,
        lora,
        seed=derive_seed(config.seed, "adapter"),
        fast=model.fast_path,
        revision=commit,
        checkpointing=model.activation_checkpointing,
        shard_on=device if is_sharded else None,
    )
    if not lora.enabled and max(each.training.learning_rate for each in config.by_phase.values()) > _FAST_FOR_ALL:
        logger.warning("Without an adapter, a training.learning_rate over %g often ruins a model.", _FAST_FOR_ALL)
    if lora.start:
        policy.start_from(read_adapter(Path(lora.start), policy))
    return policy


def untrained_weights(policy: Policy, model: Model) -> Weights:
    """The weights with which the policy is `model.name` itself, whatever `lora.start` says."""
    if policy.has_adapter:
        return {name: value.new_zeros(value.shape) for name, value in policy.initial_weights.items()}
    base, _ = load_base(model.name, _commit_of(model), "float32", "cpu")
    return {name: value.detach() for name, value in base.named_parameters()}


def load_tokenizer(model: Model) -> tuple[Any, int | None]:
    """A model's tokenizer and the length of its context. No weights are read."""
    source: dict[str, Any] = {"revision": _commit_of(model), "trust_remote_code": False}
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model.name, **source)
        settings = transformers.AutoConfig.from_pretrained(model.name, **source)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"model.name: the tokenizer of '{model.name}' does not load: {cause}") from error
    return tokenizer, context_length_of(settings)


def _commit_of(model: Model) -> str | None:
    """A folder's revision is only a hash. A Hub commit is saved with the adapter, so PEFT loads the same base."""
    return None if Path(model.name).is_dir() else model.revision
