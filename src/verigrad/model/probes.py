"""Try a model on a few tokens, to find which quick ways compute what its plain forward pass does."""

import math
from collections.abc import Callable
from typing import Any, get_args

import torch

from verigrad.model.decoding import PlainBatching, PlainDecoder, TreeDecoder
from verigrad.model.fast.attention import use_tree_attention
from verigrad.model.fast.compiled import CompileError, library
from verigrad.model.logprobs import predict
from verigrad.model.precision import precision_of
from verigrad.types import Exchange

_FLOAT32_TOLERANCE, _HALF_TOLERANCE = 1e-3, 0.5
_SHARING = [Exchange([5, 6, 12], [13, 14]), Exchange([5, 6, 12], [15, 9, 8]), Exchange([5, 6, 7], [9, 10, 11])]
_UNEVEN = [*_SHARING, Exchange(list(range(5, 21)), [9, 10, 11])]
_BUDGET = 64


@torch.no_grad()
def try_fast_path(model: Any) -> str | None:
    """Set a model up for the fast path, or leave it as it was and say why it cannot take it."""
    config = model.config.get_text_config()
    # A short probe cannot see how far back a layer looks, so the configuration has to say.
    kinds = set(getattr(config, "layer_types", None) or getattr(config, "attention_layers", None) or ())
    if kinds - {"full_attention", "sliding_attention", "global"}:
        return "some of its layers attend neither to the whole text nor to a sliding window"
    expected, attention = _logprobs(model, _UNEVEN, fast=False), model.config._attn_implementation
    if not use_tree_attention(model):
        return "it has attention of its own"

    def gap() -> float:
        in_scoring = (_logprobs(model, _UNEVEN, fast=True) - expected).abs().max().item()
        return max(in_scoring, _decoding_gap(TreeDecoder(model, _BUDGET), _UNEVEN, expected))

    if obstacle := _obstacle(model, "a prefix tree", gap):
        model.set_attn_implementation(attention)
    return obstacle


@torch.no_grad()
def try_compiled_steps(model: Any) -> str | None:
    """Why a compilable model on the fast path cannot run in C, if it cannot."""
    try:
        library()
    except CompileError as error:
        return str(error)
    gap = _decoding_gap(TreeDecoder(model, _BUDGET, compiled=True), _SHARING, _logprobs(model, _SHARING, fast=True))
    return None if gap <= _FLOAT32_TOLERANCE else f"compiled steps change this model's log-probabilities by {gap:.2g}"


@torch.no_grad()
def find_plain_batching(model: Any) -> PlainBatching:
    """The quickest way for the plain path to decode this model. The last asks nothing of it."""

    def works(batching: PlainBatching) -> bool:
        rows = _UNEVEN if batching == "padded" else _SHARING
        expected = _logprobs(model, rows, fast=False)

        def gap() -> float:
            if batching == "padded" and _reads_padding(model):
                return math.inf
            return _decoding_gap(PlainDecoder(model, batching), rows, expected)

        return not _obstacle(model, batching, gap)

    *quick, slow = get_args(PlainBatching)
    return next(filter(works, quick), slow)


def _reads_padding(model: Any) -> bool:
    """Whether the padding's token changes any logit at all. In bfloat16, a tolerance would hide a small leak."""
    texts = {number: row.prompt_ids for number, row in enumerate(_UNEVEN)}
    first, second = (PlainDecoder(model, "padded", padding).add(texts).logits for padding in (5, 6))
    return not torch.equal(first, second)


def _obstacle(model: Any, way: str, measure: Callable[[], float]) -> str | None:
    try:
        gap = measure()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"it does not take {way} ({type(error).__name__})"
    tolerance = _FLOAT32_TOLERANCE if torch.finfo(precision_of(model)).bits >= 32 else _HALF_TOLERANCE
    return None if gap <= tolerance else f"{way} changes its log-probabilities by {gap:.2g}"


def _logprobs(model: Any, rows: list[Exchange], *, fast: bool) -> torch.Tensor:
    return predict(model, rows, fast=fast).scores(1.0).logprobs


def _decoding_gap(decoder: TreeDecoder | PlainDecoder, rows: list[Exchange], expected: torch.Tensor) -> float:
    """Rows share a prompt, and one finishes before the others."""
    running, gaps = dict(enumerate(rows)), []
    logits, index_of_row = decoder.add({number: row.prompt_ids for number, row in running.items()})
    for step in range(expected.shape[1]):
        tokens = {number: row.completion_ids[step] for number, row in running.items()}
        logprobs = logits.float().log_softmax(-1)
        gaps += [logprobs[index_of_row[number], token] - expected[number, step] for number, token in tokens.items()]
        running = {number: row for number, row in running.items() if len(row.completion_ids) > step + 1}
        decoder.drop(tokens.keys() - running.keys())
        if running:
            logits, index_of_row = decoder.advance({number: tokens[number] for number in running})
    return torch.stack(gaps).abs().max().item()
