"""Find where a completion states its answer: in a box, after a marker such as "Answer:", or in answer tags."""

import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from verigrad.problems.verifiers import hedges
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
