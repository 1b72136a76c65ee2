"""Find where a completion states its answer, and whether it goes on to a second guess, which must not be paid."""

import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from verigrad.problems.verifiers import stated as hedges
from verigrad.problems.verifiers.cells import from_cell

# Only so many boxes and markers are read, from the end, which keeps the time linear.
_MOST_STATEMENTS = 30
_LONGEST_CLOSING = 120

_NEXT_TURN = re.compile(
    r"\n(?:Question(?: \d{1,3})?|Q|User|Human):|<\|(?:im_start|im_end|endoftext|eot_id)\|>|<end_of_turn>"
)
# A model may also restate its own problem under these, so they end a reply only after it has stated an answer.
_NEXT_PROBLEM = re.compile(r"\s[*#\[]{0,4} ?(?:Question|Problem|Exercise)(?: \d{1,3})?\]?\*{0,2}[:\n]")
_MARKER = re.compile(
    r"""
    (?P<label>
        \banswer[ *"]{0,4}[:=]                              # "Answer:", "**Final answer**:"
      | ^[#* ]{0,8}(?:final\ )?answer[* ]{0,4}$             # A heading.
      | \b(?:correct|best)\ (?:option|choice)[ *]{0,4}:
      | ^[#* ]{0,8}(?:final\ )?answer[* ]{0,4}\ [-\u2013\u2014](?=\ \D)
      | 答案[:\uff1a]
    )
    | \b(?:answer|(?:correct|best|right)\ (?:option|choice))
      (?:\ to\ (?:the|this|your)\ (?:question|problem)|\ here)?
      \*{0,2}\ (?:is|(?:would|should|must|will|(?:seems|appears)\ to)\ be)\b
    | 答案[是为] | 故选
    | ^[ ]{0,4}\#{4}(?!\#)                                  # GSM8K's mark, unless it opens a Markdown heading:
      (?![ *]{0,4}(?:step\ \d|\d{1,2}[.)]\ (?!or\ )\S))     # one with a number,
      (?![ *]{0,4}[^\W\d]{2}[^\n]{0,200}\n\s{0,9}\S)        # or with words, and text below them.
    """,
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_AFTER_MARKER = re.compile(r"(?:[\s:\uff1a]|\*\*(?=[\s:])|,? ?(?:therefore|thus|clearly|indeed)\b,?){0,40}")
# An answer that is checked, supposed or doubted is not being given.
_NOT_STATING = re.compile(
    r"(?:(?:check|verify|confirm)(?:ing)?|\bif|\bwhether|\bsuppose|(?:n't|\bnot) (?:think|believe)(?: that)?)"
    r" (?:our|my|the|this) $",
    re.IGNORECASE,
)
_INTRODUCTION = re.compile(r"(?:\s|,|so|the|my|our|final|correct|best){0,12}", re.IGNORECASE)
_DELIMITER = re.compile(r"\\[()\[\]]|\$|\*\*")
# After "The answer is", these speak of an answer and give none, as "correct" and "not 12" do.
_REMARK = re.compile(
    r"(?:not|correct|right|based|because|clear|obvious|simple|consistent|as follows|given|found|derived|supported)\b"
    r"|an?(?: [a-z]{1,20}){4}",
    re.IGNORECASE,
)
_CLOSING_STATEMENT = re.compile(r"\b[Tt]he (?:final )?answer is:? (\S.*?)\.?$")
_BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox|framebox) *\{|\\boxed +([^\s{$]+)|\\.|[{}]")


class Statement(NamedTuple):
    # A box's content, or all that follows a marker up to the next statement.
    text: str
    # A "phrase" ("The answer is") leads straight to the answer. A sentence may follow a "label" ("Answer:").
    kind: Literal["box", "label", "phrase"]
    # Where the box or the marker is.
    start: int = 0
    end: int = 0


def reply_of(completion: str) -> str:
    """The reply alone: without thoughts, without a next question that the model made up, and out of its answer tags."""
    thoughts, closed, text = completion.partition("</think>")
    if not closed or _NEXT_TURN.search(thoughts, 0, max(thoughts.find("<think>"), 0)):
        text = completion
    text = _NEXT_TURN.split(text, maxsplit=1)[0]
    text = text.rpartition("</think>")[2].partition("<think>")[0]
    first = _MARKER.search(text) or re.search(r"\\boxed|</answer>", text)
    problem = first and _NEXT_PROBLEM.search(text, first.end())
    if problem:
        text = text[: problem.start()]
    return _out_of_tags(text).strip()


def _out_of_tags(text: str) -> str:
    """What the answer tags hold, if there are any. Several are alternatives."""
    _, *blocks = text.split("<answer>")
    if not blocks:
        return text
    answers = [block.partition("</answer>")[0].strip() for block in blocks]
    after = blocks[-1].partition("</answer>")[2]
    if hedges.ALTERNATIVE.match(after.lstrip(" \n,.(")):
        answers += hedges.second_guesses(after)[:1]
    return " or ".join(dict.fromkeys(filter(None, answers)))


def final_statements(reply: str, is_answer: Callable[[Statement], object]) -> list[Statement]:
    """The last statement of an answer, with any that stand beside it as alternatives or as parts of one list.

    `is_answer` passes over statements that hold no answer of the kind wanted. A reply that marks none gives none.
    """
    chosen: list[Statement] = []
    for mark in reversed(_marks(reply)):
        later = chosen[0] if chosen else None
        following = reply[mark.end : later.start if later else None]
        statement = mark if mark.kind == "box" else mark._replace(text=following.rstrip())
        if not _DELIMITER.sub("", statement.text).strip(" \n."):
            continue
        if mark.kind != "box" and later and _leads_to(later, following):
            continue
        if not is_answer(statement):
            continue
        if later and _is_replaced(reply, statement, later):
            break
        chosen.insert(0, statement)
    if not chosen:
        return []
    return [*chosen, *filter(is_answer, _guesses_around(reply, chosen))]


def answer_texts(reply: str, is_right: Callable[[str], object]) -> list[str]:
    """What the final statements say, or else the whole reply. A remark counts only if it is the right answer."""

    def is_answer(statement: Statement) -> object:
        return statement.kind != "phrase" or not _REMARK.match(statement.text) or is_right(statement.text)

    return [statement.text for statement in final_statements(reply, is_answer)] or [reply]


def _marks(reply: str) -> list[Statement]:
    """The last boxes and the markers outside them, in order."""
    marks = boxes(reply)[-_MOST_STATEMENTS:]
    for match in list(_MARKER.finditer(reply))[-_MOST_STATEMENTS:]:
        is_boxed = any(mark.kind == "box" and mark.start <= match.start() < mark.end for mark in marks)
        if not is_boxed and not _NOT_STATING.search(reply, max(match.start() - 30, 0), match.start()):
            padding = _AFTER_MARKER.match(reply, match.end())
            end = padding.end() if padding else match.end()
            marks.append(Statement("", "label" if match["label"] else "phrase", match.start(), end))
    return sorted(marks, key=lambda mark: mark.start)


def _leads_to(later: Statement, text: str) -> bool:
    """Whether the text after a marker only introduces the next statement, as in "Answer: The answer is"."""
    words = _DELIMITER.sub("", text)
    if later.kind != "box":
        return bool(_INTRODUCTION.fullmatch(words))
    return not hedges.SENTENCE_END.search(words.lstrip()) or words.rstrip().endswith((":", "=", " is"))


def _is_replaced(reply: str, earlier: Statement, later: Statement) -> bool:
    between = reply[earlier.end : later.start]
    if earlier.kind != "box":
        # The earlier answer itself may be "No", or long.
        end = hedges.SENTENCE_END.search(between)
        between = between[end.start() :] if end else between.partition(" ")[2]
    was_final, is_final = ("final" in reply[max(each.start - 30, 0) : each.end].lower() for each in (earlier, later))
    is_working = earlier.kind == "label" != later.kind and not hedges.bare_phrase(earlier.text, words=4)
    if is_working or (is_final and not was_final):
        return not hedges.ALTERNATIVE.search(between[-30:])
    return hedges.replaces(between)


def _guesses_around(reply: str, chosen: list[Statement]) -> list[Statement]:
    """Other answers that are offered just before the statements, or after a box."""
    before = hedges.guess_before(reply[: chosen[0].start])
    guesses = [Statement(before, "label")] if before and "=" not in before else []
    if chosen[-1].kind == "box":
        after = reply[chosen[-1].end :]
        phrases = [*hedges.second_guesses(after)[:_MOST_STATEMENTS], hedges.next_in_list(after)]
        guesses += [Statement(phrase, "phrase") for phrase in phrases if phrase]
    return guesses


def boxes(text: str) -> list[Statement]:
    """Each closed \\boxed{...} that is in no other."""
    found, depth, opening = [], 0, None
    for mark in _BOX_OR_BRACE.finditer(text):
        if opening is None and mark[1]:
            found.append(Statement(mark[1].rstrip("."), "box", mark.start(), mark.end()))
        elif opening is None and len(mark[0]) > 2:
            opening, depth = mark, 1
        elif opening is not None and mark[0] not in ("\\{", "\\}"):
            depth += mark[0].endswith("{") - (mark[0] == "}")
            if not depth:
                found.append(Statement(text[opening.end() : mark.start()].strip(), "box", opening.start(), mark.end()))
                opening = None
    return found


def final_box(text: str) -> str | None:
    """The last box's content. Boxes that stand side by side, as two roots do, are one list."""
    found = boxes(text)
    chosen = found[-1:]
    for later, earlier in itertools.pairwise(reversed(found)):
        if _is_replaced(text, earlier, later):
            break
        chosen.append(earlier)
    return ", ".join(dict.fromkeys(box.text for box in reversed(chosen))) if found else None


def stated_reference(answer: str) -> str:
    """A reference's own final answer, where it is a worked solution that ends in "The answer is 4."."""
    reply = answer.rpartition("</think>")[2].strip() or answer
    closing = _CLOSING_STATEMENT.search(reply[-_LONGEST_CLOSING:])
    return closing[1] if closing and not _REMARK.match(closing[1]) else reply


def accepted_answers(task: Mapping[str, Any]) -> list[str]:
    """The task's `answer`, and those of its `also_accepted`: a list, also as JSON, or text with | between them."""
    if task.get("answer") in (None, ""):
        raise ValueError("the task has no 'answer'")
    cell = task.get("also_accepted", "")
    others = from_cell(cell.strip() if isinstance(cell, str) else cell)
    if not isinstance(others, list):
        others = others.split("|") if isinstance(others, str) else [others]
    texts = (str(answer).strip() for answer in (task["answer"], *others) if answer is not None)
    return [text for text in texts if text]


def question_of(task: Mapping[str, Any]) -> str:
    return str(task.get("question") or "")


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
    end = SENTENCE_END.search(text)
    return text[: end.start()] if end else text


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
