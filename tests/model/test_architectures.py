"""Each architecture, tiny and random, against transformers' own plain pass."""

import pytest
import torch
from gradients import GRPO, gradient, make_step
from peft import PeftModel
from samples import REQUESTS, ids_of, sample
from tiny import has_an_e, make_job, make_model, policy_for, relative_gap
from transformers import AutoModelForCausalLM

from verigrad.model.build import load_base
from verigrad.types import Exchange

# Far shorter than the prompts.
WINDOW = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
KINDS = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "gemma3_text": WINDOW,
    "gemma2": {**WINDOW, "final_logit_softcapping": 3.0, "attn_logit_softcapping": 1.0},
    "mistral": {"sliding_window": 16},
    "gpt2": {},
}


@pytest.fixture(scope="module", params=KINDS)
def folder(request, tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp(request.param)
    make_model(request.param, **KINDS[request.param]).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def policy(folder):
    return policy_for(*load_base(str(folder), None, "float32", "cpu"))


@torch.no_grad()
def plain_logprobs(folder, adapter, rows, temperature):
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager"), adapter
    )
    for prompt, ids, *_ in rows:
        logits = model(torch.tensor([[*prompt, *ids]])).logits[0, len(prompt) - 1 : -1]
        yield (logits / temperature).log_softmax(-1)[range(len(ids)), ids].tolist()


def test_samples_have_the_log_probabilities_that_transformers_gives(policy, folder, tmp_path):
    assert policy.fast == (policy.model.config.model_type != "gemma2")
    groups = sample(policy)
    policy.save(tmp_path)
    sampled = [(request, each) for request, group in zip(REQUESTS, groups, strict=True) for each in group]
    rows = [Exchange(request.prompt_ids, each.ids) for request, each in sampled]
    expected = [value for row in plain_logprobs(folder, tmp_path, rows, 0.6) for value in row]
    assert [value for _, each in sampled for value in each.logprobs] == pytest.approx(expected, abs=1e-3)
    scored = zip(policy.score(rows, 0.6).logprobs.tolist(), rows, strict=True)
    assert [value for found, (_, ids, _) in scored for value in found[: len(ids)]] == pytest.approx(expected, abs=1e-3)
    policy.fast = False
    assert ids_of(sample(policy)) == ids_of(groups)


def test_the_gradient_is_the_plain_paths_however_it_is_cut(policy, folder):
    step = make_step(policy)
    found, _ = gradient(policy, step, GRPO, fast=policy.fast, budget=125)
    plain = policy_for(*load_base(str(folder), None, "float32", "cpu"), fast=False)
    assert relative_gap(found, gradient(plain, step, GRPO, fast=False)[0]) < 1e-5


def test_a_run_trains_it(folder, tmp_path, use_verifier):
    use_verifier(has_an_e)
    job = make_job(
        folder, tmp_path, rounds=1, training={"whitening": True}, evaluation={"size": 4, "validation_size": 4}
    )
    job.run()
    policy = job.runtime.learner.policy
    assert all(not torch.equal(value, policy.initial_weights[name]) for name, value in policy.weights().items())
