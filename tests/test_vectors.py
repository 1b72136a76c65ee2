"""Expected values from reference implementations. VERIGRAD_VECTORS may name another file of them."""

import json
import os
from pathlib import Path

import pytest
import torch

from verigrad.algorithms.advantages import group_advantages
from verigrad.algorithms.aggregation import Aggregation
from verigrad.algorithms.ema import ema_update
from verigrad.algorithms.losses import kl_k3, policy_loss
from verigrad.algorithms.overlong import overlong_penalty
from verigrad.evaluation.at_k import cons_at_k, pass_at_k

VECTORS = Path(os.environ.get("VERIGRAD_VECTORS") or Path(__file__).parent / "data" / "vectors.json")
# These belong to algorithms that verigrad does not have. Any other kind without a function fails.
NOT_BUILT = {"gae", "value_loss", "dpo_loss", "sdpo_loss", "reprompt", "gaussian_kl", "categorical_kl"}
CASES = [case for case in json.loads(VECTORS.read_text())["cases"] if case["kind"] not in NOT_BUILT]


def tensor(values, grad=False):
    return None if values is None else torch.tensor(values, dtype=torch.float64, requires_grad=grad)


def run_group_advantage(params, inputs):
    return {"advantages": group_advantages(tensor(inputs["rewards"]), inputs["group_ids"], **params)}


def run_policy_loss(params, inputs):
    logprobs, mask = tensor(inputs["logprobs"], grad=True), tensor(inputs["mask"]).bool()
    per_token, clipped = policy_loss(
        logprobs,
        tensor(inputs["old_logprobs"]),
        tensor(inputs["advantages"]),
        sampler_logprobs=tensor(inputs.get("rollout_logprobs")),
        **{name: params[name] for name in ("eps_low", "eps_high", "dual_clip", "tis_cap")},
    )
    loss = Aggregation.for_step(params["aggregation"], mask, params["max_length"])(per_token, mask)
    loss.backward()
    clip_fraction = Aggregation.for_step("token_mean", mask)(clipped.double(), mask)
    return {"loss": loss, "grad_logprobs": logprobs.grad, "clip_fraction": clip_fraction}


def run_kl_k3(params, inputs):
    logprobs = tensor(inputs["logprobs"], grad=True)
    kl = kl_k3(logprobs, tensor(inputs["ref_logprobs"]))
    kl.sum().backward()
    return {"kl": kl, "grad_logprobs": logprobs.grad}


def run_overlong_penalty(params, inputs):
    return {"penalties": tensor([overlong_penalty(length, **params) for length in inputs["lengths"]])}


def run_ema(params, inputs):
    teachers = [{"weight": tensor(inputs["teacher"])}]
    for student in inputs["students"]:
        teachers.append(ema_update(teachers[-1], {"weight": tensor(student)}, params["tau"]))
    return {"teachers": torch.stack([teacher["weight"] for teacher in teachers[1:]])}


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
        torch.testing.assert_close(actual[name].detach(), tensor(expected), atol=1e-8, rtol=1e-6)
