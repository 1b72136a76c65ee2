"""DPO (Rafailov et al., 2023): make the better answer of a pair likelier than the worse one."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from pydantic import field_validator

from verigrad.algorithms.algorithm import Algorithm, GivenAnswers, Group
from verigrad.algorithms.batch import MicroBatch
from verigrad.config.text_settings import TextSettings
from verigrad.config.values import Positive, Text
from verigrad.types import Episode, Metric, Stats

if TYPE_CHECKING:
    from verigrad.model.renderer import Renderer


class Dpo(Algorithm):
    name: str = "dpo"
    beta: Positive = 0.1
    pairs: Text | None = None

    metrics = {
        "pair_accuracy": Metric("Pairs in order", "Pairs whose chosen answer has gained on the rejected one.", True),
        **dict.fromkeys(("margin", "chosen_log_ratio", "pairs", "dropped_pairs"), Metric()),
    }
    uses_old_logprobs = False
    not_inherited = frozenset({"beta"})

    @field_validator("beta", mode="before")
    @classmethod
    def _zero_is_the_default(cls, beta: Any) -> Any:
        """So that a pipeline which has turned its KL penalty off can change to DPO by the name alone."""
        return cls.model_fields["beta"].default if beta == 0 else beta

    def overruled(self, written: dict[str, Any]) -> dict[str, str]:
        return {"beta": "DPO would learn nothing at 0"} if written.get("beta") == 0 else {}

    @property
    def given(self) -> GivenAnswers | None:
        return GivenAnswers("pairs", self.pairs) if self.pairs else None

    def make_batch(self, groups: Sequence[Group], config: TextSettings, renderer: Renderer) -> list[Episode]:
        """The chosen side of a pair has the advantage 1, and the rejected side -1."""
        batch, numbers = [], itertools.count()
        for group in groups:
            shaped = self.shape(group, config)
            for better, worse in match_by_reward([episode.shaped_reward for episode in shaped]):
                chosen, rejected = shaped[better], shaped[worse]
                sides = (renderer.split(side.completion or "") for side in (chosen, rejected))
                has_text = all(side.text.strip() or side.thoughts for side in sides) or bool(chosen.transcript)
                is_usable = has_text and chosen.completion_ids != rejected.completion_ids
                pair = next(numbers)
                shaped[better] = replace(chosen, pair=pair, advantage=1.0, in_loss=is_usable)
                shaped[worse] = replace(rejected, pair=pair, advantage=-1.0, in_loss=is_usable)
            batch += shaped
        return batch

    def describe_batch(self, groups: Sequence[Group], batch: Sequence[Episode]) -> Stats:
        usable = [episode.in_loss for episode in batch if episode.advantage == 1]
        return super().describe_batch(groups, batch) | {"pairs": sum(usable), "dropped_pairs": usable.count(False)}

    def select(self, minibatch: Sequence[Episode]) -> Sequence[Sequence[Episode]]:
        """The pairs, each with its chosen side first."""
        pairs = defaultdict(list)
        for episode in minibatch:
            if episode.in_loss and episode.pair is not None:
                pairs[episode.pair].append(episode)
        return [sorted(sides, key=lambda side: -(side.advantage or 0)) for sides in pairs.values()]

    def loss(self, batch: MicroBatch) -> torch.Tensor:
        reference = batch.reference_logprobs
        chosen, rejected = log_ratio(batch.logprobs, reference, batch.mask).view(-1, 2).T
        losses, margins = dpo_loss(chosen, rejected, self.beta)
        pairs = len(self.select(batch.minibatch))
        figures = {"loss": losses, "margin": margins, "pair_accuracy": margins > 0, "chosen_log_ratio": chosen}
        for name, values in figures.items():
            batch.log(name, values.sum().item() / pairs)
        return losses.sum() / pairs


def match_by_reward(rewards: Sequence[float | None]) -> list[tuple[int, int]]:
    """The best of a group with its worst, the second best with the second worst, and so on while they differ."""
    scored = {row: reward for row, reward in enumerate(rewards) if reward is not None}
    ranked = sorted(scored, key=lambda row: -scored[row])
    return [
        (better, worse) for better, worse in zip(ranked, ranked[::-1], strict=True) if scored[better] > scored[worse]
    ]


def log_ratio(logprobs: torch.Tensor, reference_logprobs: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """[B]: of each whole completion, with no allowance for its length."""
    return torch.where(mask, logprobs - reference_logprobs, 0).sum(-1)


def dpo_loss(chosen: torch.Tensor, rejected: torch.Tensor, beta: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Each pair's loss and margin, from the log-ratios of its sides."""
    margins = beta * (chosen - rejected)
    return -torch.nn.functional.logsigmoid(margins), margins
