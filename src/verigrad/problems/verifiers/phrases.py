"""Read a phrase at the start of a text, whatever its case and spacing and the markup around it."""

import re
import unicodedata

_CLOSER_OF = {
    "####": "",
    "*": "*",
    "_": "_",
    "`": "`",
    "$": "$",
    '"': '"',
    "'": "'",
    "\u201c": "\u201d",
    "\u2018": "\u2019",
    "\\(": "\\)",
    "\\[": "\\]",
}
_OPENER = re.compile(r"(```\w{0,20}\n|####|[*_`$\"'\u201c\u2018]|\\[(\[]|\\(?:text|math|mbox)[a-z]{0,6}\{)\s{0,9}")
_MOST_OPENERS = 8
# What may follow an answer: the end of its line or sentence, or a reason. "Paris, Texas" is another answer.
_ENDING = re.compile(
    r"""
    [ \t*]{0,9}(?: $ | [\r\n。] | [.!]{1,3}(?=[\s*"']|$) )
    | ,?\ (?:because|since|is\ (?:the\ (?:correct\ |right\ |final\ )?answer|correct))\b
    | (?:[,;:]|\ ?[-\u2013\u2014])\ (?:as|which|it|this|that|there|they|he|she|the\ (?-i:[a-z]+)|not)\b
    """,
    re.IGNORECASE | re.VERBOSE,
)


def plain(text: str, *, match_case: bool = False) -> str:
    """One spelling for phrases that differ only in case, spacing, bold type or a closing full stop."""
    text = unicodedata.normalize("NFC", text if match_case else text.casefold())
    text = " ".join(text.split())
    return text.removeprefix("**").removesuffix(".").removesuffix("**").removesuffix(".") or text


def after_phrase(text: str, phrase: str, *, match_case: bool = False) -> str | None:
    """What follows the phrase and the markup that closes around it, or None if the text does not start with it."""
    text = unicodedata.normalize("NFC", text).lstrip()
    words = unicodedata.normalize("NFC", phrase).replace("\u2019", "'").split()
    pattern = r"\s+".join(re.escape(word).replace("'", "['\u2019]") for word in words)
    wanted = re.compile(pattern, 0 if match_case else re.IGNORECASE)
    position = 0
    closers: list[str] = []
    while not (match := wanted.match(text, position)):
        opener = _OPENER.match(text, position)
        if not opener or len(closers) == _MOST_OPENERS:
            return None
        closers.append("```" if opener[1].startswith("```") else _CLOSER_OF.get(opener[1], "}"))
        position = opener.end()
    rest = text[match.end() :]
    for closer in filter(None, reversed(closers)):
        closed = re.match(rf"(\.?)\s{{0,9}}{re.escape(closer)}", rest)
        if closed:
            rest = closed[1] + rest[closed.end() :]
        elif closer == "```" and closer in rest:
            # The block of code goes on, so the phrase is only a part of it.
            return None
    return rest


def ends_answer(rest: str) -> bool:
    """Whether the text after a phrase leaves the phrase whole, and is not more of the same answer."""
    return bool(_ENDING.match(rest))
