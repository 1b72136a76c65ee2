"""One optimiser step's gradient: the same by either path, however it is cut, and the same as TRL's."""

from dataclasses import replace

import pytest
import torch
from gradients import DAPO, GRPO, SAMPLER, gradient, make_step
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import REAL_MODEL, make_model, policy_for, relative_gap, take_gradient
from torch.nn.utils.rnn import pad_sequence

from verigrad.algorithms.losses import Aggregation
from verigrad.model.build import load_base
from verigrad.model.logprobs import completion_mask
from verigrad.model.micro_batches import micro_batches
from verigrad.types import Episode, Exchange

CONSTANT = DAPO | {"aggregation": "constant_length"}
EVERYTHING = GRPO | {"entropy_coef": 0.05, "dual_clip": 1.3}
AS_DAPO = {"loss_type": "dapo", "epsilon_high": 0.28}
OBJECTIVES = pytest.mark.parametrize(
    "objective", [GRPO, DAPO, CONSTANT, EVERYTHING], ids=["grpo", "dapo", "constant", "everything"]
)


def trl_gradient(policy, step, folder, **settings):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    config = GRPOConfig(
        output_dir=folder,
        use_cpu=True,
        bf16=False,
        report_to="none",
        activation_checkpointing=False,
        per_device_train_batch_size=len(step),
        num_generations=4,
        temperature=SAMPLER["temperature"],
        max_completion_length=SAMPLER["max_new_tokens"],
        use_bias_correction_kl=False,
        **{"beta": 0} | settings,
    )
    dataset = Dataset.from_dict({"prompt": ["unused"]})
    trainer = GRPOTrainer(policy.model, lambda **_: [], config, dataset, processing_class=policy.tokenizer)
    trainer.current_gradient_accumulation_steps = 1

    def padded(rows, side="right"):
        return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_side=side)

    prompts, completions, _ = zip(*(row.exchange for row in step), strict=True)
    inputs = {
        "prompt_ids": padded(prompts, "left"),
        "prompt_mask": padded([[1] * len(ids) for ids in prompts], "left"),
        "completion_ids": padded(completions),
        "completion_mask": padded([[1] * len(ids) for ids in completions]),
        "advantages": torch.tensor([row.advantage for row in step]),
        "old_per_token_logps": padded([row.sampler_logprobs for row in step]),
        "num_items_in_batch": torch.tensor(sum(map(len, completions))),
    }
    with torch.no_grad(), policy.model.disable_adapter():
        inputs["ref_per_token_logps"] = trainer._get_per_token_logps_and_entropies(
            trainer.model,
            torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], dim=1),
            torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], dim=1),
            inputs["completion_ids"].shape[1],
        )[0]
    loss = trainer.compute_loss(trainer.model, inputs)
    loss.backward()
    return take_gradient(policy), loss.item()


@pytest.fixture
def policy(tokenizer):
    return policy_for(make_model(), tokenizer)


@OBJECTIVES
@pytest.mark.parametrize("kind", ["llama", "qwen2", "gpt2"])
def test_the_fast_paths_gradient_equals_the_plain_ones(tokenizer, kind, objective):
    policy = policy_for(make_model(kind), tokenizer)
    assert policy.fast
    step = make_step(policy)
    fast, fast_stats = gradient(policy, step, objective)
    unchanged = policy_for(make_model(kind), tokenizer, fast=False)
    plain, plain_stats = gradient(unchanged, step, objective, fast=False)
    assert relative_gap(fast, plain) < 1e-5
    assert fast_stats["loss"] == pytest.approx(plain_stats["loss"], abs=1e-5)
    assert 0 < fast_stats["clip_fraction"] < 1


@pytest.mark.parametrize(
    ("objective", "in_trl"),
    [
        (GRPO, {"loss_type": "grpo", "beta": 0.1}),
        (DAPO, AS_DAPO),
        (CONSTANT, AS_DAPO | {"loss_type": "dr_grpo"}),
    ],
    ids=["grpo", "dapo", "constant"],
)
def test_the_gradient_equals_trls_on_the_same_batch(policy, objective, in_trl, tmp_path):
    step = make_step(policy)
    ours, stats = gradient(policy, step, objective)
    theirs, loss = trl_gradient(policy, step, tmp_path, **in_trl)
    assert relative_gap(ours, theirs) < 1e-5
    assert stats["loss"] == pytest.approx(loss, abs=1e-5)


def test_on_the_real_model_the_fast_gradient_equals_the_plain_one_and_trls(tmp_path):
    policy = policy_for(*load_base(REAL_MODEL, None, "float32", "cpu"))
    assert policy.fast
    step = make_step(policy, question_lengths=(20, 26, 23))
    fast, _ = gradient(policy, step, DAPO)
    policy = policy_for(*load_base(REAL_MODEL, None, "float32", "cpu"), fast=False)
    # Thirty layers of float32 rounding, summed in another order.
    assert relative_gap(fast, gradient(policy, step, DAPO, fast=False)[0]) < 1e-4
    assert relative_gap(fast, trl_gradient(policy, step, tmp_path, **AS_DAPO)[0]) < 1e-4


@OBJECTIVES
@pytest.mark.parametrize("fast", [True, False], ids=["fast", "plain"])
def test_micro_batches_do_not_change_the_gradient(policy, objective, fast):
    step = make_step(policy)
    step[1] = replace(step[1], in_loss=False)
    whole, whole_stats = gradient(policy, step, objective, fast=fast)
    for budget in (1, 20, 125, 300):
        cut, stats = gradient(policy, step, objective, fast=fast, budget=budget)
        assert relative_gap(cut, whole) < 1e-5
        assert stats == pytest.approx(whole_stats, abs=1e-5)


def test_one_token_with_loss_1_and_nine_with_loss_0_give_a_tenth():
    mask = completion_mask([1, 9])
    losses = torch.tensor([[1.0] * 9, [0.0] * 9])
    aggregate = Aggregation.for_step("token_mean", [1, 9], 9)
    assert aggregate(losses[:1], mask[:1]) + aggregate(losses[1:], mask[1:]) == pytest.approx(0.1)


def on_policy(policy, completion, advantage, in_loss=True):
    exchange = Exchange([1, 5], completion)
    logprobs = policy.score([exchange], 0.7).logprobs[0].tolist()
    return Episode(*exchange, sampler_logprobs=logprobs, advantage=advantage, in_loss=in_loss)


def test_a_masked_answer_is_not_in_the_denominator(policy):
    finished, cut_off = on_policy(policy, [7] * 10, 1.0), on_policy(policy, [8] * 90, -1.0, in_loss=False)
    both, stats = gradient(policy, [finished, cut_off], DAPO)
    assert stats["loss"] == pytest.approx(-10 / 10, abs=1e-5)
    assert torch.equal(both, gradient(policy, [finished], DAPO)[0])


@OBJECTIVES
def test_a_step_that_is_all_masked_gives_no_gradient(policy, objective):
    assert gradient(policy, [on_policy(policy, [8] * 5, 1.0, in_loss=False)], objective) is None
    assert all(parameter.grad is None for parameter in policy.parameters.values())
    empty = torch.zeros(2, 3, dtype=torch.bool)
    assert (
        Aggregation.for_step(objective.get("aggregation", "sequence_mean"), [0, 0], 8)(
            torch.full((2, 3), torch.nan), empty
        )
        == 0
    )


def test_an_answer_without_advantage_is_skipped_but_still_in_the_denominator(policy):
    _, stats = gradient(policy, [on_policy(policy, [7] * 2, 1.0), on_policy(policy, [8] * 6, 0.0)], DAPO)
    assert stats["loss"] == pytest.approx(-2 / 8, abs=1e-5)


def test_the_entropy_bonus_is_the_whole_vocabularys_entropy(policy):
    _, stats = gradient(policy, [on_policy(policy, [7, 8], 0.0)], DAPO | {"entropy_coef": 0.5})
    logits = policy.model(torch.tensor([[1, 5, 7]])).logits[0, 1:] / 0.7
    assert stats["loss"] == pytest.approx(-0.5 * torch.distributions.Categorical(logits=logits).entropy().mean().item())


token_lists = st.lists(st.integers(3, 5), min_size=1, max_size=6)


@st.composite
def exchanges(draw):
    """An episode begins with a token of the model's own."""
    prompt, completion = draw(token_lists), draw(token_lists)
    flags = st.tuples(st.just(True), *[st.booleans()] * (len(completion) - 1))
    return Exchange(prompt, completion, draw(st.none() | flags))


exchange_lists = st.lists(exchanges(), min_size=1, max_size=8)


@pytest.fixture(scope="module")
def shared_policy(tokenizer):
    return policy_for(make_model(), tokenizer)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(rows=exchange_lists)
def test_any_tree_of_sequences_scores_as_each_would_alone(shared_policy, rows):
    with torch.no_grad():
        together = shared_policy.score(rows, 1.0).logprobs
        for scores, (prompt, completion, sampled) in zip(together, rows, strict=True):
            alone = shared_policy.model(torch.tensor([prompt + completion])).logits[0].log_softmax(-1)
            expected = [alone[len(prompt) - 1 + index, token].item() for index, token in enumerate(completion)]
            own = [value for index, value in enumerate(expected) if not sampled or sampled[index]]
            assert scores[: len(own)].tolist() == pytest.approx(own, abs=1e-4)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(rows=exchange_lists, budget=st.integers(1, 30))
def test_micro_batches_hold_each_row_once_and_keep_to_the_budget(rows, budget):
    pieces = micro_batches(rows, budget, shared_prefixes=True)
    assert sorted(row for piece in pieces for row in piece) == list(range(len(rows)))
    for piece in pieces:
        sequences = [(*rows[row].prompt_ids, *rows[row].completion_ids[:-1]) for row in piece]
        computed = {sequence[: end + 1] for sequence in sequences for end in range(len(sequence))}
        longest_prompt = max(len(rows[row].prompt_ids) for row in piece)
        assert len(piece) == 1 or len(computed) <= max(budget, longest_prompt + budget // 2)


def test_a_prompt_longer_than_the_budget_is_not_computed_again_for_every_answer():
    rows = [Exchange(range(2000), [token] * 49) for token in range(16)]
    assert list(map(len, micro_batches(rows, 1024, shared_prefixes=True))) == [10, 6]
    assert list(map(len, micro_batches(rows, 1, shared_prefixes=True))) == [1] * 16


@pytest.mark.parametrize(("shared", "sizes"), [(0, [2, 2, 2]), (2, [2, 2, 2]), (30, [6])])
def test_a_piece_grows_past_enough_only_to_share_work(shared, sizes):
    prompts = [[1] * shared + [own] * (60 - shared) for own in (2, 3, 4)]
    rows = [Exchange(prompt, [token] * 6) for prompt in prompts for token in (7, 8)]
    assert list(map(len, micro_batches(rows, 1024, shared_prefixes=True, enough=100))) == sizes
    assert list(map(len, micro_batches(rows, 1024, shared_prefixes=True))) == [6]


def test_a_long_prompt_is_computed_once_however_long_it_is(policy):
    shapes = []
    policy.model.get_input_embeddings().register_forward_hook(lambda _, given, __: shapes.append(given[0].shape))
    with torch.no_grad():
        policy.score([Exchange([5] * 2100, [token] * 3) for token in (7, 8)], 1.0)
    assert shapes == [(1, 2104)]
    rows = [Exchange(range(6000), [token] * 20) for token in range(4)]
    assert list(map(len, micro_batches(rows, 1024, shared_prefixes=True))) == [4]


def test_training_runs_a_prompt_once_and_takes_logits_only_where_needed(policy):
    prompt, completions = list(range(10, 60)), [[7, 8, 9], [7, 8, 9], [7, 6, 5], [4]]
    step = [Episode(prompt, ids, sampler_logprobs=[-6.0] * len(ids), advantage=1.0) for ids in completions]
    seen = []
    for layer in (policy.model.get_input_embeddings(), policy.model.get_output_embeddings()):
        layer.register_forward_hook(lambda module, inputs, output: seen.append(output.shape[:-1].numel()))
    # With an entropy bonus, the logits come from the layer itself.
    gradient(policy, step, DAPO | {"entropy_coef": 0.1})
    assert [count for count in seen if count] == [50 + 3, 1 + 3]
