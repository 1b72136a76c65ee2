"""The `format` verifier: <think>...</think>, then <answer>...</answer>, and nothing else."""

import re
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
    match = re.fullmatch(r"(.*)<think>(.*)</think>(.*)<answer>(.*)</answer>(.*)", completion, re.DOTALL)
    if not match:
        return malformed("Put the tags in order: <think>...</think>, then <answer>...</answer>.")
    before, thoughts, between, answer, after = map(str.strip, match.groups())
    if before or between or after:
        return malformed("Write nothing outside the think and answer tags.")
    if not (thoughts and answer):
        return malformed(f"The {'answer' if thoughts else 'think'} tags are empty.")
    return right("The tags are in place.", answer)
