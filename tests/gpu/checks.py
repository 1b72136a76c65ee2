"""`make test-gpu`: the whole job on a GPU, and its sampler and trainer with a random model of real size.

It needs only the packages that docs/gpus.md lists. With `--device cpu --size tiny` it checks itself.
"""

# ruff: noqa: PT009, PT027 - pytest may not be installed
import argparse
import json
import random
import sys
import tempfile
import unittest
from pathlib import Path
from unittest.mock import patch

import torch

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))

import whole_job
from random_models import SIZES, backward, learner_for, random_policy

from verigrad.model.device import choose_dtype
from verigrad.model.head import CHUNK_VALUES
from verigrad.model.pinning import ADAPTER_WEIGHTS
from verigrad.model.sampler import Limits, LocalSampler, Request
from verigrad.types import Episode
from verigrad.util.memory import TokenBudget

ALGORITHMS = {"grpo": {"name": "dapo", "beta": 0.1}, "sdpo": {"name": "sdpo", "weight": 0.5}, "dpo": {"name": "dpo"}}
OPTIONS = argparse.Namespace()
RNG = random.Random(0)
SHARED = RNG.choices(range(1000), k=60)
REQUESTS = [Request((*SHARED, *RNG.choices(range(1000), k=k)), 4, k, temperature=0.8) for k in (5, 40, 300)]


def sampled_step(policy):
    groups = LocalSampler(policy, 4096).sample(REQUESTS, Limits(16))
    return [
        Episode(
            request.prompt_ids,
            each.ids[:length],
            sampler_logprobs=each.logprobs[:length],
            advantage=(-1) ** length,
            teacher_prompt_ids=(7, *request.prompt_ids),
            pair=2 * number + (length > 8),
        )
        for number, (request, group) in enumerate(zip(REQUESTS, groups, strict=True))
        for length, each in zip((3, 8, 13, 16), group, strict=True)
    ]


def gradient(policy, step, algorithm="grpo", tokens=10_000):
    backward(
        learner_for(policy, ALGORITHMS[algorithm], sampler={"temperature": 0.8, "max_new_tokens": 16}), step, tokens
    )
    return torch.cat([parameter.grad.flatten() for parameter in policy.parameters.values()])


class OnDevice(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.policy = random_policy(OPTIONS.size, OPTIONS.device, "float32")
        cls.step = sampled_step(cls.policy)

    def assert_near(self, found, expected, tolerance=1e-3):
        self.assertLess(((found - expected).norm() / expected.norm()).item(), tolerance)

    def mean_gap(self, policy, step):
        with torch.no_grad():
            scores = policy.score([row.exchange for row in step], 0.8).logprobs.tolist()
        pairs = [
            pair
            for found, row in zip(scores, step, strict=True)
            for pair in zip(found, row.sampler_logprobs, strict=False)
        ]
        return sum(abs(trainers - samplers) for trainers, samplers in pairs) / len(pairs)

    def test_the_trainer_agrees_with_the_sampler(self):
        self.assertLess(self.mean_gap(self.policy, self.step), 1e-3)

    def test_the_fast_gradient_is_the_plain_one_however_it_is_cut(self):
        self.assertTrue(self.policy.fast)
        for algorithm in ("grpo", "sdpo", "dpo"):
            with self.subTest(algorithm):
                fast = gradient(self.policy, self.step, algorithm, tokens=200)
                with patch.object(self.policy, "fast", False):
                    self.assert_near(fast, gradient(self.policy, self.step, algorithm))

    def test_chunks_and_checkpointing_leave_the_gradient_alone(self):
        expected = gradient(self.policy, self.step)
        saving = random_policy(OPTIONS.size, OPTIONS.device, "float32", checkpointing=True)
        with patch.dict(CHUNK_VALUES, {OPTIONS.device: 10 * SIZES[OPTIONS.size][-1]}):
            self.assert_near(gradient(saving, self.step), expected)

    def test_running_out_of_memory_halves_the_micro_batch(self):
        def attempt(tokens):
            found = gradient(self.policy, self.step, tokens=tokens)
            torch.empty(2**48 if tokens > 128 else 1, device=OPTIONS.device)
            return found

        with self.assertLogs("verigrad"):
            found = (budget := TokenBudget(512, "training.micro_batch_tokens")).spend(attempt)
        self.assertEqual(budget.tokens, 128)
        self.assert_near(found, gradient(self.policy, self.step))

    def test_in_the_machines_own_precision_updates_move_answers_the_way_of_their_advantage(self):
        policy = random_policy(OPTIONS.size, OPTIONS.device, choose_dtype("auto", OPTIONS.device))
        self.assertTrue(policy.fast)
        self.assertEqual({each.dtype for each in policy.parameters.values()}, {torch.float32})
        step, optimizer = sampled_step(policy), torch.optim.AdamW(policy.parameters.values(), lr=1e-4)
        self.assertLess(self.mean_gap(policy, step), 0.05)
        for _ in range(5):
            gradient(policy, step)
            optimizer.step()
        after = policy.score([row.exchange for row in step], 0.8).logprobs.sum(-1).tolist()
        moved = [
            (total - sum(row.sampler_logprobs)) * row.advantage > 0 for total, row in zip(after, step, strict=True)
        ]
        self.assertGreaterEqual(sum(moved), len(step) - 1)


class WholeJob(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.root = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        warm, _ = whole_job.run(whole_job.warm_up(cls.root, OPTIONS.device, OPTIONS.seed), cls.root / "warm")
        cls.settings = whole_job.grpo(warm.adapters["final"], cls.root, OPTIONS.device, OPTIONS.seed)
        cls.whole, _ = whole_job.run(cls.settings, cls.root / "whole")

    def assert_clear_gain(self, folder):
        training, summary = (json.loads(path.read_text()) for path in (folder.training, folder.summary))
        self.assertEqual(
            (training["device"], training["dtype"], training["fast_path"]), (OPTIONS.device, "bfloat16", True)
        )
        print(f"From {summary['baseline']['accuracy']:.0%} to {summary['final']['accuracy']:.0%}.", file=sys.stderr)
        self.assertGreater(summary["gain"]["interval"][0], 0.3)

    def test_a_warmed_up_model_clearly_improves_under_grpo_in_bfloat16(self):
        self.assert_clear_gain(self.whole)

    def test_a_killed_run_goes_on_from_its_last_round(self):
        with self.assertRaises(whole_job.KilledError):
            whole_job.run(self.settings, self.root / "killed", killed_after=3)
        resumed, rounds = whole_job.run(self.settings, self.root / "killed")
        self.assertEqual(rounds, list(range(4, whole_job.ROUNDS + 1)))
        self.assert_clear_gain(resumed)
        first, second = ((each.adapters["final"] / ADAPTER_WEIGHTS).read_bytes() for each in (self.whole, resumed))
        # A GPU adds some gradients in no fixed order.
        if OPTIONS.device == "cuda":
            print(f"The same bytes as without the kill: {first == second}.", file=sys.stderr)
        else:
            self.assertEqual(first, second)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--size", choices=SIZES, default="0.6b")
    parser.add_argument("--seed", type=int, default=0, help="of the whole job")
    if parser.parse_args(namespace=OPTIONS).device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    unittest.main(argv=[sys.argv[0], "--verbose"])
