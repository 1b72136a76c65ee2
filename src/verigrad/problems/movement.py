"""Wh-movement: turn a statement into the question that its bracketed phrase answers.

Levels: 1, an object, with a modal to invert; 2, an object, with "do" to supply; 3, subjects and objects
of prepositions; 4, a subject whose relative clause has a modal of its own; 5, out of an embedded clause.
"""

from collections.abc import Mapping
from random import Random
from typing import Any

from verigrad.problems import words
from verigrad.problems.clause import PREPOSITIONS, REPORTING_VERBS, Questions, parse_statement, questions_about
from verigrad.problems.family import Family, Problem
from verigrad.problems.inflection import is_plural, past, plural, present
from verigrad.problems.verifiers.sentence import capitalise, first_sentence
from verigrad.problems.verifiers.verdict import malformed, right, wrong
from verigrad.types import Verdict

_INSTRUCTION = "Ask about the words in brackets:"
_WH_WORDS = frozenset("who whom what which whose where when why how".split())


def _noun(rng: Random, nouns: list[str]) -> str:
    noun = rng.choice(nouns)
    return plural(noun) if rng.random() < 0.5 else noun


def _inflect(rng: Random, verb: str, subject: str, *, modal: bool) -> str:
    if modal:
        return f"{rng.choice(words.MODALS)} {verb}"
    plain, *preposition = verb.split()
    finite = past(plain) if rng.random() < 0.5 else present(plain, plural_subject=is_plural(subject))
    return " ".join([finite, *preposition])


def generate(rng: Random, level: int) -> Problem:
    ask_subject = level in (3, 5) and rng.random() < 0.4
    if level == 3 and not ask_subject:
        verbs, objects = words.PREPOSITIONAL_VERBS, words.PEOPLE
    else:
        verbs, objects = rng.choice([(words.PERSON_VERBS, words.PEOPLE), (words.THING_VERBS, words.THINGS)])
    # A singular, since "Who help the baker?" for a plural is neither clearly right nor clearly wrong.
    doer = rng.choice(words.PEOPLE) if ask_subject else _noun(rng, words.PEOPLE)
    subject, target = f"the {doer}", f"the {_noun(rng, objects)}"
    if level == 4:
        subject += f" who {rng.choice(words.MODALS)} {rng.choice(words.INTRANSITIVE_VERBS)}"
    verb = _inflect(rng, rng.choice(verbs), doer, modal=level == 1 or (level > 2 and rng.random() < 0.5))
    statement = f"[{subject}] {verb} {target}" if ask_subject else f"{subject} {verb} [{target}]"
    if level == 5:
        speaker = _noun(rng, words.PEOPLE)
        statement = f"the {speaker} {_inflect(rng, rng.choice(REPORTING_VERBS), speaker, modal=False)} that {statement}"
    answer = questions_about(parse_statement(statement)).forms[0]
    return Problem(f"{_INSTRUCTION} {statement.replace('the', 'The', 1)}.", f"{capitalise(answer)}?")


def _first_fault(said: list[str], questions: Questions) -> str:
    phrase, expected = questions.asked_about, questions.forms[0].split()
    wh_word, *rest = said if said[0] in _WH_WORDS else said[1:]
    if wh_word.replace("whom", "who") != questions.wh_word:
        kind = "people" if questions.wh_word == "who" else "things"
        return f"'{phrase.text}' is asked about with '{questions.wh_word}', the word for {kind}."
    if rest.count(phrase.noun) > expected.count(phrase.noun):
        return f"The question word replaces '{phrase.text}', so leave those words out."
    if questions.auxiliary and rest[0] != questions.auxiliary:
        return f"'{questions.auxiliary}' carries the main clause's tense, so it goes straight after the question word."
    if not questions.auxiliary:
        return f"To ask about the subject, start with '{questions.wh_word}' and keep the other words, with no 'do'."
    if rest.count("that") > expected.count("that"):
        return "Leave out 'that': it cannot stand before a missing subject."
    if said[0] == "whom" and " ".join(["who", *rest]) in questions.forms:
        return "'Whom' cannot stand for a subject."
    return f"After '{questions.auxiliary}' come the subject, the plain form of its verb, and the other words unchanged."


def verify(task: Mapping[str, Any], completion: str) -> Verdict:
    instruction, _, statement = task["question"].strip().partition(": ")
    if f"{instruction}:" != _INSTRUCTION:
        raise ValueError(f"expected '{_INSTRUCTION} STATEMENT'")
    questions = questions_about(parse_statement(statement))

    said = first_sentence(completion).replace(",", "")
    if said in questions.forms:
        return right(f"That asks for '{questions.asked_about.text}' and keeps the rest.", questions.forms[0])
    tokens = said.split()
    if len(tokens) < 3 or (tokens[1] if tokens[0] in PREPOSITIONS else tokens[0]) not in _WH_WORDS:
        return malformed("Answer with one question that starts with a question word, such as 'who' or 'what'.")
    return wrong(_first_fault(tokens, questions), said)


FAMILY = Family("movement", generate, verify)
