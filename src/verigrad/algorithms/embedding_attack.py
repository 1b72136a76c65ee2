"""SA-PPO for a language model: PGD on a prompt's embeddings, and the robust KL over its completions' tokens."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from verigrad.algorithms.adversary import climb, uniform_noise
from verigrad.algorithms.steps import own_pieces
from verigrad.model.embedding_shift import Prompt, ShiftedPrompts
from verigrad.model.logprobs import Chunk, Exchange, Predictions, tempered
from verigrad.model.policy import Policy
from verigrad.util.hashing import derive_seed

Pieces = Callable[[Policy, Sequence[Exchange], int], Iterator[tuple[list[int], list[Exchange]]]]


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
    """The rows of one prompt share its shift. With `own_pieces`, each rank attacks its own share of the prompts."""

    def __init__(
        self,
        policy: Policy,
        rows: Sequence[Exchange],
        starts: Mapping[Prompt, int],
        settings: Pgd,
        micro_batch_tokens: int,
        cut: Pieces = own_pieces,
    ) -> None:
        self._policy, self._starts, self._settings = policy, starts, settings
        self.prompts = ShiftedPrompts(policy, starts)
        shifted = [Exchange(self.prompts.ids[tuple(prompt)], completion) for prompt, completion in rows]
        with torch.no_grad():
            self._pieces = [
                (policy.predict([rows[index] for index in piece]), part)
                for piece, part in cut(policy, shifted, micro_batch_tokens)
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
        for clean, rows in self._pieces:
            with self.prompts.shifted_by(shift):
                perturbed = self._policy.predict(rows)
            yield token_kl(clean, perturbed, self._settings.temperature).sum()


def token_kl(clean: Predictions, perturbed: Predictions, temperature: float) -> torch.Tensor:
    """[M], over the whole vocabulary. Both have the same completions, and `clean` gets no gradient."""

    def of_chunk(chunk: Chunk) -> list[torch.Tensor]:
        rows = chunk.predictors.new_zeros(len(chunk.distributions))
        rows[chunk.predictors] = clean.predictors[chunk.members]
        with torch.no_grad():
            target = tempered(clean.logits(rows), temperature)
        return [(target.exp() * (target - chunk.distributions)).sum(-1).index_select(0, chunk.predictors)]

    return perturbed.in_chunks(temperature, of_chunk)[0]
