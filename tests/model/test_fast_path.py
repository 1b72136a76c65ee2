"""Each shortcut of the fast path against the plain computation that it stands for."""

import subprocess
import sys
import weakref

import pytest
import torch
from gradients import GRPO, gradient, make_step
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import (
    ROOT,
    WIDE,
    fix_next_token_probabilities,
    make_model,
    policy_for,
    relative_gap,
    with_uneven_norms_and_biases,
)

from verigrad.config.text_settings import Lora
from verigrad.model.build import make_policy
from verigrad.model.fast import lean_modules
from verigrad.model.head import CHUNK_VALUES, fused_logprobs
from verigrad.model.token_choice import choose_tokens


@pytest.mark.parametrize("on_onednn", [True, False], ids=["onednn", "torch"])
@pytest.mark.parametrize("budget", [1, 10_000], ids=["few rows", "many rows"])
def test_the_gradient_is_that_of_a_model_with_no_shortcut(tokenizer, monkeypatch, on_onednn, budget):
    monkeypatch.setattr(lean_modules, "is_faster_on_onednn", lambda: on_onednn)
    fast, plain = (
        policy_for(with_uneven_norms_and_biases(make_model(**WIDE, mlp_bias=True)), tokenizer, fast=wanted)
        for wanted in (True, False)
    )
    step = make_step(plain)
    with torch.profiler.profile() as profile:
        found, _ = gradient(fast, step, GRPO, budget=budget)
    assert relative_gap(found, gradient(plain, step, GRPO, fast=False)[0]) < 1e-5
    used = {event.key for event in profile.key_averages()}
    assert {"_Gate", "_Norm", "_OnCpu", "_FusedLogprobs"} <= used
    if torch.backends.mkl.is_available():
        assert ("mkldnn::_linear_pointwise" in used) == on_onednn


def test_without_an_adapter_every_weight_gets_the_plain_gradient(tokenizer):
    fast, plain = (
        make_policy(make_model(**WIDE), tokenizer, Lora(enabled=False), seed=0, fast=wanted) for wanted in (True, False)
    )
    step = make_step(plain)
    assert relative_gap(gradient(fast, step, GRPO)[0], gradient(plain, step, GRPO, fast=False)[0]) < 1e-5


def test_a_module_that_computes_something_else_is_left_alone(tokenizer):
    model = make_model(hidden_act="gelu")
    changed, usual = (layer.input_layernorm for layer in model.model.layers)
    changed.register_forward_hook(lambda _, __, output: output * 2)
    policy_for(model, tokenizer)
    assert ["forward" in vars(each) for each in (model.model.layers[0].mlp, changed, usual)] == [False, False, True]


def test_a_dropped_model_is_freed_without_the_garbage_collector(tokenizer):
    policy = policy_for(make_model(**WIDE), tokenizer)
    weights = [weakref.ref(each) for each in policy.model.parameters()]
    del policy
    assert not [each for each in weights if each() is not None]


def test_only_a_frozen_linear_head_in_float32_is_fused(tokenizer):
    models = [
        make_model(),
        make_model().bfloat16(),
        make_model("gemma2", final_logit_softcapping=30.0),
        fix_next_token_probabilities(make_model(), {5: 1.0}),
    ]
    assert [policy_for(model, tokenizer).head_kind for model in models] == ["linear", *["separable"] * 3]


@pytest.mark.parametrize("chunk", [1, 8 * 6 * 7, 2**20], ids=["a token a slice", "uneven slices", "one slice"])
@pytest.mark.parametrize("temperature", [1.0, 0.05])
def test_the_fused_head_gives_the_log_softmax_and_its_gradient(monkeypatch, chunk, temperature):
    monkeypatch.setitem(CHUNK_VALUES, "cpu", chunk)
    torch.manual_seed(0)
    layer, states = torch.nn.Linear(8, 50).requires_grad_(False), torch.randn(6, 8, requires_grad=True)
    predictors, tokens = torch.tensor([0, 0, 0, 5, 2, 3, 2]), torch.tensor([0, 49, 49, 7, 6, 14, 30])
    expected = (layer(states) / temperature).log_softmax(-1)[predictors, tokens]
    found = fused_logprobs(states, layer, predictors, tokens, temperature)
    torch.testing.assert_close(found, expected)
    weights = torch.randn(len(tokens))
    assert relative_gap(*(torch.autograd.grad(each, states, weights)[0] for each in (found, expected))) < 1e-5


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(1, 700), st.integers(0, 99), st.lists(st.floats(0, 1, exclude_max=True), min_size=1, max_size=6))
def test_a_token_is_where_the_running_sum_passes_the_uniform_number(vocabulary, seed, uniforms):
    generator = torch.Generator().manual_seed(seed)
    logits = 4 * torch.randn(3, vocabulary, generator=generator)
    logits[:, 1:][torch.rand(3, vocabulary - 1, generator=generator) < 0.5] = -torch.inf
    uniforms += [0.0, 1 - 2**-53]
    rows = [number % 3 for number in range(len(uniforms))]
    tokens, logprobs = choose_tokens(logits, rows, uniforms, 1.0, top_k=None, top_p=1.0, banned=())
    probabilities = logits.double().softmax(-1)
    for row, uniform, token, logprob in zip(rows, uniforms, tokens, logprobs, strict=True):
        assert probabilities[row, token] > 0
        assert probabilities[row, :token].sum() - 1e-6 <= uniform <= probabilities[row, : token + 1].sum() + 1e-6
        assert logprob == pytest.approx(probabilities[row, token].log().item(), abs=1e-5)


def test_an_adapter_on_ordinary_weights_does_not_import_bitsandbytes(tmp_path):
    script = """
import sys, tiny
policy = tiny.policy_for(tiny.make_model(), None)
policy.save(tiny.Path(sys.argv[1]))
policy.model.merge_and_unload()
assert "bitsandbytes" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], cwd=ROOT / "tests" / "support", check=True)
