import copy
import logging
import math
from collections import Counter
from dataclasses import replace

import pytest
import torch
from random_models import endless_tokenizer
from samples import PROMPTS, REQUESTS, assert_trainer_agrees, ids_of, sample
from tiny import EOS, fix_next_token_probabilities, make_model, policy_for
from transformers import Cache

from verigrad.config.text_settings import Lora
from verigrad.model.sampler import Limits, Request
from verigrad.util.errors import DivergedError


def fixed_policy(tokenizer, probabilities, **generation):
    model = fix_next_token_probabilities(make_model(), probabilities)
    model.generation_config.update(**generation)
    return policy_for(model, tokenizer)


@pytest.fixture
def policy(tokenizer):
    return policy_for(make_model(), tokenizer)


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gpt2"])
def test_the_fast_path_samples_what_the_plain_one_does(tokenizer, kind):
    policy = policy_for(make_model(kind), tokenizer)
    assert policy.fast
    fast = ids_of(sample(policy))
    policy.fast = False
    assert fast == ids_of(sample(policy))
    assert len({len(ids) for group in fast for ids in group}) > 2


def test_samples_do_not_depend_on_the_batch(policy):
    together = ids_of(sample(policy))
    assert ids_of(sample(policy, batch_tokens=1)) == together
    assert ids_of(sample(policy, REQUESTS[::-1])) == together[::-1]


def test_neighbouring_seeds_do_not_repeat_each_other(policy):
    first, second = ids_of(sample(policy, [Request((1, 9), 8, seed) for seed in (0, 1)], Limits(8)))
    assert not set(map(tuple, first)) & set(map(tuple, second))


def test_greedy_decoding_equals_generate(policy):
    groups = sample(policy, [Request(prompt, 1, 0, temperature=0) for prompt in PROMPTS], Limits(8))
    for prompt, (completion,) in zip(PROMPTS, groups, strict=True):
        ids = torch.tensor([prompt])
        output = policy.model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=8)
        assert completion.ids == output[0, len(prompt) :].tolist()


def test_a_prompt_is_run_once_for_its_whole_group(policy):
    seen = []
    for layer in (policy.model.get_input_embeddings(), policy.model.get_output_embeddings()):
        layer.register_forward_hook(lambda module, inputs, output: seen.append(output.shape[:2].numel()))
    sample(policy, [Request(tuple(range(10, 60)), 16, 0)], Limits(1))
    assert seen == [50, 1]


def test_a_sampled_token_may_be_the_next_token_of_another_prompt(tokenizer):
    policy = fixed_policy(tokenizer, {7: 1.0})
    assert ids_of(sample(policy, [Request((1, 9), 1, 0), Request((1, 9, 7, 7), 1, 0)], Limits(3))) == [[[7, 7, 7]]] * 2


@pytest.mark.parametrize("temperature", [0.5, 1.0, 2.0])
def test_tokens_are_drawn_at_their_tempered_probabilities(tokenizer, temperature):
    probabilities = {10: 0.6, 11: 0.3, 399: 0.1}
    (group,) = sample(fixed_policy(tokenizer, probabilities), [Request((1,), 4000, 0, temperature)], Limits(1))
    counts = Counter(completion.ids[0] for completion in group)
    total = sum(value ** (1 / temperature) for value in probabilities.values())
    expected = {token: value ** (1 / temperature) / total for token, value in probabilities.items()}
    assert {token: count / 4000 for token, count in counts.items()} == pytest.approx(expected, abs=0.025)


def test_an_end_token_that_only_the_generation_config_names_finishes(tokenizer):
    policy = fixed_policy(tokenizer, {106: 1.0}, eos_token_id=[EOS, 106])
    for limit in (1, 5):
        ((completion,),) = sample(policy, [Request((1,), 1, 0)], Limits(limit))
        assert (completion.ids, completion.stop_reason) == ([106], "end_token")


def test_a_completion_without_an_end_is_cut_off(tokenizer):
    ((completion,),) = sample(fixed_policy(tokenizer, {106: 1.0}), [Request((1,), 1, 0)], Limits(3))
    assert (completion.ids, completion.stop_reason) == ([106] * 3, "length")


def test_a_stop_text_may_span_tokens(tokenizer):
    (z,) = tokenizer.encode("z", add_special_tokens=False)
    ((completion,),) = sample(fixed_policy(tokenizer, {z: 1.0}), [Request((1,), 1, 0)], Limits(9, stop=("zzz",)))
    assert (completion.ids, completion.stop_reason) == ([z] * 3, "stop_text")


def test_no_end_token_comes_before_min_new_tokens(tokenizer):
    policy = fixed_policy(tokenizer, {EOS: 0.999, 10: 0.001})
    ((completion,),) = sample(policy, [Request((1,), 1, 0)], Limits(9, min_new_tokens=3))
    assert completion.ids == [10, 10, 10, EOS]


@pytest.mark.parametrize("fast", [True, False], ids=["fast", "plain"])
def test_before_any_update_the_ratio_is_one_at_any_temperature(policy, fast):
    policy.fast = fast
    assert_trainer_agrees(policy, REQUESTS, sample(policy))


@pytest.mark.parametrize("truncation", [{"top_k": 2}, {"top_p": 0.85}])
def test_truncation_does_not_leak_into_the_ratio(tokenizer, truncation):
    policy = fixed_policy(tokenizer, {10: 0.6, 11: 0.3, 12: 0.1})
    requests = [replace(Request((1,), 200, 0), **truncation)]
    groups = sample(policy, requests, Limits(1))
    drawn = {completion.ids[0]: completion.logprobs[0] for completion in groups[0]}
    assert drawn == pytest.approx({10: math.log(0.6), 11: math.log(0.3)})
    assert_trainer_agrees(policy, requests, groups)


def test_the_models_own_generation_config_does_not_shape_sampling(tokenizer):
    policy = fixed_policy(tokenizer, {10: 0.6, 11: 0.3, 12: 0.1}, do_sample=True, top_k=1, temperature=0.1)
    (group,) = sample(policy, [Request((1,), 200, 0)], Limits(1))
    assert {completion.ids[0] for completion in group} == {10, 11, 12}


@pytest.mark.parametrize("kind", ["bloom", "mamba"])
def test_a_model_that_cannot_take_the_fast_path_falls_back_and_says_so(tokenizer, caplog, kind):
    from verigrad.model.build import make_policy

    targets = ["in_proj"] if kind == "mamba" else None
    with caplog.at_level(logging.WARNING, "verigrad"):
        model = make_model(kind)
        policy = make_policy(model, tokenizer, Lora(rank=2, alpha=2, targets=targets), seed=0, fast=True)
    assert not policy.fast
    assert "takes the plain path" in caplog.text
    requests = [Request(tuple(range(3, 40)), 3, 0), REQUESTS[0]]
    assert_trainer_agrees(policy, requests, sample(policy, requests))


def test_weights_that_are_not_finite_stop_sampling(policy):
    policy.load_weights({name: value * torch.nan for name, value in policy.weights().items()})
    with pytest.raises(DivergedError, match="learning_rate"):
        sample(policy)


class Watched:
    """Notes the rows and the cached tokens of each of a policy's decoding steps."""

    def __init__(self, policy, monkeypatch):
        self.rows, self.tokens, self.begun = [], [], []
        kind = type(policy.decoder(1))
        advance, add = kind.advance, kind.add

        def advancing(decoder, tokens):
            found = advance(decoder, tokens)
            self.rows.append(len(tokens))
            self.tokens.append(decoder.tokens)
            return found

        monkeypatch.setattr(kind, "advance", advancing)
        monkeypatch.setattr(kind, "add", lambda decoder, texts: self.begun.extend(texts) or add(decoder, texts))


def questions(count):
    return [Request((1, *range(10 + seed, 14 + seed + seed % 5)), 1, seed) for seed in range(count)]


@pytest.mark.parametrize("fast", [True, False], ids=["fast", "plain"])
def test_a_high_limit_on_length_leaves_the_batch_full_of_short_answers(tokenizer, monkeypatch, fast):
    model = fix_next_token_probabilities(make_model(), {EOS: 0.2, 10: 0.8})
    policy = policy_for(model, tokenizer, fast=fast)
    watched = Watched(policy, monkeypatch)
    sample(policy, questions(48), Limits(4096), batch_tokens=8192)
    assert watched.rows[0] > 30
    assert watched.rows[-1] < 4


def test_finished_rows_make_room_for_waiting_ones_before_the_longest_ends(tokenizer, monkeypatch):
    policy = fixed_policy(tokenizer, {EOS: 0.05, 10: 0.5, 11: 0.45})
    watched = Watched(policy, monkeypatch)
    sample(policy, questions(100), Limits(200), batch_tokens=600)
    assert max(watched.tokens) <= 600
    assert sum(watched.tokens) > 5 * 600
    assert any(1 < before < after for before, after in zip(watched.rows, watched.rows[1:], strict=False))


@pytest.mark.parametrize("fast", [True, False], ids=["fast", "plain"])
def test_answers_that_outgrow_the_budget_wait_and_end_as_they_would_have(tokenizer, monkeypatch, fast):
    model = make_model(eos_token_id=None)
    policy = policy_for(model, endless_tokenizer(), fast=fast)
    expected = ids_of(sample(policy, questions(3), Limits(170)))
    watched = Watched(policy, monkeypatch)
    assert ids_of(sample(policy, questions(3), Limits(170), batch_tokens=430)) == expected
    assert len(watched.begun) > 3
    assert max(watched.tokens) <= 430


def test_a_model_that_ignores_its_mask_is_never_padded(tokenizer):
    model = make_model()
    model.model.register_forward_pre_hook(lambda _, __, given: ((), given | {"attention_mask": None}), with_kwargs=True)
    policy = policy_for(model, tokenizer, fast=False)
    assert policy.plain_batching == "equal"
    assert_trainer_agrees(policy, questions(7), sample(policy, questions(7)))


def test_a_model_whose_cache_cannot_lose_rows_goes_without_it(tokenizer, monkeypatch):
    monkeypatch.setattr(Cache, "reorder_cache", lambda *_: None)
    policy = policy_for(make_model(), tokenizer, fast=False)
    assert policy.plain_batching == "uncached"
    assert_trainer_agrees(policy, REQUESTS, sample(policy))


def test_in_bfloat16_a_model_that_reads_a_little_of_its_padding_is_not_padded(tokenizer):
    model = make_model(initializer_range=0.02).bfloat16()
    assert policy_for(copy.deepcopy(model), tokenizer, fast=False).plain_batching == "padded"
    model.model.register_forward_pre_hook(lambda _, __, given: ((), given | {"attention_mask": None}), with_kwargs=True)
    assert policy_for(model, tokenizer, fast=False).plain_batching == "equal"


def test_the_plain_path_reads_a_bounded_number_of_prompt_tokens_at_once(tokenizer):
    policy, passes = policy_for(make_model(), tokenizer, fast=False), []
    policy.model.get_input_embeddings().register_forward_hook(lambda _, given, __: passes.append(given[0].numel()))
    sample(policy, [Request((10 + seed,) * 500, 2, seed) for seed in range(20)], Limits(1), batch_tokens=10**6)
    assert passes == [16 * 500, 4 * 500]


def test_a_window_that_the_model_ignores_is_ignored(tokenizer):
    policy, plain = (policy_for(make_model(sliding_window=20), tokenizer, fast=fast) for fast in (True, False))
    requests = [Request(tuple(range(10, 60)), 2, 0)]
    assert policy.fast
    assert_trainer_agrees(plain, requests, sample(policy, requests))
