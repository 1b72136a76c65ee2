"""Supervised training on given answers. TRL's SFTTrainer computes the loss, and the learner takes the steps."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import torch
from pydantic import Field, model_validator

from verigrad.algorithms.algorithm import MAX_GROUP_SIZE, Algorithm, GivenAnswers, Group
from verigrad.algorithms.batch import MicroBatch
from verigrad.config.text_settings import TextSettings
from verigrad.config.values import Integer, Text
from verigrad.types import Episode, Exchange, Metric

if TYPE_CHECKING:
    from verigrad.model.policy import Policy
    from verigrad.model.renderer import Renderer

_NO_LABEL = -100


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

    def make_state(self, policy: Policy) -> dict[str, torch.nn.Module | torch.Tensor]:
        return {"cross_entropy": CrossEntropy(policy)}

    def loss(self, batch: MicroBatch) -> torch.Tensor:
        tokens = batch.aggregation("token_mean").denominator
        rows = [episode.exchange for episode in batch.episodes]
        loss: torch.Tensor = batch.round.state["cross_entropy"](batch.round.policy, rows, tokens)
        batch.log("supervised_loss", loss)
        return loss


class CrossEntropy(torch.nn.Module):
    """TRL's loss on some answers, divided by a number of tokens. It has no weights of its own."""

    def __init__(self, policy: Policy) -> None:
        from verigrad.model.quantization import import_bitsandbytes

        super().__init__()
        import_bitsandbytes()
        from datasets import Dataset
        from trl import SFTConfig, SFTTrainer
        from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

        model = policy.model
        uses_cache = getattr(model.config, "use_cache", None)
        with tempfile.TemporaryDirectory() as unused:
            settings = SFTConfig(
                output_dir=unused,
                use_cpu=model.device.type == "cpu",
                bf16=False,
                activation_checkpointing=False,
                report_to="none",
                dataset_kwargs={"skip_prepare_dataset": True},
            )
            # The policy is on one device, however many the machine has.
            settings._n_gpu = min(settings.n_gpu, 1)
            self._trainer: Any = SFTTrainer(
                model,
                settings,
                # Padding is masked, so any id serves. Left to choose one, the trainer would write it into the model.
                DataCollatorForLanguageModeling(pad_token_id=0),
                Dataset.from_list([_labelled(Exchange([0], [0]))]),
                processing_class=copy.deepcopy(policy.tokenizer),
            )
        model.eval()
        if uses_cache is not None:
            model.config.use_cache = uses_cache

    def forward(self, policy: Policy, rows: Sequence[Exchange], tokens: int) -> Any:
        model = policy.model
        if policy.fast:
            inputs = _as_tree(rows, model)
        else:
            collated = self._trainer.data_collator(list(map(_labelled, rows)))
            inputs = {name: values.to(model.device) for name, values in collated.items()}
        return self._trainer.compute_loss(model, inputs, num_items_in_batch=torch.tensor(tokens, device=model.device))


def _labelled(row: Exchange) -> dict[str, list[int]]:
    prompt, completion = row
    return {"input_ids": [*prompt, *completion], "labels": [*[_NO_LABEL] * len(prompt), *completion]}


def _as_tree(rows: Sequence[Exchange], model: Any) -> dict[str, Any]:
    """One row, in which prompts are shared. A position has one label, so each answer has its own last prompt token."""
    from verigrad.model.fast.prefix_tree import ROOT, PrefixTree

    tree, labels = PrefixTree(), {}
    for prompt, completion in rows:
        node = [ROOT, *tree.add(prompt[:-1])][-1]
        for token, label in zip([prompt[-1], *completion], completion, strict=False):
            node = tree.append(node, token)
            labels[node] = label
    inputs = tree.model_inputs(0, len(tree), [], model.dtype, model.device)
    del inputs["logits_to_keep"]
    shifted = torch.tensor([[labels.get(node, _NO_LABEL) for node in range(len(tree))]], device=model.device)
    return inputs | {"shift_labels": shifted}
