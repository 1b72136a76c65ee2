"""What stays in memory from stage to stage: a task stream, a renderer, a sampler, a player, a judge and a learner."""

import copy
import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Self

from verigrad.algorithms.learner import Learner
from verigrad.algorithms.registry import blaming
from verigrad.config.text_settings import TextSettings
from verigrad.envs.episodes.worlds import describe
from verigrad.envs.rewards.judge import Judge
from verigrad.loop.runtime import Stages
from verigrad.model.budgets import batch_tokens
from verigrad.model.loading import load_policy
from verigrad.model.renderer import Renderer
from verigrad.model.sampler import LocalSampler, Request
from verigrad.model.vllm.discovery import with_chosen_sampler
from verigrad.model.vllm.remote import VllmSampler
from verigrad.store.parquet import read_table
from verigrad.store.run_folder import RunFolder
from verigrad.text.actor import Actor
from verigrad.text.playing import Player
from verigrad.text.settings import TextPipeline
from verigrad.text.shown_examples import adapter_sees_examples, sees_examples_after
from verigrad.text.task_stream import TaskStream
from verigrad.types import PhaseStart, Row, Task
from verigrad.util import ranks
from verigrad.util.hashing import derive_seed

logger = logging.getLogger(__name__)


# Not a dataclass: Prefect would walk through one, model and all, on every task call.
class TextRuntime:
    """Each part starts when it is first used, so a fault in a verifier can be found before the model loads."""

    def __init__(
        self,
        pipeline: TextPipeline,
        stages: Stages,
        examples: Sequence[Task] = (),
        folder: RunFolder | None = None,
        *,
        read_only: bool = False,
    ) -> None:
        """One that is `read_only` leaves alone the adapters that the folder's run may have on a server."""
        self.pipeline, self.stages = with_chosen_sampler(pipeline), stages
        self.phase = PhaseStart(next(iter(pipeline.by_phase)), 0)
        self.config = self.pipeline.in_phase(self.phase.name)
        # Whether the stages are answering held-back tasks, and not those of a round.
        self.is_scoring = False
        self._examples, self._folder, self._read_only = examples, folder, read_only
        self._shows_examples = adapter_sees_examples(pipeline, pipeline.lora.start)
        self.tasks = TaskStream(self.pipeline, examples, folder)
        self._started = ExitStack()

    @cached_property
    def learner(self) -> Learner:
        logger.info("Loading %s.", self.pipeline.subject)
        # The other ranks are sent their weights.
        settings = self.pipeline.model_dump(mode="json", exclude={"lora": {"start"}, "schedule": True})
        ranks.announce("load", settings, self._examples)
        return Learner(load_policy(self.pipeline), self.config, self.phase)

    @property
    def examples(self) -> Sequence[Task]:
        """The solved examples that its prompts have now."""
        return self._examples if self._shows_examples else ()

    @cached_property
    def renderer(self) -> Renderer:
        return self._renderer_for(self.pipeline, self.examples)

    @cached_property
    def sampler(self) -> Actor:
        policy, config = self.learner.policy, self.config
        if config.sampler.name == "vllm":
            work = self._folder.work if self._folder and not self._read_only else None
            return Actor(VllmSampler(policy, self.pipeline, work), self._for_training)
        return Actor(LocalSampler(policy, batch_tokens(policy, config)), self._for_training)

    @cached_property
    def player(self) -> Player:
        return self._player_for(self.pipeline)

    @cached_property
    def judge(self) -> Judge:
        path = self._folder and self._folder.split("validation")
        return Judge.of(self.pipeline, read_table(path, "split").to_pylist() if path and path.exists() else ())

    def _renderer_for(self, config: TextSettings, examples: Sequence[Task]) -> Renderer:
        policy = self.learner.policy
        tools = describe(config).tools
        return Renderer(config, examples, policy.tokenizer, policy.context_length, policy.end_token_ids, tools)

    def _player_for(self, config: TextSettings) -> Player:
        player = Player(config)
        self._started.callback(player.worlds.close)
        return player

    def _for_training(self, task: Row, prompt: tuple[int, ...]) -> Request:
        config, sampler = self.config, self.config.sampler
        seed = derive_seed(config.training_seed, "rollout", task["round"], task["group"])
        return Request(prompt, config.algorithm.group_size, seed, sampler.temperature, sampler.top_k, sampler.top_p)

    def replacing(self, **parts: object) -> Self:
        """A runtime with the same policy, and some other parts."""
        names = ("judge", "learner", "renderer", "sampler", "player")
        shared = {name: getattr(self, name) for name in names if name not in parts}
        other = copy.copy(self)
        vars(other).update(shared | parts)
        return other

    def asking(self, config: TextSettings, examples: Sequence[Task] = ()) -> Self:
        """The same policy, with another pipeline's prompts, limits, tools and verifiers."""
        judge, renderer = Judge.of(config), self._renderer_for(config, examples)
        return self.replacing(judge=judge, renderer=renderer, player=self._player_for(config))

    def prompting(self, prompts: Mapping[str, tuple[int, ...]]) -> Self:
        """The same policy, given these prompts for the tasks that have these ids."""
        renderer = copy.copy(self.renderer)
        renderer.fixed_prompts = prompts
        return self.replacing(renderer=renderer)

    def showing_examples(self, shows: bool) -> Self:
        """The same policy, with the solved examples before its questions or without them."""
        if shows == self._shows_examples:
            return self
        # They are started here, so that there is one of each, and it is closed with this runtime.
        _ = self.sampler, self.player
        other = copy.copy(self)
        other._show_examples(shows)
        return other

    def as_after(self, rounds: int) -> Self:
        """With the prompts of the run's policy after so many rounds. The weights stay as they are."""
        _ = self.judge
        return self.showing_examples(sees_examples_after(self.pipeline, self._folder, rounds))

    def _show_examples(self, shows: bool) -> None:
        if shows != self._shows_examples:
            self._shows_examples = shows
            vars(self).pop("renderer", None)

    # The rest is what the loop asks of any runtime.

    def enter(self, phase: PhaseStart) -> None:
        if phase != self.phase:
            self.phase, self.config = phase, self.pipeline.in_phase(phase.name)
            self.tasks.enter(phase)
            self.learner.begin(self.config, phase)
        self._show_examples(self.pipeline.shows_examples_in(phase.name))
        # Making the algorithm's state may take seconds, which are no part of a round's time.
        with blaming(self.config.algorithm):
            _ = self.learner.optimizer

    def sample_ahead(self, round_number: int) -> None:
        if self.config.sampler.overlap and not self.config.algorithm.given:
            self.sampler.begin(self.tasks.draw(round_number, 0, self.renderer), self.renderer, self.learner.version)

    def close(self) -> None:
        self._started.close()
        if "sampler" in vars(self):
            self.sampler.engine.close()
