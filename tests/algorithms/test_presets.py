"""Each preset against TRL, on answers that TRL sampled, or against its definition where TRL lacks it."""

from dataclasses import replace

import pytest
import torch
from random_models import backward, learner_for
from tiny import EOS, make_model, policy_for, relative_gap, take_gradient

from verigrad.algorithms.maxrl import Maxrl
from verigrad.types import Episode, Verdict, by_group

SAMPLER = {"temperature": 0.7, "max_new_tokens": 8}
# Large, so that it does not matter which small number is added to a standard deviation. One group is all alike.
REWARDS = [300.0, 0.0, 100.0, 100.0, 200.0, 200.0, 200.0, 200.0, 0.0, 500.0, 0.0, 0.0]
# Ours, and the same in TRL. The clips are set so that some ratios of this batch pass them, and some do not.
CASES = {
    "gspo": (
        {"name": "gspo", "eps_low": 0.03, "eps_high": 0.04},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.03, "epsilon_high": 0.04},
    ),
    "cispo": ({"name": "cispo", "max_ratio": 1.1}, {"loss_type": "cispo", "epsilon_high": 1.1}),
    "dr-grpo": ({"name": "dr-grpo"}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "rloo": ({"name": "rloo"}, {}),
    "rloo with a KL penalty": ({"name": "rloo", "beta": 40}, {"beta": 40}),
}


def with_short_answers(model):
    """Makes the end token likely enough for answers to differ in length."""
    with torch.no_grad():
        model.get_output_embeddings().weight[EOS] *= 6
    return model


def trl_trainer(policy, name, settings, folder):
    import trl
    from datasets import Dataset

    config, trainer = (trl.RLOOConfig, trl.RLOOTrainer) if name == "rloo" else (trl.GRPOConfig, trl.GRPOTrainer)
    common = {"use_cpu": True, "bf16": False, "report_to": "none", "activation_checkpointing": False, "beta": 0}
    sizes = {"per_device_train_batch_size": len(REWARDS), "num_generations": 4, "num_iterations": 2}
    decoding = {"temperature": SAMPLER["temperature"], "max_completion_length": SAMPLER["max_new_tokens"]}
    arguments = config(output_dir=folder, **common | sizes | decoding | settings)
    dataset = Dataset.from_dict({"prompt": ["unused"]})
    made = trainer(policy.model, lambda **_: REWARDS, arguments, dataset, processing_class=policy.tokenizer)
    made.current_gradient_accumulation_steps = 1
    made.model.train()
    return made


@pytest.mark.parametrize("case", CASES)
def test_a_presets_gradient_equals_trls_on_the_same_batch(tokenizer, tmp_path, case):
    ours, theirs = CASES[case]
    policy = policy_for(with_short_answers(make_model()), tokenizer, trained=False, fast=False)
    trainer = trl_trainer(policy, ours["name"], theirs, tmp_path)
    sampled_from = policy_for(make_model(), tokenizer).weights()
    policy.load_weights(sampled_from)
    prompts = [{"prompt": text} for text in ("All cats", "No dogs are birds.", "Some") for _ in range(4)]
    inputs = trainer._generate_and_score_completions(prompts)

    episodes = []
    for row, reward in enumerate(REWARDS):
        prompt, completion = (
            inputs[f"{part}_ids"][row][inputs[f"{part}_mask"][row] > 0] for part in ("prompt", "completion")
        )
        episode = Episode(
            prompt.tolist(), completion.tolist(), group=row // 4, verdict=Verdict(reward, False, "ok", "")
        )
        with torch.no_grad():
            logprobs = policy.score([episode.exchange], SAMPLER["temperature"]).logprobs[0].tolist()
        episodes.append(replace(episode, sampler_logprobs=logprobs))

    assert len({len(episode.completion_ids) for episode in episodes}) > 2

    # An update later, so that the ratios are not one.
    moved = {name: 1.3 * value for name, value in sampled_from.items()}
    policy.load_weights(moved)
    loss = trainer.compute_loss(trainer.model, inputs)
    loss.backward()
    expected = take_gradient(policy)

    fast = policy_for(with_short_answers(make_model()), tokenizer)
    fast.load_weights(moved)
    learner = learner_for(fast, ours, sampler=SAMPLER)
    batch = learner.algorithm.make_batch(list(by_group(episodes).values()), learner.config, None)
    stats = backward(learner, batch, 30)
    assert fast.fast
    assert relative_gap(take_gradient(fast), expected) < 1e-4
    assert stats["loss"] == pytest.approx(loss.item(), rel=1e-3, abs=1e-4)
    assert 0 < stats["clip_fraction"] < 0.9


@pytest.mark.parametrize("subtract_mean", [False, True])
def test_maxrls_gradient_is_the_mean_over_each_tasks_right_answers(tokenizer, subtract_mean):
    marks = [(1, 0, 0, 0), (1, 1, 0, 1), (0, 0, 0, 0), (1, 1, 1, 1)]
    groups = [
        [
            # The sampler's log-probabilities are far from the policy's, where any clip would act.
            Episode([5, 6 + task], [20 + number, 30], group=task, sampler_logprobs=[-20, -20], verdict=verdict)
            for number, verdict in enumerate(Verdict(2.0 * mark - 1, bool(mark), "ok", "") for mark in own)
        ]
        for task, own in enumerate(marks)
    ]
    policy = policy_for(make_model(), tokenizer, fast=False)
    for group, own in zip(groups[:2], marks, strict=False):
        scores = policy.score([episode.exchange for episode in group], SAMPLER["temperature"]).logprobs.mean(-1)
        objective = scores[torch.tensor(own).bool()].mean() - subtract_mean * scores.mean()
        (-objective / len(groups)).backward()
    expected = take_gradient(policy)

    fast = policy_for(make_model(), tokenizer)
    learner = learner_for(fast, {"name": "maxrl", "subtract_mean": subtract_mean}, sampler=SAMPLER)
    batch = learner.algorithm.make_batch(groups, learner.config, None)
    backward(learner, batch, 30)
    assert len(learner.algorithm.select(batch)) == (8 if subtract_mean else 4)
    assert relative_gap(take_gradient(fast), expected) < 1e-5


def test_maxrl_takes_no_rounding_error_for_a_success():
    rewards = torch.tensor([0.1 + 0.2, 0.3, 0.3], dtype=torch.float64)
    assert Maxrl().advantages(rewards).tolist() == [0, 0, 0]
