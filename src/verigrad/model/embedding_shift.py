"""Add a shift to the embeddings of some prompt tokens.

Each shifted position is given an id of its own, past any vocabulary. So prefix trees, micro-batches and the sampler
keep such prompts apart without knowing of shifts, and the ids are turned back as they enter the model.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from verigrad.model.policy import Policy

Prompt = tuple[int, ...]
_FIRST_ID = 2**30
_TOKENS_FOR_SCALE = 4096


class ShiftedPrompts:
    def __init__(self, policy: Policy, starts: Mapping[Prompt, int]) -> None:
        """Give new ids to each prompt from its start to its end. A shift is [positions, width], in this order."""
        self._model = policy.model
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
            ids = options["input_ids"]
            given[:] = [ids]
            tokens = torch.where(ids < _FIRST_ID, ids, self._tokens[(ids - _FIRST_ID).clamp(min=0)])
            return arguments, options | {"input_ids": tokens}

        def add(_: Any, __: Any, embeddings: torch.Tensor) -> torch.Tensor:
            (ids,) = given
            rows = shift.index_select(0, (ids - _FIRST_ID).clamp(min=0).flatten()).view(embeddings.shape)
            return (embeddings + rows * (ids >= _FIRST_ID)[..., None]).to(embeddings.dtype)

        model = self._model
        with (
            model.register_forward_pre_hook(turn_back, with_kwargs=True),
            model.get_input_embeddings().register_forward_hook(add),
        ):
            yield


@torch.no_grad()
def typical_embeddings(policy: Policy) -> torch.Tensor:
    """Sample [tokens, width] embeddings from all over the vocabulary, as the run's first weights give them."""
    layer = policy.model.get_input_embeddings()
    size = len(policy.tokenizer)
    ids = torch.arange(0, size, max(1, size // _TOKENS_FOR_SCALE), device=policy.model.device)
    with policy.using(policy.initial_weights):
        return layer(ids).float()
