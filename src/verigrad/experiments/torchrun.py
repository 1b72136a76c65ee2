"""Being one of the processes that torchrun or accelerate started. A lone process never imports torch here."""

import os
import sys
from collections.abc import Callable
from datetime import timedelta

from verigrad.util.errors import InputError
from verigrad.util.processes import end_with

# Followers wait for as long as the leader verifies, or waits for vLLM.
_PATIENCE = timedelta(days=7)
_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_")
_rank: int | None = None


def is_follower() -> bool:
    return bool(_rank)


def led_by_first_rank(work: Callable[[], str]) -> str:
    """Only the first rank calls `work`. The others help it, and all return its result."""
    if _rank is None and not (os.environ.get("WORLD_SIZE", "1") != "1" and "RANK" in os.environ):
        return work()
    if _rank is None:
        _join()
    from verigrad.text.followers import follow
    from verigrad.util import ranks

    if is_follower():
        return str(follow())
    ranks.announce("stop", outcome := work())
    return outcome


def _join() -> None:
    global _rank
    if "TORCHELASTIC_RUN_ID" in os.environ:
        # torchrun puts each rank in a session of its own, so nothing else ends it if torchrun is killed.
        end_with(os.getppid())
    import torch
    import torch.distributed as dist

    from verigrad.model.device import keep_one_gpu

    environment, local = os.environ, int(os.environ.get("LOCAL_RANK", "0"))
    if gpus := torch.cuda.device_count():
        if local >= gpus:
            raise InputError(
                f"Each rank needs a GPU of its own, and this machine shows {gpus}. Start fewer, or set "
                "CUDA_VISIBLE_DEVICES to nothing to train on the CPU."
            )
        # Then "cuda" is this rank's GPU to every library.
        keep_one_gpu(local)
    if sys.platform == "linux" and environment.get("LOCAL_WORLD_SIZE") == environment["WORLD_SIZE"]:
        environment.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # torch counts GPUs that it cannot use too. Loading the model then says what is wrong with them.
    dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo", timeout=_PATIENCE)
    _rank = dist.get_rank()
    # vLLM and TRL would each take these as a call to join too.
    for name in [name for name in environment if name.startswith((*_VARIABLES, "ACCELERATE_"))]:
        del environment[name]
