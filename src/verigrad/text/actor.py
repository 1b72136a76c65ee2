"""Samples the answers to tasks, with the trainer's own model or on vLLM's servers."""

from collections.abc import Callable, Sequence

from verigrad.model.renderer import Renderer
from verigrad.model.sampling.interface import Request, Sampler
from verigrad.model.vllm.remote import Pending, VllmSampler
from verigrad.types import Completion, Row

# How many answers a row of the `tasks` table gets after its prompt, how they are drawn, and from which seed.
Decoding = Callable[[Row, tuple[int, ...]], Request]


class Actor:
    def __init__(self, engine: Sampler, decoding: Decoding) -> None:
        self.engine, self.decoding = engine, decoding
        # The next round's answers, if they are being sampled already, and the version that they are sampled from.
        self._ahead: tuple[Pending, int] | None = None

    def sample(
        self, tasks: Sequence[Row], prompts: Sequence[tuple[int, ...]], renderer: Renderer, version: int
    ) -> tuple[list[list[Completion]], int]:
        """Each task's answers, and the version of the policy that gave them. `version` is today's."""
        requests = list(map(self.decoding, tasks, prompts))
        ahead, self._ahead = self._ahead, None
        if ahead and isinstance(self.engine, VllmSampler):
            pending, earlier = ahead
            # The curriculum may have changed the tasks since.
            if pending.requests == requests:
                return self.engine.collect(pending), earlier
            pending.answers.cancel()
        return self.engine.sample(requests, renderer.limits), version

    def begin(self, tasks: Sequence[Row], renderer: Renderer, version: int) -> None:
        """Have the servers sample these tasks while the policy is trained."""
        if isinstance(self.engine, VllmSampler):
            requests = [self.decoding(task, renderer.prompt_ids(task)) for task in tasks]
            self._ahead = self.engine.begin(requests, renderer.limits), version
