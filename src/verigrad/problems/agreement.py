"""Subject-verb agreement, with other nouns between the subject's head and its verb.

Every noun's number is drawn by itself, so neither the nearest noun nor its opposite predicts the verb.

Levels: 1, a prepositional phrase; 2, with adjectives and irregular plurals; 3, a relative clause;
4, one of each; 5, also with "and", "one of" and "each of".

The verifier finds a subject's head with this grammar:
subject  = phrase ["and" phrase] {modifier}
phrase   = "one of" phrase | "each of" phrase | determiner {word} noun
modifier = (preposition | "who" | "that" | "which") {word}
"""

import re
from collections.abc import Iterator, Mapping
from random import Random
from typing import Any, NamedTuple

from verigrad.problems import words
from verigrad.problems.family import Family, Problem, capitalise, first_sentence
from verigrad.problems.verifiers.verdict import malformed, right, wrong
from verigrad.problems.words import is_plural, past, plural, present
from verigrad.types import Verdict

_SINGULAR_DETERMINERS = frozenset("a an this that each every".split())
_PLURAL_DETERMINERS = frozenset("these those many few several both two".split())
_DETERMINERS = _SINGULAR_DETERMINERS | _PLURAL_DETERMINERS | {"the", "all", "some", "most"}
_OPENS_MODIFIER = frozenset(
    "about above at behind below beside by for from in near of on opposite to under with who that which".split()
)
# "A lot of dogs bark": the noun after "of" decides, not "lot".
_QUANTITIES = frozenset(("a lot", "a number", "a couple", "the majority", "a majority", "the rest"))


class Subject(NamedTuple):
    # The words that decide the number.
    head: str
    plural: bool


def parse_subject(text: str) -> Subject | None:
    """The head of a subject, or None if the grammar cannot express it."""
    tokens = text.lower().split()
    if tokens[:2] in (["one", "of"], ["each", "of"]):
        return Subject(tokens[0], False) if parse_subject(" ".join(tokens[2:])) else None
    end = next((index for index in range(1, len(tokens)) if tokens[index] in _OPENS_MODIFIER), len(tokens))
    phrase = " ".join(tokens[:end])
    nouns = [_noun_of(part.split()) for part in phrase.split(" and ")]
    if None in nouns or phrase in _QUANTITIES:
        return None
    if len(nouns) > 1:
        # "Every boy and every girl sings."
        return Subject(phrase, tokens[0] not in ("each", "every"))
    return Subject(tokens[end - 1], is_plural(tokens[end - 1]))


def _noun_of(phrase: list[str]) -> str | None:
    # A second determiner belongs to a modifier that the grammar does not know, as in "the dog beneath the cats".
    if len(phrase) < 2 or phrase[0] not in _DETERMINERS or not _DETERMINERS.isdisjoint(phrase[1:]):
        return None
    # The ending misleads in "these sheep" and "a series".
    clashing = _SINGULAR_DETERMINERS if is_plural(phrase[-1]) else _PLURAL_DETERMINERS
    return None if phrase[0] in clashing else phrase[-1]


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


def _read_question(question: str) -> tuple[str, Subject, str]:
    """The subject as it is written, its head, and the verb."""
    match = _QUESTION.fullmatch(question.strip())
    subject = parse_subject(match[1]) if match else None
    if match is None or subject is None:
        raise ValueError(f"expected '{_INSTRUCTION} SUBJECT (to VERB).'")
    return match[1].lower(), subject, match[2].lower()


def verify(task: Mapping[str, Any], completion: str) -> Verdict:
    phrase, subject, verb = _read_question(task["question"])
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


def guesses(question: str, answer: str) -> dict[str, str]:
    """The sentence with its verb in each number."""
    phrase, _, verb = _read_question(question)
    numbers = {"The singular": False, "The plural": True}
    return {form: f"{phrase} {present(verb, plural_subject=many)}." for form, many in numbers.items()}


FAMILY = Family("agreement", generate, verify, guesses)
