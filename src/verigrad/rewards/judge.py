"""Give each answer one verdict, from its source's verifiers and their weights."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from verigrad.config.reward import Reward, VerifierEntry
from verigrad.config.schema import Pipeline
from verigrad.problems import FAMILIES, VERIFIERS
from verigrad.problems.steps import LOGIC_FAMILIES, step_by_step
from verigrad.rewards.built_in import QUICK, Scorer, load_built_in, one_by_one
from verigrad.rewards.guarded import Guarded
from verigrad.verifiers.rows import plain_name
from verigrad.verifiers.verdict import Answer, Verdict, failed

Panel = Sequence[tuple[VerifierEntry, Scorer]]


class Judge:
    def __init__(self, panels: Mapping[str, Panel]) -> None:
        self._panels = panels

    @classmethod
    def of(cls, config: Pipeline) -> "Judge":
        @functools.cache
        def scorer(entry: str) -> Scorer:
            chosen = VerifierEntry.model_validate_json(entry)
            return make_scorer(chosen, config.reward, steps=config.tasks.steps, rounds=config.total_rounds)

        panels = verifiers_by_source(config).items()
        return cls({name: [(entry, scorer(entry.model_dump_json())) for entry in entries] for name, entries in panels})

    def __call__(self, task: Mapping[str, Any], answers: Sequence[Answer]) -> list[Verdict]:
        """For the answers to one task."""
        panel = self._panels[task["source"]]
        by_answer = zip(*(scorer(task, answers) for _, scorer in panel), strict=True)
        return [_combine([entry for entry, _ in panel], verdicts) for verdicts in by_answer]


def own_verifier(source: str) -> str:
    """What `auto` stands for."""
    return source if source in FAMILIES else "exact"


def verifiers_by_source(config: Pipeline) -> dict[str, list[VerifierEntry]]:
    """With `auto` replaced by a family's own verifier, or else by `exact`."""
    chosen = {}
    for source in config.tasks.entries:
        own = {"name": own_verifier(source.name)}
        entries = source.verifiers or config.reward.verifiers
        chosen[source.label] = [entry.model_copy(update=own) if entry.name == "auto" else entry for entry in entries]
    return chosen


def make_scorer(entry: VerifierEntry, reward: Reward, *, steps: bool = False, rounds: int = 0) -> Scorer:
    if entry.name in LOGIC_FAMILIES and steps:
        return one_by_one(step_by_step(FAMILIES[entry.name], reward.partial_credit).verify)
    if entry.name in FAMILIES:
        return one_by_one(VERIFIERS[entry.name])
    if entry.name in QUICK:
        return one_by_one(load_built_in(entry.name, entry.options))
    return Guarded(entry, reward.timeout, rounds)


def _judges_form(entry: VerifierEntry) -> bool:
    """By a whole word of its name, which "information" is not."""
    return bool(re.search(r"(?<![a-z])format(s|ted|ting)?(?![a-z])", plain_name(entry.name.rpartition(":")[2])))


def _combine(entries: Sequence[VerifierEntry], verdicts: Sequence[Verdict | None]) -> Verdict:
    """The first verifier that applies says whether the answer is right. If any failed, the reward is missing."""
    parts = [(entry, verdict) for entry, verdict in zip(entries, verdicts, strict=True) if verdict]
    total = 0.0
    for entry, verdict in parts:
        if verdict.reward is None:
            return verdict
        total += entry.weight * verdict.reward
    # Good form alone does not make an answer right.
    stand_ins = (verdict for entry, verdict in parts if not _judges_form(entry))
    if not (main := verdicts[0] or next(stand_ins, None)):
        return failed(f"{entries[0].name} returned None, and no other says whether the answer is right.")
    unreadable = any(verdict.status == "malformed" for _, verdict in parts)
    feedback = " ".join(filter(None, (verdict.feedback for _, verdict in parts)))
    return Verdict(total, main.correct, "malformed" if unreadable else "ok", feedback, main.extracted)
