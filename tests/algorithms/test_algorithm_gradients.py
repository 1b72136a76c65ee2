"""The gradients of SDPO, PPO, DPO and supervised training, against TRL or the definition written out plainly."""

import math
import random
from dataclasses import replace

import pytest
import torch
from gradients import GRPO, SAMPLER, gradient, make_step
from random_models import learner_for
from tiny import make_model, policy_for, relative_gap, take_gradient

from verigrad.types import Episode, Exchange

SDPO = {"name": "sdpo", "teacher": "frozen", "top_k": 20, "is_clip": 1.2}
PPO = {"name": "ppo", "gamma": 0.9, "gae_lambda": 0.8, "value_clip": 0.05, "beta": 0.1}
# The path, and the tokens in a micro-batch.
WAYS = pytest.mark.parametrize(
    ("fast", "budget"), [(True, 10_000), (True, 125), (True, 1), (False, 10_000), (False, 300)]
)


@pytest.fixture
def policy(tokenizer):
    return policy_for(make_model(), tokenizer)


def alone(policy, prompt, completion, sampled=None):
    """The logits and last states before each completion token, from one ordinary pass over one sequence."""
    assert sampled is None
    output = policy.model(torch.tensor([[*prompt, *completion]]), output_hidden_states=True)
    return output.logits[0, len(prompt) - 1 : -1], output.hidden_states[-1][0, len(prompt) - 1 : -1]


def of_tokens(logprobs, completion):
    return logprobs[range(len(completion)), completion]


def taught_step(policy):
    """Reprompts of several lengths, and rows that have none or are masked."""
    rng = random.Random(1)
    step = [
        replace(row, teacher_prompt_ids=[*row.exchange.prompt_ids, *rng.choices(range(50, 300), k=index % 4 * 9)])
        for index, row in enumerate(make_step(policy))
    ]
    return [
        replace(step[0], in_loss=False),
        *step[1:8],
        *(replace(row, teacher_prompt_ids=None) for row in step[8:10]),
        *step[10:],
    ]


def sdpo(policy, step, budget=10_000, tau=0.05, **changes):
    return gradient(policy, step, SDPO | changes, fast=policy.fast, budget=budget, ema={"tau": tau})


def sdpo_by_definition(policy, step, student_share):
    terms = []
    for row in (row for row in step if row.in_loss and row.teacher_prompt_ids):
        prompt, completion, _ = row.exchange
        with torch.no_grad():
            current = alone(policy, row.teacher_prompt_ids, completion)[0]
            with policy.using(policy.initial_weights):
                initial = alone(policy, row.teacher_prompt_ids, completion)[0]
        teacher = (((1 - student_share) * initial + student_share * current).double() / 0.7).softmax(-1)
        student = (alone(policy, prompt, completion)[0].double() / 0.7).softmax(-1)
        top = student.topk(20).indices
        p, q = (
            torch.cat([side, 1 - side.sum(-1, True)], -1) for side in (student.gather(1, top), teacher.gather(1, top))
        )
        divergence = (p * (2 * p / (p + q)).log() + q * (2 * q / (p + q)).log()).sum(-1) / 2
        weight = (
            (of_tokens(student, completion).log() - torch.tensor(row.sampler_logprobs)).exp().clamp(max=1.2).detach()
        )
        terms.append(divergence * weight)
    (loss := torch.cat(terms).mean()).backward()
    return take_gradient(policy), loss.item()


@WAYS
@pytest.mark.parametrize("student_share", [0, 0.3], ids=["one teacher", "trust region"])
def test_sdpos_gradient_is_that_of_its_definition(policy, fast, budget, student_share):
    step = taught_step(policy)
    expected, loss = sdpo_by_definition(policy, step, student_share)
    policy.fast = fast
    found, stats = sdpo(policy, step, budget, 0.3, teacher="trust_region" if student_share else "frozen")
    assert relative_gap(found, expected) < 1e-4
    assert stats["loss"] == pytest.approx(loss, rel=1e-4)


def test_a_blend_is_the_weighted_sum_of_sdpo_and_grpo(policy):
    step = taught_step(policy)
    grpo, _ = gradient(policy, step, GRPO)
    assert (
        relative_gap(sdpo(policy, step, 125, weight=0.3, beta=0.1)[0], 0.3 * sdpo(policy, step)[0] + 0.7 * grpo) < 1e-5
    )


def test_prompts_of_5_and_20_tokens_are_compared_at_the_same_three_positions(policy):
    student, teacher, completion = list(range(10, 15)), list(range(30, 50)), [7, 8, 9]
    row = Episode(student, completion, sampler_logprobs=[0.0] * 3, teacher_prompt_ids=teacher)
    p, q = ((alone(policy, prompt, completion)[0] / 0.7).log_softmax(-1) for prompt in (student, teacher))
    _, stats = sdpo(policy, [row], alpha=1, top_k=None, is_clip=None, teacher="ema")
    assert stats["loss"] == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=1e-4)

    found, stats = sdpo(policy, [replace(row, teacher_prompt_ids=student)], teacher="ema")
    assert (stats["loss"], stats["teacher_gap"], found.norm().item()) == pytest.approx((0, 0, 0), abs=1e-6)


def test_without_a_teacher_sdpo_has_no_gradient_whatever_the_advantages(policy):
    assert sdpo(policy, make_step(policy)) is None


@WAYS
def test_ppos_gradient_is_that_of_its_definition(policy, fast, budget):
    step = [replace(row, shaped_reward=row.advantage) for row in make_step(policy)]
    learner = learner_for(policy, PPO, sampler=SAMPLER, training={"micro_batch_tokens": budget})
    critic = learner.state["critic"]
    rewards = [row.advantage for row in step]

    def values_of(row):
        states = torch.nn.functional.layer_norm(alone(policy, *row.exchange)[1], critic.weight.shape)
        return states @ critic.weight + critic.bias

    critic.weight.data.normal_(0, 0.1, generator=torch.Generator().manual_seed(0))
    old_values, advantages = [values_of(row).detach() for row in step], []
    for values, reward in zip(old_values, rewards, strict=True):
        errors = torch.cat([0.9 * values[1:], torch.tensor([reward])]) - values
        advantages.append(torch.stack([sum(0.72**i * e for i, e in enumerate(errors[t:])) for t in range(len(errors))]))
    old_values, advantages = torch.cat(old_values), torch.cat(advantages)
    returns, whitened = advantages + old_values, (advantages - advantages.mean()) / advantages.std()
    policy.fast = fast
    prepared = learner.prepare(step)
    critic.weight.data *= 1.1

    with torch.no_grad(), policy.using(policy.initial_weights):
        reference = torch.cat(
            [of_tokens((alone(policy, *r.exchange)[0] / 0.7).log_softmax(-1), r.exchange[1]) for r in step]
        )
    distributions = torch.cat([alone(policy, *row.exchange)[0] / 0.7 for row in step]).log_softmax(-1)
    logprobs = of_tokens(distributions, [token for row in step for token in row.exchange.completion_ids])
    ratio = (logprobs - torch.tensor([value for row in step for value in row.sampler_logprobs])).exp()
    values = torch.cat(list(map(values_of, step)))
    clipped_values = old_values + (values - old_values).clamp(-0.05, 0.05)
    loss = (
        -torch.minimum(whitened * ratio, whitened * ratio.clamp(0.8, 1.2))
        + 0.1 * ((reference - logprobs).exp() - (reference - logprobs) - 1)
        + 0.01 * (distributions.exp() * distributions).sum(-1)
        + 0.5 * 0.5 * torch.maximum((values - returns) ** 2, (clipped_values - returns) ** 2)
    ).mean()
    loss.backward()
    expected, of_critic = take_gradient(policy), critic.weight.grad
    critic.zero_grad()

    stats = learner.backward(*prepared, budget)
    assert relative_gap(take_gradient(policy), expected) < 1e-4
    assert relative_gap(critic.weight.grad, of_critic) < 1e-4
    assert stats["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert 0 < stats["value_clip_fraction"] < 1


def make_pairs(policy):
    exchanges = [row.exchange for row in make_step(policy)]
    return [(exchanges[first], exchanges[second]) for first, second in [(0, 1), (2, 3), (4, 5), (4, 6), (9, 8)]]


@pytest.fixture(scope="module")
def trls_dpo(tokenizer, tmp_path_factory):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    policy = policy_for(make_model(), tokenizer, trained=False)
    settings = {"use_cpu": True, "bf16": False, "report_to": "none", "activation_checkpointing": False}
    config = DPOConfig(output_dir=tmp_path_factory.mktemp("trl"), beta=0.3, **settings)
    dataset = Dataset.from_dict({"prompt": ["a"], "chosen": ["b"], "rejected": ["c"]})
    trained = policy_for(make_model(), tokenizer)
    trainer = DPOTrainer(policy.model, args=config, train_dataset=dataset, processing_class=tokenizer)
    policy.load_weights(trained.weights())
    rows = [
        {"prompt_ids": chosen.prompt_ids, "chosen_ids": chosen.completion_ids, "rejected_ids": rejected.completion_ids}
        for chosen, rejected in make_pairs(trained)
    ]
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(rows))
    loss.backward()
    return take_gradient(policy), loss.item()


@WAYS
def test_dpos_gradient_equals_trls_on_the_same_batch(policy, trls_dpo, fast, budget):
    step = [
        Episode(*side, pair=number, advantage=advantage)
        for number, pair in enumerate(make_pairs(policy))
        for side, advantage in zip(pair, (1, -1), strict=True)
    ]
    found, stats = gradient(policy, step[::-1], {"name": "dpo", "beta": 0.3}, fast=fast, budget=budget, sampler={})
    assert relative_gap(found, trls_dpo[0]) < 1e-5
    assert stats["loss"] == pytest.approx(trls_dpo[1], abs=1e-5)
    assert abs(stats["loss"] - math.log(2)) > 0.01


@WAYS
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_supervised_gradient_is_that_of_the_answers_mean_surprise(tokenizer, kind, fast, budget):
    policy = policy_for(make_model(kind), tokenizer)
    step = [*(row.exchange for row in make_step(policy)), Exchange([1], [7, 8])]
    loss = -torch.cat([of_tokens(alone(policy, *row)[0].log_softmax(-1), row.completion_ids) for row in step]).mean()
    loss.backward()
    expected = take_gradient(policy)
    found, stats = gradient(policy, [Episode(*row) for row in step], {"name": "sft"}, fast=fast, budget=budget)
    assert relative_gap(found, expected) < 1e-5
    assert stats["loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_the_supervised_gradient_equals_trls_on_the_same_batch(tokenizer, policy, tmp_path):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    step = [row.exchange for row in make_step(policy)]
    rows = [{"input_ids": [*prompt, *answer], "labels": [-100] * len(prompt) + answer} for prompt, answer, _ in step]
    settings = {"use_cpu": True, "bf16": False, "report_to": "none", "activation_checkpointing": False}
    config = SFTConfig(output_dir=tmp_path, dataset_kwargs={"skip_prepare_dataset": True}, **settings)
    theirs = policy_for(make_model(), tokenizer, fast=False)
    trainer = SFTTrainer(theirs.model, config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
    trainer.compute_loss(trainer.model, trainer.data_collator(rows)).backward()
    found, _ = gradient(policy, [Episode(*row) for row in step], {"name": "sft"})
    assert relative_gap(found, take_gradient(theirs)) < 1e-5
