"""Find vLLM, and settle `sampler.name: auto`."""

import logging
import shutil
import sys

from verigrad.config.text_settings import AnyText
from verigrad.util.errors import InputError

logger = logging.getLogger(__name__)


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
    if config.model.device == "cpu" or not _has_gpu():
        return "local", "no GPU is in use"
    if not find_vllm(config.sampler.vllm.command):
        return "local", "vLLM is not installed (`make vllm`, in a checkout of verigrad)"
    if config.lora.enabled:
        from verigrad.model.device import choose_dtype

        if choose_dtype(config.model.dtype, "cuda") == "float32":
            return "local", "vLLM takes no adapter in float32 on a GPU"
    return "vllm", "it is installed and there is a GPU"


def _has_gpu() -> bool:
    # A run is planned before torch is imported, which takes seconds.
    if not shutil.which("nvidia-smi"):
        return False
    import torch

    return torch.cuda.is_available()
