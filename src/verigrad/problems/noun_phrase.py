"""A small grammar of English subjects, which finds the word that a verb agrees with.

subject  = phrase ["and" phrase] {modifier}
phrase   = "one of" phrase | "each of" phrase | determiner {word} noun
modifier = (preposition | "who" | "that" | "which") {word}
"""

from typing import NamedTuple

from verigrad.problems.inflection import is_plural

_DETERMINERS = frozenset("a an the this that these those each every all some many most few several both two".split())
_OPENS_MODIFIER = frozenset(
    "about above at behind below beside by for from in near of on opposite to under with who that which".split()
)


class Subject(NamedTuple):
    # The words that decide the number.
    head: str
    plural: bool


def parse_subject(text: str) -> Subject | None:
    """The head of a subject, or None if the grammar cannot express it."""
    tokens = text.lower().split()
    if tokens[:2] in (["one", "of"], ["each", "of"]):
        return Subject(tokens[0], False) if parse_subject(" ".join(tokens[2:])) else None
    if not tokens or tokens[0] not in _DETERMINERS:
        return None
    end = next((index for index in range(1, len(tokens)) if tokens[index] in _OPENS_MODIFIER), len(tokens))
    phrase = tokens[:end]
    if len(phrase) < 2:
        return None
    if "and" in phrase:
        return Subject(" ".join(phrase), True)
    # "A lot of dogs bark": the noun after "of" decides, not "lot".
    if phrase in (["a", "lot"], ["a", "number"], ["a", "couple"]):
        return None
    return Subject(phrase[-1], is_plural(phrase[-1]))
