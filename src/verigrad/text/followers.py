"""What the ranks other than the first do: their share of each job that it announces."""

from typing import Any

from verigrad.algorithms.rescoring import ask_for_logprobs
from verigrad.model.logprobs import Exchange
from verigrad.model.sampling.interface import Limits, Request
from verigrad.text.runtime import Runtime
from verigrad.text.settings import TextPipeline
from verigrad.text.training import step_gradients
from verigrad.types import PhaseStart
from verigrad.util import ranks


def follow() -> Any:
    """Returns what the leader's work came to."""
    while True:
        match ranks.next_job():
            case "load", [settings]:
                runtime = Runtime(TextPipeline.model_validate(settings), examples=[])
            case "sample", [requests, [longest, shortest, stop]]:
                asked = [Request(tuple(prompt), *rest) for prompt, *rest in requests]
                runtime.sampler.sample(asked, Limits(longest, shortest, tuple(stop)))
            case "score", [rows, temperature]:
                ask_for_logprobs(runtime.policy, [Exchange(*row) for row in rows], temperature, runtime.budget)
            case "train", [phase, round_number, batch]:
                runtime.enter(PhaseStart(*phase))
                for _ in step_gradients(runtime, round_number, batch):
                    pass
            case "stop", [outcome]:
                return outcome
