"""Make a task of new cells by the reader that made a source's tasks of its rows, so that it is asked as those were."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from verigrad.config.text_settings import SourceEntry, TextSettings
from verigrad.envs.episodes.opening import columns_of
from verigrad.envs.formats.json_rows import WrittenNumber
from verigrad.envs.sources.mix import task_source
from verigrad.envs.sources.row_reader import ParsedRow, RowReader
from verigrad.problems.task_source import EXAMPLES_SEED, TaskSource
from verigrad.problems.verifiers.cells import RowError, as_text, follow, plain_name, structure_in
from verigrad.text.trained_adapter import TrainedAdapter
from verigrad.types import Row, Task
from verigrad.util.errors import suggest
from verigrad.util.rows import group_by
from verigrad.util.user_code import names_function

_Value = TypeVar("_Value")
# A column's name, and then any keys inside it.
_Place = tuple[str, ...]

_SLOT = re.compile(r"\{([^{}]+)\}")
# JSON can spell one, and no tokenizer takes it.
_HALF_A_CHARACTER = re.compile(r"[\ud800-\udfff]")
_IN_QUESTION = ("question", "context", "input", "choices")
_AROUND_QUESTION = ("system", "history", "prefill")
# Where a file has wrong answers in place of options, a new question has no right one to put among them.
_CHOICES = ("choices",)
_ROWS_DRAWN = 20


def shared(values: Iterable[_Value]) -> _Value | None:
    """The value, if all are the same."""
    listed = list(values)
    return listed[0] if listed and all(each == listed[0] for each in listed) else None


class Wording(NamedTuple):
    """The text that a source puts around the one cell in which its questions differ."""

    before: str = ""
    after: str = ""

    def bare(self, question: str) -> str:
        """The cell in a question. One that lacks the wording is bare already."""
        inner = question.removeprefix(self.before).removesuffix(self.after)
        return inner if self.before + inner + self.after == question else question

    def around(self, text: str) -> str:
        return self.before + self.bare(text) + self.after


class QuestionForm:
    """Which cells a source's prompts are made of, as its `known` tasks show. Bad cells raise a `RowError`."""

    def __init__(self, config: TextSettings, entry: SourceEntry, known: Sequence[Task]) -> None:
        self.known, self._config = known, config
        is_of_rows = not entry.is_generated or (names_function(entry.name) and not entry.is_environment)
        reader = RowReader(entry.columns, "", needs_question=False, shown=config.prompt.columns)
        has_rows = is_of_rows and all(columns_of(task) and not _was_asked_bare(task, reader) for task in known)
        self._mapping = entry.columns if has_rows else {}
        # An environment adds to a question what no row shows.
        self._is_read_whole = has_rows and not config.episodes.environment
        rows = [columns_of(task) if has_rows else {"question": task["question"]} for task in known]
        # Rows of JSON may each lack some columns, or spell them otherwise.
        spellings = {plain_name(column): column for row in reversed(rows) for column in row}
        self._rows = [{spellings[plain_name(column)]: cell for column, cell in row.items()} for row in rows]
        self._sample: Row = {}
        for row in self._rows:
            self._sample |= {column: cell for column, cell in row.items() if self._sample.get(column) is None}
        self._reader = RowReader(self._mapping, "", needs_question=False, shown=config.prompt.columns)
        self._layout = self._reader.layout(self._sample)
        self._lists_wrong_answers = self._layout.has("wrong_options")
        if self._lists_wrong_answers:
            self._sample.setdefault("choices", None)

        self._shown = [place for name in config.prompt.columns if (place := self._place_of(name))]
        self._asked = self._places_of("question")
        in_question = [place for part in _IN_QUESTION for place in self._places_of(part)]
        self._places = list(dict.fromkeys([*in_question, *self._shown]))
        self._around = [place for part in _AROUND_QUESTION for place in self._places_of(part)]
        # A cell that all the rows share, such as an instruction or the options, need not be given.
        self._fixed = {
            place: cell
            for place in (*self._places, *self._around)
            if len(known) > 1 and as_text(cell := shared(self._cells_at(place)))
        }
        self._varying = [
            place for place in self._places if place not in self._fixed and any(map(as_text, self._cells_at(place)))
        ]
        self._needed = [
            place for place in self._varying if place in self._shown or all(map(as_text, self._cells_at(place)))
        ]
        if self._lists_wrong_answers:
            self._varying.append(_CHOICES)
            self._needed.append(_CHOICES)

    def _place_of(self, name: str) -> _Place | None:
        columns = {plain_name(column): column for column in self._sample}
        first, *inner = [name] if plain_name(name) in columns else name.split(".")
        return (columns[plain_name(first)], *inner) if plain_name(first) in columns else None

    def _places_of(self, part: str) -> list[_Place]:
        if mapped := self._mapping.get(part):
            names = _SLOT.findall(mapped) or [mapped]
        else:
            # The layout names only the column of a cell that the prompt takes from inside it.
            outer = {place[0] for place in self._shown if len(place) > 1}
            names = [name for name in self._layout.columns_of(part) if name not in outer]
            names = names or [self._layout.column_of(part)]
        places = [place for name in names if name and (place := self._place_of(name))]
        if part == "question" and len(places) == 1 and _cell_at(self._sample, (*places[0], "stem")):
            return [(*places[0], "stem"), (*places[0], "choices")]
        return places

    def _cells_at(self, place: _Place) -> list[Any]:
        return [_cell_at(row, place) for row in self._rows]

    def _is_list(self, place: _Place) -> bool:
        """Whether this one cell holds all the options."""
        return [place] == self._places_of("choices") or place[-1] == "choices"

    def row_with(self, cells: Mapping[str, Any], row: Row | None = None) -> Row:
        """A row with these cells under the file's own names. Text is read as JSON where the file has no text."""
        row, has_environment = dict(row or {}), bool(self._config.episodes.environment)
        for name, cell in cells.items():
            # An environment's `reset` may take any column.
            place = self._place_of(name) or ((name,) if has_environment else None)
            if place is None:
                raise RowError(f"the run's tasks have no column '{name}'. {suggest(name, self._sample)}")
            if isinstance(cell, str) and not all(isinstance(each, str | None) for each in self._cells_at(place)):
                try:
                    cell = json.loads(cell, parse_float=WrittenNumber)
                except (ValueError, RecursionError):
                    if has_environment and place not in self._places:
                        raise RowError(f"the run's tasks have no text in '{name}', so give JSON, such as 7.") from None
            if _HALF_A_CHARACTER.search(as_text(cell)):
                raise RowError(f"'{name}' holds half of a character, as a text cut short can.")
            row = _with_cell(row, place, cell)
        return row

    def cells_in(self, line: str) -> Row | None:
        """The cells of a line of JSON Lines, or None for a line that is a question, as one in JSON may be too."""
        try:
            cells = json.loads(line, parse_float=WrittenNumber)
        except (ValueError, RecursionError):
            return None
        if not isinstance(cells, dict):
            return None
        columns = {place[0] for place in self._places}
        is_row = any(place[0] in columns for name in cells if (place := self._place_of(name)))
        asks_in_json = len(self._varying) == 1 and all(
            isinstance(cell, str) and cell.startswith("{") for cell in self._cells_at(self._varying[0])
        )
        return cells if is_row and not asks_in_json else None

    def missing(self, row: Row) -> list[_Place]:
        """The cells that every known row has, and this one lacks."""
        has_options = self._lists_wrong_answers and all(self._layout.parts(self._filled(row))["wrong_options"])
        return [place for place in self._needed if self._lacks(row, place) and not (place == _CHOICES and has_options)]

    def _lacks(self, row: Row, place: _Place) -> bool:
        """A passage may be left empty on purpose, but the question itself may not, as in a file."""
        cell = _cell_at(row, place)
        return cell is None or ([place] == self._asked and not as_text(cell))

    def is_whole(self, row: Row) -> bool:
        """Whether a row needs no further question."""
        return bool(row) and not self.missing(row) and not any(p in self._varying for p in self._open(row)[:1])

    def _open(self, row: Row) -> list[_Place]:
        """The cells that a question given as text may be for, from the likeliest."""
        own = [place for place in self._asked[:1] if _cell_at(row, place) is None]
        missing = self.missing(row)
        if self._layout.is_template("question") and len(self._asked) > 1:
            return missing
        return own if own and (own[0] in self._varying or not missing) else missing

    def with_question(self, row: Row, question: str) -> Row:
        """Put a question in the question's own column, or else in the one cell that is still needed."""
        places = self._open(row)
        if len(places) > 1:
            raise self._lack_of(places)
        if not places:
            names = ", ".join(map(".".join, self._places or [(column,) for column in self._sample]))
            raise RowError(f"no column is left for the question. Leave it out, and give only columns: {names}.")
        return _with_cell(row, places[0], self.wording.bare(question))

    def refuse_missing(self, row: Row) -> None:
        if missing := self.missing(row):
            raise self._lack_of(missing)

    def _lack_of(self, places: Sequence[_Place]) -> RowError:
        options = (f"--column '{'.'.join(each)}={'ONE|TWO' if self._is_list(each) else 'TEXT'}'" for each in places)
        names = ", ".join(map(".".join, self._varying))
        return RowError(f"the run's questions are made from the columns {names}. Give {' '.join(options)}.")

    def task_of(self, row: Row) -> Task:
        """The task as a table would hold it, with only what its prompt needs."""
        row = dict(row)
        for place, cell in self._fixed.items():
            if _cell_at(row, place) is None:
                row = _with_cell(row, place, cell)
        parsed = self._parsed(row)
        question = self._unstored.around(parsed.question)
        messages = parsed.messages
        if messages:
            next(turn for turn in reversed(messages) if turn["role"] == "user")["content"] = question
        for place in self._shown:
            # Or else the prompt would show the slot's braces.
            row = _with_cell(row, place, _cell_at(row, place))
        return {"question": question, "messages": messages and json.dumps(messages), "row": json.dumps(row)}

    def _filled(self, row: Row) -> Row:
        """The row with an empty cell wherever the layout reads one that it lacks."""
        row = dict.fromkeys(self._sample) | row
        parts = {"answer", *self._mapping, *_IN_QUESTION} - {"unused"}
        for place in [*(place for part in parts for place in self._places_of(part)), *self._shown]:
            if len(place) > 1 and _cell_at(row, place) is None:
                row = _with_cell(row, place, None)
        return row

    def _parsed(self, row: Row) -> ParsedRow:
        parts = self._layout.parts(self._filled(row))
        wanted = [*_IN_QUESTION, *_AROUND_QUESTION]
        if self._lists_wrong_answers:
            parts["choices"] = row.get("choices")
            wanted += [] if parts["choices"] else ["answer", "wrong_options"]
        return self._reader.parse({part: parts[part] for part in wanted if part in parts}, self._layout)

    @cached_property
    def _reread(self) -> list[tuple[str, str]]:
        """Each known question, and what its cells alone make."""
        pairs = []
        for task, row in zip(self.known, self._rows, strict=True) if self._is_read_whole else ():
            cells: Row = {}
            for place in self._places:
                cells = _with_cell(cells, place, _cell_at(row, place))
            pairs.append((task["question"], self._parsed(cells).question))
        return pairs

    @cached_property
    def _unstored(self) -> Wording:
        """What every question has beside its cells, such as a file's class names, which no stored row keeps."""
        found = (Wording(*whole.split(own, 1)) if own and own in whole else Wording() for whole, own in self._reread)
        return shared(found) or Wording()

    @property
    def unexplained(self) -> str | None:
        """A known question that has more than its cells give, such as one of a task's tests."""
        questions = (whole for whole, own in self._reread if self._unstored.around(own) != whole)
        return None if self._lists_wrong_answers else next(questions, None)

    @cached_property
    def pattern(self) -> Task:
        """A task with each column's name in braces in place of its cell."""
        row: Row = {}
        for place in self._varying:
            row = _with_cell(row, place, ["{choice 1}", "{choice 2}"] if self._is_list(place) else _braced(place))
        return self.task_of(row)

    @cached_property
    def wording(self) -> Wording:
        """It is empty unless the questions differ in one cell, and no such cell could be taken for a whole question."""
        if len(self._varying) != 1 or self._shown or not self._is_read_whole:
            return Wording()
        pieces = self.pattern["question"].split(_braced(self._varying[0]))
        wording = Wording(*pieces) if len(pieces) == 2 else Wording()
        for task in self.known:
            bare = wording.bare(task["question"])
            if bare == task["question"] or wording.bare(bare) != bare:
                return Wording()
        return wording

    @property
    def is_one_cell(self) -> bool:
        """Whether a question is a cell as it stands, for all that the rows show."""
        if not self._is_read_whole:
            return True
        return len(self._varying) == 1 and self.pattern["question"] == _braced(self._varying[0])


def question_forms(adapter: TrainedAdapter) -> dict[str, QuestionForm]:
    """By label, the form of each source that the run's splits have tasks of. So no task file is needed."""
    tasks = [task for name in ("validation", "holdout", "examples") for task in adapter.split(name).to_pylist()]
    by_source = group_by(tasks, "source")
    entries = [entry for entry in adapter.config.tasks.entries if entry.label in by_source]
    return {entry.label: QuestionForm(adapter.config, entry, by_source[entry.label]) for entry in entries}


def drawn_form(config: TextSettings, entry: SourceEntry) -> QuestionForm:
    """The form of a source whose weight is too small for it to be in any split."""
    every = task_source(config)
    own = TaskSource([source for source in every.sources if source.name == entry.label], every.levels)
    return QuestionForm(config, entry, own.take("train", EXAMPLES_SEED, _ROWS_DRAWN))


def _was_asked_bare(task: Task, reader: RowReader) -> bool:
    """Whether it lacks a part that its row gives today. Release 0.1.0 read no passage or system message, for one."""
    row, question = columns_of(task), task["question"]
    try:
        today, cell = reader.parse_row(row), reader.layout(row).parts(row).get("question")
    except RowError:
        return False
    return question == as_text(cell) and (today.question != question or bool(today.messages and not task["messages"]))


def _braced(place: _Place) -> str:
    return f"{{{'.'.join(place)}}}"


def _cell_at(row: Row, place: _Place) -> Any:
    try:
        return follow(row, place)
    except RowError:
        return None


def _with_cell(outer: Any, place: _Place, cell: Any) -> Any:
    if not place:
        return cell
    outer = structure_in(outer)
    if isinstance(outer, list):
        outer = {str(number): item for number, item in enumerate(outer)}
    outer = outer if isinstance(outer, dict) else {}
    return outer | {place[0]: _with_cell(outer.get(place[0]), place[1:], cell)}
