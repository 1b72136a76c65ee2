"""SA-PPO for a language model: PGD on a prompt's embeddings, and the robust KL over its completions' tokens."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from random import Random
from typing import Any
from weakref import WeakKeyDictionary

import torch

from verigrad.algorithms.adversary import climb, uniform_noise
from verigrad.algorithms.robustness import Robustness, Strength
from verigrad.model.logprobs import Chunk, Predictions, tempered
from verigrad.model.micro_batches import Rows, own_micro_batches
from verigrad.model.policy import Policy
from verigrad.model.renderer import Renderer
from verigrad.types import Episode, Exchange, Row, Stats, by_group
from verigrad.util import ranks
from verigrad.util.hashing import derive_seed

logger = logging.getLogger(__name__)

Prompt = tuple[int, ...]
_FIRST_ID = 2**30
_TOKENS_FOR_SCALE = 4096


class ShiftedPrompts:
    def __init__(self, policy: Policy, starts: Mapping[Prompt, int]) -> None:
        """Give new ids to each prompt from its start to its end. A shift is [positions, width], in this order."""
        self._embeddings = policy.model.get_input_embeddings()
        # Some models use the ids for more than their embeddings. Compiled ones do not, and decode without the model.
        self._reader = self._embeddings if policy.compiled else policy.model
        tokens: list[int] = []
        # What to give the model in each prompt's place.
        self.ids: dict[Prompt, Prompt] = {}
        for prompt, start in starts.items():
            first = _FIRST_ID + len(tokens)
            tokens += prompt[start:]
            self.ids[prompt] = (*prompt[:start], *range(first, _FIRST_ID + len(tokens)))
        self._tokens = torch.tensor(tokens, device=policy.model.device)

    @contextmanager
    def shifted_by(self, shift: torch.Tensor) -> Iterator[None]:
        given: list[torch.Tensor] = []

        def turn_back(_: Any, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            ids = arguments[0] if arguments else options["input_ids"]
            given[:] = [ids]
            tokens = torch.where(ids < _FIRST_ID, ids, self._tokens[(ids - _FIRST_ID).clamp(min=0)])
            return ((tokens,), options) if arguments else ((), options | {"input_ids": tokens})

        def add(_: Any, __: Any, embeddings: torch.Tensor) -> torch.Tensor:
            (ids,) = given
            rows = shift.index_select(0, (ids - _FIRST_ID).clamp(min=0).flatten()).view(embeddings.shape)
            return (embeddings + rows * (ids >= _FIRST_ID)[..., None]).to(embeddings.dtype)

        with (
            self._reader.register_forward_pre_hook(turn_back, with_kwargs=True),
            self._embeddings.register_forward_hook(add),
        ):
            yield


@torch.no_grad()
def typical_embeddings(policy: Policy) -> torch.Tensor:
    """Sample [tokens, width] embeddings from all over the vocabulary, as the run's first weights give them."""
    layer = policy.model.get_input_embeddings()
    # Either may be the longer: embeddings are padded, and Gemma 3's tokenizer has a token for images that they lack.
    size = min(len(policy.tokenizer), layer.num_embeddings)
    ids = torch.arange(0, size, max(1, size // _TOKENS_FOR_SCALE), device=policy.model.device)
    with policy.using(policy.initial_weights):
        return layer(ids).float()


@dataclass(frozen=True)
class Pgd:
    # In the embeddings' own units.
    radius: float
    width: int
    steps: int
    # As a share of the radius.
    step_size: float
    temperature: float
    seed: int


class EmbeddingAttack:
    """The rows of one prompt share its shift. Unless `cut` differs, each rank attacks its own prompts."""

    def __init__(
        self,
        policy: Policy,
        rows: Sequence[Exchange],
        starts: Mapping[Prompt, int],
        settings: Pgd,
        micro_batch_tokens: int,
        cut: Callable[[Policy, Rows, int], list[list[int]]] = own_micro_batches,
    ) -> None:
        self._policy, self._starts, self._settings = policy, starts, settings
        self.prompts = ShiftedPrompts(policy, starts)
        shifted = [row._replace(prompt_ids=self.prompts.ids[tuple(row.prompt_ids)]) for row in rows]
        with torch.no_grad():
            self._micro_batches = [
                (policy.predict([rows[number] for number in numbers]), [shifted[number] for number in numbers])
                for numbers in cut(policy, shifted, micro_batch_tokens)
            ]

    def random_shift(self) -> torch.Tensor:
        """Seeded by prompt, so it is the same however the rows are cut or shared."""
        settings, parts = self._settings, []
        for prompt, start in self._starts.items():
            generator = torch.Generator().manual_seed(derive_seed(settings.seed, prompt))
            parts.append(uniform_noise((len(prompt) - start, settings.width), settings.radius, generator))
        return torch.cat(parts).to(self._policy.model.device)

    def worst_shift(self) -> torch.Tensor:
        def gradient_at(shift: torch.Tensor) -> torch.Tensor:
            return sum((torch.autograd.grad(kl, shift)[0] for kl in self.divergences(shift)), torch.zeros_like(shift))

        settings = self._settings
        step = settings.step_size * settings.radius
        return climb(gradient_at, self.random_shift(), settings.radius, settings.steps, step)

    def divergences(self, shift: torch.Tensor) -> Iterator[torch.Tensor]:
        """KL(clean || shifted), summed over the completion tokens of one micro-batch at a time."""
        for clean, rows in self._micro_batches:
            with self.prompts.shifted_by(shift):
                perturbed = self._policy.predict(rows)
            yield token_kl(clean, perturbed, self._settings.temperature).sum()


class RobustPenalty:
    """Attacks some of each step's prompts, and adds their robust KL to its gradient."""

    def __init__(
        self, policy: Policy, renderer: Renderer, settings: Robustness, strength: Strength, temperature: float
    ) -> None:
        self._policy, self._renderer, self._settings = policy, renderer, settings
        self._strength, self._temperature = strength, temperature

    def backward(self, minibatch: Sequence[Episode], seed: int, micro_batch_tokens: int) -> Stats:
        """Add this rank's part of the gradient, and return its part of the figures."""
        strength, divergence = self._strength, 0.0
        groups = list(by_group(episode for episode in minibatch if episode.in_loss).values())
        attacked = Random(seed).sample(groups, self._settings.attacked_of(len(groups)))
        if attacked and strength.epsilon:
            rows = [episode.exchange for group in attacked for episode in group]
            starts = {tuple(prompt): self._renderer.question_start(prompt) for prompt, *_ in rows}
            scale, width = embedding_size(self._policy)
            step_size = self._settings.step_size
            pgd = Pgd(strength.epsilon * scale, width, strength.pgd_steps, step_size, self._temperature, seed)
            attack = EmbeddingAttack(self._policy, rows, starts, pgd, micro_batch_tokens)
            tokens = sum(len(row.own_ids) for row in rows)
            for total in attack.divergences(attack.worst_shift()):
                (strength.robust_kl_coef * total / tokens).backward()
                divergence += total.item() / tokens
        return {
            "loss": strength.robust_kl_coef * divergence,
            "sa_ppo/adversarial_ratio": len(attacked) / len(groups) / ranks.count(),
            "sa_ppo/kl_divergence": divergence,
            "sa_ppo/robust_kl_penalty": strength.robust_kl_coef * divergence,
        }

    def describe(self, round_number: int, means: Row) -> Row:
        """The round's own columns of the `update` table. `means` has those of its steps."""
        if self._settings.adversarial_ratio and means.get("sa_ppo/adversarial_ratio") == 0:
            # The settings were checked against a full batch, which the filter may not leave.
            logger.warning(
                "Round %d attacked no prompt: its minibatches had too few for adversarial_ratio.", round_number
            )
        return {**self._strength.figures, "sa_ppo/kl_method": "analytic"}


_SIZES: WeakKeyDictionary[Policy, tuple[float, int]] = WeakKeyDictionary()


def embedding_size(policy: Policy) -> tuple[float, int]:
    """The root mean square of an embedding's values, which is the unit of an attack's radius, and their number."""
    if policy not in _SIZES:
        embeddings = typical_embeddings(policy)
        _SIZES[policy] = embeddings.square().mean().sqrt().item(), embeddings.shape[1]
    return _SIZES[policy]


def token_kl(clean: Predictions, perturbed: Predictions, temperature: float) -> torch.Tensor:
    """[M], over the whole vocabulary. Both have the same completions, and `clean` gets no gradient."""

    def of_chunk(chunk: Chunk) -> list[torch.Tensor]:
        rows = chunk.predictors.new_zeros(len(chunk.distributions))
        rows[chunk.predictors] = clean.predictors[chunk.members]
        with torch.no_grad():
            target = tempered(clean.logits(rows), temperature)
        return [(target.exp() * (target - chunk.distributions)).sum(-1).index_select(0, chunk.predictors)]

    return perturbed.in_chunks(temperature, of_chunk)[0]
