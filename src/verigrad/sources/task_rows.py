"""Every row of a source's files, read once and kept packed, so that a million fit in little memory."""

import bisect
import functools
import json
import re
from array import array
from collections import Counter
from collections.abc import Mapping, Sequence

import pyarrow as pa

from verigrad.errors import InputError
from verigrad.formats.any_file import read_rows
from verigrad.problems.source import Task
from verigrad.sources.columns import RowError, header_score
from verigrad.sources.locate import DataFile
from verigrad.sources.understanding import Interpreter, content_key, whole_prompt

# From the least guarded to the most.
SPLITS = ("train", "validation", "holdout")
UNSTATED = -1
_SPLIT_NAMES = [re.compile(names) for names in ("train", "val|dev", "test|hold|eval")]
_BLOCK = 64
_NO_ANSWER = "the row has no answer."


class TaskRows:
    def __init__(self, name: str, files: Sequence[DataFile], mapping: Mapping[str, str], category: str) -> None:
        self.interpreter = Interpreter(mapping, category)
        # One entry a row. Python's own hashes only find repeats, and decide nothing that is stored.
        self.keys, self.question_keys, self.stated = bytearray(), bytearray(), array("b")
        self.questions, self.answers, self.ids = array("q"), array("q"), array("q")
        self._numbers, self._firsts, self._files = array("q"), [], [file.path for file in files]
        self._blocks: list[tuple[bytes, int]] = []
        self._pending: list[Task] = []
        self._oddities: Counter[str] = Counter()
        self._first_with: dict[str, int] = {}
        for file in files:
            self._firsts.append(len(self))
            for number, row in read_rows(file.path, functools.partial(header_score, mapping), sheet=file.sheet):
                try:
                    self._add(number, row, file.split)
                except RowError as error:
                    raise InputError(f"{file.path}:{number}: {error}") from error
        self._pack()
        if not len(self):
            raise InputError(f"{name}: has no rows.")

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> Task:
        return dict(_unpack(*self._blocks[index // _BLOCK])[index % _BLOCK])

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
        try:
            task = self.interpreter.read(row)
        except RowError:
            if any(value not in (None, "") for value in row.values()):
                raise
            return
        if not task["answer"]:
            self._note(_NO_ANSWER)
        if task["difficulty"] is None:
            task["difficulty"] = 1
            self._note("the difficulty is not easy, medium, hard or a whole number from 1, and is taken as 1.")
        stated = _split_number(split or task["split"])
        if stated == UNSTATED and task["split"]:
            self._note("the split is not train, validation or test, and is ignored.")
        if task["answer"].startswith('["'):
            self._note("the answer is a list, and is kept as JSON. Other right answers go in `also_accepted`.")
        self.keys += (key := content_key(prompt := whole_prompt(task)))
        self.question_keys += content_key(task["question"]) if task["messages"] else key
        self.stated.append(stated)
        self.questions.append(hash(prompt))
        self.answers.append(hash(task["answer"]))
        self.ids.append(hash(task["id"]))
        self._numbers.append(number)
        self._pending.append(task)
        if len(self._pending) == _BLOCK:
            self._pack()

    def _note(self, oddity: str) -> None:
        self._oddities[oddity] += 1
        self._first_with.setdefault(oddity, len(self))

    def _pack(self) -> None:
        text = json.dumps(self._pending, default=str, check_circular=False).encode()
        # The copy drops the room that the codec reserved for the worst case.
        self._blocks.append((pa.compress(text, "lz4").to_pybytes(), len(text)))
        self._pending = []


@functools.lru_cache(maxsize=4)
def _unpack(block: bytes, size: int) -> list[Task]:
    return json.loads(pa.decompress(block, size, "lz4", asbytes=True))


@functools.lru_cache(maxsize=64)
def _split_number(name: str) -> int:
    return next((number for number, names in enumerate(_SPLIT_NAMES) if names.match(name.lower())), UNSTATED)
