"""Supervised training on given answers: the mean surprise of their tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field, model_validator

from verigrad.algorithms.algorithm import MAX_GROUP_SIZE, Algorithm, GivenAnswers, Group
from verigrad.algorithms.batch import MicroBatch
from verigrad.config.text_settings import TextSettings
from verigrad.config.values import Integer, Text
from verigrad.types import Episode, Metric

if TYPE_CHECKING:
    from torch import Tensor

    from verigrad.model.renderer import Renderer


class Sft(Algorithm):
    name: str = "sft"
    group_size: Annotated[Integer, Field(ge=1, le=MAX_GROUP_SIZE)] = 16
    data: Literal["references", "rollouts"] = "references"
    run: Text | None = None

    metrics = {"supervised_loss": Metric("Supervised loss", "Nats per token of the given answers.")}
    uses_old_logprobs = False

    @model_validator(mode="after")
    def _a_run_is_for_its_rollouts(self) -> Self:
        if self.run and self.data != "rollouts":
            raise ValueError("run names whose rollouts to use, so it needs data: rollouts")
        return self

    @property
    def given(self) -> GivenAnswers:
        return GivenAnswers(self.data, self.run)

    def has_signal(self, groups: Sequence[Group]) -> list[bool]:
        return [True] * len(groups)

    def make_batch(self, groups: Sequence[Group], config: TextSettings, renderer: Renderer) -> list[Episode]:
        return [replace(episode, shaped_reward=episode.judged.reward) for group in groups for episode in group]

    def loss(self, batch: MicroBatch) -> Tensor:
        # The sampler's temperature has no part in it, since nothing was sampled.
        loss = batch.token_mean(-batch.predictions.scores(temperature=1.0).logprobs)
        batch.log("supervised_loss", loss)
        return loss
