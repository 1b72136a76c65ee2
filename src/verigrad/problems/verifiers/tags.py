"""The `format` verifier: <think>...</think>, then <answer>...</answer>, and nothing else."""

from collections.abc import Mapping
from typing import Any

from verigrad.problems.verifiers.verdict import malformed, right
from verigrad.types import Verdict

_TAGS = ("<think>", "</think>", "<answer>", "</answer>")


def verify(task: Mapping[str, Any], completion: str) -> Verdict:
    for tag in _TAGS:
        if (count := completion.count(tag)) != 1:
            return malformed(f"Write <think>...</think> and then <answer>...</answer>. {tag} appears {count} times.")
    pieces, rest = [], completion
    for tag in _TAGS:
        piece, found, rest = rest.partition(tag)
        if not found:
            return malformed("Put the tags in order: <think>...</think>, then <answer>...</answer>.")
        pieces.append(piece.strip())
    before, thoughts, between, answer = pieces
    if before or between or rest.strip():
        return malformed("Write nothing outside the think and answer tags.")
    if not (thoughts and answer):
        return malformed(f"The {'answer' if thoughts else 'think'} tags are empty.")
    return right("The tags are in place.", answer)
