"""A small grammar of statements with one phrase in brackets, and the rules that question that phrase.

clause = phrase [modal] verb (clause | "that" clause | [preposition] phrase)
phrase = "[" phrase "]" | "the" noun ["who" modal verb]
"""

from dataclasses import dataclass
from typing import NamedTuple

from verigrad.problems import words
from verigrad.problems.inflection import is_plural, past, plural, present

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


@dataclass(frozen=True, slots=True)
class Clause:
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
