"""Every row of a source's files, read once."""

import bisect
import functools
import re
from array import array
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from verigrad.errors import InputError
from verigrad.formats.any_file import read_rows
from verigrad.problems.source import Task
from verigrad.sources.columns import RowError, as_text, header_score
from verigrad.sources.locate import DataFile
from verigrad.sources.understanding import Interpreter, content_key, level_of, whole_prompt

UNSTATED = -1
_SPLIT_NAMES = [re.compile(names) for names in ("train", "val|dev", "test|hold|eval")]
_NO_ANSWER = "the row has no answer."


class TaskRows:
    def __init__(self, name: str, files: Sequence[DataFile], mapping: Mapping[str, str], category: str) -> None:
        self.interpreter = Interpreter(mapping, category)
        # One entry a row. Python's own hashes only find repeats, and decide nothing that is stored.
        self.keys, self.question_keys, self.stated = bytearray(), bytearray(), array("b")
        self.questions, self.answers, self.ids = array("q"), array("q"), array("q")
        self._numbers, self._firsts, self._files = array("q"), [], [file.path for file in files]
        # Its columns' names and then its values, which take less room than a dictionary.
        self._rows: list[tuple[Any, ...]] = []
        self._oddities: Counter[str] = Counter()
        self._first_with: dict[str, int] = {}
        for file in files:
            self._firsts.append(len(self))
            for number, row in read_rows(file.path, functools.partial(header_score, mapping), sheet=file.sheet):
                try:
                    self._add(number, row, file.split)
                except RowError as error:
                    raise InputError(f"{file.path}:{number}: {error}") from error
        if not len(self):
            raise InputError(f"{name}: has no rows.")

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> Task:
        columns, *values = self._rows[index]
        return self.interpreter.read(dict(zip(columns, values, strict=True)))

    def place(self, index: int) -> str:
        return f"{self._files[bisect.bisect(self._firsts, index) - 1]}:{self._numbers[index]}"

    def without_answer(self) -> str | None:
        """The place of the first such row."""
        return self.place(self._first_with[_NO_ANSWER]) if _NO_ANSWER in self._first_with else None

    def notes(self) -> list[str]:
        return [
            f"{self.place(self._first_with[oddity])}: {oddity} Rows like this: {count:,} of {len(self):,}."
            for oddity, count in self._oddities.items()
        ]

    def _add(self, number: int, row: Mapping[str, object], split: str | None) -> None:
        """Only what splits and repeats are found by. The rest of a row is understood when it is drawn."""
        layout = self.interpreter.layout(row)
        try:
            question, messages, answer, _ = self.interpreter.essentials(parts := layout.parts(row), layout)
        except RowError:
            if any(value not in (None, "") for value in row.values()):
                raise
            return
        if not answer:
            self._note(_NO_ANSWER)
        elif answer.startswith('["'):
            self._note("the answer is a list, and is kept as JSON. Other right answers go in `also_accepted`.")
        if "difficulty" in parts and level_of(parts["difficulty"]) is None:
            self._note("the difficulty is not easy, medium, hard or a whole number from 1, and is taken as 1.")
        own_split = as_text(parts["split"]) if "split" in parts else ""
        if own_split and _split_number(own_split) == UNSTATED:
            self._note("the split is not train, validation or test, and is ignored.")
        self.keys += (key := content_key(prompt := whole_prompt(question, messages)))
        self.question_keys += content_key(question) if messages else key
        # The more guarded of the two, since a folder's files are "train" unless their names say otherwise.
        self.stated.append(max(_split_number(split or ""), _split_number(own_split)))
        self.questions.append(hash(prompt))
        self.answers.append(hash(answer))
        self.ids.append(hash(as_text(parts.get("id"))))
        self._numbers.append(number)
        self._rows.append((layout.columns, *row.values()))

    def _note(self, oddity: str) -> None:
        self._oddities[oddity] += 1
        self._first_with.setdefault(oddity, len(self))


@functools.lru_cache(maxsize=64)
def _split_number(name: str) -> int:
    return next((number for number, names in enumerate(_SPLIT_NAMES) if names.match(name.lower())), UNSTATED)
