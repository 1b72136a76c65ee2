"""Log-probabilities of given completions, by the fast path or the plain one.

Shapes: B rows, T completion positions, N positions that need logits, V the vocabulary.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from verigrad.policy.prefix_tree import PrefixTree


class Exchange(NamedTuple):
    prompt_ids: Sequence[int]
    completion_ids: Sequence[int]


class Scores(NamedTuple):
    """[B, T], and zero past the end of each completion."""

    logprobs: torch.Tensor
    entropy: torch.Tensor | None


def completion_mask(lengths: Sequence[int]) -> torch.Tensor:
    """[B, T], from lengths: the padding token may also be the end token, so ids cannot tell."""
    return torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]


def score(model: Any, rows: Sequence[Exchange], temperature: float, *, fast: bool, entropy: bool = False) -> Scores:
    logits, predictor_of_token = (_tree_logits if fast else _plain_logits)(model, rows)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    distributions = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    predictors = torch.tensor(predictor_of_token, device=logits.device)
    tokens = torch.tensor([token for row in rows for token in row.completion_ids], device=logits.device)
    lengths = [len(row.completion_ids) for row in rows]

    def by_row(values: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        # Unlike indexing, index_select adds up the gradients of a repeated index in a fixed order.
        return pad_sequence(list(values.index_select(0, index).split(lengths)), batch_first=True)

    return Scores(
        by_row(distributions.flatten(), predictors * logits.shape[-1] + tokens),
        by_row(-(distributions.exp() * distributions).sum(-1), predictors) if entropy else None,
    )


def _tree_logits(model: Any, rows: Sequence[Exchange]) -> tuple[torch.Tensor, list[int]]:
    """[N, V], and for each completion token the row of those logits that predicts it."""
    tree = PrefixTree()
    needed: dict[int, int] = {}
    predictors = []
    for prompt, completion in rows:
        # The last token predicts nothing, so it is not run.
        path = tree.add([*prompt, *completion[:-1]])
        predictors += [needed.setdefault(node, len(needed)) for node in path[len(prompt) - 1 :]]
    inputs = tree.model_inputs(0, len(tree), list(needed), model.dtype, model.device)
    return model(**inputs, use_cache=False).logits[0], predictors


def _plain_logits(model: Any, rows: Sequence[Exchange]) -> tuple[torch.Tensor, list[int]]:
    sequences = [torch.tensor([*prompt, *completion[:-1]]) for prompt, completion in rows]
    ids = pad_sequence(sequences, batch_first=True).to(model.device)
    present = completion_mask([len(sequence) for sequence in sequences]).to(model.device)
    logits = model(input_ids=ids, attention_mask=present.long(), use_cache=False).logits
    in_prompt = torch.arange(ids.shape[1]) < torch.tensor([len(row.prompt_ids) - 1 for row in rows])[:, None]
    needed = logits[present & ~in_prompt.to(model.device)]
    return needed, list(range(len(needed)))
