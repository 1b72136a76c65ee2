"""Find the final answer of a worked solution, as LaTeX or a number."""

import re

from verigrad.verifiers.stated import after_thinking, final_box

IN_THOUSANDS = re.compile(r"-?\d{1,3}(?:[, ]\d{3})+(?:\.\d+)?")
MIXED_FRACTION = re.compile(r"-?\d+ \d+/\d+")

_MARKED = re.compile(r"(?:^####|^A:|\banswer[ *]*:|\banswer is\b:?)[\s*]*(.+)", re.IGNORECASE | re.MULTILINE)
_SENTENCE_END = re.compile(r"(?<=[.?!])\s+|\n")
_MATHEMATICAL = re.compile(r"[\d$\\]")
_IN_DOLLARS = re.compile(r"(?<!\\)\$+([^$]+)\$|\\[(\[](.+?)\\[)\]]")
_WORD = re.compile(r"(?<![\\\w{])[A-Za-z]{2,}")
_NUMBER = r"(?<![\w.])-?\$?\d*\.?\d+(?:,\d{3}(?!\d))*(?:\.\d+)?(?:/\d+)?"
_CANDIDATES = re.compile(rf"{_NUMBER}(?:(?:[,;]? (?:or|and) (?:maybe |perhaps )?|[,;]? |[,;]){_NUMBER})*")
_DENIED = re.compile(rf"(?:\bnot|n't) {_NUMBER}")


def final_answer(completion: str) -> str:
    """The last box, or else what follows the last marker, or else the last number. Alternatives stay a list."""
    text = after_thinking(completion).replace("\u2212", "-")
    if (boxed := final_box(text)) is not None:
        return boxed
    marked = [_SENTENCE_END.split(span)[0] for span in _MARKED.findall(text)]
    sentences = marked or _SENTENCE_END.split(text)
    sentence = next(filter(_MATHEMATICAL.search, reversed(sentences)), sentences[0])
    return _expression_in(_DENIED.sub("not", sentence).strip(" *").removesuffix("."), is_marked=bool(marked))


def _expression_in(sentence: str, *, is_marked: bool) -> str:
    formulas = [first or second for first, second in _IN_DOLLARS.findall(sentence) if not _WORD.search(first)]
    if formulas and not re.search(r"\d", _IN_DOLLARS.sub("", sentence)):
        return (", ".join(formulas) if " or " in sentence else formulas[-1]).strip()
    if not _WORD.search(sentence) and not _CANDIDATES.fullmatch(sentence):
        return sentence
    if not (runs := _CANDIDATES.findall(sentence)):
        return sentence if is_marked or len(sentence.split()) == 1 else ""
    # After "The answer is" the number comes first, and after working it comes last.
    chosen = 0 if is_marked and "=" not in sentence else -1
    piece = [each for each in _WORD.split(sentence) if re.search(r"\d", each)][chosen]
    if re.search(r"\bor\b", sentence):
        runs = [", ".join(runs)]
    elif re.search(r"\\[a-z]|\^", piece):
        return piece.strip(" ,:")
    if IN_THOUSANDS.fullmatch(run := runs[chosen]):
        return run
    if MIXED_FRACTION.fullmatch(run):
        return re.sub(r" (\d+)/(\d+)", r"\\frac{\1}{\2}", run)
    return ", ".join(dict.fromkeys(re.findall(_NUMBER, run))).replace("$", "")
