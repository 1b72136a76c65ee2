"""A small grammar of English subjects, which finds the word that a verb agrees with.

subject  = phrase ["and" phrase] {modifier}
phrase   = "one of" phrase | "each of" phrase | determiner {word} noun
modifier = (preposition | "who" | "that" | "which") {word}
"""

from typing import NamedTuple

from verigrad.problems.inflection import is_plural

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
