"""Expected values from reference implementations. VERIGRAD_VECTORS may name another file of them."""

import json
import os
from pathlib import Path

import pytest
import torch
from torch.distributions import Categorical, Independent, Normal

from verigrad.algorithms.adversary import robust_kl
from verigrad.algorithms.distillation import Divergence, Side, distillation_loss
from verigrad.algorithms.dpo import dpo_loss, log_ratio
from verigrad.algorithms.gae import step_gae, token_gae, whiten
from verigrad.algorithms.grpo import Grpo
from verigrad.algorithms.learner import ema_update
from verigrad.algorithms.losses import Aggregation, kl_k3, policy_loss, truncated_weight, value_loss
from verigrad.algorithms.policy_gradient import overlong_penalty
from verigrad.algorithms.reprompt import Reprompt, hints_for, write_reprompt
from verigrad.text.evaluation.scores import cons_at_k, pass_at_k
from verigrad.types import Episode, Verdict, by_group

VECTORS = Path(os.environ.get("VERIGRAD_VECTORS") or Path(__file__).parents[1] / "data" / "vectors.json")
CASES = json.loads(VECTORS.read_text())["cases"]


def tensor(values, grad=False):
    return None if values is None else torch.tensor(values, dtype=torch.float64, requires_grad=grad)


def aggregation(mode, mask, max_length=None):
    return Aggregation.for_step(mode, mask.sum(-1).tolist(), max_length)


def sampler_weights(params, inputs):
    if not params["tis_cap"]:
        return 1
    return truncated_weight(tensor(inputs["old_logprobs"]), tensor(inputs["rollout_logprobs"]), params["tis_cap"])


def run_group_advantage(params, inputs):
    algorithm, rewards = Grpo(divide_by_std=params["divide_by_std"]), tensor(inputs["rewards"])
    assert params["epsilon"] == 1e-6
    advantages = torch.zeros_like(rewards)
    for group in set(inputs["group_ids"]):
        members = torch.tensor([each == group for each in inputs["group_ids"]])
        advantages[members] = algorithm.advantages(rewards[members])
    return {"advantages": advantages}


def run_policy_loss(params, inputs):
    logprobs, mask = tensor(inputs["logprobs"], grad=True), tensor(inputs["mask"]).bool()
    clips = {name: params[name] for name in ("eps_low", "eps_high", "dual_clip")}
    per_token, clipped = policy_loss(logprobs - tensor(inputs["old_logprobs"]), tensor(inputs["advantages"]), **clips)
    per_token = per_token * sampler_weights(params, inputs)
    loss = aggregation(params["aggregation"], mask, params["max_length"])(per_token, mask)
    loss.backward()
    clip_fraction = aggregation("token_mean", mask)(clipped.double(), mask)
    return {"loss": loss, "grad_logprobs": logprobs.grad, "clip_fraction": clip_fraction}


def run_kl_k3(params, inputs):
    logprobs = tensor(inputs["logprobs"], grad=True)
    kl = kl_k3(logprobs, tensor(inputs["ref_logprobs"]))
    kl.sum().backward()
    return {"kl": kl, "grad_logprobs": logprobs.grad}


def run_gae(params, inputs):
    if params["level"] == "step":
        given = {name: tensor(values) for name, values in inputs.items()} | {"dones": tensor(inputs["dones"]).bool()}
        advantages, returns = step_gae(**given, gamma=params["gamma"], gae_lambda=params["lambda"])
        return {"advantages": advantages, "returns": returns}
    mask = tensor(inputs["mask"]).bool()
    advantages, returns = token_gae(
        tensor(inputs["rewards"]), tensor(inputs["values"]), mask, params["gamma"], params["lambda"]
    )
    return {"advantages": advantages, "returns": returns, "whitened": whiten(advantages, mask)}


def run_value_loss(params, inputs):
    values, mask = tensor(inputs["values"], grad=True), tensor(inputs["mask"]).bool()
    per_token, clipped = value_loss(values, tensor(inputs["old_values"]), tensor(inputs["returns"]), params["clip"])
    loss = aggregation(params["aggregation"], mask)(per_token, mask)
    loss.backward()
    clip_fraction = aggregation("token_mean", mask)(clipped.double(), mask)
    return {"loss": loss, "grad_values": values.grad, "clip_fraction": clip_fraction}


def run_dpo_loss(params, inputs):
    sides = {side: tensor(inputs[f"{side}_logprobs"], grad=True) for side in ("chosen", "rejected")}
    ratios = (
        log_ratio(logprobs, tensor(inputs[f"ref_{side}_logprobs"]), tensor(inputs[f"{side}_mask"]).bool())
        for side, logprobs in sides.items()
    )
    losses, margins = dpo_loss(*ratios, params["beta"])
    losses.mean().backward()
    figures = {"loss": losses.mean(), "margin": margins.mean(), "accuracy": (margins > 0).double().mean()}
    return figures | {f"grad_{side}": logprobs.grad for side, logprobs in sides.items()}


def run_sdpo_loss(params, inputs):
    logits = tensor(inputs["student_logits"], grad=True)
    mask = tensor(inputs["mask"]).bool() & tensor(inputs["distill_mask"]).bool()[:, None]
    sides = (
        Side((each / params["temperature"]).log_softmax(-1).flatten(0, 1), torch.arange(mask.numel()))
        for each in (logits, tensor(inputs["teacher_logits"]))
    )
    per_token = distillation_loss(
        *sides,
        torch.tensor(inputs["sampled_ids"]).flatten(),
        tensor(inputs["old_logprobs"]).flatten(),
        Divergence(**{name: params[name] for name in Divergence._fields}),
    )
    loss = aggregation(params["aggregation"], mask)(per_token.view_as(mask) * sampler_weights(params, inputs), mask)
    loss.backward()
    return {"loss": loss, "grad_student_logits": logits.grad}


def run_reprompt(params, inputs):
    given = zip(*(inputs[name] for name in ("group_ids", "completions", "scores", "feedback")), strict=True)
    rows = [
        Episode([], [], group=group, sample=index, completion=text, verdict=Verdict(reward, False, "ok", feedback))
        for index, (group, text, reward, feedback) in enumerate(given)
    ]
    rule, hints = Reprompt(**params), {}
    for group in by_group(rows).values():
        hints |= zip((row.sample for row in group), hints_for(group, rule), strict=True)
    return {
        "teacher_messages": [write_reprompt(text, hints[i], rule) for i, text in enumerate(inputs["questions"])],
        "distill_mask": [int(hints[i] is not None) for i in range(len(rows))],
    }


def run_overlong_penalty(params, inputs):
    return {"penalties": tensor([overlong_penalty(length, **params) for length in inputs["lengths"]])}


def run_ema(params, inputs):
    teachers = [{"weight": tensor(inputs["teacher"])}]
    for student in inputs["students"]:
        teachers.append(ema_update(teachers[-1], {"weight": tensor(student)}, params["tau"]))
    return {"teachers": torch.stack([teacher["weight"] for teacher in teachers[1:]])}


def run_gaussian_kl(params, inputs):
    mean, std = (tensor(inputs[f"perturbed_{part}"], grad=True) for part in ("mean", "std"))
    clean = Normal(tensor(inputs["clean_mean"]), tensor(inputs["clean_std"]))
    kl = robust_kl(Independent(clean, 1), Independent(Normal(mean, std), 1))
    kl.mean.backward()
    return {"kl": kl.per_row, "loss": kl.mean, "grad_perturbed_mean": mean.grad, "grad_perturbed_std": std.grad}


def run_categorical_kl(params, inputs):
    logits = tensor(inputs["perturbed_logits"], grad=True)
    kl = robust_kl(Categorical(logits=tensor(inputs["clean_logits"])), Categorical(logits=logits))
    kl.mean.backward()
    return {"kl": kl.per_row, "loss": kl.mean, "grad_perturbed_logits": logits.grad}


def run_pass_at_k(params, inputs):
    if "answers" in inputs:
        pairs = zip(inputs["answers"], inputs["truth"], strict=True)
        problems = [(answers, [answer == truth for answer in answers]) for answers, truth in pairs]
        return {"cons_at_k": tensor([[cons_at_k(*problem, k) for problem in problems] for k in params["ks"]])}
    problems = list(zip(inputs["n"], inputs["c"], strict=True))
    return {"pass_at_k": tensor([[pass_at_k(*problem, k) for problem in problems] for k in params["ks"]])}


@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_vector(case):
    actual = globals()[f"run_{case['kind']}"](case["params"], case["inputs"])
    assert actual.keys() == case["expected"].keys()
    for name, expected in case["expected"].items():
        if isinstance(actual[name], list):
            assert actual[name] == expected
        else:
            torch.testing.assert_close(actual[name].detach(), tensor(expected), atol=1e-8, rtol=1e-6)
