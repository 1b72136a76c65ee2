"""Choose the device that a model runs on, and its precision there."""

import os
import subprocess
import warnings

import torch

from verigrad.util.errors import InputError

# A rank sees only its own GPU, so this keeps the list that the whole run was given.
_ALLOTTED = "VERIGRAD_ALLOTTED_GPUS"
# How people and Slurm say that a process is to have no GPU.
_NO_GPUS = ("", "-1", "NoDevFiles")
_SECONDS_TO_LIST = 60


def choose_device(device: str) -> str:
    """Resolve `auto`. A GPU that torch cannot use is an error, since a run meant for it would crawl on the CPU."""
    if device == "cpu":
        return "cpu"
    if torch.cuda.is_available() or _machine_has_gpu():
        if obstacle := _gpu_obstacle():
            raise InputError(
                f"model.device: this machine has a GPU, but torch {torch.__version__} cannot use it. {obstacle} "
                "To run on the CPU, set model.device: cpu, or set CUDA_VISIBLE_DEVICES to nothing."
            )
        return "cuda"
    if device == "cuda":
        raise InputError("model.device: 'cuda' was asked for, but torch finds no GPU.")
    return "cpu"


def choose_dtype(dtype: str, device: str) -> str:
    """Resolve `auto`: bfloat16 on a GPU that has it natively, and otherwise float32."""
    if dtype != "auto":
        return dtype
    is_native = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bfloat16" if is_native else "float32"


def allotted_gpus() -> list[str]:
    """The run's GPUs, as CUDA_VISIBLE_DEVICES names them. The trainer's ranks have the first."""
    listed = os.environ.get(_ALLOTTED, os.environ.get("CUDA_VISIBLE_DEVICES"))
    if listed is None:
        # A trainer on the CPU may still give GPUs to vLLM.
        return [str(number) for number in range(torch.cuda.device_count() or _listing().count("(UUID: GPU-"))]
    return [name for name in map(str.strip, listed.split(",")) if name not in _NO_GPUS]


def keep_one_gpu(number: int) -> None:
    """Hide all allotted GPUs but one from this process. It works only before CUDA is first used."""
    gpus = allotted_gpus()
    os.environ[_ALLOTTED] = ",".join(gpus)
    os.environ["CUDA_VISIBLE_DEVICES"] = gpus[number]


def _machine_has_gpu() -> bool:
    """Whether NVIDIA's driver knows of a GPU that has not been hidden on purpose."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in _NO_GPUS:
        return False
    listing = _listing()
    # After an update of the driver, it lists nothing until the machine is restarted.
    return listing.startswith("GPU ") or "version mismatch" in listing


def _listing() -> str:
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=_SECONDS_TO_LIST)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return listing.stdout + listing.stderr


def _gpu_obstacle() -> str | None:
    """Why torch cannot compute on the GPU. It may find one for which it has no kernels, so one is run."""
    if not (torch.cuda.is_available() or torch.backends.cuda.is_built()):
        return "It is a build for the CPU: install one for CUDA (https://pytorch.org/get-started/locally)."
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device="cuda").add(1).item()
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        return f"It is built for CUDA {torch.version.cuda}, and says: {cause}."
    return None
