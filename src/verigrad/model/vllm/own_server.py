"""A vLLM server that the run starts and stops itself."""

import os
import re
import secrets
import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path

from verigrad.config.text_settings import TextSettings, Vllm
from verigrad.model.device import allotted_gpus
from verigrad.model.vllm.discovery import require_vllm
from verigrad.model.vllm.gpu_memory import Demand, cpu_cache_bytes, memory_options
from verigrad.util import ranks
from verigrad.util.errors import InputError
from verigrad.util.processes import ChildProcess

_ADAPTER_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# A Unix socket's path may have 107 bytes. vLLM's names for them take 37, and that of their folder 18.
_LONGEST_TEMPORARY_FOLDER = 52
# It shares the cores with the trainer, so it needs no worker process that is bound to some of them.
_ON_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
# The error of a child process follows the one that only says that it failed, and pydantic's reason has its own line.
_CAUSE = re.compile(
    r"\bValidationError: .*\n[^\[\n]*|\b(?!CalledProcess)\w*(Error|Exception): (?!Error raised in subprocess).*"
)


class ServerProcess:
    """A vLLM server on a Unix socket in a private folder, which no web page and no other user can reach.

    On a port they could, and vLLM's key does not guard the routes that replace the weights.
    """

    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], log: Path, *, starts_alone: bool = False
    ) -> None:
        # Whether it has to be up before the next is started.
        self.starts_alone = starts_alone
        is_too_long = len(os.fsencode(tempfile.gettempdir())) > _LONGEST_TEMPORARY_FOLDER
        sockets = tempfile.mkdtemp(prefix="verigrad-", dir="/tmp" if is_too_long else None)
        weakref.finalize(self, shutil.rmtree, sockets, ignore_errors=True)
        self.socket = Path(sockets, "http")
        # The host only names the server in messages.
        self.url = f"http://{log.stem}"
        self.key = secrets.token_urlsafe()
        self._environment = {"VLLM_RPC_BASE_PATH": sockets, **environment, "VLLM_API_KEY": self.key}
        self._command = command
        self._log = log
        # None until it is first started.
        self.child: ChildProcess | None = None

    @property
    def is_running(self) -> bool:
        return self.child is not None and self.child.poll() is None

    def start(self) -> None:
        self.stop()
        with self._log.open("ab") as log:
            command = [*self._command, *self._listening_options()]
            self.child = ChildProcess(command, stdout=log, stderr=log, env=self._environment)

    def stop(self) -> None:
        if self.child:
            self.child.stop()

    def _listening_options(self) -> list[str]:
        # vLLM does not bind over the socket of a server that died.
        self.socket.unlink(missing_ok=True)
        return ["--uds", str(self.socket)]

    def cause_of_failure(self) -> str:
        """The end of the log's first traceback. Later ones only say that the engine has gone."""
        log = self._log.read_text(errors="replace").replace(self.key, "").strip()
        found = _CAUSE.search(log.partition("Traceback (most recent call last)")[2])
        cause = " ".join(found[0].split()) if found else log.rpartition("\n")[2] or "It logged nothing."
        return f"{cause[:600]} (from {self._log})"


def own_processes(
    config: TextSettings, base: str, dtype: str, device: str, logs: Path, demand: Demand
) -> list[ServerProcess]:
    """The servers that the settings ask for, not yet started.

    `base` is the model that they serve, and `device` the trainer's.
    """
    settings = config.sampler.vllm
    command = [require_vllm(settings.command), "serve", base, "--served-model-name", "base", "--dtype", dtype]
    command += ["--generation-config", "vllm", "--logprobs-mode", "processed_logprobs", "--max-model-len", "auto"]
    command += ["--load-format", "safetensors", "--language-model-only", "--disable-uvicorn-access-log"]
    environment = {**os.environ, "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
    environment["GLOO_SOCKET_IFNAME"] = "lo"
    if config.model.revision and not Path(base).is_dir():
        command += ["--revision", config.model.revision, "--tokenizer-revision", config.model.revision]
    if config.lora.enabled:
        sizes = [rank for rank in _ADAPTER_RANKS if rank >= config.lora.rank]
        if not sizes:
            raise InputError(f"lora.rank: vLLM takes adapters of rank {_ADAPTER_RANKS[-1]} at most.")
        command += ["--enable-lora", "--max-lora-rank", str(sizes[0])]
        environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    else:
        environment["VLLM_SERVER_DEV_MODE"] = "1"
    if device == "cpu" and not settings.gpus:
        if config.lora.enabled and demand.model.has_experts:
            raise InputError(
                "sampler.name: on a CPU, vLLM takes no adapter for a mixture of experts. Use the local sampler."
            )
        command += ["--enforce-eager", "--block-size", "32"]
        command += ["--kv-cache-memory-bytes", str(cpu_cache_bytes(config, demand))]
        # On a CPU, vLLM dies when it splits the prompt of a request that has a seed.
        command += ["--no-enable-chunked-prefill"]
        if demand.model.is_hybrid:
            # Caching the state of a recurrent layer needs prompts to be split.
            command += ["--no-enable-prefix-caching"]
        command += settings.arguments
        return [ServerProcess(command, _ON_CPU | environment, log) for log in _new_logs(logs, settings.servers)]
    if config.lora.enabled and dtype == "float32":
        raise InputError(
            "sampler.name: on a GPU, vLLM takes no adapter in float32. Use model.dtype: bfloat16, or the local sampler."
        )

    allotted = allotted_gpus()
    placement = _placement(settings, allotted)
    command += ["--tensor-parallel-size", str(len(placement[0]))]
    if settings.is_memory_given:
        share = ["--gpu-memory-utilization", str(settings.gpu_memory)] if settings.gpu_memory else []
        memory = [share] * settings.servers
    else:
        memory = memory_options(config, demand, placement, allotted[: ranks.count()] if device == "cuda" else [])
    # Given a share, vLLM measures what it takes, and would count what another on its GPU takes meanwhile.
    starts_alone = settings.is_memory_given and not settings.gpus
    return [
        ServerProcess(
            [*command, *options, *settings.arguments],
            environment | {"CUDA_VISIBLE_DEVICES": ",".join(gpus)},
            log,
            starts_alone=starts_alone,
        )
        for gpus, options, log in zip(placement, memory, _new_logs(logs, settings.servers), strict=True)
    ]


def _placement(settings: Vllm, allotted: Sequence[str]) -> list[list[str]]:
    """Each server's GPUs. `sampler.vllm.gpus` counts among the run's own, as CUDA does."""
    numbers = settings.gpus or [0] * settings.servers
    if max(numbers) >= len(allotted):
        raise InputError(
            f"sampler.vllm.gpus: there is no GPU {max(numbers)}. They are counted from 0 within CUDA_VISIBLE_DEVICES, "
            f"and this run has {len(allotted)}."
        )
    each = len(numbers) // settings.servers
    return [[allotted[number] for number in numbers[first : first + each]] for first in range(0, len(numbers), each)]


def _new_logs(folder: Path, count: int) -> list[Path]:
    logs = [folder / f"vllm-{number + 1}.log" for number in range(count)]
    for log in logs:
        log.write_bytes(b"")
    return logs
