"""Where the run's own vLLM servers go and how much they take, for real models' shapes. The GPUs are stand-ins."""

import os
import sys
from functools import cache
from types import SimpleNamespace

import pytest
import torch
import transformers
from architectures import make_architecture
from tiny import make_model, tiny_settings

from verigrad.config.text_settings import Episodes
from verigrad.model.device import keep_one_gpu
from verigrad.model.sampler import Limits, Request
from verigrad.model.vllm import discovery, gpu_memory, remote
from verigrad.model.vllm.client import Server
from verigrad.model.vllm.gpu_memory import Demand, GpuMemory, ModelSize, measure_gpus
from verigrad.model.vllm.own_server import ServerProcess, own_processes
from verigrad.model.vllm.remote import VllmSampler
from verigrad.text.runtime import TextRuntime
from verigrad.text.settings import TextPipeline
from verigrad.text.stages import TEXT_STAGES
from verigrad.util.errors import InputError, RunError

GIB = 2**30
# Hidden size, intermediate size, layers and heads.
QWEN3 = {"0.6B": (1024, 3072, 28, 16), "14B": (5120, 17408, 40, 40), "32B": (5120, 25600, 64, 64)}


def qwen3(name):
    keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    shape = dict(zip(keys, QWEN3[name], strict=True))
    return transformers.Qwen3Config(**shape, num_key_value_heads=8, head_dim=128, tie_word_embeddings=name == "0.6B")


@cache
def size_of(name):
    return ModelSize.of(qwen3(name), "bfloat16")


def pipeline(model="model", tokens=256, device="auto", **vllm):
    sampler = {"max_new_tokens": tokens, "vllm": {"command": sys.executable, **vllm}}
    settings = tiny_settings(model, model={"device": device, "dtype": "bfloat16"}, sampler=sampler)
    return TextPipeline.model_validate(settings | {"algorithm": {"group_size": 16}})


@pytest.fixture(autouse=True)
def _four_allotted_gpus(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | {"CUDA_VISIBLE_DEVICES": "4,5,GPU-5f3a,7"})


@pytest.fixture
def servers(monkeypatch, tmp_path):
    """The servers for a model on GPUs of 80 GiB, the first of which has the trainer's copy."""

    def servers(name="0.6B", **settings):
        def measure(gpus):
            return {gpu: GpuMemory(80 * GIB - size_of(name).weights * (gpu == "4"), 80 * GIB) for gpu in gpus}

        monkeypatch.setattr(gpu_memory, "measure_gpus", measure)
        demand = Demand(size_of(name), 200, 0)
        return own_processes(pipeline(**settings), "model", "bfloat16", "cuda", tmp_path, demand)

    return servers


def option(server, name):
    """The last value is the one that vLLM takes."""
    words = server._command
    return (
        [float(words[at + 1]) for at, word in enumerate(words) if word == f"--{name}"][-1]
        if f"--{name}" in words
        else None
    )


def gpus_of(servers):
    return [server._environment["CUDA_VISIBLE_DEVICES"] for server in servers]


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma4", "qwen3_5"])
def test_a_models_size_is_that_of_its_weights_and_of_transformers_cache(kind):
    model = make_model(kind) if kind in ("llama", "gpt2") else make_architecture(kind)
    output = model(input_ids=torch.tensor([[5]]), use_cache=True)
    (held,) = (value for value in output.values() if isinstance(value, transformers.Cache))
    layers = [layer for layer in held.layers if getattr(layer, "keys", None) is not None]
    size = ModelSize.of(model.config, "float32")
    assert size.weights == sum(each.nbytes for each in model.parameters())
    assert size.cache_a_token == sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)
    assert size.is_hybrid == (kind == "qwen3_5")


def test_a_mixture_of_experts_is_kept_from_vllm_on_a_cpu(tmp_path):
    demand = Demand(ModelSize.of(make_architecture("qwen3_moe").config, "float32"), 0, 0)
    with pytest.raises(InputError, match="no adapter for a mixture of experts"):
        own_processes(pipeline(), "model", "float32", "cpu", tmp_path, demand)


def test_the_share_follows_the_model_and_the_batch(servers):
    (small,), (long,), (large,) = servers(), servers(tokens=2048), servers("14B")
    assert option(small, "gpu-memory-utilization") < 0.1
    assert option(large, "gpu-memory-utilization") * 80 * GIB > size_of("14B").weights > 0.3 * 80 * GIB
    # Four groups of 16 answers.
    assert 1 <= option(long, "kv-cache-memory-bytes") / (size_of("0.6B").cache_a_token * 64 * 2048) < 1.1
    assert option(long, "max-num-seqs") == 64


def with_episodes(config, **episodes):
    return config.model_copy(update={"episodes": Episodes(tools=["python"], **episodes)})


def test_a_servers_cache_holds_whole_episodes(monkeypatch, tmp_path):
    monkeypatch.setattr(gpu_memory, "measure_gpus", lambda gpus: dict.fromkeys(gpus, GpuMemory(80 * GIB, 80 * GIB)))
    monkeypatch.setattr(gpu_memory, "total_memory", lambda _: 32 * GIB)
    size = size_of("0.6B")

    def tokens(device, **episodes):
        config = with_episodes(pipeline(), **episodes)
        (server,) = own_processes(config, "model", "bfloat16", device, tmp_path, Demand(size, 200, 0))
        return option(server, "kv-cache-memory-bytes") / size.cache_a_token

    # Four groups of 16 episodes.
    assert 1 <= tokens("cuda", max_tokens=2048) / (64 * 2048) < 1.1
    assert 20_000 < tokens("cpu", max_tokens=20_000) < size.context < tokens("cpu") < 1.2 * size.context
    monkeypatch.setattr(gpu_memory, "total_memory", lambda _: 4 * GIB)
    with pytest.raises(InputError, match=r"an episode of 32,768 tokens.*episodes\.max_tokens"):
        tokens("cpu")


def test_a_server_leaves_room_for_the_trainer_unless_the_gpu_is_its_own(servers):
    (beside,), (alone,) = servers(tokens=32_000), servers(tokens=32_000, gpus=[1])
    assert 0.4 < option(beside, "gpu-memory-utilization") < 0.55
    assert 0.85 < option(alone, "gpu-memory-utilization") < 0.95


def test_a_model_that_does_not_fit_twice_is_refused_with_the_cure_or_split(servers):
    with pytest.raises(InputError, match=r"GPU 4 has 19\.0 GiB free.*sampler\.vllm\.gpus.*sampler\.name: local"):
        servers("32B")
    (split,) = servers("32B", gpus=[1, 2])
    assert option(split, "tensor-parallel-size") == 2
    assert 0.4 < option(split, "gpu-memory-utilization") < 0.5


@pytest.mark.parametrize(
    ("name", "vllm", "chosen"), [("14B", {}, "vllm"), ("32B", {}, "local"), ("32B", {"gpus": [1]}, "vllm")]
)
def test_auto_takes_vllm_only_where_it_has_room(monkeypatch, tmp_path, name, vllm, chosen):
    monkeypatch.setattr(discovery, "has_gpu", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80 * GIB))
    qwen3(name).save_pretrained(tmp_path)
    assert discovery.with_chosen_sampler(pipeline(tmp_path, **vllm)).sampler.name == chosen


def test_gpus_are_counted_within_those_that_the_run_was_allotted(servers):
    assert gpus_of(servers()) == ["4"]
    assert gpus_of(servers(gpus=[1, 2, 3, 0], servers=2)) == ["5,GPU-5f3a", "7,4"]
    with pytest.raises(InputError, match=r"there is no GPU 4.*this run has 4"):
        servers(gpus=[4])


def test_a_rank_that_sees_only_its_own_gpu_still_gives_the_others_to_servers(servers):
    keep_one_gpu(0)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "4"
    assert gpus_of(servers(gpus=[2, 3], servers=2)) == ["GPU-5f3a", "7"]


def test_servers_on_one_gpu_divide_it_and_are_told_their_cache_so_that_none_measures(servers):
    together = servers(tokens=32_000, servers=3)
    assert 0.5 < sum(option(server, "gpu-memory-utilization") for server in together) < 0.6
    assert all(option(server, "kv-cache-memory-bytes") > GIB for server in together)


@pytest.mark.parametrize("given", [{"gpu_memory": 0.4}, {"arguments": ["--gpu-memory-utilization", 0.4]}])
def test_a_share_that_is_given_is_left_to_vllm(servers, given):
    (server,) = servers(**given)
    assert (option(server, "gpu-memory-utilization"), option(server, "kv-cache-memory-bytes")) == (0.4, None)


@pytest.mark.parametrize(
    ("vllm", "before_waiting"),
    [({"gpu_memory": 0.4}, 1), ({"gpus": [1, 2], "gpu_memory": 0.4}, 2), ({}, 2)],
)
def test_servers_that_measure_one_gpu_start_one_at_a_time(monkeypatch, model_folder, vllm, before_waiting):
    async def wait_until_up(server):
        raise RunError(f"waited after {len(started)}")

    started, config = [], pipeline(model_folder, device="cpu", servers=2, **vllm)
    monkeypatch.setattr(remote, "own_processes", lambda *given: own_processes(*given[:3], "cuda", *given[4:]))
    monkeypatch.setattr(gpu_memory, "measure_gpus", lambda gpus: dict.fromkeys(gpus, GpuMemory(80 * GIB, 80 * GIB)))
    monkeypatch.setattr(ServerProcess, "start", lambda process: started.append(process))
    monkeypatch.setattr(Server, "wait_until_up", wait_until_up)
    sampler = VllmSampler(TextRuntime(config, TEXT_STAGES).learner.policy, config, None)
    with pytest.raises(RunError, match=f"waited after {before_waiting}"):
        sampler.sample([Request((5, 6, 7), 1, 0)], Limits(2))
    sampler.close()


@pytest.mark.slow
def test_a_gpu_that_cuda_does_not_find_is_refused():
    with pytest.raises(InputError, match="cannot measure the memory of GPUs 99"):
        measure_gpus(["99"])
