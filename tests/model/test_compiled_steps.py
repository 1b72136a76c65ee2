"""Decoding and training in C, against the model's own passes."""

import copy
import platform
import random
import shutil

import pytest
import torch
from gradients import GRPO, gradient, make_step
from tiny import (
    BY_LENGTH,
    VOCABULARY,
    WIDE,
    Killed,
    counting_rollouts,
    files_of,
    make_job,
    make_model,
    policy_for,
    relative_gap,
    take_gradient,
    with_uneven_norms_and_biases,
)

from verigrad.algorithms.embedding_attack import ShiftedPrompts
from verigrad.config.text_settings import Lora
from verigrad.model import build
from verigrad.model.build import make_policy
from verigrad.model.fast import compiled, compiled_steps
from verigrad.model.sampler import Limits, LocalSampler, Request
from verigrad.types import Exchange
from verigrad.util.errors import DivergedError

pytestmark = pytest.mark.skipif(
    platform.system() != "Linux" or not shutil.which("cc"), reason="It takes a C compiler with OpenMP."
)

# No size but a head's is a multiple of a block, and the heads together are not as wide as the model.
UNEVEN = WIDE | {"hidden_size": 260, "intermediate_size": 283, "head_dim": 48, "vocab_size": VOCABULARY + 1}


def wide_model(kind="llama", **settings):
    return with_uneven_norms_and_biases(make_model(kind, **UNEVEN | settings))


def rows_of(count):
    """Prompts from one token to several vectors of them, which share their beginnings."""
    rng = random.Random(count)
    text = rng.choices(range(3, VOCABULARY), k=40)
    return [text[: rng.choice([1, 15, 16, 40])] + text[: row % 3] for row in range(count)]


@torch.no_grad()
def decode(policy, prompts, steps=3):
    """Each row's text and its next logits after every step. Some rows stay equal, and some finish early."""
    decoder, texts, found = policy.decoder(64), [list(prompt) for prompt in prompts], []
    logits, index_of_row = decoder.add(dict(enumerate(prompts)))
    found += [(list(prompts[row]), logits[index]) for row, index in index_of_row.items()]
    running = index_of_row.keys()
    for step in range(steps):
        tokens = {row: 3 + row % 97 + step for row in range(len(texts)) if row % 5 != 4 or step == 0}
        decoder.drop(running - tokens.keys())
        logits, index_of_row = decoder.advance(tokens)
        running = tokens.keys()
        for row, token in tokens.items():
            texts[row].append(token)
            found.append((texts[row].copy(), logits[index_of_row[row]]))
    return found


@torch.no_grad()
def largest_gap(policy, plain, prompts):
    assert policy.compiled
    found = decode(policy, prompts)
    return max(relative_gap(logits, plain.model(torch.tensor([text])).logits[0, -1]) for text, logits in found)


def on_all_layers(tokenizer, model, rank, **options):
    """A policy on the fast path and one on the plain, with the same adapter, which is not zero."""
    lora = Lora(rank=rank, targets=[f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")])
    both = [make_policy(copy.deepcopy(model), tokenizer, lora, seed=0, fast=fast, **options) for fast in (True, False)]
    torch.manual_seed(0)
    weights = {name: values + 0.01 * torch.randn_like(values) for name, values in both[0].weights().items()}
    for policy in both:
        policy.load_weights(weights)
    return both


def gradient_gap(policy, plain, algorithm=GRPO, **options):
    assert policy.compiled
    step = make_step(plain)
    found, _ = gradient(policy, step, algorithm, **options)
    expected, _ = gradient(plain, step, algorithm, fast=False)
    return relative_gap(found, expected)


@pytest.fixture
def backward_passes(monkeypatch):
    made, backward = [], compiled.CompiledModel.backward
    monkeypatch.setattr(compiled.CompiledModel, "backward", lambda *given: made.append(1) or backward(*given))
    return made


@pytest.fixture
def rebuilt():
    compiled.library.cache_clear()
    yield
    compiled.library.cache_clear()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"mlp_bias": True, "attention_bias": True, "num_key_value_heads": 4}),
        ("llama", {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "yarn", "factor": 4.0}}),
        ("mistral", {"sliding_window": None, "num_key_value_heads": 1}),
        ("qwen2", {}),
        ("qwen3", {}),
    ],
)
def test_each_architecture_gives_its_own_logits(tokenizer, kind, settings):
    policy, plain = (policy_for(wide_model(kind, **settings), tokenizer, fast=fast) for fast in (True, False))
    assert largest_gap(policy, plain, rows_of(5)) < 1e-5
    assert gradient_gap(policy, plain) < 1e-5


@pytest.mark.parametrize("flags", [(), ("-mno-avx512f",), ("-mno-avx",)], ids=["native", "8 lanes", "4 lanes"])
def test_any_number_of_rows_at_any_width_of_vector(tokenizer, monkeypatch, rebuilt, flags):
    if flags and platform.machine() != "x86_64":
        pytest.skip("These flags are x86's.")
    monkeypatch.setattr(compiled, "_FLAGS", compiled._FLAGS + flags)
    policy, plain = (policy_for(wide_model(), tokenizer, fast=fast) for fast in (True, False))
    for count in (1, 21, 110):
        assert largest_gap(policy, plain, rows_of(count)) < 1e-5
    # With 4 lanes, the heads that share their keys take two turns.
    for heads in ({}, {"num_attention_heads": 5, "num_key_value_heads": 1}):
        assert gradient_gap(*on_all_layers(tokenizer, wide_model("qwen3", **heads), rank=3)) < 1e-5


@pytest.mark.parametrize("settings", [{}, {"head_dim": 64, "num_key_value_heads": 4}])
def test_long_prompts_that_part_at_any_place(tokenizer, settings):
    policy, plain = (policy_for(wide_model(**settings), tokenizer, fast=fast) for fast in (True, False))
    rng, prompts = random.Random(0), [[]]
    for _ in range(30):
        earlier = rng.choice(prompts)
        stem = earlier[: rng.choice([len(earlier), rng.randint(0, len(earlier))])][:150]
        prompts.append(stem + rng.choices(range(3, VOCABULARY), k=rng.choice([1, 1, 2, 9, 70])))
    assert largest_gap(policy, plain, sorted(prompts[1:])) < 1e-5


def test_scores_and_gates_far_past_the_limits_of_the_exponential(tokenizer):
    policy, plain = (policy_for(wide_model(), tokenizer, fast=fast) for fast in (True, False))
    for each in (policy, plain):
        layer = each.model.get_decoder().layers[0]
        layer.mlp.gate_proj.weight.data *= 100
        layer.self_attn.q_proj.weight.data *= 60
    assert largest_gap(policy, plain, rows_of(5)) < 1e-4


@pytest.mark.parametrize("adapter", [True, False], ids=["an adapter on every layer", "no adapter"])
def test_stand_in_weights_are_used_and_then_left(tokenizer, adapter):
    targets = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    policy, plain = (
        make_policy(
            wide_model(), tokenizer, Lora(enabled=adapter, rank=300, alpha=90, targets=targets), seed=0, fast=fast
        )
        for fast in (True, False)
    )
    others = {name: values + 0.02 * torch.randn_like(values) for name, values in policy.weights().items()}
    with policy.using(others):
        assert largest_gap(policy, plain, rows_of(3)) > 0.01
        with plain.using(others):
            assert largest_gap(policy, plain, rows_of(3)) < 1e-5
    assert largest_gap(policy, plain, rows_of(3)) < 1e-5


@pytest.mark.parametrize(("rank", "budget", "passes"), [(1, 10_000, 1), (9, 6, 9), (300, 130, 2)])
def test_the_gradient_however_the_step_is_cut(tokenizer, backward_passes, rank, budget, passes):
    # The smallest budget has each prompt run once, for several micro-batches.
    assert gradient_gap(*on_all_layers(tokenizer, wide_model(), rank), budget=budget) < 1e-5
    assert len(backward_passes) >= passes


def test_passes_that_are_alive_together_do_not_share_recycled_memory(tokenizer):
    found = []
    for policy in on_all_layers(tokenizer, wide_model(), 4):
        policy.score([Exchange(range(5, 90), [9, 10])], 1.0).logprobs.sum().backward()
        for memory in compiled._spare:
            memory.fill_(torch.nan)
        first, second = (policy.score([Exchange(range(start, 30), [9, 10])], 1.0).logprobs for start in (5, 6))
        first.sum().backward(retain_graph=True)
        (first * second).sum().backward()
        found.append(take_gradient(policy))
    assert relative_gap(*found) < 1e-5


def test_the_gradient_of_an_entropy_bonus(tokenizer):
    assert gradient_gap(*on_all_layers(tokenizer, wide_model(), 4), GRPO | {"entropy_coef": 0.1}) < 1e-5


def test_the_number_of_threads_changes_no_bit_of_the_layers_gradient(tokenizer, monkeypatch):
    policy, _ = on_all_layers(tokenizer, wide_model(), 4)
    step, found = make_step(policy), []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        found.append(gradient(policy, step, GRPO)[0])
    assert torch.equal(*found)


def test_checkpointed_activations_and_trained_base_weights_leave_the_gradient_to_torch(tokenizer, backward_passes):
    assert gradient_gap(*on_all_layers(tokenizer, wide_model(), 4, checkpointing=True)) < 1e-5
    whole = (make_policy(wide_model(), tokenizer, Lora(enabled=False), seed=0, fast=fast) for fast in (True, False))
    assert gradient_gap(*whole) < 1e-5
    assert not backward_passes


def test_the_gradient_in_a_prompts_shift(tokenizer):
    found = []
    for policy in on_all_layers(tokenizer, wide_model(), 4):
        shiftable, shift = ShiftedPrompts(policy, {(5, 6, 7, 8): 1}), torch.arange(3 * 260.0).sin().view(3, 260) / 10
        with shiftable.shifted_by(shift.requires_grad_()):
            scores = policy.score([Exchange(shiftable.ids[5, 6, 7, 8], [9, 10])], 1.0)
        found.append(torch.autograd.grad(scores.logprobs.sum(), shift)[0])
    assert relative_gap(*found) < 1e-5


def test_a_shifted_prompt_is_answered_as_on_the_plain_path(tokenizer):
    prompt, found = (5, 6, 7, 8), []
    for fast in (True, False):
        policy = policy_for(wide_model(), tokenizer, fast=fast)
        shiftable = ShiftedPrompts(policy, {prompt: 1})
        with shiftable.shifted_by(torch.arange(3 * 260).sin().view(3, 260)):
            found.append(torch.stack([logits for _, logits in decode(policy, [shiftable.ids[prompt]])]))
    assert relative_gap(*found) < 1e-5


def test_weights_that_are_not_numbers_are_noticed(tokenizer):
    policy = policy_for(wide_model(), tokenizer)
    assert policy.compiled
    # Only answers have these tokens, so the prompt's logits are still finite.
    policy.model.get_input_embeddings().weight.data[:-1] = torch.nan
    with pytest.raises(DivergedError):
        LocalSampler(policy, 1000).sample([Request((VOCABULARY,), count=4, seed=0)], Limits(2, min_new_tokens=2))


@pytest.mark.parametrize(
    "make",
    [
        lambda: wide_model().bfloat16(),
        lambda: wide_model(head_dim=24),
        lambda: wide_model(hidden_act="gelu"),
        lambda: wide_model("mistral", sliding_window=30),
        lambda: wide_model("gemma"),
    ],
    ids=["bfloat16", "narrow heads", "another activation", "a window", "another architecture"],
)
def test_other_models_stay_with_torch_and_say_nothing(tokenizer, caplog, make):
    policy = policy_for(make(), tokenizer)
    assert policy.fast
    assert not policy.compiled
    assert "slower" not in caplog.text


def test_a_model_that_computes_something_else_fails_the_probe(tokenizer, caplog):
    model = wide_model()
    model.model.layers[1].mlp.register_forward_hook(lambda module, inputs, output: output / 2)
    assert not policy_for(model, tokenizer).compiled
    assert "compiled steps change this model's log-probabilities" in caplog.text


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_reward_function_may_change_torchs_default_type(tokenizer, dtype):
    policy, plain = (policy_for(wide_model(), tokenizer, fast=fast) for fast in (True, False))
    torch.set_default_dtype(dtype)
    try:
        assert largest_gap(policy, plain, rows_of(5)) < 1e-5
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("cause", ["no C compiler", "-fno-such-option", "timed out"])
def test_without_a_compiler_torch_decodes(tokenizer, monkeypatch, tmp_path, caplog, rebuilt, cause):
    if cause == "no C compiler":
        monkeypatch.setenv("PATH", str(tmp_path))
    elif cause == "timed out":
        monkeypatch.setattr(compiled, "_SECONDS_TO_COMPILE", 0)
    else:
        monkeypatch.setattr(compiled, "_FLAGS", (cause,))
    policy = policy_for(wide_model(), tokenizer)
    assert cause in caplog.text
    _, (text, logits) = decode(policy, [[5, 6]], steps=1)
    assert relative_gap(logits, policy.model(torch.tensor([text])).logits[0, -1]) < 1e-5


@pytest.fixture
def model(tokenizer, tmp_path):
    make_model(**WIDE, head_dim=16).save_pretrained(folder := tmp_path / "model")
    tokenizer.save_pretrained(folder)
    return folder


def test_a_resume_with_other_rounding_says_so(model, tmp_path, monkeypatch, caplog, rebuilt):
    with pytest.raises(Killed):
        make_job(model, tmp_path / "run", counting_rollouts([], kill_after=1), **BY_LENGTH).run()
    version, threads = compiled.compiler_version(), torch.get_num_threads()
    compiled.library.cache_clear()
    monkeypatch.setattr(compiled, "_FLAGS", ("-fno-such-option",))
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads + 1)
    make_job(model, tmp_path / "run", **BY_LENGTH).run()
    assert f"compiler was {version}, is None; threads was {threads}, is {threads + 1}" in caplog.text


def test_a_run_resumes_to_the_same_bytes(model, tmp_path, monkeypatch, caplog):
    steps, run = [], compiled_steps.CompiledSteps.run
    monkeypatch.setattr(compiled_steps.CompiledSteps, "run", lambda *given: steps.append(1) or run(*given))
    make_job(model, tmp_path / "whole", **BY_LENGTH).run()
    with pytest.raises(Killed):
        make_job(model, tmp_path / "broken", counting_rollouts([], kill_after=1), **BY_LENGTH).run()
    make_job(model, tmp_path / "broken", **BY_LENGTH).run()
    assert len(steps) > 20
    assert "rounding" not in caplog.text
    assert files_of(tmp_path / "broken") == files_of(tmp_path / "whole")


@pytest.mark.parametrize("flags", [(), ("-mno-avx512f",), ("-mno-avx",)], ids=["native", "8 lanes", "4 lanes"])
def test_packed_weights_change_no_bit_and_are_used_only_if_exact(tokenizer, monkeypatch, rebuilt, flags):
    if flags and platform.machine() != "x86_64":
        pytest.skip("These flags are x86's.")
    monkeypatch.setattr(compiled, "_FLAGS", compiled._FLAGS + flags)
    model = wide_model(intermediate_size=288, mlp_bias=True)
    rounded, unrounded = (policy_for(each, tokenizer) for each in (copy.deepcopy(model).bfloat16().float(), model))
    pack, were_exact = compiled.library().pack, []
    monkeypatch.setattr(compiled.library(), "pack", lambda *given: were_exact.append(pack(*given)) or were_exact[-1])
    for policy, outcomes in ((rounded, {1}), (unrounded, {0})):
        found = []
        for steps_before in (100, 1):
            monkeypatch.setattr(compiled_steps, "_STEPS_BEFORE_PACKING", steps_before)
            were_exact.clear()
            found.append(torch.stack([logits for _, logits in decode(policy, rows_of(8))]))
        assert set(were_exact) == outcomes
        assert torch.equal(*found)


@pytest.mark.parametrize("flags", [(), ("-mno-avx512f",), ("-mno-avx",)], ids=["native", "8 lanes", "4 lanes"])
def test_halved_weights_change_no_bit_of_a_logit_or_a_gradient(tokenizer, monkeypatch, rebuilt, flags):
    if flags and platform.machine() != "x86_64":
        pytest.skip("These flags are x86's.")
    monkeypatch.setattr(compiled, "_FLAGS", compiled._FLAGS + flags)
    model = wide_model(mlp_bias=True).bfloat16().float()
    halved, plain = on_all_layers(tokenizer, model, 4)
    monkeypatch.setattr(build, "halve_frozen_weights", lambda model: None)
    whole, _ = on_all_layers(tokenizer, model, 4)
    step = make_step(plain)
    assert bytes_in_layers(halved) < 0.55 * bytes_in_layers(whole)
    assert torch.equal(*(gradient(each, step, GRPO)[0] for each in (halved, whole)))
    for count in (1, 21, 110):
        found = (torch.stack([logits for _, logits in decode(each, rows_of(count))]) for each in (halved, whole))
        assert torch.equal(*found)
    # Whitening and the probes still go through torch.
    assert relative_gap(gradient(halved, step, GRPO, fast=False)[0], gradient(plain, step, GRPO, fast=False)[0]) < 1e-5
    with torch.no_grad():
        assert relative_gap(*(each.model(torch.tensor([[5, 6, 7]])).logits for each in (halved, plain))) < 1e-5


def bytes_in_layers(policy):
    return sum(each.nbytes for each in policy.model.get_decoder().layers.parameters())


def test_only_frozen_weights_that_bfloat16_holds_are_halved(tokenizer):
    def halved(lora, **options):
        model = wide_model().bfloat16().float()
        weight = model.model.layers[0].mlp.up_proj.weight.data
        weight[-1, -1] = weight[-1, -1].nextafter(torch.tensor(9.0))
        policy = make_policy(model, tokenizer, lora, seed=0, fast=True, **options)
        assert policy.dtype == torch.float32
        mlp = model.model.layers[0].mlp
        return [each.weight.dtype == torch.bfloat16 for each in (mlp.gate_proj, mlp.up_proj)]

    assert halved(Lora()) == [True, False]
    assert halved(Lora(enabled=False)) == halved(Lora(), checkpointing=True) == [False, False]
