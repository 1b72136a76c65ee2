"""Load a base model, put it on the fast path if a probe allows, and give it an adapter unless all is trained."""

import logging
from typing import Any

import torch
import transformers

from verigrad.config.text_settings import Lora
from verigrad.model import quantization
from verigrad.model.adapter import with_adapter
from verigrad.model.architecture import auto_class_for, trainable_form
from verigrad.model.decoding import TreeDecoder
from verigrad.model.fast.compiled import CompileError, is_compilable
from verigrad.model.fast.lean_modules import use_lean_adapters, use_lean_gates, use_lean_norms, use_quick_products
from verigrad.model.fast.prefix_tree import use_tree_attention, windows_of
from verigrad.model.layers import checkpoint_activations, shard
from verigrad.model.logprobs import predict
from verigrad.model.policy import Policy
from verigrad.types import Exchange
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
        options = trainable_form(config) | options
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
) -> Policy:
    """Make a policy of a loaded model. `shard_on` is the device over whose ranks the base is to be spread."""
    # cuDNN's attention builds a plan for each new shape, and here nearly every pass has one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    obstacle = _try_fast_path(base.eval()) if fast else None
    if obstacle:
        logger.warning("This model takes the plain path, which is slower, because %s.", obstacle)
        fast = False
    if fast:
        use_quick_products(base)
        use_lean_gates(base)
        use_lean_norms(base)
    if checkpointing:
        checkpoint_activations(base)
    model = with_adapter(base, lora, seed, revision) if lora.enabled else base.requires_grad_()
    if fast:
        use_lean_adapters(model)
    compiled = fast and not shard_on and is_compilable(model)
    obstacle = _try_compiled_steps(model.eval()) if compiled else None
    if obstacle:
        logger.warning("Sampling is slower than it could be, because %s.", obstacle)
        compiled = False
    return Policy(
        model, tokenizer, fast=fast, compiled=compiled, synchronizer=shard(base, shard_on) if shard_on else None
    )


_FLOAT32_TOLERANCE = 1e-3
_PROBE = [Exchange([5, 6, 7, 8], [9, 10, 11]), Exchange([5, 6, 12], [13, 14]), Exchange([5, 6, 12], [15, 9, 8])]


@torch.no_grad()
def _try_fast_path(model: Any) -> str | None:
    """Set a model up for the fast path, or leave it as it was and say why it cannot take it."""
    config = model.config.get_text_config()
    # A short probe cannot see how far back a layer looks, so the configuration has to say.
    kinds = set(getattr(config, "layer_types", None) or getattr(config, "attention_layers", None) or ())
    if kinds - {"full_attention", "sliding_attention", "global"}:
        return "some of its layers attend neither to the whole text nor to a sliding window"
    expected = predict(model, _PROBE, fast=False).scores(1.0).logprobs
    attention = model.config._attn_implementation
    if not use_tree_attention(model) and any(windows_of(config)):
        return "it has a sliding window and attention of its own"
    obstacle = _probe(model, expected)
    if obstacle and model.config._attn_implementation != attention:
        model.set_attn_implementation(attention)
    return obstacle


@torch.no_grad()
def _try_compiled_steps(model: Any) -> str | None:
    """Why a compilable model on the fast path cannot decode in C, if it cannot."""
    try:
        decoder = TreeDecoder(model, compiled=True)
    except CompileError as error:
        return str(error)
    gap = _decoding_gap(decoder, predict(model, _PROBE, fast=True).scores(1.0).logprobs)
    return None if gap <= _FLOAT32_TOLERANCE else f"compiled steps change this model's log-probabilities by {gap:.2g}"


def _probe(model: Any, expected: torch.Tensor) -> str | None:
    try:
        scoring_gap = (predict(model, _PROBE, fast=True).scores(1.0).logprobs - expected).abs().max().item()
        gap = max(scoring_gap, _decoding_gap(TreeDecoder(model), expected))
    except Exception as error:
        return f"it does not take a tree-shaped attention mask ({type(error).__name__})"
    tolerance = _FLOAT32_TOLERANCE if torch.finfo(model.dtype).bits >= 32 else 0.5
    return None if gap <= tolerance else f"a prefix tree changes its log-probabilities by {gap:.2g}"


def _decoding_gap(decoder: TreeDecoder, expected: torch.Tensor) -> float:
    decoder.start([row.prompt_ids for row in _PROBE])
    logits, index_of_row = decoder.advance({index: row.completion_ids[0] for index, row in enumerate(_PROBE)})
    logprobs = logits.float().log_softmax(-1)
    return max(
        abs(logprobs[index_of_row[index], row.completion_ids[1]] - expected[index, 1]).item()
        for index, row in enumerate(_PROBE)
    )
