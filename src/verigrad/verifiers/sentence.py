"""Find the answer in a completion.

Only the first sentence counts. Whatever follows it is harmless, and listing every candidate is
worth no more than one guess.
"""

import re

_LONGEST_ANSWER = 1000
_DECORATION = str.maketrans({"\u2019": "'", **dict.fromkeys('*_`"\u201c\u201d\ufeff')})
_LEAD_IN = re.compile(
    r"(?:[\s>]|- |(?:final answer|answer|conclusion|question)\s*:"
    r"|(?:therefore|thus|hence|so|the answer is|it follows that|we can conclude that)\b[,:]?)*"
)
# A full stop before a digit is a decimal point.
_END = re.compile(r"\.(?!\d)|[?!\n\r]")


def first_sentence(completion: str) -> str:
    """The first sentence in lower case, without a lead-in such as "Therefore," or its closing mark."""
    text = completion.lstrip()[:_LONGEST_ANSWER].lower().translate(_DECORATION)
    lead_in = _LEAD_IN.match(text)
    text = text[lead_in.end() :] if lead_in else text
    return " ".join(_END.split(text, maxsplit=1)[0].split())


def capitalise(text: str) -> str:
    return text[:1].upper() + text[1:]
