"""Decide whether a model computes a prefix tree correctly."""

from typing import Any

import torch

from verigrad.model.decoding import TreeDecoder
from verigrad.model.fast.compiled import CompileError
from verigrad.model.fast.tree_attention import use_tree_attention, windows_of
from verigrad.model.logprobs import Exchange, predict

_FLOAT32_TOLERANCE = 1e-3
_PROBE = [Exchange([5, 6, 7, 8], [9, 10, 11]), Exchange([5, 6, 12], [13, 14]), Exchange([5, 6, 12], [15, 9, 8])]


@torch.no_grad()
def try_fast_path(model: Any) -> str | None:
    """Set a model up for the fast path, or leave it as it was and say why it cannot take it."""
    config = model.config.get_text_config()
    # A short probe cannot see how far back a layer looks, so the configuration has to say.
    kinds = set(getattr(config, "layer_types", None) or getattr(config, "attention_layers", None) or ())
    if kinds - {"full_attention", "sliding_attention", "global"}:
        return "some of its layers attend neither to the whole text nor to a sliding window"
    expected, attention = predict(model, _PROBE, fast=False).scores(1.0).logprobs, model.config._attn_implementation
    if not use_tree_attention(model) and any(windows_of(config)):
        return "it has a sliding window and attention of its own"
    if (obstacle := _probe(model, expected)) and model.config._attn_implementation != attention:
        model.set_attn_implementation(attention)
    return obstacle


@torch.no_grad()
def try_compiled_steps(model: Any) -> str | None:
    """Why a compilable model on the fast path cannot decode in C, if it cannot."""
    try:
        decoder = TreeDecoder(model, compiled=True)
    except CompileError as error:
        return str(error)
    gap = _decoding_gap(decoder, predict(model, _PROBE, fast=True).scores(1.0).logprobs)
    return None if gap <= _FLOAT32_TOLERANCE else f"compiled steps change this model's log-probabilities by {gap:.2g}"


def _probe(model: Any, expected: torch.Tensor) -> str | None:
    try:
        scoring_gap = (predict(model, _PROBE, fast=True).scores(1.0).logprobs - expected).abs().max().item()
        gap = max(scoring_gap, _decoding_gap(TreeDecoder(model), expected))
    except Exception as error:
        return f"it does not take a tree-shaped attention mask ({type(error).__name__})"
    tolerance = _FLOAT32_TOLERANCE if torch.finfo(model.dtype).bits >= 32 else 0.5
    return None if gap <= tolerance else f"a prefix tree changes its log-probabilities by {gap:.2g}"


def _decoding_gap(decoder: TreeDecoder, expected: torch.Tensor) -> float:
    decoder.start([row.prompt_ids for row in _PROBE])
    logits, index_of_row = decoder.advance({index: row.completion_ids[0] for index, row in enumerate(_PROBE)})
    logprobs = logits.float().log_softmax(-1)
    return max(
        abs(logprobs[index_of_row[index], row.completion_ids[1]] - expected[index, 1]).item()
        for index, row in enumerate(_PROBE)
    )
