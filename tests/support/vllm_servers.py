"""Real vLLM servers for a tiny model, started as a user would start them for `sampler.vllm.urls`."""

import socket
import time

import httpx
import psutil
from tiny import make_model, tiny_settings
from transformers import AutoConfig

from verigrad.model.vllm.gpu_memory import Demand, ModelSize
from verigrad.model.vllm.own_server import ServerProcess, own_processes
from verigrad.text.settings import TextPipeline

# The CPU's kernels are built for heads of 64 and 128.
SHAPE = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
KEY = "sesame-0f3a9c"


def save_model(folder, tokenizer, **settings):
    make_model(**SHAPE, **{"initializer_range": 0.1, "max_position_embeddings": 512, **settings}).save_pretrained(
        folder
    )
    tokenizer.save_pretrained(folder)
    return folder


class OnPort(ServerProcess):
    def _listening_options(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        return ["--host", "127.0.0.1", "--port", str(port)]


def make_servers(model_folder, logs, count):
    vllm = {"servers": count, "arguments": ["--api-key", KEY]}
    config = TextPipeline.model_validate(tiny_settings(model_folder, sampler={"vllm": vllm}))
    demand = Demand(ModelSize.of(AutoConfig.from_pretrained(model_folder), "float32"), 0, 0)
    own = own_processes(config, str(model_folder), "float32", "cpu", logs, demand)
    for process in own:
        process.__class__ = OnPort
    return own


def ensure_running(*servers):
    for server in servers:
        if not server.is_running:
            server.start()
    for server in servers:
        while not _answers(server):
            assert server.is_running, server.cause_of_failure()
            time.sleep(0.5)


def _answers(server):
    try:
        return httpx.get(f"{server.url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False


def adapters_on(server):
    models = httpx.get(f"{server.url}/v1/models", headers={"Authorization": f"Bearer {KEY}"}, trust_env=False)
    return [model["id"] for model in models.json()["data"] if model["parent"]]


def processes_of(server):
    first = psutil.Process(server.child.pid)
    return [first, *first.children(recursive=True)]


def are_gone(processes):
    return not [each for each in processes if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]
