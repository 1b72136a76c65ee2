"""A sampler, with how it is to decode, and with any answers that were begun a round ahead."""

from collections.abc import Callable, Sequence

from verigrad.model.renderer import Renderer
from verigrad.model.sampler import Limits, Request, Sampler
from verigrad.model.vllm.remote import Pending, VllmSampler
from verigrad.types import Completion, Row

# How many answers a row of the `tasks` table gets after its prompt, how they are drawn, and from which seed.
Decoding = Callable[[Row, tuple[int, ...]], Request]


class Actor:
    def __init__(self, engine: Sampler, decoding: Decoding) -> None:
        self.engine, self.decoding = engine, decoding
        # The next round's answers, if they are being sampled already, and the version that they are sampled from.
        self._ahead: tuple[Pending, int] | None = None

    def sample(self, requests: Sequence[Request], limits: Limits) -> list[list[Completion]]:
        ahead, self._ahead = self._ahead, None
        if ahead and isinstance(self.engine, VllmSampler):
            # A stage of the user's may have changed the tasks since.
            if ahead[0].requests == requests:
                return self.engine.collect(ahead[0])
            ahead[0].answers.cancel()
        return self.engine.sample(requests, limits)

    def version_for(self, requests: Sequence[Request], current: int) -> int:
        """The version of the policy that will answer these, which is an earlier one if they were begun ahead."""
        return self._ahead[1] if self._ahead and self._ahead[0].requests == requests else current

    def begin(self, tasks: Sequence[Row], renderer: Renderer, version: int) -> None:
        """Have the servers sample these tasks while the policy is trained."""
        if isinstance(self.engine, VllmSampler):
            requests = [self.decoding(task, renderer.prompt_ids(task)) for task in tasks]
            self._ahead = self.engine.begin(requests, renderer.limits), version
