"""Losses on episodes of several turns: only the model's own tokens count."""

from pathlib import Path

import pytest
import torch
from random_models import backward, learner_for
from scripted import WORLDS, follow, one_draw
from templates import tokenizer_for
from tiny import make_model, policy_for, relative_gap, take_gradient

from verigrad.algorithms.batch import MicroBatch
from verigrad.text.stages import TEXT_STAGES
from verigrad.types import Episode

PROMPT, IDS, FLAGS = [1, 40, 41], [7, 8, 9, 20, 21, 22, 23, 24, 10, 2], [True] * 3 + [False] * 5 + [True] * 2


@pytest.mark.parametrize("fast", [True, False])
def test_five_of_ten_tokens_count_in_the_loss_the_kl_and_the_entropy(tokenizer, fast):
    policy = policy_for(make_model(), tokenizer, fast=fast)

    def distributions():
        return policy.model(torch.tensor([PROMPT + IDS])).logits[0, len(PROMPT) - 1 : -1][FLAGS].log_softmax(-1)

    own = torch.tensor(IDS)[FLAGS]
    with torch.no_grad(), policy.using(policy.initial_weights):
        reference = distributions()[range(5), own]
    now = distributions()
    logprobs, entropy = now[range(5), own], -(now.exp() * now).sum(-1)
    kl = (reference - logprobs).exp() - (reference - logprobs) - 1
    (-2 * (logprobs - logprobs.detach()).exp() + 0.5 * kl - 0.1 * entropy).mean().backward()
    expected = take_gradient(policy)

    episode = Episode(PROMPT, IDS, sampled=FLAGS, sampler_logprobs=logprobs.tolist(), advantage=2.0)
    stats = backward(learner_for(policy, {"name": "grpo", "beta": 0.5, "entropy_coef": 0.1}), [episode], 100)
    assert relative_gap(take_gradient(policy), expected) < 1e-5
    assert stats["kl"] == pytest.approx(kl.mean().item(), rel=1e-4)


def test_ppo_steps_over_what_the_model_was_told(tokenizer, monkeypatch):
    learner = learner_for(policy_for(make_model(), tokenizer), {"name": "ppo", "gamma": 1, "gae_lambda": 0.5})
    episode = Episode(PROMPT, [7, 8, 9, 2], sampled=[True, False, False, True], shaped_reward=1.0)
    whole = learner.policy.predict([Episode(PROMPT, episode.completion_ids).exchange]).states.detach()

    def critic(predictions):
        """The values 0.2, 9, 9 and 0.5, at the four tokens' places."""
        places = torch.cdist(predictions.states, whole).argmin(-1)
        return predictions.at_tokens(torch.tensor([0.2, 9, 9, 0.5])[places])

    monkeypatch.setattr(learner.state["critic"], "forward", critic)
    monkeypatch.setattr("verigrad.algorithms.ppo.whiten", lambda advantages, mask: advantages)
    this_round, prepared = learner.prepare([episode])
    assert MicroBatch(this_round, prepared, prepared, 100).advantages[0].tolist() == pytest.approx([0.55, 0.5])


def call(a, b):
    return f'<tool_call>\n{{"name": "add", "arguments": {{"a": {a}, "b": {b}}}}}\n</tool_call>'


SCRIPTS = [[call(1, 2), "3"], [call(1, 2), call(3, 4), "It is 7."], ["No idea."], [f"{call(5, 6)}\n{call(7, 8)}", "15"]]
REWARDS = [100.0, 300.0, 0.0, 0.0]


@pytest.mark.slow
def test_the_ids_the_mask_and_the_gradient_equal_trls(runtime_with, tmp_path, monkeypatch):
    import trl
    from datasets import Dataset

    monkeypatch.chdir(tmp_path)
    Path("worlds.py").write_text(f"{WORLDS}\n\ndef reward(completions, **_):\n    return [0.0] * len(completions)\n")
    tokenizer = tokenizer_for("qwen2_5")
    tokenizer.eos_token = tokenizer.pad_token = "<|im_end|>"
    end = tokenizer.eos_token_id
    for part in (tokenizer, make_model(eos_token_id=end, pad_token_id=end)):
        part.save_pretrained("model")
    runtime = runtime_with(
        model={"name": "model"},
        tasks={"sources": ["worlds.py:sums"]},
        episodes={"tools": ["worlds.py:add"]},
        sampler={"max_new_tokens": 200, "stop": []},
        algorithm={"beta": 0},
        training={"prompts_per_round": 1, "minibatches": 1},
    )
    follow(runtime, *SCRIPTS)
    (tasks, rollouts, verdicts), (ours,) = one_draw(runtime)
    runtime.close()

    policy, namespace = runtime.learner.policy, {}
    exec(WORLDS, namespace)
    settings = {"use_cpu": True, "bf16": False, "report_to": "none", "activation_checkpointing": False, "beta": 0}
    sizes = {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 1000}
    arguments = trl.GRPOConfig(output_dir="trl", loss_type="grpo", **settings | sizes)
    prompt = {"prompt": [{"role": "user", "content": tasks["question"][0].as_py()}]}
    given = {"processing_class": tokenizer, "tools": [namespace["add"]]}
    trainer = trl.GRPOTrainer(policy.model, lambda **_: REWARDS, arguments, Dataset.from_list([prompt]), **given)
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    turns = iter(range(3))

    def next_turns(prompt_ids, *_, **__):
        number = next(turns)
        return [[*tokenizer.encode(script[number]), end] for script in SCRIPTS if number < len(script)], None, None

    monkeypatch.setattr(trainer, "_generate_single_turn", next_turns)
    theirs = trainer._generate_and_score_completions([{"prompt": list(prompt["prompt"])} for _ in SCRIPTS])
    for row, episode in enumerate(ours):
        real = theirs["completion_mask"][row] > 0
        assert episode.prompt_ids == theirs["prompt_ids"][row][theirs["prompt_mask"][row] > 0].tolist()
        assert episode.completion_ids == theirs["completion_ids"][row][real].tolist()
        assert episode.sampled == theirs["tool_mask"][row][real].bool().tolist()
    assert [episode.turns for episode in ours] == [2, 3, 1, 2]

    trainer.compute_loss(trainer.model, theirs).backward()
    expected = take_gradient(policy)
    with torch.no_grad():
        logprobs = policy.score([each.exchange for each in ours], 1.0).logprobs.tolist()
    sampled = [row[: len(each.own_ids)] for row, each in zip(logprobs, ours, strict=True)]
    rollouts = rollouts.set_column(rollouts.column_names.index("sampler_logprobs"), "sampler_logprobs", [sampled])
    verdicts = verdicts.set_column(verdicts.column_names.index("reward"), "reward", [REWARDS])
    batch = TEXT_STAGES.filter_groups(runtime, tasks, rollouts, verdicts)
    backward(runtime.learner, [Episode(**row) for row in batch.to_pylist()], 10_000)
    assert policy.fast
    assert relative_gap(take_gradient(policy), expected) < 1e-4
