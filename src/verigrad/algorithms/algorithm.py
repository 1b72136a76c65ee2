"""The base class of every algorithm. Its fields are the `algorithm` section of a pipeline.

Checking a pipeline imports its algorithm, so this file and most others here import torch only where they use it.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Field, model_validator

from verigrad.algorithms.robustness import Robustness
from verigrad.config.values import Integer, Section
from verigrad.types import Episode, Metric, Stats, Task

if TYPE_CHECKING:
    from torch import Tensor, nn

    from verigrad.algorithms.batch import MicroBatch, Round
    from verigrad.config.text_settings import TextSettings
    from verigrad.model.policy import Policy
    from verigrad.model.renderer import Renderer

MAX_GROUP_SIZE = 4096
# The episodes of one task.
Group = Sequence[Episode]


class GivenAnswers(NamedTuple):
    """Where the answers come from that an algorithm trains on in place of sampled ones."""

    source: Literal["references", "pairs", "rollouts"]
    # The file of pairs, or the other run. None means this run's own tasks or rollouts.
    path: str | None = None


class Hinted(NamedTuple):
    """Tasks on which `verigrad check` can try whether one kind of hint helps a teacher."""

    hint: str
    advice: str
    # Each task with its teacher's prompt, or with None if that does not fit.
    cases: list[tuple[Task, Sequence[int] | None]]


class Algorithm(Section):
    """Decides what each episode should teach, and turns that into a loss. A subclass needs only `loss`."""

    name: str
    group_size: Annotated[Integer, Field(ge=2, le=MAX_GROUP_SIZE)] = 16

    # What the class logs, by column of the `metrics` table. Those of its base classes count too.
    metrics: ClassVar[dict[str, Metric]] = {}
    # Whether the loss compares the policy with the one that sampled the answers.
    uses_old_logprobs: ClassVar[bool] = True
    # Settings that share their name with another algorithm's and not their meaning, so neither inherits them.
    not_inherited: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _has_no_kl_penalty(cls, values: Any) -> Any:
        """A class without the penalty takes `beta: 0`, so that a pipeline can change to it by the name alone."""
        keeps_it = "beta" in cls.model_fields or cls.model_config.get("extra") == "allow"
        if not keeps_it and isinstance(values, dict) and values.get("beta") == 0:
            return {key: value for key, value in values.items() if key != "beta"}
        return values

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"{name} would be lost on resume. Keep what changes in the state from make_state")

    # Stage 4, the filter: from judged groups to the batch.

    def has_signal(self, groups: Sequence[Group]) -> list[bool]:
        """Whether each group can teach anything. A run stops when none has for some rounds."""
        return [rewards_differ(group) for group in groups]

    def make_batch(self, groups: Sequence[Group], config: TextSettings, renderer: Renderer) -> list[Episode]:
        """The episodes to train on, each with its shaped reward and its advantage."""
        return [episode for group in groups for episode in self._with_advantages(self.shape(group, config))]

    def shape(self, group: Group, config: TextSettings) -> list[Episode]:
        """Give each episode the reward that it is trained on, and mask those that have none."""
        rewards = [episode.judged.reward for episode in group]
        return [
            replace(episode, shaped_reward=reward, in_loss=reward is not None)
            for episode, reward in zip(group, rewards, strict=True)
        ]

    def advantages(self, rewards: Tensor) -> Tensor:
        """How much better each episode of one group did than expected, from their shaped rewards."""
        return rewards - rewards.mean()

    def _with_advantages(self, group: Group) -> list[Episode]:
        import torch

        scored = [episode for episode in group if episode.shaped_reward is not None]
        found: dict[Episode, float] = {}
        # An answer whose peers all went unscored has nothing to be compared with.
        if len(scored) > 1 or len(scored) == len(group):
            rewards = torch.tensor([episode.shaped_reward for episode in scored], dtype=torch.float64)
            advantages = torch.as_tensor(self.advantages(rewards), dtype=torch.float64)
            if advantages.shape != rewards.shape or not advantages.isfinite().all():
                raise ValueError(f"advantages gave {advantages.tolist()} for the rewards {rewards.tolist()}")
            found = dict(zip(scored, advantages.tolist(), strict=True))
        return [replace(episode, advantage=found.get(episode, 0.0)) for episode in group]

    def describe_batch(self, groups: Sequence[Group], batch: Sequence[Episode]) -> Stats:
        """The round's figures that need no model, from all the groups that it drew and the batch made of them."""
        return {"signal_share": fmean(self.has_signal(groups))}

    # Stage 5, the update. learner.py calls these.

    def make_state(self, policy: Policy) -> dict[str, nn.Module | Tensor]:
        """What lasts from round to round, by name. All of it is checkpointed, and a module is trained too."""
        return {}

    def prepare(self, this_round: Round, episodes: Sequence[Episode]) -> Sequence[Episode]:
        """Work out once, before the round's first update, what the loss will need. The state may change only here."""
        return episodes

    def select(self, minibatch: Sequence[Episode]) -> Sequence[Sequence[Episode]]:
        """The episodes whose loss is computed, in sets that must share a micro-batch. With none, there is no step."""
        return [[episode] for episode in minibatch if episode.in_loss]

    @abstractmethod
    def loss(self, batch: MicroBatch) -> Tensor:
        """This micro-batch's part of the step's loss. The parts are added up, as `batch.token_mean` allows for."""

    # What the rest of a run needs to know.

    @property
    def title(self) -> str:
        return self.name.rpartition(":")[2] if ":" in self.name else self.name.upper()

    @property
    def draws(self) -> int:
        """How often a round may draw tasks to fill its batch."""
        return 1

    @property
    def given(self) -> GivenAnswers | None:
        """None for an algorithm that samples its answers."""
        return None

    @property
    def attack(self) -> Robustness | None:
        """The attack on the prompts' embeddings that the learner adds to each step."""
        return None

    @property
    def advantages_cancel(self) -> bool:
        """Whether the loss is near zero however well it learns, since each group's advantages sum to zero."""
        return False

    @property
    def needs_average(self) -> bool:
        """Whether the loss reads the moving average of the weights."""
        return False

    @property
    def has_teacher(self) -> bool:
        return False

    @property
    def reads_feedback(self) -> bool:
        return False

    def hinted_tasks(self, groups: Sequence[Group], renderer: Renderer) -> list[Hinted]:
        return []

    def all_metrics(self) -> dict[str, Metric]:
        declared = (vars(base).get("metrics", {}) for base in reversed(type(self).__mro__))
        metrics = {name: metric for own in declared for name, metric in own.items()}
        return metrics | (self.attack.metrics if self.attack else {})

    def conflicts(self, config: TextSettings) -> dict[str, str]:
        """Settings, such as "reprompt.in_examples", that do not go with another section's, each with the cause."""
        return {}

    def overruled(self, written: dict[str, Any]) -> dict[str, str]:
        """Settings whose written value was replaced by the default, each with the cause."""
        return {}


def rewards_differ(episodes: Sequence[Episode]) -> bool:
    return len({episode.judged.reward for episode in episodes} - {None}) > 1
