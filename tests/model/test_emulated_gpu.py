"""Whole runs and long answers on an emulated GPU, which refuses mixed devices and counts what a real one would cost."""

import sys
from types import SimpleNamespace

import pytest
import torch
from emulated_gpu import MixedDevicesError, emulated_gpu
from gradients import DAPO, gradient, make_step
from random_models import backward, learner_for, random_model, random_policy
from tiny import Killed, counting_rollouts, files_of, make_model, policy_for, relative_gap

from verigrad.model.budgets import batch_tokens, cache_bytes_a_token, micro_batch_tokens
from verigrad.model.head import CHUNK_VALUES
from verigrad.model.sampler import Limits, LocalSampler, Request
from verigrad.text.settings import TextPipeline
from verigrad.types import Episode

ON_GPU = {"model": {"device": "cuda"}, "sampler": {"name": "local", "max_new_tokens": 3}, "rounds": 1}
SMALL = {"evaluation": {"size": 2, "validation_size": 2}, "training": {"prompts_per_round": 2, "minibatches": 1}}
RUNS = {
    **{
        name: {"algorithm": {"name": name}}
        for name in ("dapo", "ppo", "dpo", "sft", "gspo", "cispo", "rloo", "dr-grpo")
    },
    "whitened maxrl": {"algorithm": {"name": "maxrl"}, "training": SMALL["training"] | {"whitening": True}},
    "grpo": {"algorithm": {"beta": 0.1, "entropy_coef": 0.01}, "ema": {"enabled": True}},
    "sdpo": {"algorithm": {"name": "sdpo", "weight": 0.5, "teacher": "trust_region"}},
    "an attack on embeddings": {"algorithm": {"robustness": {"adversarial_ratio": 1, "pgd_steps": 1}}},
    "the plain path": {"model": {"device": "cuda", "fast_path": False}},
    "checkpointed activations": {"model": {"device": "cuda", "activation_checkpointing": True}},
    "full weights": {"lora": {"enabled": False}},
}


@pytest.fixture
def gpu():
    with emulated_gpu() as usage:
        yield usage


def test_the_emulation_refuses_mixed_devices_and_counts_waits(gpu):
    values = torch.ones(3, device="cuda")
    with pytest.raises(MixedDevicesError):
        values + torch.ones(3)
    with pytest.raises(MixedDevicesError):
        values.numpy()
    values.sum().item(), values.tolist(), values[values > 0], torch.ones(3).to("cuda"), values.cpu()
    torch.ones(3).to("cuda", non_blocking=True).exp()
    assert gpu.synchronisations == 5
    assert gpu.memory == values.nbytes < gpu.peak_memory


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.usefixtures("without_plots")
def test_a_whole_run_keeps_to_one_device(run, gpu, name):
    job = run(**ON_GPU | SMALL | RUNS[name] | {"algorithm": RUNS[name].get("algorithm", {}) | {"group_size": 16}})
    learner = job.runtime.learner
    assert {"device": "cuda", "dtype": "bfloat16"}.items() <= learner.describe().items()
    assert learner.version == 1
    assert {(each.dtype, each.device.type) for each in learner.policy.parameters.values()} == {(torch.float32, "cuda")}


@pytest.mark.usefixtures("without_plots")
def test_a_run_resumes_to_the_same_bytes(run, gpu):
    settings = ON_GPU | SMALL | {"rounds": 2, "algorithm": {"name": "ppo"}, "ema": {"enabled": True}}
    with pytest.raises(Killed):
        run("broken", counting_rollouts([], kill_after=1), **settings)
    assert files_of(run("broken", **settings).folder.path) == files_of(run("whole", **settings).folder.path)


@pytest.mark.parametrize("window", [None, 40])
def test_the_gradient_is_the_plain_paths_on_the_cpu(tokenizer, window):
    plain = policy_for(make_model("mistral", sliding_window=window), tokenizer, fast=False)
    step = make_step(plain)
    expected, _ = gradient(plain, step, DAPO, fast=False)
    with emulated_gpu():
        policy = policy_for(make_model("mistral", sliding_window=window).to("cuda"), tokenizer, trained=False)
        policy.load_weights(plain.weights())
        assert policy.fast
        found = [gradient(policy, step, DAPO, budget=budget)[0].cpu() for budget in (1, 10_000)]
    assert max(relative_gap(each, expected) for each in found) < 1e-5


def python_calls(work):
    count = [0]
    sys.setprofile(lambda *_: count.__setitem__(0, count[0] + 1))
    try:
        work()
    finally:
        sys.setprofile(None)
    return count[0]


def test_a_decoding_step_costs_the_host_the_same_at_any_length(gpu):
    policy, costs = random_policy("tiny", "cuda", "float32"), []
    for length in (100, 4000):
        decoder = policy.decoder(10_000)
        with torch.no_grad():
            decoder.add({0: [5] * length, 1: [6] * length})
            decoder.advance({0: 7, 1: 8})
            gpu.reset()
            calls = python_calls(lambda decoder=decoder: decoder.advance({0: 7, 1: 8}))
        costs.append((calls, gpu.operations, gpu.bytes_from_host, gpu.synchronisations))
    assert costs[0][1:] == costs[1][1:]
    assert costs[1][0] < 1.02 * costs[0][0]


def test_sampling_waits_once_a_token_and_meets_few_shapes(gpu):
    policy = random_policy("tiny", "cuda", "float32")
    gpu.reset()
    LocalSampler(policy, 10_000).sample([Request((5,) * 30, 3, 0), Request((6,) * 20, 2, 1)], Limits(100))
    assert gpu.synchronisations == 100
    assert gpu.attention_shapes == {(64, 64), (2, 64), (2, 96), (2, 128), (2, 192)}


@pytest.mark.parametrize("algorithm", ["grpo", "sdpo", "ppo", "dpo", "sft"])
def test_training_on_longer_answers_waits_no_more_and_takes_memory_in_step(gpu, monkeypatch, algorithm):
    monkeypatch.setitem(CHUNK_VALUES, "cuda", 100 * 1000)
    policy, costs = random_policy("tiny", "cuda", "float32"), []
    for length in (120, 1200):
        known = {"sampler_logprobs": [-7.0] * length, "teacher_prompt_ids": [4] * 90, "pair": 0, "shaped_reward": 1}
        step = [Episode([5] * 70, [6 + side] * length, advantage=(-1) ** side, **known) for side in (0, 1)]
        learner = learner_for(policy, {"name": algorithm}, sampler={"max_new_tokens": length})
        learner.optimizer.zero_grad()
        gpu.reset()
        before = gpu.memory
        backward(learner, step, 10_000)
        costs.append((gpu.synchronisations, len(gpu.attention_shapes), gpu.peak_memory - before))
        assert gpu.largest_mask == 0
    assert costs[1][0] == costs[0][0]
    assert costs[1][1] <= costs[0][1]
    assert costs[1][2] < 10 * costs[0][2]


def test_a_sliding_windows_mask_does_not_grow_with_the_answer(tokenizer, gpu):
    policy, masks = policy_for(make_model("mistral", sliding_window=40).to("cuda"), tokenizer, trained=False), []
    for length in (600, 2000):
        gpu.reset()
        policy.score([Episode([5] * 70, [6] * length).exchange], 1.0)
        masks.append(gpu.largest_mask)
    assert masks[0] == masks[1] > 0


def test_the_plain_path_trains_rows_of_any_lengths_with_no_mask(tokenizer, gpu):
    policy = policy_for(make_model().to("cuda"), tokenizer, trained=False, fast=False)
    gpu.reset()
    policy.score([Episode([5] * 7, [6] * length).exchange for length in (3, 50)], 1.0)
    assert (gpu.attention_shapes, gpu.largest_mask) == ({(56, 56)}, 0)


@pytest.mark.parametrize(
    ("size", "gibibytes", "sampled", "trained"),
    [("0.6b", 80, 2**17, 2**13), ("0.6b", 8, 2**14, 2**10), ("8b", 80, 2**17, 2**11), ("8b", 24, 2**14, 512)],
)
def test_token_budgets_follow_the_model_and_the_device(size, gibibytes, sampled, trained):
    with torch.device("meta"):
        base = random_model(size, "bfloat16").requires_grad_(False)
    model = SimpleNamespace(
        device=torch.device("cuda"), config=base.config, parameters=base.parameters, get_decoder=base.get_decoder
    )
    policy, config = SimpleNamespace(model=model, dtype=torch.bfloat16), TextPipeline(model={"name": size})
    with emulated_gpu(gibibytes):
        assert (batch_tokens(policy, config), micro_batch_tokens(policy, config)) == (sampled, trained)
    assert sampled * cache_bytes_a_token(policy) < gibibytes * 2**30 / 3
