"""Compare what servers sampled with what the trainer computes for the same tokens."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from verigrad.model.policy import Policy
from verigrad.model.rescoring import ask_for_logprobs
from verigrad.model.sampling.interface import Request
from verigrad.types import Completion, Exchange
from verigrad.util.errors import RunError
from verigrad.util.memory import TokenBudget

_ANSWERS_A_SERVER = 8
_TOKENS_AN_ANSWER = 256


class Group(NamedTuple):
    url: str
    request: Request
    completions: list[Completion]


def refuse_disagreement(policy: Policy, groups: Sequence[Group], limit: float, budget: TokenBudget) -> None:
    """Raise if a few answers of any server differ from the trainer's by more than `limit`, in the mean a token."""
    by_server: dict[str, list[Group]] = defaultdict(list)
    for group in groups:
        by_server[group.url].append(group)
    for url, served in by_server.items():
        # Greedy answers say nothing of how a server applies the temperature.
        chosen = sorted(served, key=lambda group: group.request.temperature == 0)[:_ANSWERS_A_SERVER]
        asked = [(group.request, group.completions[0].ids[:_TOKENS_AN_ANSWER]) for group in chosen]
        gap = fmean(
            abs(own - theirs)
            for group, logprobs in zip(chosen, trainers_logprobs(policy, asked, budget), strict=True)
            for own, theirs in zip(logprobs, group.completions[0].logprobs, strict=False)
        )
        if not gap <= limit:
            raise RunError(
                f"{url} samples from another policy than the one being trained: their log-probabilities differ by "
                f"{gap:.2g} a token, and sampler.vllm.max_logprob_gap is {limit:g}. A server must serve model.name "
                "at the same revision and precision, with --logprobs-mode processed_logprobs and "
                "--generation-config vllm."
            )


def trainers_logprobs(
    policy: Policy, answers: Sequence[tuple[Request, Sequence[int]]], budget: TokenBudget
) -> list[list[float]]:
    """The trainer's log-probabilities of the answers, each at its own request's temperature."""
    by_temperature: dict[float, list[int]] = defaultdict(list)
    for number, (request, _) in enumerate(answers):
        by_temperature[request.temperature or 1.0].append(number)
    found: dict[int, list[float]] = {}
    for temperature, numbers in by_temperature.items():
        rows = [Exchange(answers[number][0].prompt_ids, answers[number][1]) for number in numbers]
        found.update(zip(numbers, ask_for_logprobs(policy, rows, temperature, budget), strict=True))
    return [found[number] for number in range(len(answers))]
