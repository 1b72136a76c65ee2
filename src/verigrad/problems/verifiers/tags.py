"""The `format` verifier: <think>...</think>, then <answer>...</answer>, and nothing else."""

from collections.abc import Mapping
from typing import Any

from verigrad.problems.verifiers.verdict import malformed, right
from verigrad.types import Verdict

_TAGS = ("<think>", "</think>", "<answer>", "</answer>")


def verify(task: Mapping[str, Any], completion: str) -> Verdict:
    for tag in _TAGS:
        count = completion.count(tag)
        if count != 1:
            return malformed(f"Write <think>...</think> and then <answer>...</answer>. {tag} appears {count} times.")
    parts = []
    rest = completion
    for tag in _TAGS:
        part, found, rest = rest.partition(tag)
        if not found:
            return malformed("Put the tags in order: <think>...</think>, then <answer>...</answer>.")
        parts.append(part.strip())
    before, thoughts, between, answer = parts
    if before or between or rest.strip():
        return malformed("Write nothing outside the think and answer tags.")
    if not (thoughts and answer):
        return malformed(f"The {'answer' if thoughts else 'think'} tags are empty.")
    return right("The tags are in place.", answer)
