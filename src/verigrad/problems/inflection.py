"""English number and tense, for the regular patterns and the common exceptions."""

import functools

_IRREGULAR_PLURALS = {
    "child": "children",
    "foot": "feet",
    "goose": "geese",
    "human": "humans",
    "mouse": "mice",
    "ox": "oxen",
    "person": "people",
    "thief": "thieves",
    "tomato": "tomatoes",
    "tooth": "teeth",
}
_LISTED_PLURALS = frozenset(_IRREGULAR_PLURALS.values())

_IRREGULAR_PAST = dict(
    pair.split(":")
    for pair in (
        "break:broke bring:brought build:built buy:bought choose:chose find:found hear:heard hide:hid know:knew "
        "lose:lost meet:met say:said see:saw sell:sold speak:spoke take:took teach:taught think:thought"
    ).split()
)


def _y_becomes_i(word: str) -> bool:
    return word.endswith("y") and word[-2:-1] not in "aeiou"


def _add_s(word: str) -> str:
    if word.endswith(("s", "x", "z", "ch", "sh")):
        return word + "es"
    if _y_becomes_i(word):
        return word[:-1] + "ies"
    return word + "s"


@functools.lru_cache(maxsize=1024)
def plural(noun: str) -> str:
    if noun in _IRREGULAR_PLURALS:
        return _IRREGULAR_PLURALS[noun]
    return noun[:-3] + "men" if noun.endswith("man") else _add_s(noun)


def is_plural(noun: str) -> bool:
    if noun in _LISTED_PLURALS or noun.endswith("men"):
        return True
    return noun.endswith("s") and not noun.endswith(("ss", "us", "is"))


def present(verb: str, *, plural_subject: bool) -> str:
    """The third person of the simple present."""
    if verb == "be":
        return "are" if plural_subject else "is"
    if plural_subject:
        return verb
    return {"have": "has", "do": "does", "go": "goes"}.get(verb) or _add_s(verb)


def past(verb: str) -> str:
    if verb in _IRREGULAR_PAST:
        return _IRREGULAR_PAST[verb]
    if _y_becomes_i(verb):
        return verb[:-1] + "ied"
    return verb + ("d" if verb.endswith("e") else "ed")
