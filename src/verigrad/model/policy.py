"""One model and its trained weights: a LoRA adapter on a frozen base, or else all of them.

The reference policy, the teacher and the best checkpoint are other values for those weights. They are swapped
in, never merged, so an adapter's base stays bit for bit as it was loaded.
"""

import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel

from verigrad.model.chat_template import template_of
from verigrad.model.decoding import PlainBatching, PlainDecoder, TreeDecoder
from verigrad.model.fast.shared_prompt import SharedPrompt
from verigrad.model.head import kind_of_head
from verigrad.model.layers import PassSynchronizer, has_checkpointed_activations
from verigrad.model.logprobs import Predictions, Scores, predict
from verigrad.model.precision import precision_of
from verigrad.model.tool_forms import call_end_ids
from verigrad.types import Exchange, Weights


def context_length_of(config: Any) -> int | None:
    """The most tokens that a prompt and its answer may have together."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    # Past this, transformers changes the frequencies for a whole batch, so a text's score would depend on the others.
    limits = [
        each["original_max_position_embeddings"]
        for each in (rope, *rope.values())
        if isinstance(each, dict) and each.get("rope_type") == "longrope"
    ]
    return min(limits, default=getattr(text, "max_position_embeddings", None))


class Policy:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        fast: bool,
        compiled: bool = False,
        plain_batching: PlainBatching = "equal",
        synchronizer: PassSynchronizer | None = None,
    ) -> None:
        # Training stays in evaluation mode too: dropout would make one completion score two ways.
        self.model = model.eval()
        self.tokenizer = tokenizer
        self.fast, self.compiled, self.plain_batching = fast, compiled, plain_batching
        self.has_adapter = isinstance(model, PeftModel)
        self._trains_in_c = self.has_adapter and not has_checkpointed_activations(model)
        self.is_sharded = synchronizer is not None
        self._synchronizer = synchronizer
        self.head_kind = kind_of_head(self.model)
        self.parameters: dict[str, torch.nn.Parameter] = {
            name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad
        }
        self.initial_weights = self.weights()
        self._shared: SharedPrompt | None = None

    def wait_for_other_ranks(self) -> None:
        """Wait until no rank has a pass left. Call it after a share of work, and before any other exchange."""
        if self._synchronizer:
            self._synchronizer.finish()

    @property
    def end_token_ids(self) -> frozenset[int]:
        """The tokens that end an answer: the tokenizer's, the generation config's, and those that end a turn."""
        configured = getattr(self.model.generation_config, "eos_token_id", None)
        ids = [*(configured if isinstance(configured, list) else [configured]), self.tokenizer.eos_token_id]
        template = template_of(self.tokenizer)
        return frozenset(token for token in ids if token is not None).union(
            template.turn_end_ids, call_end_ids(template)
        )

    @property
    def context_length(self) -> int | None:
        return context_length_of(self.model.config)

    def score(self, rows: Sequence[Exchange], temperature: float, *, entropy: bool = False) -> Scores:
        return self.predict(rows).scores(temperature, entropy=entropy)

    def predict(self, rows: Sequence[Exchange]) -> Predictions:
        shared = self._shared if torch.is_grad_enabled() else None
        if shared and any(tuple(row.prompt_ids) != shared.prompt for row in rows):
            shared = None
        compiled = self._is_pass_compiled
        return predict(self.model, rows, fast=self.fast, head_kind=self.head_kind, shared=shared, compiled=compiled)

    @property
    def _is_pass_compiled(self) -> bool:
        """The C gives a gradient to an adapter alone, and keeps every layer's activations for it."""
        return self.fast and self.compiled and (self._trains_in_c or not torch.is_grad_enabled())

    @contextmanager
    def sharing(self, prompt: Sequence[int]) -> Iterator[None]:
        """Within this, passes with a gradient run the prompt only once. The gradient is whole when it ends."""
        # FSDP needs each pass's backward pass before the next, and a checkpointed layer would fill the cache twice.
        if self.fast and len(prompt) > 1 and not (self.is_sharded or has_checkpointed_activations(self.model)):
            self._shared = SharedPrompt(self.model, prompt, compiled=self._is_pass_compiled)
        try:
            yield
            if self._shared:
                self._shared.backward()
        finally:
            self._shared = None

    @property
    def dtype(self) -> torch.dtype:
        """What it computes in."""
        return precision_of(self.model)

    def decoder(self, budget: int) -> TreeDecoder | PlainDecoder:
        """A new decoder, whose cache will seldom hold more than `budget` tokens."""
        if self.fast:
            return TreeDecoder(self.model, budget, compiled=self.compiled)
        return PlainDecoder(self.model, self.plain_batching)

    def weights(self) -> Weights:
        """A float32 copy of the trained weights."""
        return {name: parameter.detach().to(torch.float32, copy=True) for name, parameter in self.parameters.items()}

    @torch.no_grad()
    def load_weights(self, weights: Weights) -> None:
        for name, parameter in self.parameters.items():
            parameter.copy_(weights[name])

    def save(self, folder: Path) -> None:
        """Save the weights as a standard folder: PEFT's for an adapter, and transformers' for a whole model."""
        if self.has_adapter:
            own = {name: parameter.detach() for name, parameter in self.parameters.items()}
            self.model.save_pretrained(folder, state_dict=own, save_embedding_layers=False)
            # PEFT's model card is a blank form.
            (folder / "README.md").unlink(missing_ok=True)
        else:
            self.model.save_pretrained(folder, max_shard_size=sys.maxsize)
            self.tokenizer.save_pretrained(folder)
        # safetensors ignores the umask, which would keep the weights from a server that runs as another user.
        for weights in folder.glob("*.safetensors"):
            shutil.copymode(next(folder.glob("*config.json")), weights)

    def start_from(self, weights: Weights) -> None:
        self.load_weights(weights)
        self.initial_weights = self.weights()

    @contextmanager
    def using(self, weights: Weights) -> Iterator[None]:
        """Stand in other weights, leaving the trained ones and their gradients untouched."""
        trained = {name: parameter.data for name, parameter in self.parameters.items()}
        shared, self._shared = self._shared, None
        try:
            for name, parameter in self.parameters.items():
                parameter.data = weights[name].to(parameter)
            yield
        finally:
            for name, parameter in self.parameters.items():
                parameter.data = trained[name]
            self._shared = shared
