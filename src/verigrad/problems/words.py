"""The vocabulary of the task families, and its number and tense. Any noun of a list fits any slot for that list."""

import functools

PEOPLE = (
    "actor adult agent archer artist athlete author baker banker builder captain citizen client coach cook critic "
    "customer dancer dentist designer director doctor driver editor engineer expert farmer gardener guard guest "
    "guide historian hunter judge lawyer leader manager merchant miner musician neighbor nurse officer owner painter "
    "parent photographer pilot player poet reader reporter rider runner sailor scholar scientist singer soldier "
    "speaker student surgeon swimmer teacher tourist trader traveler visitor volunteer voter worker writer"
).split()

IRREGULAR_PEOPLE = "child fisherman gentleman man person policeman woman".split()

THINGS = (
    "bag basket bell bench bicycle blanket boat book bottle bowl box bridge cabinet camera car carpet chair clock "
    "coat computer cup desk door drum engine fence flag gate guitar hat jacket key ladder lamp map mirror painting "
    "piano picture plate radio roof rope shirt table tent truck vase wagon window"
).split()

NAMES = (
    "Adam Alan Alex Alice Amy Anna Ben Bob Carl Carol Chris Clara Dan David Diana Emily Emma Eric Eva Frank George "
    "Grace Hannah Harry Helen Henry Ivan Jack James Jane John Julia Kate Kevin Laura Leo Lily Lisa Lucy Luke Maria "
    "Mark Martin Mary Max Maya Mike Nancy Omar Paul Peter Rachel Robert Rose Ruth Sam Sarah Simon Sofia Susan Tom"
).split()

STATES = (
    "afraid alone angry asleep awake bored brave busy calm careful cold curious early excited famous free happy "
    "healthy home honest hungry inside kind late lost lucky nervous outside polite proud quiet ready rich sad safe "
    "sick strong tall thirsty tired upstairs warm worried young"
).split()

TRAITS = "angry brave busy calm clever famous friendly happy honest kind new old polite proud quiet tall young".split()

INTRANSITIVE_VERBS = (
    "agree arrive blush complain cough cry dance dream eat frown hesitate hurry jump laugh leave listen pray read "
    "relax rest return run shout sigh sing sit sleep smile sneeze speak stand stay study swim talk travel wait walk "
    "wave whisper win work worry write"
).split()

# Verbs that take a person, a thing, or a preposition and a person.
PERSON_VERBS = (
    "admire avoid blame call follow greet help hire invite know meet praise see teach thank trust visit warn"
).split()
THING_VERBS = (
    "borrow break bring build buy carry choose clean find fix hide inspect lift lose move paint repair sell take wash"
).split()
PREPOSITIONAL_VERBS = (
    "agree with,argue with,dance with,laugh at,listen to,look at,look for,speak to,talk to,vote for,wait for,work for"
).split(",")

PLACES = "above behind below beside near opposite".split()
MODALS = "can could might must should will would".split()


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
