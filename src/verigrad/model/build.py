"""Load a base model, put it on the fast path if a probe allows, and give it an adapter unless all is trained."""

import logging
from typing import Any
from unittest.mock import patch

import torch
import transformers
from safetensors import safe_open

from verigrad.config.text_settings import Lora
from verigrad.model import quantization
from verigrad.model.adapter import with_adapter
from verigrad.model.architecture import auto_class_for, reads_ahead, trainable_form
from verigrad.model.fast.compiled import is_compilable
from verigrad.model.fast.lean_modules import (
    halve_frozen_weights,
    use_lean_adapters,
    use_lean_gates,
    use_lean_norms,
    use_quick_products,
)
from verigrad.model.layers import checkpoint_activations, shard
from verigrad.model.policy import Policy
from verigrad.model.precision import use_mixed_precision
from verigrad.model.probes import find_plain_batching, try_compiled_steps, try_fast_path
from verigrad.util.errors import InputError

logger = logging.getLogger(__name__)


def load_base(name: str, revision: str | None, dtype: str, device: str, *, nf4: bool = False) -> tuple[Any, Any]:
    """A model and its tokenizer. Only safetensors are read, and no code that comes with a model is run."""
    transformers.logging.disable_progress_bar()
    source: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
    # transformers would otherwise fetch kernels from the Hub and run them, once the model is on a GPU.
    options = {"use_kernels": False, **(quantization.loading_options(dtype, device) if nf4 else {})}
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **source)
        config = transformers.AutoConfig.from_pretrained(name, **source)
        if reads_ahead(config):
            raise ValueError(f"{config.model_type} attends in both directions.")
        options = trainable_form(config) | options
        with patch("transformers.modeling_utils.safe_open", _open_unmapped):
            loaded: Any = auto_class_for(config).from_pretrained(
                name, dtype=getattr(torch, dtype), use_safetensors=True, output_loading_info=True, **source, **options
            )
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"model.name: '{name}' does not load as a causal language model: {cause}") from error
    model, loading = loaded
    if missing := sorted(loading["missing_keys"]):
        raise InputError(f"model.name: '{name}' lacks {len(missing)} of its weights, such as {missing[0]}.")
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        # The default kernel leaves Gemma 2's cap out, and would compute another model than vLLM does.
        model.set_attn_implementation("eager")
    return quantization.keep_trainable(model) if nf4 else model.to(device), tokenizer


def _open_unmapped(path: str, **options: Any) -> Any:
    """A mapped file stays in memory beside its converted weights until the last of them is read."""
    return safe_open(path, **options | {"backend": "pread"})


def load_dequantized(name: str, revision: str | None, dtype: str) -> tuple[Any, Any]:
    """An ordinary model on the CPU, whose weights have the values that 4 bits round them to."""
    model, tokenizer = load_base(name, revision, dtype, "cpu")
    quantization.copy_rounded_weights(load_base(name, revision, dtype, "cpu", nf4=True)[0], model)
    return model, tokenizer


def make_policy(
    base: Any,
    tokenizer: Any,
    lora: Lora,
    *,
    seed: int,
    fast: bool,
    revision: str | None = None,
    checkpointing: bool = False,
    shard_on: str | None = None,
    mixed_precision: bool = False,
) -> Policy:
    """Make a policy of a loaded model. `shard_on` is the device over whose ranks the base is to be spread."""
    # cuDNN's attention builds a plan for each new shape, and here nearly every pass has one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if mixed_precision:
        use_mixed_precision(base)
    # A base that is to be sharded is still on the CPU, where a large one would take minutes over the probes.
    fast = fast and (bool(shard_on) or _takes_fast_path(base))
    if fast and not shard_on:
        use_lean_gates(base)
        use_lean_norms(base)
        if not mixed_precision:
            use_quick_products(base)
    if checkpointing:
        checkpoint_activations(base)
    model = (with_adapter(base, lora, seed, revision) if lora.enabled else base.requires_grad_()).eval()
    synchronizer = shard(base, shard_on) if shard_on else None
    fast = fast and (not shard_on or _takes_fast_path(base))
    if not fast:
        return Policy(
            model, tokenizer, fast=False, plain_batching=find_plain_batching(model), synchronizer=synchronizer
        )
    use_lean_adapters(model)
    compiled = not (shard_on or mixed_precision) and is_compilable(model)
    if compiled and (obstacle := try_compiled_steps(model)):
        logger.warning("Sampling and training are slower than they could be, because %s.", obstacle)
        compiled = False
    if compiled and not checkpointing:
        halve_frozen_weights(model)
    return Policy(model, tokenizer, fast=True, compiled=compiled, synchronizer=synchronizer)


def _takes_fast_path(base: Any) -> bool:
    if obstacle := try_fast_path(base.eval()):
        logger.warning("This model takes the plain path, which is slower, because %s.", obstacle)
    return not obstacle
