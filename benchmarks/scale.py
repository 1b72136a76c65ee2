"""Measure the costs that docs/scale.md starts from. The last line is JSON.

One is the work that the first rank does alone on a round of long answers, which are made up here so that nothing has
to be sampled. The other is the arithmetic of the trainer's passes.
"""

import argparse
import contextlib
import json
import random
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

import torch
from random_models import backward, learner_for, random_policy
from torch.utils.flop_counter import FlopCounterMode
from workloads import MODEL

from verigrad.model.sampler import Limits, Request, Sampler, StoppingCriteria
from verigrad.model.vllm.client import Choice, as_completion
from verigrad.store.parquet import write_table
from verigrad.text.runtime import TextRuntime
from verigrad.text.settings import TextPipeline
from verigrad.text.stages import TEXT_STAGES
from verigrad.types import Completion, Episode, Exchange
from verigrad.util.memory import peak_memory

GROUP_SIZE = 16
_WORKING = "Then 3x + 7 = 22, so we take 7 from both sides and divide by 3. "


class MadeUpReplies:
    """Reads each answer from JSON, as the vLLM sampler does. Half of a group ends on the right sum."""

    def __init__(self, runtime: TextRuntime, tokens: int) -> None:
        self._ending, self._replies, rng = (
            StoppingCriteria(runtime.learner.policy, runtime.renderer.limits),
            [],
            random.Random(0),
        )
        for index in range(GROUP_SIZE):
            ids = runtime.learner.policy.tokenizer.encode(
                _WORKING * (tokens // 8) + f"\\boxed{{\\frac{{1}}{{{2 + index % 2}}}}}"
            )
            logprobs = {"token_logprobs": [-rng.random() for _ in range(tokens)]}
            reply = {"index": index, "token_ids": ids[-tokens:], "logprobs": logprobs, "finish_reason": "length"}
            self._replies.append(json.dumps(reply))

    def sample(self, requests: Sequence[Request], limits: Limits) -> list[list[Completion]]:
        return [
            [as_completion(Choice.model_validate_json(each), self._ending) for each in self._replies] for _ in requests
        ]


def first_ranks_costs(groups: int, tokens: int, folder: Path) -> dict[str, object]:
    rows = [{"question": f"What is {n} / {2 * n}?", "answer": "\\frac{1}{2}"} for n in range(1, 4 * groups + 40)]
    (folder / "tasks.json").write_text(json.dumps(rows))
    settings = {
        "model": {"name": MODEL, "device": "cpu"},
        "tasks": {"sources": [str(folder / "tasks.json")]},
        "prompt": {"examples": 0},
        "reward": {"verifiers": ["math"]},
        "sampler": {"name": "local", "max_new_tokens": tokens},
        "algorithm": {"name": "dapo", "group_size": GROUP_SIZE},
        "training": {"prompts_per_round": groups},
    }
    runtime, stages, seconds = TextRuntime(TextPipeline.model_validate(settings), TEXT_STAGES), TEXT_STAGES, {}
    runtime.sampler.engine = cast(Sampler, MadeUpReplies(runtime, tokens))
    tasks = stages.generate_tasks(runtime, 1, 0)
    # The first answer starts the verifier's process.
    stages.verify(runtime, tasks[:1], stages.roll_out(runtime, tasks[:1]))
    held_before = peak_memory(torch.device("cpu"))

    @contextlib.contextmanager
    def timed(name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        seconds[name] = time.perf_counter() - started

    with timed("read_and_store"):
        write_table(folder / "rollouts.parquet", "rollouts", rollouts := stages.roll_out(runtime, tasks), "")
    with timed("verify"):
        verdicts = stages.verify(runtime, tasks, rollouts)
    with timed("filter_and_store"):
        write_table(
            folder / "batch.parquet", "batch", batch := stages.filter_groups(runtime, tasks, rollouts, verdicts), ""
        )
    with timed("send_to_ranks"):
        received = json.loads(sent := json.dumps(batch.to_pylist()))
    assert len(received) == groups * GROUP_SIZE
    count = len(received) * tokens
    return {
        "microseconds_a_token": {name: round(1e6 * value / count, 2) for name, value in seconds.items()},
        "bytes_sent_a_token": round(len(sent) / count),
        "bytes_held_a_token": round((peak_memory(torch.device("cpu")) - held_before) / count),
    }


def operations_a_weight_and_token() -> dict[str, float]:
    """Of the linear layers, with an adapter and activation checkpointing. Attention is left out."""
    policy = random_policy("135m", "cpu", "float32", fast=False, checkpointing=True)
    row = Exchange([1], list(range(2, 130)))
    weights = sum(each.numel() for each in policy.model.parameters())
    with FlopCounterMode(display=False) as scoring, torch.no_grad():
        logprobs = policy.score([row], 1.0).logprobs[0].tolist()
    with FlopCounterMode(display=False) as training:
        episode = Episode(row.prompt_ids, row.completion_ids, sampler_logprobs=logprobs, advantage=1.0)
        backward(learner_for(policy, {"beta": 0}), [episode], 1024)
    counters = {"scoring": scoring, "training": training}
    return {name: round(each.get_total_flops() / weights / len(logprobs), 2) for name, each in counters.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=4096)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        costs = first_ranks_costs(args.groups, args.tokens, Path(folder))
    print(json.dumps(vars(args) | costs | {"operations_a_weight_and_token": operations_a_weight_and_token()}))


if __name__ == "__main__":
    main()
