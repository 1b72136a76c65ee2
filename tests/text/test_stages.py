import math

import pyarrow as pa
import pytest
import torch
from tiny import fix_next_token_probabilities, has_an_e, one_batch

from verigrad.algorithms.grpo import Grpo
from verigrad.algorithms.optimizer import learning_rate_factor
from verigrad.model.head import kind_of_head
from verigrad.problems.verifiers.verdict import malformed
from verigrad.store.tables import make_table
from verigrad.text.stages import TEXT_STAGES
from verigrad.types import Verdict

STAGES = TEXT_STAGES


def filtered(runtime, groups):
    """Each answer is a reward, or a reward with a length and a stop reason."""
    rows = []
    for group, answers in enumerate(groups):
        for sample, answer in enumerate(answers):
            reward, length, stop_reason = answer if isinstance(answer, tuple) else (answer, 1, "end_token")
            tokens = {"prompt_ids": [1], "completion_ids": [7] * length, "sampler_logprobs": [-6.0] * length}
            rows.append({"group": group, "sample": sample, "reward": reward, "stop_reason": stop_reason, **tokens})
    return STAGES.filter_groups(
        runtime, make_table("tasks", []), make_table("rollouts", rows), make_table("verdicts", rows)
    )


def test_small_rounds_take_turns_at_every_family_and_level(runtime_with):
    runtime = runtime_with(tasks={"levels": [1, 2]}, training={"prompts_per_round": 2})
    tasks = [task for number in range(1, 5) for task in STAGES.generate_tasks(runtime, number, 0).to_pylist()]
    assert len({(task["category"], task["difficulty"]) for task in tasks}) == 8


def test_every_round_and_refill_draws_new_tasks(runtime_with):
    runtime = runtime_with()
    tables = [STAGES.generate_tasks(runtime, number, draw) for number in (1, 2, 3) for draw in (0, 1, 2)]
    assert len(pa.concat_tables(tables)["id"].unique()) == 9 * 4


def test_sampler_trainer_and_evaluation_see_the_same_ids(runtime_with, monkeypatch):
    runtime = runtime_with()
    tasks, asked, real_sample = STAGES.generate_tasks(runtime, 1, 0), [], runtime.sampler.engine.sample

    def spy(requests, limits):
        asked.append({request.prompt_ids for request in requests})
        return real_sample(requests, limits)

    monkeypatch.setattr(runtime.sampler.engine, "sample", spy)
    batch = one_batch(runtime)
    STAGES.evaluate(runtime, 1, tasks, "current", 2)
    assert asked[0] == asked[1] == set(map(tuple, batch["prompt_ids"].to_pylist()))


def test_training_uses_the_sampled_ids_and_not_the_retokenised_text(runtime_with, use_verifier):
    use_verifier(lambda task, completion: Verdict(float(completion == "ab"), completion == "ab", "ok", ""))
    runtime = runtime_with(sampler={"max_new_tokens": 2})
    a, b, ab = runtime.learner.policy.tokenizer.convert_tokens_to_ids(["a", "b", "ab"])
    assert runtime.learner.policy.tokenizer.encode("ab", add_special_tokens=False) == [ab]
    fix_next_token_probabilities(runtime.learner.policy.model, {a: 0.5, b: 0.5})
    runtime.learner.policy.head_kind = kind_of_head(runtime.learner.policy.model)
    batch = one_batch(runtime)
    rewarded = {tuple(row["completion_ids"]) for row in batch.to_pylist() if row["shaped_reward"] == 1}
    assert rewarded == {(a, b)}
    assert STAGES.train(runtime, 1, batch)["logprob_gap"][0].as_py() < 1e-6


def test_the_train_stage_scores_at_the_samplers_temperature(runtime_with, use_verifier):
    use_verifier(has_an_e)
    runtime = runtime_with(sampler={"temperature": 0.6}, training={"minibatches": 1})
    (update,) = STAGES.train(runtime, 1, one_batch(runtime)).to_pylist()
    assert update["logprob_gap"] < 1e-4
    assert (update["updates"], update["clip_fraction"], update["kl"]) == (1, 0, 0)


def test_a_missing_reward_is_left_out_of_baseline_and_loss(runtime_with):
    batch = filtered(runtime_with(), [[-1, -0.5, None], [None, 1, None]]).to_pydict()
    assert batch["advantage"] == pytest.approx([-(0.5**0.5), 0.5**0.5, 0, 0, 0, 0], abs=1e-5)
    assert batch["in_loss"] == [True, True, False, False, True, False]


def test_nan_and_exceptions_are_errors_that_score_as_an_unparsable_answer_does(runtime_with, use_verifier):
    outcomes = iter([lambda: Verdict(math.nan, False, "ok", ""), lambda: 1 / 0, lambda: malformed(""), lambda: None])
    use_verifier(lambda task, completion: next(outcomes)())
    runtime = runtime_with(training={"prompts_per_round": 1})
    tasks = STAGES.generate_tasks(runtime, 1, 0)
    verdicts = STAGES.verify(runtime, tasks, STAGES.roll_out(runtime, tasks)).to_pydict()
    assert verdicts["status"] == ["error", "error", "malformed", "error"]
    assert verdicts["reward"] == [-1] * 4


@pytest.mark.parametrize("divide_by_std", [True, False])
def test_equal_rewards_in_float32_give_exactly_zero(divide_by_std):
    rewards = torch.full((8,), 0.7, dtype=torch.float32)
    assert Grpo(divide_by_std=divide_by_std).advantages(rewards).tolist() == [0.0] * 8


def test_grpo_keeps_every_group(runtime_with):
    assert filtered(runtime_with(), [[1, 1], [1, -1]])["group"].to_pylist() == [0, 0, 1, 1]


def test_dynamic_sampling_keeps_the_earliest_groups_with_signal(runtime_with):
    runtime = runtime_with(algorithm={"name": "dapo"}, training={"prompts_per_round": 2})
    # The first group's rewards differ only once they are shaped for length.
    groups = [[(1, 1, "end_token"), (1, 6, "end_token")], [1, -1], [-1, -1], [1, None], [-1, 1], [1, -1]]
    assert filtered(runtime, groups)["group"].to_pylist() == [1, 1, 4, 4]


@pytest.mark.parametrize(("switch", "expected"), [(True, [1, 0.5, -2]), (False, [1, 1, -1])])
def test_soft_punishment_is_added_before_advantages(runtime_with, switch, expected):
    runtime = runtime_with(algorithm={"overlong_punishment": switch, "overlong_cache": 2, "divide_by_std": False})
    batch = filtered(runtime, [[(1, 4, "end_token"), (1, 5, "end_token"), (-1, 6, "length")]]).to_pydict()
    assert batch["shaped_reward"] == expected
    assert batch["advantage"] == pytest.approx([reward - sum(expected) / 3 for reward in expected])


@pytest.mark.parametrize("switch", [True, False])
def test_overlong_filtering_masks_a_cut_off_answer_but_keeps_its_reward_in_the_baseline(runtime_with, switch):
    runtime = runtime_with(algorithm={"overlong_filtering": switch, "divide_by_std": False})
    batch = filtered(runtime, [[(1, 6, "stop_text"), (-1, 6, "length")]]).to_pydict()
    assert batch["in_loss"] == [True, not switch]
    assert batch["advantage"] == [1, -1]


def test_a_batch_gives_several_updates_and_later_ones_are_clipped(runtime_with, use_verifier):
    use_verifier(has_an_e)
    runtime = runtime_with(training={"minibatches": 2, "epochs": 3, "learning_rate": 0.05})
    (update,) = STAGES.train(runtime, 1, one_batch(runtime)).to_pylist()
    assert update["updates"] == runtime.learner.version == 6
    assert update["clip_fraction"] > 0
    assert update["kl"] > 0


def test_a_batch_that_is_all_masked_moves_neither_policy_nor_ema(runtime_with):
    runtime = runtime_with(algorithm={"overlong_filtering": True}, ema={"enabled": True})
    STAGES.update_ema(runtime, STAGES.train(runtime, 1, filtered(runtime, [[(1, 2, "end_token"), -1]])))
    before = (runtime.learner.policy.weights(), dict(runtime.learner.average))
    update = STAGES.train(runtime, 2, filtered(runtime, [[(1, 6, "length"), (-1, 5, "length")]]))
    STAGES.update_ema(runtime, update)
    assert (update["updates"][0].as_py(), update["loss"][0].as_py()) == (0, None)
    torch.testing.assert_close((runtime.learner.policy.weights(), runtime.learner.average), before, rtol=0, atol=0)


def test_the_ema_moves_once_a_round_by_tau(runtime_with, use_verifier):
    use_verifier(has_an_e)
    runtime = runtime_with(ema={"enabled": True, "tau": 0.25})
    result = STAGES.update_ema(runtime, STAGES.train(runtime, 1, one_batch(runtime)))
    start, end = runtime.learner.policy.initial_weights, runtime.learner.policy.weights()
    torch.testing.assert_close(runtime.learner.average, {name: 0.75 * start[name] + 0.25 * end[name] for name in start})
    assert result["ema_distance"][0].as_py() > 0


def test_the_learning_rate_rises_holds_and_falls():
    factors = [learning_rate_factor(update, total=8, warmup=2, decay_fraction=0.5) for update in range(8)]
    assert factors == [0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25]


def test_the_learning_rate_falls_towards_the_end_of_the_budget(runtime_with):
    training = {"learning_rate": 1, "warmup_updates": 0, "decay_fraction": 1}
    runtime = runtime_with(rounds=100, max_samples=4 * 16 + 1, training=training | {"minibatches": 1})
    batch = filtered(runtime, [[1, -1]])
    rates = [STAGES.train(runtime, number, batch)["learning_rate"][0].as_py() for number in range(1, 5)]
    assert rates == [1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize(
    ("scores", "rule", "expected"),
    [
        ([0.1, 0.5, 0.51, 0.5], {}, True),
        ([0.5, None, 0.51, None, 0.5], {}, True),
        ([0.1, 0.5, 0.55, 0.5], {}, False),
        ([0.1, 0.28, 0.3, 0.28], {}, False),
        ([0.5, 0.5, 0.5, None], {}, False),
        ([0.5, 0.5, 0.5], {}, False),
        ([None, None, 0.5, 0.5], {}, False),
        ([0.5, 0.5, 0.5, 0.5], {"enabled": False}, False),
    ],
)
def test_a_plateau_is_a_narrow_range_after_a_minimum_of_rounds(runtime_with, scores, rule, expected):
    runtime = runtime_with(plateau={"window": 3, "threshold": 0.02, "min_rounds": 3, **rule})
    history = pa.table({"round": list(range(len(scores))), "validation_accuracy": scores})
    assert STAGES.check_plateau(runtime, history)["plateau"].to_pylist() == [expected]
