"""The local sampler keeps its cache from turn to turn, and gives what it would have without."""

import itertools
import shutil

import pytest
import torch
from emulated_gpu import emulated_gpu
from tiny import EOS, WIDE, fix_next_token_probabilities, make_model, policy_for
from turns import EXAMPLES, PROMPTS, assert_same_episodes, play

from verigrad.model import sampler as sampler_module
from verigrad.model.budgets import batch_tokens
from verigrad.model.fast.compiled import CompiledModel
from verigrad.model.placement import Placement
from verigrad.model.sampler import Limits, LocalSampler, Request
from verigrad.text.settings import TextPipeline


@pytest.fixture(scope="module")
def policy(tokenizer):
    return policy_for(make_model(), tokenizer)


@pytest.fixture(scope="module")
def afresh(policy):
    return play(LocalSampler(policy, 10_000), holding=False)


@pytest.fixture
def computed(policy):
    """The tokens of each pass."""
    passes, embeddings = [], policy.model.get_input_embeddings()
    with embeddings.register_forward_hook(lambda _, given, __: passes.append(given[0].numel())):
        yield passes


def slots_of(sampler):
    return sampler._hold.decoder._slots


def text_after(sampler, prompt, **request):
    ((completion,),) = sampler.sample([Request(prompt, 1, 0, **request)], Limits(2, 2))
    return (*prompt, *completion.ids)


@pytest.mark.parametrize("temperature", [0, 0.3, 1])
def test_each_beginning_of_any_episode_is_computed_once(policy, computed, temperature):
    episodes = play(LocalSampler(policy, 10_000), temperature=temperature)
    assert sum(computed) == len({each.text[:end] for each in episodes for end in range(1, len(each.text))})


@pytest.mark.parametrize("budget", [10_000, 200, 90, 1])
def test_kept_rows_give_what_reading_them_again_does_within_any_budget(policy, afresh, budget):
    sampler, sizes = LocalSampler(policy, budget), []
    episodes = play(
        sampler, after_turn=lambda _: sizes.append((slots_of(sampler).filled, len(slots_of(sampler)._users)))
    )
    assert_same_episodes(episodes, afresh)
    assert budget == 1 or max(pool for _, pool in sizes) <= budget
    assert sizes[-1][0] == 0


def test_a_hold_gives_the_same_bytes_each_time(policy):
    sampler = LocalSampler(policy, 200)
    assert play(sampler) == play(sampler)


@pytest.mark.parametrize(("kind", "settings"), [("gpt2", {}), ("mistral", {"sliding_window": 9})])
def test_learned_positions_windows_and_the_plain_path_agree(tokenizer, kind, settings):
    fast, plain = (policy_for(make_model(kind, **settings), tokenizer, fast=fast) for fast in (True, False))
    assert fast.fast
    assert_same_episodes(play(LocalSampler(fast, 10_000)), play(LocalSampler(plain, 10_000)))


def test_a_text_is_kept_until_the_last_episode_that_has_it_ends_or_goes_on(policy, computed):
    sampler = LocalSampler(policy, 10_000)
    with sampler.holding():
        ((first, *_),) = sampler.sample([Request(PROMPTS[0], 3, 0, temperature=0)], Limits(2, 2))
        text = (*PROMPTS[0], *first.ids)
        sampler.forget([list(text)])
        for told in (5, 6):
            computed.clear()
            sampler.forget([text_after(sampler, (*text, told), known=len(text))])
            # The last token that was sampled with what it was told, and then one step.
            assert computed == [2, 1]
        assert slots_of(sampler).filled == 0


def test_a_prompt_that_is_kept_whole_computes_only_its_last_token(policy, computed):
    sampler = LocalSampler(policy, 10_000)
    with sampler.holding():
        assert text_after(sampler, EXAMPLES) == text_after(sampler, EXAMPLES)
    assert computed == [len(EXAMPLES), 1, 1, 1]


def test_a_paused_episode_is_given_up_before_those_that_play(policy, computed):
    sampler = LocalSampler(policy, 100)
    with sampler.holding():
        prompts = [(start,) * 30 for start in (5, 6, 7)]
        groups = sampler.sample([Request(prompt, 1, 0) for prompt in prompts], Limits(2, 2))
        first, paused, third = ((*prompt, *each.ids) for prompt, (each,) in zip(prompts, groups, strict=True))
        computed.clear()
        for texts in ([first, third], [paused]):
            sampler.sample([Request((*each, *[9] * 10), 1, 0, known=32) for each in texts], Limits(2, 2))
    assert computed == [2 * 11, 2, 32 + 10, 1]


def test_nothing_is_kept_from_one_hold_for_the_next(tokenizer):
    policy = policy_for(make_model(), tokenizer)
    sampler = LocalSampler(policy, 10_000)
    with pytest.raises(ZeroDivisionError):
        play(sampler, after_turn=lambda turn: 1 / turn)
    policy.load_weights({name: 3 * value for name, value in policy.weights().items()})
    assert play(sampler) == play(LocalSampler(policy, 10_000))


def test_running_out_of_memory_in_a_later_turn_gives_the_same_episodes(policy, afresh):
    sampler, passes = LocalSampler(policy, 1000), iter(range(10**6))

    def fail_once(*_):
        if next(passes) == 10:
            raise torch.OutOfMemoryError

    with policy.model.get_decoder().layers[1].register_forward_hook(fail_once):
        assert_same_episodes(play(sampler), afresh)
    assert sampler.capacity == 500


@pytest.mark.skipif(not shutil.which("cc"), reason="It takes a C compiler.")
def test_the_compiled_decoder_goes_on_from_kept_rows_and_packs_once(tokenizer, monkeypatch):
    policy, packed, pack = policy_for(make_model(**WIDE, head_dim=16), tokenizer), [], CompiledModel.pack
    assert policy.compiled
    monkeypatch.setattr(CompiledModel, "pack", lambda steps: packed.append(pack(steps)))
    played = {"size": 2, "prompts": PROMPTS[:1], "limits": Limits(20, 20)}
    episodes = play(LocalSampler(policy, 10_000), **played)
    assert len(packed) == 1
    policy.compiled = False
    assert_same_episodes(episodes, play(LocalSampler(policy, 10_000), holding=False, **played))


def test_on_a_gpu_the_episodes_are_the_same_and_the_host_waits_once_a_token(tokenizer, policy):
    played = {"turns": 3, "prompts": PROMPTS[:2], "limits": Limits(2, 2)}
    expected = play(LocalSampler(policy, 10_000), holding=False, **played)
    with emulated_gpu() as usage:
        on_gpu = policy_for(make_model().to("cuda"), tokenizer, trained=False)
        on_gpu.load_weights(policy.weights())
        usage.reset()
        assert_same_episodes(play(LocalSampler(on_gpu, 10_000), **played), expected)
        assert usage.synchronisations == 4 * 2


def test_an_answer_keeps_to_its_room_even_under_min_new_tokens(tokenizer):
    policy = policy_for(fix_next_token_probabilities(make_model(), {EOS: 0.999, 10: 0.001}), tokenizer)
    groups = LocalSampler(policy, 1000).sample([Request((1,), 1, 0, room=room) for room in (1, 3, 4, 99)], Limits(9, 3))
    assert [(each.ids, each.stop_reason) for (each,) in groups] == [
        ([10], "length"),
        ([10] * 3, "length"),
        *[([10, 10, 10, EOS], "end_token")] * 2,
    ]


def test_a_group_stays_in_its_place_until_that_is_gone():
    placement = Placement()
    assert placement.place([7, 8, 9], [1, 5, 3], "ab") == ["b", "a", "b"]
    assert placement.place([7, 7, 9, 8, 4, 4, None], [2, 2, 2, 1, 3, 3, 1], "ab") == [*"bbbaaa", "b"]
    assert placement.place([7, 7, 9, 8], [1, 1, 1, 1], "ac") == ["c", "c", "a", "a"]
    assert placement.place([7], [1], "abc") == ["c"]


@pytest.mark.parametrize(
    ("episodes", "tokens"),
    [({}, 8192), ({"tools": ["python"]}, 2**15), ({"tools": ["python"], "max_tokens": 4096}, 2**16)],
)
def test_the_cpus_budget_allows_for_episodes(policy, episodes, tokens):
    config = TextPipeline(model={"name": "tiny"}, sampler={"max_new_tokens": 32}, episodes=episodes)
    assert batch_tokens(policy, config) == tokens


def test_prompts_that_wait_their_turn_do_not_read_their_shared_beginning_again(policy, computed, monkeypatch):
    requests = [Request((*range(5, 45), 45 + number), count=3, seed=number) for number in range(6)]
    at_once = LocalSampler(policy, 10_000).sample(requests, Limits(1))
    assert computed == [46]
    monkeypatch.setitem(sampler_module._MOST_ROWS, "cpu", 6)
    in_turns = LocalSampler(policy, 10_000).sample(requests, Limits(1))
    assert computed[1:] == [42, 2, 2]
    for found, expected in zip(itertools.chain(*in_turns), itertools.chain(*at_once), strict=True):
        assert found.ids == expected.ids
        assert found.logprobs == pytest.approx(expected.logprobs, abs=1e-5)
