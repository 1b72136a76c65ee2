"""A vLLM server that the run starts and stops itself."""

import itertools
import os
import re
import secrets
import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path

from verigrad.config.text_settings import TextSettings
from verigrad.model.vllm.discovery import require_vllm
from verigrad.util.errors import InputError
from verigrad.util.processes import ChildProcess

_ADAPTER_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_CPU_CACHE_BYTES = 2**30
# A Unix socket's path may have 107 bytes. vLLM's names for them take 37, and that of their folder 18.
_LONGEST_TEMPORARY_FOLDER = 52
# It shares the cores with the trainer, so it needs no worker process that is bound to some of them.
_ON_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


class ServerProcess:
    """A vLLM server on a Unix socket in a private folder, which no web page and no other user can reach.

    On a port they could, and vLLM's key does not guard the routes that replace the weights.
    """

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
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
        lines = self._log.read_text(errors="replace").replace(self.key, "").strip().splitlines()
        failure = itertools.dropwhile(lambda line: "Traceback (most recent call last)" not in line, lines)
        causes = (found[0] for line in failure if (found := re.search(r"\b\w*(Error|Exception): .*", line)))
        return f"{next(causes, lines[-1] if lines else 'It logged nothing.')[:600]} (from {self._log})"


def own_processes(config: TextSettings, base: str, dtype: str, device: str, logs: Path) -> list[ServerProcess]:
    """The servers that the settings ask for, not yet started. `base` is the model that they serve."""
    settings = config.sampler.vllm
    command = [require_vllm(settings.command), "serve", base, "--served-model-name", "base", "--dtype", dtype]
    command += ["--generation-config", "vllm", "--logprobs-mode", "processed_logprobs", "--max-model-len", "auto"]
    command += ["--load-format", "safetensors", "--disable-uvicorn-access-log"]
    environment = {**os.environ, "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
    environment["GLOO_SOCKET_IFNAME"] = "lo"
    if config.model.revision and not Path(base).is_dir():
        command += ["--revision", config.model.revision, "--tokenizer-revision", config.model.revision]
    if config.lora.enabled:
        ranks = [rank for rank in _ADAPTER_RANKS if rank >= config.lora.rank]
        if not ranks:
            raise InputError(f"lora.rank: vLLM takes adapters of rank {_ADAPTER_RANKS[-1]} at most.")
        command += ["--enable-lora", "--max-lora-rank", str(ranks[0])]
        environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    else:
        environment["VLLM_SERVER_DEV_MODE"] = "1"
    gpus_each = len(settings.gpus) // settings.servers
    if device == "cpu" and not gpus_each:
        command += ["--enforce-eager", "--block-size", "32", "--kv-cache-memory-bytes", str(_CPU_CACHE_BYTES)]
        # On a CPU, vLLM dies when it splits the prompt of a request that has a seed.
        command += ["--no-enable-chunked-prefill"]
        environment = _ON_CPU | environment
    elif config.lora.enabled and dtype == "float32":
        raise InputError(
            "sampler.name: on a GPU, vLLM takes no adapter in float32. Use model.dtype: bfloat16, or the local sampler."
        )
    else:
        command += ["--gpu-memory-utilization", str(settings.gpu_memory), "--tensor-parallel-size", str(gpus_each or 1)]

    processes = []
    for number in range(settings.servers):
        gpus = ",".join(map(str, settings.gpus[number * gpus_each : (number + 1) * gpus_each]))
        own = environment | ({"CUDA_VISIBLE_DEVICES": gpus} if gpus else {})
        log = logs / f"vllm-{number + 1}.log"
        log.write_bytes(b"")
        processes.append(ServerProcess([*command, *settings.arguments], own, log))
    return processes
