"""The gradient of one optimiser step of supervised training, from TRL's SFTTrainer."""

import copy
import tempfile
from collections.abc import Sequence
from typing import Any

import torch

from verigrad.algorithms.steps import Stats, own_pieces
from verigrad.model.fast.prefix_tree import ROOT, PrefixTree
from verigrad.model.logprobs import Exchange
from verigrad.model.policy import Policy
from verigrad.model.quantization import import_bitsandbytes

_NO_LABEL = -100


class Supervisor:
    """The trainer collates and computes the loss. The step is taken outside it, so it resumes like any other."""

    def __init__(self, policy: Policy) -> None:
        import_bitsandbytes()
        from datasets import Dataset
        from trl import SFTConfig, SFTTrainer
        from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

        self._policy, model = policy, policy.model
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

    def accumulate_gradient(self, step: Sequence[Exchange], micro_batch_tokens: int) -> Stats | None:
        if not step:
            return None
        model, total = self._policy.model, 0.0
        tokens = torch.tensor(sum(len(row.completion_ids) for row in step), device=model.device)
        for _, rows in own_pieces(self._policy, step, micro_batch_tokens):
            if self._policy.fast:
                inputs = _as_tree(rows, model)
            else:
                collated = self._trainer.data_collator(list(map(_labelled, rows)))
                inputs = {name: values.to(model.device) for name, values in collated.items()}
            loss = self._trainer.compute_loss(model, inputs, num_items_in_batch=tokens)
            loss.backward()
            total += loss.item()
            # With its graph, before the next piece's.
            del loss
        return {"loss": total, "supervised_loss": total}


def _labelled(row: Exchange) -> dict[str, list[int]]:
    prompt, completion = row
    return {"input_ids": [*prompt, *completion], "labels": [*[_NO_LABEL] * len(prompt), *completion]}


def _as_tree(rows: Sequence[Exchange], model: Any) -> dict[str, Any]:
    """One row, in which prompts are shared. A position has one label, so each answer has its own last prompt token."""
    tree, labels = PrefixTree(), {}
    for prompt, completion in rows:
        node = [ROOT, *tree.add(prompt[:-1])][-1]
        for token, label in zip([prompt[-1], *completion], completion, strict=False):
            labels[node := tree.append(node, token)] = label
    inputs = tree.model_inputs(0, len(tree), [], model.dtype, model.device)
    del inputs["logits_to_keep"]
    shifted = torch.tensor([[labels.get(node, _NO_LABEL) for node in range(len(tree))]], device=model.device)
    return inputs | {"shift_labels": shifted}
