"""The update of a language model: one loop, which every algorithm and every rank runs."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from random import Random
from typing import Any

import torch

from verigrad.algorithms.algorithm import Algorithm
from verigrad.algorithms.batch import MicroBatch, Round
from verigrad.algorithms.embedding_attack import RobustPenalty
from verigrad.algorithms.optimizer import Optimizer, summarise
from verigrad.algorithms.whitening import measure_inputs, whiten_untrained
from verigrad.config.text_settings import TextSettings
from verigrad.model.budgets import micro_batch_tokens
from verigrad.model.fast.compiled import compiler_version
from verigrad.model.loading import read_adapter
from verigrad.model.micro_batches import by_shared_prompt, logprobs_of, own_micro_batches
from verigrad.model.policy import Policy
from verigrad.model.renderer import Renderer
from verigrad.model.stored_weights import fitted_checkpoint
from verigrad.types import Episode, PhaseStart, Row, Stats, Weights, by_group
from verigrad.util import ranks
from verigrad.util.errors import InputError
from verigrad.util.hashing import derive_seed
from verigrad.util.memory import TokenBudget
from verigrad.util.terminal import say_if_quiet


class Learner:
    """Holds all that training changes: the policy, the algorithm's state, the optimiser and the moving average."""

    def __init__(self, policy: Policy, config: TextSettings, phase: PhaseStart) -> None:
        self.policy = policy
        # The number of optimiser steps so far.
        self.version = 0
        self.begin(config, phase)

    def begin(self, config: TextSettings, phase: PhaseStart) -> None:
        """Start a phase from the weights as they are, with everything else anew, as a run of its own would."""
        self.config, self.phase = config, phase
        self.algorithm: Algorithm = config.algorithm
        self.reference = self.policy.weights() if phase.rounds_before else self.policy.initial_weights
        self.average = self.policy.weights() if config.ema.enabled or self.algorithm.needs_average else None
        tokens = micro_batch_tokens(self.policy, config)
        self.budget = TokenBudget(tokens, "training.micro_batch_tokens", can_retry=not self.policy.is_sharded)
        vars(self).pop("state", None)
        vars(self).pop("optimizer", None)

    def train(self, round_number: int, episodes: Sequence[Episode], renderer: Renderer) -> Row:
        """Take a round's optimiser steps on its batch, and return their means."""
        config, trained = self.config, self.optimizer.parameters.values()
        round_in_phase = round_number - self.phase.rounds_before
        steps_a_round = config.training.epochs * min(config.training.minibatches, config.training.prompts_per_round)
        self._begin_whitening(episodes)
        self._copy_leaders_state()
        this_round, episodes = self.prepare(episodes)
        penalty = self._robust_penalty(round_in_phase, renderer)

        steps = []
        for number, minibatch in enumerate(self._minibatches(round_number, episodes)):
            if not self.algorithm.select(minibatch):
                continue
            seed = derive_seed(config.seed, "attack", round_number, number)
            # If memory runs out, the gradient is computed again in smaller micro-batches.
            stats = self.budget.spend(partial(self.backward, this_round, minibatch, penalty=penalty, seed=seed))
            self.policy.wait_for_other_ranks()
            ranks.add_gradients(trained)
            stats = _added(ranks.gather(stats)) | this_round.stats
            if ranks.own() == 0:
                update = (round_in_phase - 1) * steps_a_round + number
                stats |= self.optimizer.step(update, config.planned_rounds * steps_a_round)
            ranks.copy_leaders(trained)
            steps.append(stats)
            say_if_quiet("Training: %d of this round's %d updates.", number + 1, steps_a_round)

        self.version += len(steps)
        means = this_round.stats | summarise(steps, config)
        return means | (penalty.describe(round_number, means) if penalty else {})

    def _begin_whitening(self, episodes: Sequence[Episode]) -> None:
        """From a phase's first batch. Only the first rank resumes, so it says whether that has been seen."""
        is_wanted = self.config.training.whitening and self.policy.has_adapter and episodes
        if is_wanted and not ranks.gather(bool(self.optimizer.whitenings))[0]:
            rows = sorted((group[0].exchange for group in by_group(episodes).values()), key=lambda row: [*row[0]])
            self.optimizer.whitenings = measure_inputs(self.policy, rows)
            whiten_untrained(self.policy, self.optimizer.whitenings)
            self.average = self.average and self.policy.weights()

    def backward(
        self,
        this_round: Round,
        minibatch: Sequence[Episode],
        tokens: int,
        penalty: RobustPenalty | None = None,
        seed: int = 0,
    ) -> Stats:
        """Leave this rank's part of one step's gradient in the weights, and return its part of the figures."""
        self.optimizer.zero_grad()
        selected = self.algorithm.select(minibatch)
        rows = [[episode.exchange for episode in together] for together in selected]
        parts: list[Stats] = []
        planned = own_micro_batches(self.policy, rows, tokens)
        for prompt, run in by_shared_prompt(rows, planned):
            with self.policy.sharing(prompt):
                for members in run:
                    episodes = [episode for member in members for episode in selected[member]]
                    parts.append(self._add_gradient(MicroBatch(this_round, episodes, minibatch, tokens)))
                    if len(parts) < len(planned):
                        say_if_quiet("Training: %d of this update's %d micro-batches.", len(parts), len(planned))
        if penalty:
            parts.append(penalty.backward(minibatch, seed, tokens))
        return _added(parts)

    def _add_gradient(self, batch: MicroBatch) -> Stats:
        loss = self.algorithm.loss(batch)
        if not (isinstance(loss, torch.Tensor) and loss.numel() == 1 and loss.requires_grad):
            raise TypeError("loss should return one number that has a gradient, such as batch.token_mean(...)")
        loss.backward()
        return {"loss": loss.item(), **batch.stats, **self._logprob_gap(batch)}

    def prepare(self, episodes: Sequence[Episode]) -> tuple[Round, Sequence[Episode]]:
        """Work out what has to be known from before the round's first update."""
        metrics = self.algorithm.all_metrics()
        this_round = Round(self.config, self.policy, self.reference, self.average, self.state, self.budget, metrics)
        if self.algorithm.uses_old_logprobs:
            episodes = self._with_old_logprobs(this_round, episodes)
        return this_round, self.algorithm.prepare(this_round, episodes)

    def _with_old_logprobs(self, this_round: Round, episodes: Sequence[Episode]) -> list[Episode]:
        """Where the sampler is the trainer's own model, its log-probabilities are the old ones, with no second pass."""
        cap, old = self.config.tis_cap, {}
        active = [episode for episode in episodes if episode.in_loss]
        if cap and active:
            exchanges = [episode.exchange for episode in active]
            found = logprobs_of(self.policy, exchanges, self.config.sampler.temperature, self.budget)
            this_round.stats |= sampler_gaps(found, [episode.sampler_logprobs or () for episode in active], cap)
            old = dict(zip(active, found, strict=True))
        return [replace(episode, old_logprobs=old.get(episode, episode.sampler_logprobs)) for episode in episodes]

    def _logprob_gap(self, batch: MicroBatch) -> Stats:
        if not self.algorithm.uses_old_logprobs or "logprobs" not in vars(batch):
            return {}
        return {"logprob_gap": (batch.logprobs - batch.old_logprobs).abs().max().item()}

    def _minibatches(self, round_number: int, episodes: Sequence[Episode]) -> Iterator[list[Episode]]:
        """Minibatches of whole groups. Prompts that begin alike go together, so their beginning is computed once."""
        groups = sorted(by_group(episodes).values(), key=lambda group: list(group[0].prompt_ids))
        count = min(self.config.training.minibatches, len(groups))
        minibatches = [groups[len(groups) * i // count : len(groups) * (i + 1) // count] for i in range(count)]
        rng = Random(derive_seed(self.config.seed, "minibatches", round_number))
        for _ in range(self.config.training.epochs):
            for minibatch in rng.sample(minibatches, count):
                yield list(itertools.chain(*minibatch))

    def _robust_penalty(self, round_in_phase: int, renderer: Renderer) -> RobustPenalty | None:
        attack = self.algorithm.attack
        if attack is None:
            return None
        strength = attack.strength_in(self.config, round_in_phase)
        return RobustPenalty(self.policy, renderer, attack, strength, self.config.sampler.temperature)

    def update_average(self, *, has_moved: bool) -> float | None:
        """Move the average towards the policy, and return how far apart they are."""
        if self.average is None:
            return None
        current = self.policy.weights()
        if has_moved:
            self.average = ema_update(self.average, current, self.config.ema.tau)
        return math.hypot(*(self.average[name].dist(value).item() for name, value in current.items()))

    @cached_property
    def state(self) -> dict[str, Any]:
        """The algorithm's own. It is made only for training, and from a seed, so that a resume makes the same."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(self.config.seed, "state", self.phase.name))
            state = self.algorithm.make_state(self.policy)
        return {name: part.to(self.device) for name, part in _checked(state).items()}

    @cached_property
    def optimizer(self) -> Optimizer:
        modules = {name: part for name, part in self.state.items() if isinstance(part, torch.nn.Module)}
        own = dict(torch.nn.ModuleDict(modules).named_parameters())
        return Optimizer(self.policy.parameters | own, self.config.training)

    def _untrained_state(self) -> Weights:
        """The algorithm's tensors, and its modules' buffers."""
        found: Weights = {}
        for name, part in _checked(self.state).items():
            found |= {name: part} if isinstance(part, torch.Tensor) else dict(part.named_buffers(name))
        return found

    def _copy_leaders_state(self) -> None:
        """Only the first rank resumes and takes steps."""
        others = [each[name] for each in (self.reference, self.average) if each for name in self.policy.parameters]
        ranks.copy_leaders([*self.optimizer.parameters.values(), *others])
        for tensor in self._untrained_state().values():
            ranks.copy_leaders([tensor])

    def checkpoint(self) -> dict[str, Weights]:
        return self.optimizer.checkpoint() | {
            "ema": self.average or {},
            "reference": self.reference if self.phase.rounds_before else {},
            "algorithm": {name: tensor.detach().clone() for name, tensor in self._untrained_state().items()},
        }

    def restore(self, tensors: dict[str, Weights]) -> Weights:
        tensors = fitted_checkpoint(tensors, self.policy.initial_weights)
        if lost := sorted(tensors["policy"].keys() - self.optimizer.parameters.keys()):
            raise InputError(
                f"lora.targets: the stored rounds also trained {lost[0]}, which today's default leaves out."
            )

        def on_device(part: str) -> Weights:
            return {name: value.to(self.device) for name, value in tensors.get(part, {}).items()}

        self.optimizer.restore(tensors)
        self.average = on_device("ema") or None
        self.reference = on_device("reference") or self.reference
        for name, tensor in self._untrained_state().items():
            tensor.data = on_device("algorithm")[name]
        return tensors["best"]

    @property
    def device(self) -> torch.device:
        return self.policy.model.device

    def read_weights(self, folder: Path) -> Weights:
        return read_adapter(folder, self.policy)

    def describe(self) -> Row:
        """What decides the rounding."""
        dtype = str(self.policy.dtype).removeprefix("torch.")
        compiler = compiler_version() if self.policy.compiled else None
        return {"fast_path": self.policy.fast, "compiler": compiler, "device": self.device.type, "dtype": dtype}


def _checked(state: dict[str, Any]) -> dict[str, Any]:
    for name, part in state.items():
        if not isinstance(part, torch.Tensor | torch.nn.Module):
            raise TypeError(f"the state '{name}' is a {type(part).__name__}. Only tensors and modules can be saved")
    return state


def _added(parts: Sequence[Stats]) -> Stats:
    """Figures add up over micro-batches and ranks, but for the largest gap."""
    total: Stats = {}
    for name, value in itertools.chain.from_iterable(part.items() for part in parts):
        total[name] = max(total.get(name, 0.0), value) if name == "logprob_gap" else total.get(name, 0.0) + value
    return total


def sampler_gaps(own: Sequence[Sequence[float]], sampled: Sequence[Sequence[float]], tis_cap: float) -> Stats:
    """How far a server's log-probabilities are from the trainer's."""
    trainers, samplers = (torch.tensor([*itertools.chain(*rows)], dtype=torch.float64) for rows in (own, sampled))
    gaps = trainers - samplers
    return {
        "logprob_gap": gaps.abs().max().item(),
        "mean_logprob_gap": gaps.abs().mean().item(),
        "truncated_share": (gaps.exp() > tis_cap).double().mean().item(),
    }


def ema_update(average: Weights, current: Weights, tau: float) -> Weights:
    """Keeps the dtype of `average`. In bfloat16, a small `tau` would round every update away."""
    return {name: value.lerp(current[name].to(value), tau) for name, value in average.items()}
