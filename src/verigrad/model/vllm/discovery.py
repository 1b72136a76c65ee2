"""Find vLLM, and settle `sampler.name: auto`."""

import logging
import shutil
import sys

from verigrad.config.text_settings import AnyText
from verigrad.util.errors import InputError

logger = logging.getLogger(__name__)

_SHARE_IN_FOUR_BITS = 0.3
# Of a GPU's memory. The rest is for the server's cache and the trainer's activations.
_MOST_FOR_WEIGHTS = 0.8


def find_vllm(command: str | None) -> str | None:
    """The path of vLLM's program, or None. `make vllm` puts it beside the environment that verigrad is in."""
    places = [command] if command else [".venv-vllm/bin/vllm", f"{sys.prefix}-vllm/bin/vllm", "vllm"]
    return next(filter(None, map(shutil.which, places)), None)


def require_vllm(command: str | None) -> str:
    if found := find_vllm(command):
        return found
    if command:
        raise InputError(f"sampler.vllm.command: '{command}' is not a program.")
    raise InputError(
        "sampler.name: vLLM is not installed. Run `make vllm` in a checkout of verigrad, or install it in an "
        "environment of its own and give sampler.vllm.command, or give sampler.vllm.urls."
    )


def with_chosen_sampler(config: AnyText) -> AnyText:
    if config.sampler.name != "auto":
        return config
    name, reason = _choose(config)
    logger.info("The sampler is %s, since %s.", name, reason)
    overlap = config.sampler.overlap and name == "vllm"
    if overlap != config.sampler.overlap:
        logger.warning("sampler.overlap needs vLLM, and is off, since %s.", reason)
    return config.model_copy(update={"sampler": config.sampler.model_copy(update={"name": name, "overlap": overlap})})


def _choose(config: AnyText) -> tuple[str, str]:
    if config.sampler.vllm.urls:
        return "vllm", "sampler.vllm.urls is given"
    if config.model.device == "cpu" or not has_gpu():
        return "local", "no GPU is in use"
    if not find_vllm(config.sampler.vllm.command):
        return "local", "vLLM is not installed (`make vllm`, in a checkout of verigrad)"
    if config.lora.enabled:
        from verigrad.model.device import choose_dtype

        if choose_dtype(config.model.dtype, "cuda") == "float32":
            return "local", "vLLM takes no adapter in float32 on a GPU"
    if not _has_room_beside_trainer(config):
        return "local", "the GPU cannot hold the model for both the trainer and vLLM (see sampler.vllm.gpus)"
    return "vllm", "it is installed and there is a GPU"


def has_gpu() -> bool:
    # A run is planned before torch is imported, which takes seconds.
    if not shutil.which("nvidia-smi"):
        return False
    from verigrad.model.device import choose_device

    return choose_device("auto") == "cuda"


def _has_room_beside_trainer(config: AnyText) -> bool:
    """It goes by the GPU's whole memory, and not by what is free, so that a resumed run chooses as before."""
    import torch
    import transformers

    from verigrad.model.budgets import BYTES_A_COPY, TRAINING_COPIES, total_memory
    from verigrad.model.device import choose_dtype
    from verigrad.model.vllm.gpu_memory import ModelSize

    model, vllm = config.model, config.sampler.vllm
    if vllm.gpus or vllm.is_memory_given:
        return True
    dtype = choose_dtype(model.dtype, "cuda")
    try:
        settings = transformers.AutoConfig.from_pretrained(model.name, revision=model.revision, trust_remote_code=False)
        size = ModelSize.of(settings, dtype)
    except Exception:
        # Loading the model will say what is wrong with it.
        return True
    if config.lora.enabled:
        trainer = size.weights * (_SHARE_IN_FOUR_BITS if model.quantization else 1)
    else:
        trainer = size.weights / getattr(torch, dtype).itemsize * (TRAINING_COPIES * BYTES_A_COPY)
    total = total_memory(torch.device("cuda", 0))
    return trainer + vllm.servers * size.without_cache() <= _MOST_FOR_WEIGHTS * total
