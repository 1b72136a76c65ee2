"""What the ranks other than the first do: their share of each job that it announces."""

from contextlib import ExitStack
from typing import Any

from verigrad.model.micro_batches import ask_for_logprobs
from verigrad.model.sampler import Limits, Request
from verigrad.store.tables import make_table
from verigrad.text.runtime import TextRuntime
from verigrad.text.settings import TextPipeline
from verigrad.text.stages import TEXT_STAGES
from verigrad.types import Exchange, PhaseStart
from verigrad.util import ranks


def follow() -> Any:
    """Returns what the leader's work came to."""
    hold = ExitStack()
    while True:
        job, arguments = ranks.next_job()
        # A leader that met an error in a hold has not said that it is over.
        if job not in ("turn", "forget", "score"):
            hold.close()
        match job, arguments:
            case "load", [settings, examples]:
                runtime = TextRuntime(TextPipeline.model_validate(settings), TEXT_STAGES, examples)
                learner = runtime.learner
            case "hold", []:
                hold.enter_context(runtime.sampler.engine.holding())
            case "forget", [texts]:
                runtime.sampler.engine.forget(texts)
            case "sample" | "turn", [requests, [longest, shortest, stop]]:
                asked = [Request(**each | {"prompt_ids": tuple(each["prompt_ids"])}) for each in requests]
                runtime.sampler.engine.sample(asked, Limits(longest, shortest, tuple(stop)))
            case "score", [rows, temperature]:
                ask_for_logprobs(learner.policy, [Exchange(*row) for row in rows], temperature, learner.budget)
            case "train", [phase, horizon, round_number, batch]:
                runtime.enter(PhaseStart(*phase))
                learner.config = runtime.config.model_copy(update={"rounds": horizon})
                TEXT_STAGES.train(runtime, round_number, make_table("batch", batch))
            case "stop", [outcome]:
                return outcome
