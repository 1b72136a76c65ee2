"""How the local sampler's time grows with an episode's turns, beside the arithmetic that they need.

A random model plays groups of episodes in lockstep, and is told random tokens. The arithmetic is that of the matrix
products and of attention, if each token is computed once. The host's time is what is spent outside the model's passes.
The last line is JSON.
"""

import argparse
import json
import random
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from arithmetic import weight_counts
from random_models import SIZES, random_policy

from verigrad.model.fast import compiled
from verigrad.model.fast.prefix_tree import PrefixTree
from verigrad.model.policy import Policy
from verigrad.model.sampler import Limits, LocalSampler, Request

_EXAMPLES, _QUESTION = 200, 30


class PassTimer:
    """Adds up the processor's seconds in the model's passes and in compiled steps."""

    def __init__(self, policy: Policy) -> None:
        self.seconds = 0.0
        policy.model.forward = self._timed(policy.model.forward)
        if policy.compiled:
            library: Any = compiled.library()
            library.decode_step = self._timed(library.decode_step)

    def _timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            started, result = time.process_time(), function(*args, **kwargs)
            self.seconds += time.process_time() - started
            return result

        return call


def play(policy: Policy, args: argparse.Namespace, turns: int, *, holding: bool) -> tuple[float, list[tuple[int, ...]]]:
    """The processor's seconds, and each episode's text."""
    rng, sampler = random.Random(0), LocalSampler(policy, args.batch_tokens)

    def words(count: int) -> list[int]:
        return rng.choices(range(1000), k=count)

    examples = words(_EXAMPLES)
    requests = [Request((*examples, *words(_QUESTION)), args.group_size, seed) for seed in range(args.groups)]
    started = time.process_time()
    with sampler.holding() if holding else nullcontext():
        for _ in range(turns):
            groups = zip(requests, sampler.sample(requests, Limits(args.said)), strict=True)
            texts = [(*request.prompt_ids, *each.ids) for request, group in groups for each in group]
            requests = [Request((*text, *words(args.told)), 1, rng.getrandbits(32), known=len(text)) for text in texts]
    return time.process_time() - started, texts


def operations(policy: Policy, texts: Sequence[tuple[int, ...]], predictions: int) -> int:
    tree, shape = PrefixTree(), policy.model.config
    for text in texts:
        tree.add(text[:-1])
    in_layers, in_head = weight_counts(policy.model)
    a_key = 2 * shape.num_hidden_layers * shape.num_attention_heads * shape.head_dim
    return 2 * (len(tree) * in_layers + predictions * in_head + (sum(tree.positions) + len(tree)) * a_key)


def measure(policy: Policy, timer: PassTimer, args: argparse.Namespace, turns: int) -> dict[str, float]:
    tries = []
    for _ in range(args.repeats):
        timer.seconds = 0.0
        seconds, texts = play(policy, args, turns, holding=True)
        tries.append((seconds, seconds - timer.seconds))
    found = dict(zip(("seconds", "host_seconds"), min(tries), strict=True))
    found["gigaflop"] = operations(policy, texts, len(texts) * turns * args.said) / 1e9
    if args.afresh:
        found["seconds_afresh"], _ = play(policy, args, turns, holding=False)
    return {name: round(value, 3) for name, value in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument("--turns", type=int, nargs=2, default=[3, 30])
    parser.add_argument("--groups", type=int, default=2)
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--said", type=int, default=16, help="tokens that the model samples in a turn")
    parser.add_argument("--told", type=int, default=24, help="tokens that it is told after a turn")
    parser.add_argument("--batch-tokens", type=int, default=2**15)
    parser.add_argument("--repeats", type=int, default=3, help="the quickest counts")
    parser.add_argument("--afresh", action="store_true", help="also time reading each turn's whole row again")
    args = parser.parse_args()
    policy = random_policy(args.size, "cpu", "float32")
    play(policy, args, 1, holding=True)
    timer = PassTimer(policy)
    few, many = (measure(policy, timer, args, turns) for turns in args.turns)
    print(json.dumps({"few": few, "many": many, "growth": {name: round(many[name] / few[name], 1) for name in few}}))


if __name__ == "__main__":
    main()
