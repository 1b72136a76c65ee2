"""Log-probabilities of given completions, by the fast path or the plain one.

Shapes: B rows, T of the model's own tokens in a completion, N positions that need logits, V the vocabulary.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress, repeat
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from verigrad.model.fast.attention import layout_of, model_inputs
from verigrad.model.fast.compiled_tree import run_tree
from verigrad.model.fast.prefix_tree import Chain, PrefixTree
from verigrad.model.fast.shared_prompt import SharedPrompt
from verigrad.model.head import Head, HeadKind, fused_logprobs, head_of, rows_in_a_chunk
from verigrad.model.tensors import on_device
from verigrad.types import Exchange


class Scores(NamedTuple):
    """Each completion token's log-probability and entropy: [B, T], and zero past the end of a completion."""

    logprobs: torch.Tensor
    entropy: torch.Tensor | None


class Chunk(NamedTuple):
    """Some m of the M tokens, and the n distributions that predict them."""

    # [n, V] log-probabilities.
    distributions: torch.Tensor
    # [m] each: a token's row among the n, its id, and its number among the M.
    predictors: torch.Tensor
    tokens: torch.Tensor
    members: torch.Tensor
    # The same as `members`, for choices that the host makes without waiting for a GPU.
    members_on_host: torch.Tensor

    def scores(self, *, entropy: bool) -> list[torch.Tensor]:
        """[m] log-probabilities, and entropies if they are asked for."""
        found = [pick(self.distributions, self.predictors, self.tokens[:, None])[:, 0]]
        if entropy:
            found.append(-(self.distributions.exp() * self.distributions).sum(-1).index_select(0, self.predictors))
        return found


@dataclass(frozen=True)
class Predictions:
    """What a model computed before each of a batch's M completion tokens. Equal beginnings share one of the N."""

    # [N, hidden size]: what the output layer reads.
    states: torch.Tensor
    # `head` makes logits of these. They are the states, or else the logits themselves if the head is not separable.
    features: torch.Tensor
    head: Head
    chunk_size: int
    # [M] each.
    predictors: torch.Tensor
    tokens: torch.Tensor
    lengths: list[int]
    # The output layer, if it can be fused with the log-softmax.
    fusible: torch.nn.Linear | None = None

    def logits(self, rows: torch.Tensor | slice) -> torch.Tensor:
        logits = self.head(self.features[rows])
        return logits.to(torch.promote_types(logits.dtype, torch.float32))

    def scores(self, temperature: float, *, entropy: bool = False) -> Scores:
        if self.fusible and not entropy:
            found = fused_logprobs(self.states, self.fusible, self.predictors, self.tokens, temperature)
            return self.as_scores([found])
        return self.as_scores(self.in_chunks(temperature, lambda chunk: chunk.scores(entropy=entropy)))

    def as_scores(self, values: Sequence[torch.Tensor]) -> Scores:
        return Scores(self.by_row(values[0]), self.by_row(values[1]) if len(values) > 1 else None)

    def in_chunks(
        self, temperature: float, compute: Callable[[Chunk], Sequence[torch.Tensor]], *, by_token: bool = False
    ) -> Sequence[torch.Tensor]:
        """[M] of each [m] that `compute` gives, with one chunk's logits in memory at a time.

        A chunk has a bounded number of distributions, or with `by_token` of tokens.
        """

        device, on_host = self.tokens.device, self.predictors.cpu()

        def run(numbers: torch.Tensor) -> Sequence[torch.Tensor]:
            members = on_device(numbers, device)
            first, last = map(int, on_host[numbers].aminmax())
            distributions = tempered(self.logits(slice(first, last + 1)), temperature)
            return compute(
                Chunk(distributions, self.predictors[members] - first, self.tokens[members], members, numbers)
            )

        if len(self.tokens if by_token else self.features) <= self.chunk_size:
            return run(torch.arange(len(self.tokens)))
        order = on_host.argsort(stable=True)
        sizes = self.chunk_size if by_token else (on_host // self.chunk_size).bincount().tolist()
        *earlier, last = order.split(sizes)
        # The backward pass computes each chunk again, but for the last, which it starts with.
        parts = [
            checkpoint(partial(run, numbers), use_reentrant=False, preserve_rng_state=False) for numbers in earlier
        ]
        places = on_device(order.argsort(), device)
        return [torch.cat(values).index_select(0, places) for values in zip(*parts, run(last), strict=True)]

    def at_tokens(self, values: torch.Tensor) -> torch.Tensor:
        """Spread [N] values, one for each distribution, over the [B, T] tokens."""
        return self.by_row(values.index_select(0, self.predictors))

    def by_row(self, values: torch.Tensor) -> torch.Tensor:
        """Pad [M] values, one for each token, to [B, T]."""
        return pad_sequence(list(values.split(self.lengths)), batch_first=True)


def pick(distributions: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """Take [M, K] values from [N, V] distributions, at [M] rows and [M, K] columns."""
    # Unlike indexing, index_select adds up the gradients of a repeated index in a fixed order.
    flat = rows[:, None] * distributions.shape[-1] + columns
    return distributions.flatten().index_select(0, flat.flatten()).view_as(flat)


def completion_mask(lengths: Sequence[int]) -> torch.Tensor:
    """The [B, T] mask of real tokens. It comes from lengths, since the padding token may also be the end token."""
    return torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]


def tempered(logits: torch.Tensor, temperature: float) -> torch.Tensor:
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


def predict(
    model: Any,
    rows: Sequence[Exchange],
    *,
    fast: bool,
    head_kind: HeadKind = "inseparable",
    shared: SharedPrompt | None = None,
    compiled: bool = False,
) -> Predictions:
    """Run a model over prompts and their completions. Unless the head is inseparable, no logits are computed yet."""
    separable, layer = head_kind != "inseparable", model.get_output_embeddings()
    if compiled:
        tree = _tree_of(rows, shared)
        outputs, _ = run_tree(model, tree.tokens, tree.positions, tree.chains, shared.past() if shared else None)
        states = features = model.get_decoder().norm(outputs[tree.wanted])
        predictors, vocabulary = tree.predictors, layer.out_features
    else:
        inputs, needed, predictors = _as_tree(model, rows, shared) if fast else _as_padded_batch(model, rows)
        read = []

        def take_states(_: Any, given: tuple[torch.Tensor]) -> torch.Tensor:
            read.append(given[0][needed])
            return given[0][:, :0] if separable else given[0]

        with layer.register_forward_pre_hook(take_states):
            logits = model(**inputs, use_cache="cache" in inputs).logits
        states, features, vocabulary = read[0], read[0] if separable else logits[needed], logits.shape[-1]
    return Predictions(
        states,
        features,
        head_of(model) if separable or compiled else torch.nn.Identity(),
        rows_in_a_chunk(states.device, vocabulary),
        on_device(predictors, states.device),
        on_device([token for row in rows for token in row.own_ids], states.device),
        [len(row.own_ids) for row in rows],
        layer if fast and head_kind == "linear" else None,
    )


class _Tree(NamedTuple):
    """The nodes that are run, the N of them that predict a token, and each token's row among those."""

    tokens: list[int]
    positions: list[int]
    chains: list[Chain]
    wanted: list[int]
    predictors: list[int]


def _tree_of(rows: Sequence[Exchange], shared: SharedPrompt | None) -> _Tree:
    """A `shared` prompt is that of every row, so its tokens are the first nodes, and are not run."""
    tree = PrefixTree()
    needed: dict[int, int] = {}
    predictors = []
    for prompt, completion, sampled in rows:
        # The last token predicts nothing, so it is not run.
        path = tree.add([*prompt, *completion[:-1]])
        before_own = compress(path[len(prompt) - 1 :], sampled or repeat(True))
        predictors += [needed.setdefault(node, len(needed)) for node in before_own]
    start = shared.length if shared else 0
    wanted = [node - start for node in needed]
    return _Tree(tree.tokens[start:], tree.positions[start:], tree.chains(start, len(tree)), wanted, predictors)


# The model's arguments, the index that leaves [N, ...] of its output, and each token's row among those N.
_Layout = tuple[dict[str, Any], tuple[torch.Tensor, ...] | int, list[int]]


def _as_tree(model: Any, rows: Sequence[Exchange], shared: SharedPrompt | None) -> _Layout:
    tree = _tree_of(rows, shared)
    inputs = model_inputs(model, tree.tokens, tree.positions, layout_of(tree.chains, model.device), tree.wanted)
    return inputs | ({"cache": shared.cache()} if shared else {}), 0, tree.predictors


def _as_padded_batch(model: Any, rows: Sequence[Exchange]) -> _Layout:
    sequences = [torch.tensor([*prompt, *completion[:-1]]) for prompt, completion, _ in rows]
    predicts_own = [
        torch.tensor([False] * (len(prompt) - 1) + list(sampled or [True] * len(completion)))
        for prompt, completion, sampled in rows
    ]
    ids = on_device(pad_sequence(sequences, batch_first=True), model.device)
    needed = pad_sequence(predicts_own, batch_first=True).nonzero()
    # The padding comes last, where no token sees it. A mask that hid it would rule out the causal kernels.
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return inputs, tuple(on_device(needed.T, model.device)), list(range(len(needed)))
