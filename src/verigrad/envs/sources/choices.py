"""Read a question's options, however a file writes them, and find the one that its answer names."""

import functools
import logging
import re
import string
from collections.abc import Sequence
from random import Random
from typing import Any, NamedTuple

from verigrad.envs.sources.columns import mapping_of
from verigrad.problems.verifiers.cells import RowError, as_text, listed, structure_in

logger = logging.getLogger(__name__)

LETTERS = string.ascii_uppercase
_LABELLED = re.compile(
    r"[(\[]?([A-Za-z]|\d{1,2}) ?(?:[)\]:\uff09\uff0e\u3001]|\.(?!\d)|(?<=[A-Za-z])\.)\s*(\S.*)", re.DOTALL
)
_LINE_STARTS = [f"\n{letter}. " for letter in LETTERS]
_LETTER_IN_TEXT = re.compile(r"(?<!\w)([A-Z])[.):]\s*")
_LABEL_IN_TEXT = re.compile(r"(?<![^\s,;])\(?([A-Za-z]|\d{1,2}) ?[).:]")
_LABEL_ALONE = re.compile(r"(?i:(?:option|choice|answer|ending)[ _:]*)?[(\[]?([A-Za-z]|\d{1,2})(?:\.0|[)\].])?")
_TEXT_KEYS = ("text", "content", "option", "choice", "answer", "value")
_MARK_KEYS = ("correct", "is_correct", "isCorrect")
# What a number may mean as an answer, by the mapping that says so.
READINGS = {
    "answer_from_0": "counts the options from 0",
    "answer_from_1": "counts them from 1",
    "answer_text": "is an option's own text",
}


class Options(NamedTuple):
    # An empty text pads a row that has fewer options than others. It has a place, and gets no letter.
    texts: list[str]
    # The file's own, in upper case, if it has any.
    labels: Sequence[str] = ()
    # The places of those that the file marks as right.
    marked: Sequence[int] = ()
    # Whether the file stores them as numbers, as it would an answer that is one of them.
    are_numbers: bool = False

    def letter(self, place: int) -> str:
        return LETTERS[place - self.texts[:place].count("")]

    def added_to(self, question: str) -> str:
        """The question and then a line for each option, unless it lists them itself."""
        texts = [text for text in self.texts if text]
        if texts[-1] in question and _lists(question, texts):
            return question
        return question + "".join(map(str.__add__, _LINE_STARTS, texts))


def _lists(question: str, texts: Sequence[str]) -> bool:
    found = set()
    for mark in _LETTER_IN_TEXT.finditer(question):
        place = LETTERS.index(mark[1])
        if place < len(texts) and question.startswith(texts[place], mark.end()):
            found.add(place)
    return len(found) == len(texts)


def read_options(cell: Any, question: str) -> Options | None:
    """The options in a cell, or None if it is empty."""
    value = structure_in(cell)
    if isinstance(value, dict):
        options = _from_mapping(value, question)
    elif not isinstance(value, list):
        options = _from_texts(_parted(as_text(value)))
    elif value and isinstance(value[0], dict):
        options = _from_records(value)
    elif value and isinstance(value[0], int | float):
        options = Options(list(map(as_text, value)), are_numbers=True)
    else:
        options = _from_texts(list(map(as_text, value)))
    count = len(options.texts) - options.texts.count("")
    if count and not 1 < count <= len(LETTERS):
        raise RowError(
            "the choices should be a list of 2 to 26, or have | between them. "
            f"If the column holds something else, say so with {mapping_of('unused', 'NAME')}."
        )
    return options if count else None


def shuffled_options(question: str, answer: str, cells: Sequence[Any]) -> Options | None:
    """The right answer among the wrong ones, in an order that depends only on the question."""
    wrong = {text for cell in cells for text in listed(cell) or [as_text(cell)] if text} - {answer}
    # One cell of running text is no list of options.
    if not (answer and 0 < len(wrong) < len(LETTERS)) or (len(cells) == 1 and not listed(cells[0])):
        return None
    texts = sorted({answer, *wrong})
    Random(question).shuffle(texts)
    return Options(texts, marked=[texts.index(answer)])


def _from_mapping(value: dict[Any, Any], question: str) -> Options:
    texts = next((value[key] for key in ("text", "choices", "options") if isinstance(value.get(key), list)), None)
    if texts is not None:
        labels = listed(value.get("label", value.get("labels")))
        if "labels" in value and set(labels) == {"0", "1"}:
            return _marked([as_text(text) for text in texts], [label == "1" for label in labels], question)
        return _from_texts([as_text(text) for text in texts], labels)
    keys = [as_text(key) for key in value]
    scores = list(value.values())
    has_labels = all(_LABEL_ALONE.fullmatch(key) for key in keys)
    if all(isinstance(score, int | float) and score in (0, 1) for score in scores) and sum(scores):
        return _marked(keys, [score == 1 for score in scores], question)
    return _from_texts([as_text(text) for text in scores], [_label(key) for key in keys] if has_labels else keys)


def _marked(texts: list[str], are_right: Sequence[bool], question: str) -> Options:
    """Shuffle options that are marked as right or wrong, since such files often put the right one first."""
    pairs = list(zip(texts, are_right, strict=False))
    # Options that are only letters refer to a list in the question.
    if not all(len(text) == 1 for text in texts):
        pairs.sort()
        Random(question).shuffle(pairs)
    return Options([text for text, _ in pairs], marked=[place for place, (_, mark) in enumerate(pairs) if mark])


def _from_records(records: list[Any]) -> Options:
    records = [record for record in records if isinstance(record, dict)]
    key = next((key for key in _TEXT_KEYS if all(key in record for record in records)), None)
    if key is None:
        raise RowError(f"each option should have a 'text', and the first has: {', '.join(map(str, records[0]))}.")
    labels = [as_text(record.get("label", record.get("key", record.get("id")))) for record in records]
    options = _from_texts([as_text(record[key]) for record in records], labels if all(labels) else ())
    marked = [place for place, record in enumerate(records) if any(record.get(mark) for mark in _MARK_KEYS)]
    return options._replace(marked=marked)


def _from_texts(texts: list[str], labels: Sequence[str] = ()) -> Options:
    """Takes off the labels that are written into the texts, as in "B)42", if they count from A or from 1."""
    labels = [label.upper() for label in labels] if len(labels) == len(texts) else []
    if texts and texts[0] and not _LABELLED.fullmatch(texts[0]):
        return Options(texts, labels)
    matches = [_LABELLED.fullmatch(text) for text in texts]
    written = [match[1].upper() for match in matches if match]
    if len(written) == sum(map(bool, texts)) and _counts(sorted(written, key=lambda label: label.zfill(2))):
        own = [match[1].upper() if match else "" for match in matches]
        return Options([match[2] if match else "" for match in matches], labels or own)
    return Options(texts, labels)


def _counts(labels: Sequence[str]) -> bool:
    return list(labels) in (list(LETTERS[: len(labels)]), [str(number + 1) for number in range(len(labels))])


def _parted(text: str) -> list[str]:
    """One text's options: between bars, after labels that count from A or from 1, or on lines of their own."""
    marks: list[re.Match[str]] = []
    for mark in _LABEL_IN_TEXT.finditer(text):
        if _counts([each[1].upper() for each in (*marks, mark)]):
            marks.append(mark)
    is_labelled = len(marks) > 1 and marks[0].start() == 0
    # Among labelled options, a bar may also be one's own, as in "A. |x|".
    if "|" in text and (not is_labelled or all(_LABELLED.fullmatch(part.strip()) for part in text.split("|"))):
        return [part.strip() for part in text.split("|")]
    if is_labelled:
        ends = [*(mark.start() for mark in marks[1:]), len(text)]
        return [text[mark.start() : end].strip().rstrip(" ,;") for mark, end in zip(marks, ends, strict=True)]
    return [text] if text.startswith("[") else [line.strip() for line in text.split("\n")]


@functools.lru_cache(maxsize=256)
def _label(text: str) -> str:
    match = _LABEL_ALONE.fullmatch(text)
    return match[1].upper() if match else text.upper()


class AnswerKey:
    """Finds the option that an answer names.

    The answer 2 may be the second option, the third, or the one that says "2". One file means one of these throughout,
    so each row rules out the readings that do not fit it.
    """

    def __init__(self, stated: str | None) -> None:
        self._stated = stated
        self._readings = [stated] if stated else list(READINGS)
        # Whether some answer is a letter that is no option's text, and whether some is the reverse.
        self._has_letters = self._has_texts = False

    def find(self, answer: int | str, options: Options, column: str) -> tuple[int | None, str | None]:
        """The place of the option that an answer names, if any, and why it could as well be another, if it could."""
        text = as_text(answer)
        label = _label(text)
        places = _places(text, label, options)
        if not places:
            return None, None
        if not label.isdecimal():
            return self._by_label_or_text(places), None
        if "label" in places and not self._stated:
            return places["label"], None

        readings = [reading for reading in self._readings if reading in places]
        if not readings:
            if self._stated:
                return None, None
            cause = f"the answer {text} names no option if it {READINGS[self._readings[0]]}"
            raise RowError(f"{cause}, as earlier rows are read. {_ways_to_say(list(places), column)}")
        self._readings = readings
        # An index is stored as a number, so text that always matches an option is that option.
        if len(readings) == 1 or (readings[-1] == "answer_text" and isinstance(answer, str)):
            return places[readings[-1]], None
        letters = sorted({options.letter(places[reading]) for reading in readings})
        doubt = f"the answer {text} could be option {' or '.join(letters)}. {_ways_to_say(readings, column)}"
        return places[readings[0]], doubt if len(letters) > 1 else None

    def guess(self, doubt: str) -> None:
        """Settle a doubt by the most usual reading, where there are no other rows to learn from."""
        self._readings = self._readings[:1]
        logger.warning("It is assumed that an answer %s, but %s", READINGS[self._readings[0]], doubt)

    def _by_label_or_text(self, places: dict[str, int]) -> int:
        """Choose between the first option and the one that says "a", for an answer such as "a"."""
        if len(places) == 1:
            self._has_letters |= "label" in places
            self._has_texts |= "answer_text" in places
            return next(iter(places.values()))
        is_text = self._stated == "answer_text" or (self._has_texts and not self._has_letters)
        return places["answer_text" if is_text else "label"]


def _places(answer: str, label: str, options: Options) -> dict[str, int]:
    """The place that each reading gives, if there is an option there. `label` is the answer without brackets."""
    texts = options.texts
    places = {}
    if label and label in options.labels:
        places["label"] = options.labels.index(label)
    elif len(label) == 1 and label in LETTERS:
        places["label"] = LETTERS.index(label)
    if label.isdecimal() and len(label) < 3:
        places["answer_from_0"] = int(label)
        places["answer_from_1"] = int(label) - 1
    if answer in texts:
        places["answer_text"] = texts.index(answer)
    elif not places:
        labelled = _LABELLED.fullmatch(answer)
        folded = [_folded(text) for text in texts]
        for text in (answer, labelled[2] if labelled else answer):
            if _folded(text) in folded:
                places.setdefault("answer_text", folded.index(_folded(text)))
    return {reading: place for reading, place in places.items() if 0 <= place < len(texts) and texts[place]}


def _folded(text: str) -> str:
    return text.casefold().rstrip(".")


def _ways_to_say(readings: Sequence[str], column: str) -> str:
    return " ".join(f"If it {READINGS[reading]}, write {mapping_of(reading, column)}." for reading in readings)
