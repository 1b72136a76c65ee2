import shutil

import pytest
import torch
from tiny import adapter_bytes, has_an_e, make_model, one_batch, policy_for

from verigrad.algorithms.optimizer import Optimizer
from verigrad.algorithms.whitening import measure_inputs, whiten_untrained, whitening_of
from verigrad.config.schema import Optimiser
from verigrad.text.stages import TEXT_STAGES
from verigrad.types import Exchange

ROWS = [Exchange([5, 6, 7, 8 + number, 9 + 2 * number], [20 + number, 30, 31 + number]) for number in range(12)]
WHITENED = {"training": {"whitening": True, "max_rounds_without_signal": 9}, "ema": {"enabled": True}}


def lopsided():
    generator = torch.Generator().manual_seed(0)
    return torch.randn(800, 64, generator=generator) + 3 * torch.randn(64, generator=generator)


def share_of_strongest(inputs):
    return (torch.linalg.svdvals(inputs)[0] ** 2 / inputs.square().sum()).item()


def test_the_strongest_direction_is_damped_and_the_total_size_kept():
    inputs = lopsided()
    white = whitening_of(inputs)(inputs)
    assert share_of_strongest(inputs) > 0.85
    assert share_of_strongest(white) < 0.04
    assert white.norm().item() == pytest.approx(inputs.norm().item(), rel=0.02)


def test_one_huge_token_changes_little():
    inputs = lopsided()
    with_sink = torch.cat([1000 * torch.eye(64)[:1], inputs])
    assert whitening_of(with_sink).gain.item() == pytest.approx(whitening_of(inputs).gain.item(), rel=0.05)


@pytest.mark.parametrize("inputs", [torch.ones(1, 8), torch.ones(200, 64), torch.zeros(200, 64), torch.ones(5000, 3)])
def test_inputs_that_show_too_little_blow_nothing_up(inputs):
    sizes = torch.linalg.svdvals(whitening_of(inputs)(torch.eye(inputs.shape[1])))
    assert 0.03 < sizes.min() <= sizes.max() < 4.01


def test_the_steps_are_plain_adams_on_whitened_inputs():
    inputs, settings = lopsided(), Optimiser(learning_rate=0.01)
    whiten, start = whitening_of(inputs), torch.eye(64)[:2]
    ours, plain = torch.nn.Parameter(whiten(start)), torch.nn.Parameter(start.clone())
    optimizers = Optimizer({"a": ours}, settings), Optimizer({"a": plain}, settings)
    optimizers[0].whitenings = {"a": whiten}
    for update in range(5):
        for optimizer, weight, given in zip(optimizers, (ours, plain), (inputs, whiten(inputs)), strict=True):
            optimizer.zero_grad()
            (given @ weight.T - inputs[:, :2]).square().mean().backward()
            optimizer.step(update, 5)
    assert (plain - start).abs().max() > 0.02
    torch.testing.assert_close(ours, whiten(plain), atol=1e-4, rtol=0)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("trained", [True, False])
def test_beginning_to_whiten_changes_no_answer(tokenizer, trained, fast):
    policy = policy_for(make_model(), tokenizer, trained=trained, fast=fast)
    weights, scores = policy.weights(), policy.score(ROWS, 1).logprobs
    whitenings = measure_inputs(policy, ROWS)
    whiten_untrained(policy, whitenings)
    first_matrices = {name for name in weights if ".lora_A." in name}
    changed = {name for name, value in policy.weights().items() if not value.equal(weights[name])}
    assert (whitenings.keys(), changed) == (first_matrices, set() if trained else first_matrices)
    assert policy.score(ROWS, 1).logprobs.equal(scores)


def test_a_whitened_run_resumes_and_is_rebuilt_to_the_same_bytes(run):
    whole = run("whole", rounds=3, **WHITENED)
    assert adapter_bytes(whole) != adapter_bytes(run("plain", rounds=3))
    shutil.rmtree(run("resumed", rounds=1, **WHITENED).folder.checkpoints)
    for rounds in (2, 3):
        resumed = run("resumed", rounds=rounds, **WHITENED)
    assert adapter_bytes(resumed) == adapter_bytes(whole)


def test_the_size_of_a_micro_batch_changes_only_the_rounding(runtime_with, use_verifier):
    use_verifier(has_an_e)
    found = []
    for tokens in (64, 4096):
        runtime = runtime_with(training={"whitening": True, "micro_batch_tokens": tokens})
        TEXT_STAGES.train(runtime, 1, one_batch(runtime))
        found.append(runtime.learner.optimizer.whitenings)
    assert found[0]
    torch.testing.assert_close(*found, atol=0, rtol=0)
