"""The `exact` verifier: the stated answer, or else the reply's first line or sentence, is the task's `answer`."""

import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from verigrad.problems.verifiers import hedges, stated
from verigrad.problems.verifiers.verdict import malformed, right, wrong
from verigrad.types import Verdict

YES_OR_NO = ("yes", "no", "true", "false")

# So many times the words of the answer are a fault of form.
_WORDY = 3
_IN_TEXT_COMMAND = re.compile(r"\$?\\(?:text|textbf|mathrm|mbox)\{([^{}]+)\}\$?")
_LETTER = re.compile(r"\(([A-Za-z])\)|([A-Za-z])")
_MARKED_LINE = re.compile(r"^[ *]*(?:####|(?:final )?answer[ *]*:|the (?:final |correct )?answer is\b)", re.I | re.M)
_AS_REPLY = {"true": "yes", "false": "no"}
_ASKS_YES_OR_NO = re.compile(r"^(?:is|are|was|were|do|does|did|has|have|can|could|will|would|should) ", re.I | re.M)
_SECOND_ITEM = re.compile(r"\n[ \t]{0,9}2\. ")


def verify(task: Mapping[str, Any], completion: str, *, match_case: bool = False) -> Verdict:
    accepted = stated.accepted_answers(task)
    spellings = [spelling for answer in accepted for spelling in _spellings(answer)]
    # A file may store the answer to "Is it so?" as JSON's true or false.
    if accepted[0] in _AS_REPLY and _ASKS_YES_OR_NO.search(stated.question_of(task)):
        spellings.append(_AS_REPLY[accepted[0]])

    def is_right(text: str) -> bool:
        return any(_gives(text, spelling, match_case) for spelling in spellings)

    reply = stated.reply_of(completion)
    texts = stated.answer_texts(reply, is_right)
    expected = plain(accepted[0], match_case=match_case)
    # The answer may itself hold a marker or a tag.
    is_copy = expected in (plain(text, match_case=match_case) for text in (completion, reply))
    if is_copy or all(map(is_right, texts)):
        return right("That is the answer.", expected)

    line_count = len(accepted[0].splitlines())
    given = plain(" or ".join(" ".join(text.splitlines()[:line_count]) for text in texts), match_case=match_case)
    if not given:
        return malformed("The answer is empty.")
    if given == expected:
        return wrong("Give one answer, without alternatives.", plain(reply, match_case=match_case))
    if len(given.partition(". ")[0].split()) > _WORDY * len(accepted[0].split()):
        return malformed('Give the answer alone, or end with "The answer is" and the answer.')
    return wrong("That is not the answer.", given)


def _spellings(answer: str) -> list[str]:
    """The reference as it is, and without a marker, markup or a full stop of its own."""
    text = stated.stated_reference(stated.reply_of(answer) or answer)
    found = stated.boxes(text)
    text = found[0].text if len(found) == 1 else _MARKED_LINE.split(text)[-1].strip() or text
    command = _IN_TEXT_COMMAND.fullmatch(text)
    text = plain(command[1] if command else text, match_case=True)
    letter = _LETTER.fullmatch(text)
    if letter:
        return [letter[1] or letter[2], f"({letter[1] or letter[2]})"]
    return [text or answer]


def _gives(text: str, answer: str, match_case: bool) -> bool:
    rest = after_phrase(text, answer, match_case=match_case)
    if rest is None:
        return False
    is_numbered_list = answer == "1" and rest.startswith(". ") and _SECOND_ITEM.search(rest)
    # "Yes, spiders have eight legs" is whole at its comma.
    is_whole = ends_answer(rest) or (answer.lower() in YES_OR_NO and rest.startswith((", ", "; ")))
    return is_whole and not is_numbered_list and not hedges.is_hedged(rest, answer)


# Any other opener is closed by a brace, or by its own mark.
_CLOSER_OF = {"####": "", "\u201c": "\u201d", "\u2018": "\u2019", "\\(": "\\)", "\\[": "\\]"}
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
        closers.append(_CLOSER_OF.get(opener[1], "}" if opener[1].endswith("{") else opener[1][:3]))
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
