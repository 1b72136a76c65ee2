"""Wh-movement: turn a statement into the question that its bracketed phrase answers.

Levels: 1, an object, with a modal to invert; 2, an object, with "do" to supply; 3, subjects and objects
of prepositions; 4, a subject whose relative clause has a modal of its own; 5, out of an embedded clause.

The verifier reads a statement with this grammar:
clause = phrase [modal] verb (clause | "that" clause | [preposition] phrase)
phrase = "[" phrase "]" | "the" noun ["who" modal verb]
"""

from collections.abc import Mapping
from random import Random
from typing import Any, NamedTuple

from verigrad.problems import words
from verigrad.problems.family import Family, Problem, capitalise, first_sentence
from verigrad.problems.verifiers.verdict import malformed, right, wrong
from verigrad.problems.words import is_plural, past, plural, present
from verigrad.types import Verdict

REPORTING_VERBS = ("believe", "claim", "hear", "say", "think")

PREPOSITIONS = frozenset(entry.split()[1] for entry in words.PREPOSITIONAL_VERBS)
_PEOPLE = frozenset(form for noun in (*words.PEOPLE, *words.IRREGULAR_PEOPLE) for form in (noun, plural(noun)))
_THINGS = frozenset(form for noun in words.THINGS for form in (noun, plural(noun)))
_VERBS = (*words.PERSON_VERBS, *words.THING_VERBS, *REPORTING_VERBS, *(v.split()[0] for v in words.PREPOSITIONAL_VERBS))
# A finite verb's plain form, and the form of "do" that takes over its tense.
_FINITE = {
    form: (verb, support)
    for verb in _VERBS
    for form, support in ((verb, "do"), (present(verb, plural_subject=False), "does"), (past(verb), "did"))
}


class Phrase(NamedTuple):
    text: str
    noun: str
    marked: bool


class Clause(NamedTuple):
    subject: Phrase
    modal: str
    verb: str
    preposition: str
    complement: "Phrase | Clause"


class Questions(NamedTuple):
    """Every grammatical way to ask about the marked phrase."""

    asked_about: Phrase
    wh_word: str
    # The word that moves before the subject. Empty when the subject itself is asked about.
    auxiliary: str
    forms: list[str]


def parse_statement(statement: str) -> Clause:
    tokens = statement.lower().removesuffix(".").split()[::-1]
    try:
        clause = _clause(tokens)
    except (IndexError, KeyError):
        clause = None
    if clause is None or tokens or statement.count("[") != 1:
        raise ValueError(f"'{statement}' is not a statement of the grammar with one phrase in brackets")
    return clause


def _phrase(tokens: list[str]) -> Phrase:
    taken = [tokens.pop(), tokens.pop()]
    if tokens and tokens[-1] == "who":
        taken += [tokens.pop(), tokens.pop(), tokens.pop()]
    noun = taken[1].removesuffix("]")
    if taken[0] not in ("the", "[the") or not (noun in _PEOPLE or noun in _THINGS):
        raise KeyError(noun)
    return Phrase(" ".join(taken).strip("[]"), noun, taken[0] == "[the")


def _clause(tokens: list[str]) -> Clause:
    subject = _phrase(tokens)
    modal = tokens.pop() if tokens[-1] in words.MODALS else ""
    verb = tokens.pop()
    if _FINITE[verb][0] in REPORTING_VERBS:
        if tokens[-1] == "that":
            tokens.pop()
        return Clause(subject, modal, verb, "", _clause(tokens))
    preposition = tokens.pop() if tokens[-1] in PREPOSITIONS else ""
    return Clause(subject, modal, verb, preposition, _phrase(tokens))


def _join(*parts: str) -> str:
    return " ".join(filter(None, parts))


def _marked(clause: Clause) -> Phrase:
    if clause.subject.marked:
        return clause.subject
    return _marked(clause.complement) if isinstance(clause.complement, Clause) else clause.complement


def _tails(clause: Clause) -> list[tuple[str, str]]:
    """What can follow the verb once the marked phrase is gone, each with the preposition that left with it."""
    inner = clause.complement
    if isinstance(inner, Clause):
        # English has no "that" before a missing subject.
        openings = [""] if inner.subject.marked else [_join("that", inner.subject.text), inner.subject.text]
        return [
            (_join(opening, _verb_group(inner), tail), moved) for opening in openings for tail, moved in _tails(inner)
        ]
    if not inner.marked:
        return [(_join(clause.preposition, inner.text), "")]
    return [(clause.preposition, ""), ("", clause.preposition)] if clause.preposition else [("", "")]


def _verb_group(clause: Clause) -> str:
    plain, support = _FINITE[clause.verb]
    # "Who" is singular, whatever it replaces.
    if clause.subject.marked and is_plural(clause.subject.noun) and not clause.modal and support == "do":
        return present(plain, plural_subject=False)
    return _join(clause.modal, clause.verb)


def _is_subject(clause: Clause) -> bool:
    return clause.subject.marked or (isinstance(clause.complement, Clause) and _is_subject(clause.complement))


def questions_about(clause: Clause) -> Questions:
    marked = _marked(clause)
    wh_word = "who" if marked.noun in _PEOPLE else "what"
    if clause.subject.marked:
        auxiliary, middle = "", _verb_group(clause)
    else:
        plain, support = _FINITE[clause.verb]
        auxiliary = clause.modal or support
        middle = _join(auxiliary, clause.subject.text, plain)
    fronts = [wh_word, "whom"] if wh_word == "who" and not _is_subject(clause) else [wh_word]
    forms = [_join(moved, front, middle, tail) for tail, moved in _tails(clause) for front in fronts]
    return Questions(marked, wh_word, auxiliary, forms)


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


def _read_question(question: str) -> Clause:
    instruction, _, statement = question.strip().partition(": ")
    if f"{instruction}:" != _INSTRUCTION:
        raise ValueError(f"expected '{_INSTRUCTION} STATEMENT'")
    return parse_statement(statement)


def verify(task: Mapping[str, Any], completion: str) -> Verdict:
    questions = questions_about(_read_question(task["question"]))
    said = first_sentence(completion).replace(",", "")
    if said in questions.forms:
        return right(f"That asks for '{questions.asked_about.text}' and keeps the rest.", questions.forms[0])
    tokens = said.split()
    if len(tokens) < 3 or (tokens[1] if tokens[0] in PREPOSITIONS else tokens[0]) not in _WH_WORDS:
        return malformed("Answer with one question that starts with a question word, such as 'who' or 'what'.")
    return wrong(_first_fault(tokens, questions), said)


def guesses(question: str, answer: str) -> dict[str, str]:
    """Each question word with each auxiliary or with none, and then the other words as they should be."""
    clause = _read_question(question)
    questions = questions_about(clause)
    opening = _join(questions.wh_word, questions.auxiliary or clause.modal)
    rest = questions.forms[0].removeprefix(f"{opening} ")
    auxiliaries = {"": "", "do": "do", "does": "does", "did": "did"}
    if clause.modal:
        auxiliaries["MODAL"] = clause.modal
    return {
        _join(wh_word, name, "..."): f"{_join(wh_word, auxiliary, rest)}?"
        for wh_word in ("Who", "What")
        for name, auxiliary in auxiliaries.items()
    }


FAMILY = Family("movement", generate, verify, guesses)
