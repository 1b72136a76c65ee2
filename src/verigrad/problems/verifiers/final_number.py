"""Find the formulas that a worked solution gives as its final answer.

The order is math-verify's: a box or a marked answer, or else the last number. Its own search returns one value and not
what stands around it, so it pays for "11 or 12", "not 12" and "12 million".
"""

import re
from typing import NamedTuple

from verigrad.problems.verifiers import hedges
from verigrad.problems.verifiers.notation import SCALE, UNIT_WORD, as_algebra, as_latex
from verigrad.problems.verifiers.stated import Statement, final_statements, reply_of

_TOKEN = re.compile(
    r"\\[A-Za-z]+|\\.|[{}]|[A-Za-z][A-Za-z\d]*(?:['\u2019][a-z]+)?"
    # Other scripts are prose, and so are arrows and "therefore". Greek letters and operators are not.
    r"|[^\x00-\x7f\u0391-\u03c9\u2200-\u220d\u220f-\u2233\u2236-\u22ff\u2308-\u230b\u2795-\u2797\u2a00-\u2aff‰]+"
    r"|:(?![\d\\]|[A-Za-z](?![A-Za-z]))"
)
_SHORT_WORDS = set("am an as at be by do go he if in is it me my no of on or pm so to up us vs we".split())
_OPERATOR_BEFORE = re.compile(r"(?:[+*/^_] ?|\d)$")
_OPERATOR_AFTER = re.compile(r" ?[+*/^_=]|\(")
_VALUE = re.compile(
    r"\d|\\(?:pi|infty|emptyset|varnothing|d?frac|sqrt|sin|cos|tan|cot|sec|csc|log|ln)|\b[a-z] ?[-+/^=<>] ?[a-z]\b"
)
# As GSM8K's solutions end. For other verifiers "A:" is an option.
_SHORT_LABEL = re.compile(r"^A:(?= ?[-$]?\d[\d.,]*$)", re.MULTILINE)
_NUMBERING = re.compile(r"^[ *]*\(?\d{1,2}[.)](?= )", re.MULTILINE)
_LABEL = re.compile(
    r"\b(?:step|case|part) \d+\b|^#+[ *]*\d+[.)](?= \S)|^#+|^ *[-*•] |^A:|(?<!\w)\((?-i:[A-E])\)(?= ?\d)", re.I | re.M
)
_ASIDE = re.compile(r" \((?![^()]*\bor\b)[^()]*(?<![\\A-Za-z{])[a-z]{3}[^()]*\)")
_CONDITION = re.compile(r"^(?:When|If|For|At) [a-z] ?= ?-?[\d.]+,(?= [a-z] ?=)")
_DENIAL = re.compile(
    r"(?:\bnot|n't|\bnever|\bthan|\binstead of|\bexcept)"
    r"(?: be| equal(?: to)?| exactly| (?:think|believe) [a-z ']{0,25})? ?$",
    re.IGNORECASE,
)
# In a box or a reference, shorter runs of letters are products, as in "ax + by" and "1 - abc".
_WORD = re.compile(
    r"(?<![\\A-Za-z])(?!degrees(?! \d))(?:[A-Za-z]{4}|(?:or|and|to|is|if|for|the|not|per|vs|a day)\b)"
    r"|^[A-Za-z]{2,3} \d|[\d}] \([a-z]{3}\)|[^\x00-\x7f\u0391-\u03c9]"
)
_IN_WORDS = re.compile(r"\\(?:text|mbox|mathrm(?! ?\{[ie]\}))")
_OPTION_LABEL = re.compile(r"^(?:\([A-E]\)|[A-E](?:\)|[.:](?= )))(?= ?[-\d\\])")
_BOLD = re.compile(r"\*\*([^*\n]{1,80})\*\*")
_OPEN_ENDED = re.compile(r" ?(?:[a-z]+ )?or (?:more|less|fewer|greater|higher|lower|above|below)\b")
_LEAD_IN = re.compile(r"(?:\W|\b(?:about|approximately|around|exactly|equal to|just|simply|either|a total of)\b)*")
_WORKED = re.compile(r"\d ?(?:[-+*/x]|\\[a-z]+) ?[\d.][^=]{0,60}=")
_LIST_GAP = re.compile(r"[\s,;&|]*(?:(?:[a-z]+ )?(?:and|和)(?: also)?[\s,]*)?")


class _Formula(NamedTuple):
    latex: str
    # The prose on either side, as far as the next formula.
    before: str
    after: str


def final_answers(completion: str) -> list[str]:
    """The final answer in LaTeX. Alternatives, and the parts of a list, come as several."""
    reply = _SHORT_LABEL.sub("Answer:", reply_of(completion))
    statements = final_statements(reply, _stated)
    answers = [answer for statement in statements for answer in _stated(statement)]
    return list(dict.fromkeys(answers or _in_prose(reply)))


def formulas_in(text: str, *, is_reference: bool = False) -> list[str]:
    """Every formula in a short text, such as a box or a reference."""
    latex = " ".join(as_latex(text).split())
    latex = _OPTION_LABEL.sub("", latex).strip()
    if _IN_WORDS.search(text) or _WORD.search(latex):
        return [formula.latex for formula in _formulas(latex)]
    start, end = _trimmed(latex, 0, len(latex))
    return [as_algebra(latex[start:end], is_reference=is_reference)] if start < end else []


def opening_words(text: str) -> set[str]:
    """The words before the first formula of a short text, as in "June 5"."""
    formulas = _formulas(" ".join(as_latex(text).split()))
    return set(re.findall(r"[^\W\d]{2,}", formulas[0].before.casefold())) if formulas else set()


def _stated(statement: Statement) -> list[str]:
    if statement.kind == "box":
        return formulas_in(statement.text)
    sentences = _sentences(statement.text)
    formulas = _formulas(sentences[0]) if sentences else []
    if formulas and _LEAD_IN.fullmatch(formulas[0].before):
        is_working = "=" in sentences[0] and statement.kind == "label" and "=" in "".join(sentences[1:2])
        if not is_working:
            return _opening(sentences)
    if statement.kind == "phrase":
        return []
    return _in_prose(re.split(r"\n\s*\n|\bExplanation\b", statement.text, maxsplit=1)[0])


def _in_prose(text: str) -> list[str]:
    """The value that the text opens with, if that stands alone and no conclusion follows. Or else the last one."""
    sentences = _sentences(text)
    with_values = [index for index, sentence in enumerate(sentences) if _VALUE.search(sentence)]
    last = next((index for index in reversed(with_values) if _formulas(sentences[index])), None)
    if last is None:
        return [formula.latex for formula in _formulas(sentences[0])] if len(sentences) == 1 else []
    is_bulleted = text.startswith(("- ", "* ", "• "))
    if _is_bare(sentences[0]) and not is_bulleted and not hedges.CONCLUSION.match(sentences[last]):
        return _opening(sentences)
    formulas = _formulas(sentences[last])
    answers = _group(formulas, _emphasised(formulas, text))
    earlier = [index for index in with_values if index < last]
    if earlier and _is_another_guess(" ".join(sentences[earlier[-1] : last]), sentences[last]):
        return _group(_formulas(sentences[earlier[-1]]), -1) + answers
    return answers


def _emphasised(formulas: list[_Formula], text: str) -> int:
    """Which of the closing sentence's values is its answer: the one in bold type, or else the last."""
    bold = [each.latex for span in _BOLD.findall(text.rpartition("\n")[2]) for each in _formulas(as_latex(span))]
    if len(bold) != 1 or any("=" in each.latex for each in formulas):
        return -1
    return next((place for place, each in enumerate(formulas) if f"{each.latex} ".startswith(f"{bold[0]} ")), -1)


def _opening(sentences: list[str]) -> list[str]:
    """The first sentence's value, and any that later sentences offer beside it."""
    formulas = _formulas(sentences[0])
    # In "3 red cars + 9 blue cars = 12" the value comes last, and in "12, since 3 + 9 = 12" first.
    is_sum = "=" in sentences[0] and not re.search(r"[,(]|\b(?:since|because|as)\b", formulas[0].after)
    answers = _group(formulas, -1 if is_sum else 0)
    others = hedges.second_guesses("".join(f"\n{sentence}" for sentence in sentences[1:]))
    for sentence in sentences[1:]:
        if not _is_bare(sentence):
            break
        others.append(sentence)
    if len(sentences) > 1 and hedges.ALTERNATIVE.search(formulas[-1].after[-9:]):
        others.append(sentences[1])
    for other in others:
        guesses = _formulas(hedges.first_sentence_of(other))
        if guesses and _LEAD_IN.fullmatch(guesses[0].before):
            answers += _group(guesses, 0)
    return answers


def _is_another_guess(earlier: str, later: str) -> bool:
    """Whether a sentence offers its value beside that of the text before it, and does not follow from it."""
    formulas = _formulas(later)
    if hedges.ALTERNATIVE.search(f"{earlier[-12:].rpartition(' ')[2]} {formulas[0].before}"):
        return len(formulas) == 1 and not hedges.CONCLUSION.search(later) and not _WORKED.search(later)
    shapes = [re.subn(r"-?\d[\d.,/]*", "", sentence) for sentence in (earlier, later)]
    return (shapes[0] == shapes[1] and shapes[0][1] == 1) or (_is_bare(later) and _is_bare(earlier))


def _is_bare(sentence: str) -> bool:
    """Whether a sentence is values and nothing more but a unit."""
    formulas = _formulas(sentence)
    if not formulas or "=" in sentence or formulas[0].before.strip(" ,(") or not _VALUE.search(sentence):
        return False
    is_calculation = re.search(r"\d ?(?:[+*]|- |\\times(?! 10\^)|\\div) ?\d", sentence)
    is_one_list = len(_group(formulas, 0)) >= len(formulas)
    return is_one_list and len(formulas[-1].after.split()) <= 1 and not is_calculation


def _group(formulas: list[_Formula], chosen: int) -> list[str]:
    """The chosen formula, with its neighbours as far as only "or", "and" or a comma lies between them."""
    if not formulas:
        return []
    first = last = chosen % len(formulas)
    while first > 0 and _joins(formulas[first - 1], formulas[first]):
        first -= 1
    while last + 1 < len(formulas) and _joins(formulas[last], formulas[last + 1]):
        last += 1
    return [formula.latex for formula in formulas[first : last + 1]]


def _joins(left: _Formula, right: _Formula) -> bool:
    gap = right.before
    # "40 elves - 10 elves = 30" is one calculation, and "half as many, or 60 / 2 = 30" explains itself.
    if right.latex.startswith("- ") or (_WORKED.search(right.latex) and gap.strip() != "or"):
        return False
    if hedges.ALTERNATIVE.search(gap) or (hedges.second_guesses(f"{gap}0")[:1] == ["0"] and not left.before.strip()):
        return not hedges.CONCLUSION.search(gap)
    is_range = gap.strip() == "to" and not left.before.rstrip().endswith("from")
    has_same_unit = gap.strip(" ,;") == right.after.strip(" ,;") and "=" not in right.latex
    return is_range or has_same_unit or bool(_LIST_GAP.fullmatch(gap))


def _sentences(text: str) -> list[str]:
    """The sentences in LaTeX, without the numbers of steps and headings."""
    if {"1", "2"} <= {number.strip(" *().") for number in _NUMBERING.findall(text)}:
        text = _NUMBERING.sub("", text)
    latex = as_latex(_LABEL.sub("", text))
    # In "3! = 6" the mark ends no sentence.
    latex = re.sub(r"(?<=\d)!(?= ?[-+*/=\\])", "{!}", latex)
    return [sentence.strip() for sentence in hedges.SENTENCE_END.split(latex) if sentence.strip()]


def _formulas(sentence: str) -> list[_Formula]:
    """What lies between the words of a sentence and holds a value that is not denied."""
    sentence = _CONDITION.sub("", _ASIDE.sub("", sentence))
    # "12 (13)" is two values, and no product.
    sentence = re.sub(r"(?<![\w^{.,])(\d[\d.,]*) \((-?\d[^(),]*)\)(?= ?$| [a-z]{2})", r"\1 or \2", sentence)
    spans = _between_words(sentence)
    kept = [(start, end) for start, end in spans if _VALUE.search(sentence, start, end)]
    if not kept and len(spans) == 1 and not re.search(r"\w", sentence[: spans[0][0]] + sentence[spans[0][1] :]):
        kept = spans
    elif kept or hedges.ALTERNATIVE.search(sentence):
        # A lone symbol counts as an alternative: "12 or n".
        kept = [span for span in spans if _VALUE.search(sentence, *span) or _is_beside_or(sentence, *span)]

    formulas = []
    for index, (start, end) in enumerate(kept):
        before = sentence[kept[index - 1][1] if index else 0 : start]
        after = sentence[end : kept[index + 1][0] if index + 1 < len(kept) else None]
        if _DENIAL.search(before[-50:]):
            continue
        unit = UNIT_WORD.match(after)
        latex = sentence[start:end] + (f" {unit[1]}" if unit else "")
        if _OPEN_ENDED.match(after):
            latex = f"x > {latex}"
        formulas.append(_Formula(latex, before, after))
    return formulas


def _is_beside_or(sentence: str, start: int, end: int) -> bool:
    return sentence.endswith("or ", 0, start) or sentence.startswith(" or ", end)


def _between_words(sentence: str) -> list[tuple[int, int]]:
    """Where each stretch without prose starts and ends. Nothing in braces is prose."""
    edges, depth = [0], 0
    for token in _TOKEN.finditer(sentence):
        depth = max(depth + (token[0] == "{") - (token[0] == "}"), 0)
        if not depth and _is_prose(token):
            edges += token.span()
    edges.append(len(sentence))
    spans = (_trimmed(sentence, start, end) for start, end in zip(edges[::2], edges[1::2], strict=True))
    return [(start, end) for start, end in spans if start < end]


def _is_prose(token: re.Match[str]) -> bool:
    word, sentence = token[0], token.string
    before, after = sentence[max(token.start() - 3, 0) : token.start()], sentence[token.end() : token.end() + 3]
    if word[0] in "\\{}" or SCALE.match(sentence, token.start() - before.endswith(" ")):
        return False
    if not (word[0].isascii() and word[0].isalpha()):
        # In "3 : 4" the colon is a ratio's.
        return not (word == ":" and re.fullmatch(r".?\d ", before) and re.match(r" \d", after))
    if word in ("a", "A", "I"):
        return bool(re.match(r" (?:[A-Za-z]{2}|\d)", after)) and not re.search(r"[-+*/=^(] ?$|\d$", before)
    if word.lower() in ("am", "pm") and re.search(r"\d ?$", before):
        return False
    if word.lower() in (*_SHORT_WORDS, "and"):
        return not before[-1:].isdigit() or word in ("or", "and")
    return len(word) > 2 and not _OPERATOR_BEFORE.search(before) and not _OPERATOR_AFTER.match(after)


def _trimmed(sentence: str, start: int, end: int) -> tuple[int, int]:
    """Without the punctuation at its ends, and the brackets that belong to the prose."""
    while start < end:
        text = sentence[start:end]
        surplus = text.count("(") + text.count("[") - text.count(")") - text.count("]")
        # Bars in pairs are an absolute value, except in a row of a table.
        bar = "|" if text.count("|") % 2 or (sentence.startswith("| ") and text != sentence.strip()) else ""
        opening = re.match(rf"[\s,;={bar}&?#]+|\.(?!\d)|\\approx|[)\]]", text)
        closing = re.search(rf"[\s,;.={bar}&?-]$", text[-1:])
        is_stray_brace = text[-1] == "}" and "{" not in text
        if opening or (surplus > 0 and text[0] in "(["):
            start += opening.end() if opening else 1
        elif closing or text[-1] in "([" or (surplus < 0 and text[-1] in ")]") or is_stray_brace:
            end -= 1
        else:
            break
    return start, end
