"""Read every row of a source's files once, and note what is odd about them."""

import bisect
import functools
import re
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from verigrad.envs.formats.any_file import read_rows
from verigrad.envs.formats.limits import Allowance
from verigrad.envs.sources.code_rows import row_tests
from verigrad.envs.sources.columns import TOOLS, ColumnLayout, header_score, mapping_of
from verigrad.envs.sources.conversations import listed_tools
from verigrad.envs.sources.locate import DataFile
from verigrad.envs.sources.row_reader import Remark, RowReader, content_key, level_of, whole_prompt
from verigrad.problems.verifiers.cells import RowError, as_text, plain_name, structure_in
from verigrad.problems.verifiers.code.task_tests import TEST_COLUMNS
from verigrad.types import Task
from verigrad.util.errors import InputError

UNSTATED = -1
_SPLIT_NAMES = [re.compile(names) for names in ("train", "val|dev", "test|hold|eval")]
_NO_ANSWER = "the row has no answer."
_UNSCORABLE = "the row has no answer to score against, so it is left out."
_ENDS_IN_A_CALL = "the row ends in a call, so it has no answer."
# What data sets write where they keep a label to themselves.
_PLACEHOLDERS = ("", "-1", "-", "?", "hidden", "HIDDEN")
_ABOUT_CALLS = (*TOOLS, "tool_choice", "parallel_tool_calls")
_SAMPLE = 200
_KEPT_AS_JSON = (
    f"the answer is a list, and is kept as JSON. If each item is right, write {mapping_of('answer_any_of', 'NAME')}."
)
_TAKEN_AS_ALTERNATIVES = "the answer is a list, and any one of its items is taken as right."
_ASKS_FOR_A_LIST = re.compile(r"\b(?:json|list|array|all)\b|\[", re.IGNORECASE)


class NoRowsError(InputError):
    """The files are empty, or hold only a header."""


class TaskRows:
    def __init__(
        self,
        name: str,
        files: Sequence[DataFile],
        reader: RowReader,
        encoding: str | None = None,
        needy: Sequence[str] = (),
    ) -> None:
        """`needy` are the verifiers that need an answer. With any, a row that has none is left out."""
        self.name = name
        self.reader = reader
        # One entry a row. Python's own hashes only find repeats, and decide nothing that is stored.
        self.keys, self.question_keys, self.stated = bytearray(), bytearray(), array("b")
        self.questions, self.answers, self.ids = array("q"), array("q"), array("q")
        # Each row's category, as its number in `category_numbers`.
        self.categories = array("i")
        self.category_numbers: dict[str, int] = {}
        # The file to mend is the user's own, and not a snapshot's copy.
        self._files = [str(file.original or file.path) for file in files]
        self._firsts: list[int] = []
        self._numbers = array("q")
        # Its columns' names and then its values, which take less room than a dictionary.
        self._rows: list[tuple[Any, ...]] = []
        # By layout, the first row that has it.
        self._layouts: dict[ColumnLayout, int] = {}
        # By what is odd about them, the rows.
        self._oddities: dict[str, array[int]] = {}
        self._doubtful = array("q")
        self._lists_of_one = 0
        self._has_calls = False
        allowance = Allowance(file.path for file in files)
        score = functools.partial(header_score, reader.mapping)
        for file, shown_as in zip(files, self._files, strict=True):
            self._firsts.append(len(self))
            rows = read_rows(file.path, score, sheet=file.sheet, name=shown_as, encoding=encoding, allowance=allowance)
            for number, row in rows:
                try:
                    self._add(number, row, file.split)
                except RowError as error:
                    raise InputError(f"{shown_as}:{number}: {error}") from error
        if not len(self):
            raise NoRowsError(f"{name}: has no rows.")
        # Rows of JSON may lack a column that others have, and the prompt must not show its braces for them.
        named = {plain_name(each) for each in reader.shown}
        self._blanks = {
            column: None for layout in self._layouts for column in layout.columns if plain_name(column) in named
        }
        self._settle_doubts()
        self._settle_lists()
        self._refuse_stray_options()
        # The rows that are in no split, since their answers are not known.
        self.unusable = self._find_unusable()
        unscorable = self._unscorable(needy)
        # Such rows are kept, so that `verigrad tasks` can show them. A pipeline refuses the file.
        self.lacks_answers = len(unscorable) == np.count_nonzero(~self.unusable)
        if not self.lacks_answers:
            self._leave_out(unscorable)

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> Task:
        task = self.reader.read(self._row(index))
        missing = {column: None for column in self._blanks if column not in task["row"]}
        return task | {"row": task["row"] | missing}

    def _row(self, index: int) -> dict[str, Any]:
        columns, *values = self._rows[index]
        return dict(zip(columns, values, strict=True))

    def place(self, index: int) -> str:
        return f"{self._files[bisect.bisect(self._firsts, index) - 1]}:{self._numbers[index]}"

    @property
    def unanswered(self) -> list[int]:
        """The rows that are in use and have neither an answer nor a transcript."""
        return self._oddities[_NO_ANSWER].tolist()

    def without_answer(self) -> str | None:
        """The place of the first of those."""
        return self.place(found[0]) if (found := self.unanswered) else None

    def ending_in_a_call(self) -> str | None:
        """The place of the first row that has a transcript and no answer."""
        found = self._oddities.get(_ENDS_IN_A_CALL)
        return self.place(found[0]) if found else None

    @property
    def answer_columns(self) -> set[str]:
        return {layout.column_of("answer") for layout in self._layouts}

    @property
    def left_out(self) -> list[str]:
        """The columns that hold no part of a task."""
        columns = dict.fromkeys(column for layout in self._layouts for column in layout.left_out)
        known = ("also_accepted", *(_ABOUT_CALLS if self._has_calls else ()))
        return [column for column in columns if plain_name(column) not in known]

    def sample(self) -> list[int]:
        """Rows from all over the file, with one of each set of columns."""
        spread = range(0, len(self), max(1, len(self) // _SAMPLE))
        return sorted({*spread, *list(self._layouts.values())[:_SAMPLE]})

    def twins(self, share: float) -> Iterator[tuple[int, int]]:
        """Some pairs of rows that have one question and not one answer, if that share of all rows is like this."""
        answers = np.asarray(self.answers)
        _, first, inverse = np.unique(self.questions, return_index=True, return_inverse=True)
        earlier = first[inverse]
        differs = (answers != answers[earlier]) | (answers == hash(""))
        found = np.flatnonzero(differs & (earlier != np.arange(len(self))) & ~self.unusable)
        if len(found) >= share * len(self):
            yield from ((int(earlier[index]), int(index)) for index in found[:_SAMPLE])

    def notes(self) -> list[str]:
        return [
            f"{self.place(found[0])}: {oddity} Rows like this: {len(found):,} of {len(self):,}."
            for oddity, found in self._oddities.items()
            # Tests take the place of an answer.
            if found and not (oddity == _NO_ANSWER and all(self._has_tests(index) for index in found))
        ]

    def _has_tests(self, index: int) -> bool:
        return any(cell and plain_name(column) in TEST_COLUMNS for column, cell in self._row(index).items())

    def _add(self, number: int, row: Mapping[str, object], split: str | None) -> None:
        """Keep a row, with what splits and repeats are found by. The rest is understood when it is drawn."""
        layout = self.reader.layout(row)
        try:
            parts = layout.parts(row)
            found = self.reader.parse(parts, layout, may_guess=False)
            if found.transcript and layout.with_tools:
                listed_tools(row[layout.with_tools])
        except RowError:
            if any(value not in (None, "") for value in row.values()):
                raise
            return
        question, messages, answer, _, _, remark, doubt, transcript = found
        self._has_calls = self._has_calls or any(
            "tool_calls" in turn for turn in (*(messages or ()), *(transcript or ()))
        )
        if layout not in self._layouts:
            self._layouts[layout] = len(self)
        if doubt:
            self._doubtful.append(len(self))
        if remark:
            self._note(remark)
        elif not answer:
            self._note(_ENDS_IN_A_CALL if transcript else _NO_ANSWER)
        elif answer.startswith("["):
            self._count_list(parts.get("answer"))
        if "difficulty" in parts and level_of(parts["difficulty"]) is None:
            self._note("the difficulty is not easy, medium, hard or a whole number from 1, and is taken as 1.")
        stated = _split_number(split)
        if own_split := as_text(parts.get("split")):
            if _split_number(own_split) == UNSTATED:
                self._note("the split is not train, validation or test, and is ignored.")
            # The more guarded of the two, since a folder's files are "train" unless their names say otherwise.
            stated = max(stated, _split_number(own_split))
        prompt = whole_prompt(question, messages)
        key = content_key(prompt)
        self.keys += key
        self.question_keys += content_key(question) if messages else key
        self.stated.append(stated)
        self.questions.append(hash(prompt))
        self.answers.append(hash(answer))
        self.ids.append(hash(as_text(parts.get("id"))))
        numbers = self.category_numbers
        self.categories.append(numbers.setdefault(self.reader.category(parts), len(numbers)))
        self._numbers.append(number)
        self._rows.append((layout.columns, *row.values()))

    def _note(self, oddity: str) -> None:
        self._oddities.setdefault(oddity, array("q")).append(len(self))

    def _count_list(self, cell: Any) -> None:
        items = structure_in(cell)
        # Text such as "[0, 1]" may be an interval.
        if isinstance(items, list) and (isinstance(cell, list) or all(isinstance(item, str) for item in items)):
            self._note(_KEPT_AS_JSON)
            self._lists_of_one += len(items) == 1 and not isinstance(items[0], list | dict)

    def _settle_lists(self) -> None:
        """Take lists for accepted answers, if every answer is a list and most have one item."""
        lists = self._oddities.get(_KEPT_AS_JSON, array("q"))
        asks_for_lists = (_ASKS_FOR_A_LIST.search(self[index]["question"]) for index in lists[:_SAMPLE])
        if len(lists) == len(self) and 2 * self._lists_of_one >= len(lists) and not all(asks_for_lists):
            self.reader.lists_alternatives = True
            self._oddities[_TAKEN_AS_ALTERNATIVES] = self._oddities.pop(_KEPT_AS_JSON)

    def _refuse_stray_options(self) -> None:
        strays = self._oddities.get(Remark.NO_SUCH_OPTION, array("q"))
        if 2 * len(strays) > len(self):
            row = self._row(strays[0])
            layout = self.reader.layout(row)
            columns = ", ".join(layout.columns_of("choices")) or layout.column_of("choices") or "NAME"
            raise InputError(
                f"{self.place(strays[0])}: the answer {self[strays[0]]['answer']!r:.60} names none of the options, as "
                f"in most rows. If another column names one, write {mapping_of('answer', 'NAME')}. "
                f"If these are no options, write {mapping_of('unused', columns)}, or map them to `context`."
            )

    def _settle_doubts(self) -> None:
        """Read again the rows that came before it was clear how the file counts its options."""
        for index in self._doubtful:
            found = self.reader.parse_row(self._row(index))
            if found.doubt:
                raise InputError(f"{self.place(index)}: {found.doubt}")
            self.answers[index] = hash(found.answer)

    def _find_unusable(self) -> np.ndarray:
        hidden = self._hidden_labels()
        hidden[list(self._oddities.get(Remark.HIDDEN, ()))] = True
        self._oddities[Remark.HIDDEN] = array("q", np.flatnonzero(hidden).tolist())
        self._oddities[_NO_ANSWER] = array("q", (row for row in self._oddities.get(_NO_ANSWER, ()) if not hidden[row]))
        unusable = hidden
        unusable[list(self._oddities.get(Remark.REJECTED, ()))] = True
        if unusable.all():
            cause = "is hidden" if self._oddities[Remark.HIDDEN] else "is labelled as a bad one"
            raise InputError(f"{self.name}: every row's answer {cause}, so there is nothing to score against.")
        return unusable

    def _unscorable(self, needy: Sequence[str]) -> list[int]:
        blank = self._oddities[_NO_ANSWER] if needy else ()
        # `auto` takes a row's tests in the place of its answer.
        return [index for index in blank if set(needy) != {"auto"} or not row_tests(self._row(index))]

    def _leave_out(self, unscorable: list[int]) -> None:
        self.unusable[unscorable] = True
        self._oddities[_UNSCORABLE] = array("q", unscorable)
        self._oddities[_NO_ANSWER] = array("q", (row for row in self._oddities[_NO_ANSWER] if not self.unusable[row]))

    def _hidden_labels(self) -> np.ndarray:
        """The rows whose answer is only a placeholder, where neither options nor class names show that."""
        answers, stated = np.asarray(self.answers), np.asarray(self.stated)
        is_placeholder = np.isin(answers, [hash(text) for text in _PLACEHOLDERS])
        hidden = np.zeros(len(self), bool)
        is_placeholder[list(self._oddities.get(_ENDS_IN_A_CALL, ()))] = False
        if not is_placeholder.any():
            return hidden
        is_label = all(plain_name(column).endswith("label") for column in self.answer_columns)
        for split in np.unique(stated):
            own = stated == split
            is_uniform = is_placeholder[own].all() and len(np.unique(answers[own])) == 1
            # A split that has no real answer, beside one that has nothing else.
            if is_uniform and split > 0 and not own.all() and is_placeholder[~own].mean() < 0.1:
                hidden |= own
        if is_label:
            kinds = set(self.answers)
            # Classes that count from 0 have no class -1, but a scale from -1 to 1 has.
            if len(kinds) == 1 or (hash("2") in kinds and hash("-2") not in kinds):
                hidden |= answers == hash("-1")
            # A dash marks a row that was given no class, unless it is the opposite of a plus.
            if hash("+") not in kinds:
                hidden |= answers == hash("-")
        return hidden


@functools.lru_cache(maxsize=64)
def _split_number(name: str | None) -> int:
    found = (number for number, names in enumerate(_SPLIT_NAMES) if names.match((name or "").lower()))
    return next(found, UNSTATED)
