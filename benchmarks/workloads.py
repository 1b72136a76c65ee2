"""The workloads that verigrad and TRL are both timed on: one step of GRPO, SDPO or DPO with LoRA, in float32."""

import argparse
import itertools
import random
import resource
import statistics
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ALGORITHMS = ("grpo", "sdpo", "dpo")
# transformers' `generate` with a growing or a static cache, and its continuous batching, which TRL's SDPO lacks.
TRL_SAMPLERS = {"grpo": ("generate", "static", "continuous"), "sdpo": ("generate", "static"), "dpo": ("generate",)}
GROUP_SIZE = 8
LEARNING_RATE = 1e-5
LORA_RANK, LORA_ALPHA, LORA_TARGETS = 8, 16, ["q_proj", "v_proj"]
# SDPO as published: an EMA teacher, and the Jensen-Shannon divergence on the top 100 with a tail.
ALPHA, TOP_K = 0.5, 100
SUCCESS = 0.8
DPO_BETA = 0.1
REPROMPT, SOLUTION = (
    "{question}{solution}{feedback}\n\nAnswer the question correctly.",
    "\n\nThis answer was right:\n{text}",
)
_WORDS = "the a farmer has apples and sells them at market for two three five coins each day how many are left".split()


class Workload(NamedTuple):
    prompts: int
    prompt_tokens: int
    new_tokens: int
    group_size: int = GROUP_SIZE

    @property
    def completion_tokens(self) -> int:
        return self.prompts * self.group_size * self.new_tokens

    @property
    def pairs(self) -> int:
        return self.prompts * self.group_size // 2


WORKLOADS = {"short": Workload(4, 64, 8), "long": Workload(2, 192, 48), "reasoning": Workload(1, 128, 512)}


def endless_prompts(tokenizer: Any, length: int) -> Iterator[str]:
    """Distinct prompts of exactly `length` tokens, so that neither side pays for padding."""
    rng = random.Random(0)
    while True:
        yield tokenizer.decode(tokenizer(" ".join(rng.choices(_WORDS, k=length)))["input_ids"][:length])


def make_pairs(tokenizer: Any, workload: Workload, steps: int) -> list[dict[str, str]]:
    """As many answers a step as are sampled for GRPO, the end token included. No two pairs share a prompt."""
    rng = random.Random(1)

    def answer() -> str:
        return "".join(f" {word}" for word in rng.choices(_WORDS, k=workload.new_tokens - 1))

    prompts = itertools.islice(endless_prompts(tokenizer, workload.prompt_tokens), workload.pairs * steps)
    return [{"prompt": prompt, "chosen": answer(), "rejected": answer()} for prompt in prompts]


def reward_of(position: int) -> float:
    """Different for every member of a group, so that no advantage is zero and no row can be skipped.

    For SDPO the last two members are solutions, so every member has a teacher.
    """
    return position % GROUP_SIZE / (GROUP_SIZE - 1)


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--workload", choices=WORKLOADS, default="short")
    parser.add_argument("--algorithm", choices=ALGORITHMS, default="grpo")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument(
        "--steps",
        type=int,
        default=3,
        choices=range(2, 1000),
        metavar="STEPS",
        help="the first is a warm-up, and is not counted",
    )
    parser.add_argument("--threads", type=int, default=2)
    return parser


def peak_rss_mb() -> int:
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))


def result_of(workload: str, seconds: list[float], tokens: list[int]) -> dict[str, object]:
    if set(tokens) != {WORKLOADS[workload].completion_tokens}:
        sys.exit(f"the steps did not make the workload's number of tokens: {tokens}")
    return {
        "workload": workload,
        "seconds_per_step": round(statistics.median(seconds[1:]), 3),
        "completion_tokens": tokens[-1],
        "peak_rss_mb": peak_rss_mb(),
        "all_steps": [round(step, 2) for step in seconds],
    }
