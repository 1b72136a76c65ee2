"""A source's verifiers together: which say whether an answer is right, and what their scores add up to."""

from collections.abc import Mapping, Sequence
from typing import Any

from verigrad.envs.rewards.protocol import Score, has_failed
from verigrad.envs.rewards.scorers import Evidence, Scorer
from verigrad.problems.verifiers.verdict import Answer, spelling
from verigrad.types import Verdict
from verigrad.util.errors import InputError

# Each verifier that applies to an answer, with its score.
Parts = Mapping[Scorer, Score]


class Rubric:
    """Scores a task's answers with each of a source's verifiers, and combines the scores into verdicts."""

    def __init__(self, scorers: Sequence[Scorer]) -> None:
        self.scorers = scorers
        # The first of these in which any applies to an answer says whether it is right.
        self._ranks = _ranked(scorers)

    @property
    def deciders(self) -> list[Scorer]:
        return next(iter(self._ranks.values()))

    def __call__(self, task: Mapping[str, Any], answers: Sequence[Answer]) -> list[Verdict]:
        by_answer = zip(*(scorer(task, answers) for scorer in self.scorers), strict=True)
        group = [
            {scorer: score for scorer, score in zip(self.scorers, scores, strict=True) if score} for scores in by_answer
        ]
        sound = {
            number: self._verdict(task, answers[number], parts)
            for number, parts in enumerate(group)
            if not any(map(has_failed, parts.values()))
        }
        worst = [verdict.reward for verdict in sound.values() if verdict.reward is not None]
        return [
            sound.get(number) or self._failure(answers[number], parts, group, worst)
            for number, parts in enumerate(group)
        ]

    def _verdict(self, task: Mapping[str, Any], answer: Answer, parts: Parts) -> Verdict:
        if not parts:
            # As in TRL, it is left out of its group's baseline and of the loss.
            return Verdict(None, False, "error", "No reward applies: each returned None.", spelling(answer.text))
        total = sum(scorer.entry.weight * (score.value or 0.0) for scorer, score in parts.items())
        feedback = " ".join(filter(None, (score.feedback for score in parts.values())))
        evidence, deciders = self._deciding(parts)
        passed = [scorer for scorer in deciders if scorer.is_right(task, answer, parts[scorer])]
        # Verifiers that refuse wrong answers differ only in the forms that they can read.
        correct = bool(passed) and (evidence is Evidence.DISCERNING or passed == deciders)
        if not deciders:
            feedback += " None of these says whether the answer is right."
        is_malformed = any(
            score.status == "malformed" and not (scorer in passed and score.correct is None)
            for scorer, score in parts.items()
        )
        extracted = parts[(passed or deciders)[0]].extracted if deciders else spelling(answer.text)
        return Verdict(total, correct, "malformed" if is_malformed else "ok", feedback, extracted)

    def _deciding(self, parts: Parts) -> tuple[Evidence, list[Scorer]]:
        for evidence, scorers in self._ranks.items():
            if applying := [scorer for scorer in scorers if scorer in parts]:
                if len(applying) > 1 and evidence > Evidence.LENIENT:
                    raise _cannot_tell(applying)
                return evidence, applying
        return Evidence.NONE, []

    def _failure(self, answer: Answer, parts: Parts, group: Sequence[Parts], others: Sequence[float]) -> Verdict:
        """The verdict where a verifier failed: as for a wrong answer, and no higher than any other of its group."""
        total = 0.0
        for scorer, score in parts.items():
            possible = [score.value or 0.0]
            if has_failed(score) or scorer in self.deciders:
                given = (each[scorer].value for each in group if scorer in each)
                possible = [scorer.lowest, *(value for value in given if value is not None)]
            total += min(scorer.entry.weight * value for value in possible)
        failure = next(filter(has_failed, parts.values()))
        return Verdict(min([total, *others]), False, failure.status, failure.feedback, spelling(answer.text))


def _ranked(scorers: Sequence[Scorer]) -> dict[Evidence, list[Scorer]]:
    stated = [scorer for scorer in scorers if scorer.entry.decides]
    free = [scorer for scorer in scorers if scorer.entry.decides is None]
    if stated or len(free) == 1:
        return {Evidence.STATED: stated or free}
    ranks: dict[Evidence, list[Scorer]] = {}
    for scorer in sorted(free, key=lambda scorer: scorer.evidence):
        # One that sees only the completion cannot stand in where a better one does not apply.
        is_outranked = scorer.evidence is Evidence.READS_COMPLETION and ranks.keys() - {scorer.evidence}
        if scorer.evidence is not Evidence.NONE and not is_outranked:
            ranks.setdefault(scorer.evidence, []).append(scorer)
    if not ranks:
        raise _cannot_tell(scorers)
    return ranks


def _cannot_tell(scorers: Sequence[Scorer]) -> InputError:
    names = ", ".join(scorer.entry.name for scorer in scorers)
    return InputError(
        f"reward.verifiers: it cannot be told which of these says whether an answer is right: {names}. "
        'Set `decides` on that one, as in {name: "FILE.py:function", decides: true}.'
    )
