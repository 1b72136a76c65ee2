"""Find the answer in a completion.

Only the first sentence counts. Whatever follows it is harmless, and listing every candidate is
worth no more than one guess.
"""

import re
from collections.abc import Iterator

_LONGEST_ANSWER = 1000
_DECORATION = re.compile('[*_`"\u201c\u201d\ufeff]')
_LEAD_IN = re.compile(
    r"(?:[\s>]|- |(?:final answer|answer|conclusion|question)\s*:"
    r"|(?:therefore|thus|hence|so|the answer is|it follows that|we can conclude that)\b[,:]?)*"
)
_NUMBERING = re.compile(r"(?<!\S)(?:step )?\d+[.):](?=\s)", re.IGNORECASE)
# A full stop between digits is a decimal point.
_END = re.compile(r"[.?!\n\r](?!(?<=\d\.)\d)")


def first_sentence(completion: str) -> str:
    """The first sentence in lower case, without a lead-in such as "Therefore," or its closing mark."""
    completion = completion.strip()
    text = _DECORATION.sub("", completion[:_LONGEST_ANSWER]).lower().replace("\u2019", "'")
    lead_in = _LEAD_IN.match(text)
    text = text[lead_in.end() :] if lead_in else text
    sentence, *rest = _END.split(text, maxsplit=1)
    # The part that was not read could take back the part that was.
    if not rest and len(completion) > _LONGEST_ANSWER:
        return ""
    return " ".join(sentence.split())


def sentences(completion: str) -> Iterator[str]:
    """Each sentence in turn, without its number in a list, up to the same length as one answer."""
    *whole, unfinished = _END.split(_NUMBERING.sub("", completion.strip()[:_LONGEST_ANSWER]))
    pieces = whole if len(completion.strip()) > _LONGEST_ANSWER else [*whole, unfinished]
    return filter(None, (re.sub(r"^(?:then|next|finally),? ", "", first_sentence(piece)) for piece in pieces))


def capitalise(text: str) -> str:
    return text[:1].upper() + text[1:]
