"""Subject-verb agreement, with other nouns between the subject's head and its verb.

Every noun's number is drawn by itself, so neither the nearest noun nor its opposite predicts the verb.

Levels: 1, a prepositional phrase; 2, with adjectives and irregular plurals; 3, a relative clause;
4, one of each; 5, also with "and", "one of" and "each of".
"""

import re
from collections.abc import Iterator, Mapping
from random import Random
from typing import Any

from verigrad.problems import words
from verigrad.problems.family import Family, Problem
from verigrad.problems.inflection import past, plural, present
from verigrad.problems.noun_phrase import parse_subject
from verigrad.problems.verifiers.sentence import capitalise, first_sentence
from verigrad.problems.verifiers.verdict import malformed, right, wrong
from verigrad.types import Verdict

_INSTRUCTION = "Write this in the present tense:"
_QUESTION = re.compile(rf"{_INSTRUCTION} (.+) \(to (\w+)\)\.", re.IGNORECASE)


def _phrase(rng: Random, noun: str, many: bool, level: int) -> str:
    trait = f"{rng.choice(words.TRAITS)} " if level == 2 and rng.random() < 0.5 else ""
    return f"the {trait}{plural(noun) if many else noun}"


def _relative_clause(rng: Random, nouns: Iterator[str], level: int) -> str:
    verb, many = rng.choice(words.PERSON_VERBS), rng.random() < 0.5
    other = _phrase(rng, next(nouns), many, level)
    # The past tense, unlike the present, does not give away the number of the clause's subject.
    return f"who {past(verb)} {other}" if rng.random() < 0.5 else f"that {other} {present(verb, plural_subject=many)}"


def generate(rng: Random, level: int) -> Problem:
    drawn = rng.sample(words.PEOPLE, 4)
    if level in (2, 4) and rng.random() < 0.5:
        drawn[rng.randrange(2)] = rng.choice(words.IRREGULAR_PEOPLE)
    nouns, many = iter(drawn), rng.random() < 0.5
    if level < 5:
        parts = [_phrase(rng, next(nouns), many, level)]
    elif many:
        parts = [f"the {next(nouns)} and the {next(nouns)}"]
    else:
        parts = [f"{rng.choice(('one', 'each'))} of the {plural(next(nouns))}"]
    if level != 3:
        parts += [rng.choice(words.PLACES), _phrase(rng, next(nouns), rng.random() < 0.5, level)]
    if level >= 3:
        parts.append(_relative_clause(rng, nouns, level))
    subject, verb = capitalise(" ".join(parts)), rng.choice(words.INTRANSITIVE_VERBS)
    return Problem(f"{_INSTRUCTION} {subject} (to {verb}).", f"{subject} {present(verb, plural_subject=many)}.")


def verify(task: Mapping[str, Any], completion: str) -> Verdict:
    match = _QUESTION.fullmatch(task["question"].strip())
    subject = parse_subject(match[1]) if match else None
    if match is None or subject is None:
        raise ValueError(f"expected '{_INSTRUCTION} SUBJECT (to VERB).'")
    phrase, verb = match[1].lower(), match[2].lower()

    said = first_sentence(completion).replace(",", "")
    said_phrase, _, said_verb = said.rpartition(" ")
    forms = {many: present(verb, plural_subject=many) for many in (False, True)}
    if not said_phrase or said_verb not in forms.values():
        return malformed(f"Write the whole sentence, and end it with 'to {verb}' in the simple present.")
    if said_phrase != phrase:
        return malformed(f"Keep the subject as it is, '{phrase}', and put the verb straight after it.")
    number = "plural" if subject.plural else "singular"
    if said_verb != forms[subject.plural]:
        return wrong(f"The verb agrees with '{subject.head}', which is {number}, so '{said_verb}' does not fit.", said)
    return right(f"'{said_verb}' agrees with '{subject.head}', which is {number}.", said)


FAMILY = Family("agreement", generate, verify)
