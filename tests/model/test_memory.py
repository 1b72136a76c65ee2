"""Ways to need less memory leave the gradient as it is, and do need less."""

import shutil
from pathlib import Path

import pytest
import torch
from gradients import DAPO, gradient, gradient_of, make_step
from on_two_ranks import ALGORITHMS, runtime_for
from tiny import VOCABULARY, has_an_e, make_model, one_batch, policy_for, relative_gap, tiny_settings

from verigrad.model.build import load_base
from verigrad.model.device import choose_dtype
from verigrad.model.head import CHUNK_VALUES
from verigrad.model.layers import checkpoint_activations
from verigrad.model.sampler import Limits, LocalSampler, Request
from verigrad.text.checks.answers import TOKENS_A_CALL
from verigrad.text.checks.cost import unfilled_cache
from verigrad.text.runtime import TextRuntime
from verigrad.text.settings import TextPipeline
from verigrad.text.stages import TEXT_STAGES
from verigrad.types import Episode, Exchange
from verigrad.util.errors import RunError
from verigrad.util.memory import TokenBudget


@pytest.fixture(params=ALGORITHMS)
def case(request, model_folder, use_verifier):
    """A runtime, a batch and its gradient."""
    use_verifier(has_an_e)
    runtime = runtime_for(model_folder, "ddp", request.param, 3)
    runtime.learner.budget.tokens, batch = 10_000, one_batch(runtime)
    return runtime, batch, gradient_of(runtime, batch)["gradient"]


def exhaust_memory():
    torch.empty(2**50)


def most_kept_for_backward(policy, step, budget=10_000):
    """The most values that autograd holds at once, leaving out weights."""
    weights, held, most = {each.untyped_storage().data_ptr() for each in policy.model.parameters()}, [0], [0]

    class Kept:
        def __init__(self, tensor):
            self.tensor, self.size = (
                tensor.detach(),
                tensor.numel() * (tensor.untyped_storage().data_ptr() not in weights),
            )
            held[0] += self.size
            most[0] = max(most[0], held[0])

        def __del__(self):
            held[0] -= self.size

    with torch.autograd.graph.saved_tensors_hooks(Kept, lambda kept: kept.tensor):
        gradient(policy, step, DAPO, budget=budget)
    return most[0]


def answers(count, length):
    rows = [Exchange([1, 5], [3 + row, *range(3, 2 + length)]) for row in range(count)]
    return [Episode(*row, sampler_logprobs=[-6.0] * length, advantage=1.0) for row in rows]


def test_logits_in_chunks_and_checkpointed_activations_give_the_same_gradient(case, monkeypatch):
    runtime, batch, expected = case
    monkeypatch.setitem(CHUNK_VALUES, "cpu", 7 * VOCABULARY)
    checkpoint_activations(runtime.learner.policy.model)
    assert relative_gap(gradient_of(runtime, batch)["gradient"], expected) < 1e-5


def test_running_out_of_memory_halves_the_micro_batch_and_gives_the_same_gradient(case, caplog):
    runtime, batch, expected = case
    runtime.learner.budget.tokens, passes = 128, []

    def fail_after_some_gradient(*_):
        passes.append(any(each.grad is not None for each in runtime.learner.optimizer.parameters.values()))
        if passes[-1] and runtime.learner.budget.tokens > 32:
            exhaust_memory()

    runtime.learner.policy.model.get_input_embeddings().register_forward_hook(fail_after_some_gradient)
    runtime.learner.optimizer.zero_grad()
    assert relative_gap(gradient_of(runtime, batch)["gradient"], expected) < 1e-5
    assert "training.micro_batch_tokens is halved to 32" in caplog.text


def test_running_out_of_memory_while_sampling_gives_the_same_samples(tokenizer, caplog):
    policy, requests = policy_for(make_model(), tokenizer), [Request((1, 5 + seed), 16, seed) for seed in range(3)]
    expected = LocalSampler(policy, 1000).sample(requests, Limits(4))
    policy.model.get_input_embeddings().register_forward_hook(
        lambda _, given, __: exhaust_memory() if given[0].numel() > 8 else None
    )
    found = LocalSampler(policy, 1000).sample(requests, Limits(4))
    assert [[each.ids for each in group] for group in found] == [[each.ids for each in group] for group in expected]
    assert "sampler.batch_tokens is halved" in caplog.text


def test_the_plain_sampler_takes_logits_for_the_last_token_alone(tokenizer):
    policy, lengths = policy_for(make_model(), tokenizer, fast=False), set()
    policy.model.get_output_embeddings().register_forward_hook(lambda _, __, logits: lengths.add(logits.shape[1]))
    LocalSampler(policy, 1000).sample([Request((1, 5, 6, 7), 4, 0)], Limits(2))
    assert lengths == {1}


def test_a_run_resumes_with_smaller_batches(run):
    run(rounds=1)
    assert (
        run(rounds=2, training={"micro_batch_tokens": 64}, sampler={"batch_tokens": 64}).folder.finished_rounds() == 2
    )


def test_memory_that_never_suffices_is_an_error_and_other_errors_are_not_retried():
    with pytest.raises(RunError, match="even for one answer at a time"):
        TokenBudget(8, "key").spend(lambda _: exhaust_memory())
    budget = TokenBudget(8, "key")
    with pytest.raises(RuntimeError, match="size"):
        budget.spend(lambda _: torch.ones(2) + torch.ones(3))
    assert budget.tokens == 8


def test_memory_grows_with_neither_group_size_nor_length_times_vocabulary(tokenizer, monkeypatch):
    monkeypatch.setitem(CHUNK_VALUES, "cpu", 40_000)
    small, large = (policy_for(make_model(vocab_size=size), tokenizer) for size in (400, 20_000))
    assert most_kept_for_backward(small, answers(160, 10), 100) < 1.1 * most_kept_for_backward(
        small, answers(16, 10), 100
    )
    assert most_kept_for_backward(large, answers(1, 300)) < 1.1 * most_kept_for_backward(small, answers(1, 300))


def test_checkpointing_keeps_a_fraction_of_the_activations(tokenizer):
    policy = policy_for(make_model(num_hidden_layers=8), tokenizer)
    step = make_step(policy)
    before = most_kept_for_backward(policy, step)
    checkpoint_activations(policy.model)
    assert most_kept_for_backward(policy, step) < before / 4


@pytest.mark.parametrize(
    ("device", "has_bfloat16", "chosen"),
    [("cpu", True, "float32"), ("cuda", True, "bfloat16"), ("cuda", False, "float32")],
)
def test_precision_is_chosen_for_the_machine(monkeypatch, device, has_bfloat16, chosen):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bfloat16)
    assert choose_dtype("auto", device) == chosen


def test_check_counts_the_cache_that_its_short_probe_leaves_unfilled(model_folder):
    runtime = TextRuntime(
        TextPipeline(**tiny_settings(model_folder, sampler={"batch_tokens": TOKENS_A_CALL + 7})), TEXT_STAGES
    )
    cache = runtime.learner.policy.model(torch.arange(7)[None], use_cache=True).cache
    assert unfilled_cache(runtime) == sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)


@pytest.mark.parametrize("fast", [True, False], ids=["fast", "plain"])
def test_full_weights_in_bfloat16_stay_in_float32_and_get_nearly_its_gradient(runtime_with, fast):
    mixed, exact = (
        runtime_with(lora={"enabled": False}, model={"dtype": dtype, "fast_path": fast}).learner.policy
        for dtype in ("bfloat16", "float32")
    )
    assert mixed.fast == fast
    assert all(map(torch.equal, mixed.parameters.values(), exact.parameters.values()))
    products = set()
    for layer in (mixed.model.lm_head, mixed.model.model.layers[0].mlp.down_proj):
        layer.register_forward_hook(lambda _, __, output: products.add(output.dtype))
    step = [Episode(*row.exchange) for row in make_step(exact)]
    found, expected = (gradient(each, step, {"name": "sft"}, fast=fast)[0] for each in (mixed, exact))
    assert (products, found.dtype) == ({torch.bfloat16}, torch.float32)
    assert 1e-4 < relative_gap(found, expected) < 0.1


def test_a_loaded_model_holds_no_map_of_its_file(model_folder, tmp_path):
    folder = shutil.copytree(model_folder, tmp_path / "model")
    model, _ = load_base(str(folder), None, "float32", "cpu")
    assert str(folder) not in Path("/proc/self/maps").read_text()
    assert model.dtype == torch.float32
