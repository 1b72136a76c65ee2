"""Tell a second guess, which must not be paid, from an explanation or a correction. All of it takes linear time."""

import re

# How much of a second guess is read.
_LONGEST = 200
# More words than this between two answers are reasoning, and the later answer replaces the earlier.
_REASONING_WORDS = 15

_DOUBT = r"alternatively|maybe|perhaps|possibly|(?:could|might|may) (?:also |well )?be"
_OTHERWISE = rf"or|otherwise|vs|versus|{_DOUBT}"
_CORRECTION = r"no(?=[,.!] \w| wait)|wait|actually|sorry|oops|i meant?|correction|on second thoughts?"
_FILLER = r"it['\u2019]s|it|that|is|be|also|else|even|rather|the answer|and|but|however|i think|should|probably|hmm"
_MARKUP = r"[\s*$~}]|\\q?quad|\\text\w*\{|\\[()\[\],;: ]"

ALTERNATIVE = re.compile(rf"\b(?:{_OTHERWISE})\b|或", re.IGNORECASE)
CONCLUSION = re.compile(r"\b(?:so|thus|therefore|hence|in conclusion)\b", re.IGNORECASE)
SENTENCE_END = re.compile(r"[.?!](?=[\s*]|$)|[\n。]")

_MOVES_ON = re.compile(rf"\b(?:{_CORRECTION}|mistake|wrong|incorrect|instead)\b|{CONCLUSION.pattern}", re.IGNORECASE)
_CALCULATION = re.compile(r"\d ?(?:[-+*/\u00d7\u00f7]|\\times|\\cdot|\\div) ?\d[^=\n]{0,40}=")
_SECOND_GUESS = re.compile(
    rf"""
    (?: ^(?:{_MARKUP}){{0,9}}(?:\w{{1,20}}\ ){{0,2}}?      # Straight after the answer, or after its unit,
      | ^[^.?!\n,]{{0,80}}[,;](?=\ or\ )                   # or after a condition in its sentence,
      | [.?!\n]                                            # or opening a later sentence.
    )
    (?: [-,;:(\u2014] | {_MARKUP} | \b(?-x:{_FILLER})\b ){{0,12}}
    (?: \b(?-x:{_OTHERWISE}|{_CORRECTION})\b | 或者? )
    (?: [,:.!](?!\d) | {_MARKUP} | \b(?-x:{_FILLER}|{_OTHERWISE}|{_CORRECTION})\b ){{0,20}}
    """,
    re.IGNORECASE | re.VERBOSE,
)
_NEXT_IN_LIST = re.compile(
    rf"(?:{_MARKUP}){{0,9}}(?:[,;/|&.?!\n]|\band\b)(?:[,;.]|\band\b|[-•] |{_MARKUP}){{0,20}}", re.IGNORECASE
)
# After a comma, a plain "or" only restates: "3.5 hours, or 210 minutes".
_GUESS_BEFORE = re.compile(
    rf"(?:(?<!,) or|[,.]?\s(?:or )?(?:it )?(?:{_DOUBT}))(?:,| it is| the)?(?:{_MARKUP}){{1,9}}$", re.IGNORECASE
)
_PROSE = re.compile(
    r"\b(?i:is|are|was|were|has|have|it|this|that|there|they|he|she|we|you|because|since|which|what)\b"
    r"|\b(?i:thanks?|hope|luck|done|sure|indeed|definitely|of course)\b"
    # "Very nice city", or "Confidence: high".
    r"|^[A-Z][a-z]+(?: (?!or |and )[a-z]+){2}|^(?!(?i:option|alternative|guess))[A-Za-z]{3,}: "
    # The start of a sentence that the limit on tokens cut off.
    r"|\b(?:The|An?|I|In)(?: [a-z]|$)|\b(?:in|of|to|for|with|on)$|:$"
)
_NO_ANSWER = re.compile(r"^(?:<|```|\\end|---|#)|\d.* ?=|\\equiv")


def first_sentence_of(text: str) -> str:
    return SENTENCE_END.split(text, maxsplit=1)[0]


def replaces(between: str) -> bool:
    """Whether the text between two answers makes the later one replace the earlier, and not stand beside it."""
    lead_in = _MOVES_ON.split(SENTENCE_END.split(between.rstrip(" \n:$\\[("))[-1])[-1]
    if ALTERNATIVE.search(lead_in):
        return False
    is_reasoning = len(re.findall(r"(?<![\\\w])[^\W\d]{2,}", between)) > _REASONING_WORDS
    return is_reasoning or bool(_MOVES_ON.search(between) or _CALCULATION.search(between))


def second_guesses(after: str) -> list[str]:
    """What the text after an answer offers in its place, with words such as "or maybe" or "no, wait"."""
    guesses = (after[match.end() : match.end() + _LONGEST] for match in _SECOND_GUESS.finditer(after))
    return [guess for guess in guesses if guess.strip()]


def next_in_list(after: str, words: int = 3) -> str | None:
    """The phrase that follows an answer as the next item of a list would, unless that is the start of a sentence."""
    separator = _NEXT_IN_LIST.match(after)
    return bare_phrase(after[separator.end() :], words) if separator else None


def bare_phrase(text: str, words: int = 3) -> str | None:
    """The text's first sentence, if it reads as answers of at most so many words, and not as prose or working."""
    sentence = first_sentence_of(text[:_LONGEST]).strip("* ")
    items = re.split(r"[,;] | or ", sentence)
    is_short = all(len(item.split()) <= words and len(item) <= 20 * words for item in items)
    has_content = re.search(r"[\w()\[\]]", sentence)
    if not is_short or not has_content or _PROSE.search(sentence) or _NO_ANSWER.search(sentence):
        return None
    return sentence


def guess_before(before: str) -> str | None:
    """The sentence before an answer, if it ends in a first guess as "It is 11 or" does."""
    before = before[-_LONGEST:]
    joiner = _GUESS_BEFORE.search(before)
    if not joiner:
        return None
    sentence = SENTENCE_END.split(before[: joiner.start()])[-1].strip()
    # "That is hard to work out. Perhaps the answer is" only doubts.
    is_reasoning = joiner[0].startswith(".") and len(sentence.split()) > 4
    return None if is_reasoning or not sentence else sentence


def is_hedged(after: str, answer: str) -> bool:
    """Whether the text after an answer of any kind goes on to offer a different one."""
    words = max(3, len(answer.split()) + 1)
    others = [bare_phrase(guess, words) for guess in second_guesses(after)]
    others.append(next_in_list(after, words))
    if ALTERNATIVE.match(after.lstrip(" \n*,.;(")):
        others += map(first_sentence_of, second_guesses(after)[:1])
    return any(other and other.strip("*$()\"'` ").casefold() != answer.casefold() for other in others)
