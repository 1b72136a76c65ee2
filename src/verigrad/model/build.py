"""Load a base model, and give it a fresh adapter unless all of it is to be trained."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers.pytorch_utils import Conv1D

from verigrad.model import quantization as four_bits
from verigrad.model.fast.compiled import is_compilable
from verigrad.model.fast.lean_modules import use_lean_adapters, use_lean_gates, use_lean_norms
from verigrad.model.fast.linear import use_quick_products
from verigrad.model.fast.probe import try_compiled_steps, try_fast_path
from verigrad.model.layers import checkpoint_activations
from verigrad.model.policy import Policy
from verigrad.model.sharding import shard
from verigrad.util.errors import InputError, suggest

logger = logging.getLogger(__name__)

_ATTENTION_PROJECTIONS = ["k_proj", "o_proj", "q_proj", "v_proj"]


def choose_device(device: str) -> str:
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError("model.device: 'cuda' was asked for, but torch finds no GPU.")
    return device if device != "auto" else "cuda" if torch.cuda.is_available() else "cpu"


def choose_dtype(dtype: str, device: str, *, adapter: bool) -> str:
    """Weights that are trained need float32, and most CPUs and older GPUs only emulate bfloat16."""
    if dtype != "auto":
        return dtype
    is_native = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bfloat16" if adapter and is_native else "float32"


def load_base(name: str, revision: str | None, dtype: str, device: str, *, nf4: bool = False) -> tuple[Any, Any]:
    """A model and its tokenizer. Only safetensors are read, and no code that comes with a model is run."""
    transformers.logging.disable_progress_bar()
    source: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
    # transformers would otherwise fetch kernels from the Hub and run them, once the model is on a GPU.
    options = {"use_kernels": False, **(four_bits.loading_options(dtype, device) if nf4 else {})}
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **source)
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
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
    return four_bits.keep_trainable(model) if nf4 else model.to(device), tokenizer


def load_dequantized(name: str, revision: str | None, dtype: str) -> tuple[Any, Any]:
    """An ordinary model on the CPU, whose weights have the values that 4 bits round them to."""
    model, tokenizer = load_base(name, revision, dtype, "cpu")
    four_bits.copy_rounded_weights(load_base(name, revision, dtype, "cpu", nf4=True)[0], model)
    return model, tokenizer


def make_policy(
    base: Any,
    tokenizer: Any,
    *,
    rank: int,
    alpha: int,
    targets: Sequence[str] | None,
    seed: int,
    fast: bool,
    revision: str | None = None,
    adapter: bool = True,
    checkpointing: bool = False,
    shard_on: str | None = None,
) -> Policy:
    """`shard_on` is the device over whose ranks the base is to be spread."""
    # cuDNN's attention builds a plan for each new shape, and here nearly every pass has one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if fast and (obstacle := try_fast_path(base.eval())):
        logger.warning("This model takes the plain path, which is slower, because %s.", obstacle)
        fast = False
    if fast:
        use_quick_products(base)
        use_lean_gates(base)
        use_lean_norms(base)
    if checkpointing:
        checkpoint_activations(base)
    model = _with_adapter(base, rank, alpha, targets, seed, revision) if adapter else base.requires_grad_()
    if fast:
        use_lean_adapters(model)
    compiled = fast and not shard_on and is_compilable(model)
    if compiled and (obstacle := try_compiled_steps(model.eval())):
        logger.warning("Sampling is slower than it could be, because %s.", obstacle)
        compiled = False
    return Policy(
        model, tokenizer, fast=fast, compiled=compiled, synchronizer=shard(base, shard_on) if shard_on else None
    )


def _with_adapter(
    base: Any, rank: int, alpha: int, targets: Sequence[str] | None, seed: int, revision: str | None
) -> Any:
    layers = {
        name.rpartition(".")[2]: module
        for name, module in base.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and module is not base.get_output_embeddings()
    }
    if targets is None:
        targets = _ATTENTION_PROJECTIONS if set(_ATTENTION_PROJECTIONS) <= set(layers) else list(layers)
    for target in targets:
        if target not in layers:
            raise InputError(f"lora.targets: the model has no linear layer named '{target}'. {suggest(target, layers)}")
    config = LoraConfig(
        r=rank,
        lora_alpha=alpha,
        target_modules=list(targets),
        fan_in_fan_out=isinstance(layers[targets[0]], Conv1D),
        task_type="CAUSAL_LM",
    )
    with torch.random.fork_rng(devices=[]), four_bits.hidden_from_peft():
        torch.manual_seed(seed)
        model: Any = get_peft_model(base, config, revision=revision)
    # PEFT keeps a set, which it would save in an order that changes from process to process.
    model.peft_config["default"].target_modules = sorted(targets)
    return model
