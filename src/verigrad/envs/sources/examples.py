"""Read `episodes.examples`: a file of whole conversations, each a solved example that is shown before every task."""

import functools
import json
from collections.abc import Sequence

from verigrad.config.text_settings import TextSettings
from verigrad.envs.formats.any_file import read_rows
from verigrad.envs.formats.limits import Allowance
from verigrad.envs.sources.columns import header_score
from verigrad.envs.sources.locate import DataFile, locate_in, pin_files
from verigrad.envs.sources.row_reader import RowReader, content_key, for_table
from verigrad.problems.verifiers.cells import RowError
from verigrad.types import Task
from verigrad.util.errors import InputError

MAX_EXAMPLES = 100


def read_examples(config: TextSettings) -> list[Task]:
    """The examples in the file's order, with the setting's value as their source. There are none if it is not set."""
    name = config.episodes.examples
    if not name:
        return []
    files = tuple(locate_in(config.tasks.snapshot, name, None))
    return list(_read(name, files, config.prompt.columns, pin_files(files)))


@functools.lru_cache(maxsize=2)
def _read(name: str, files: tuple[DataFile, ...], shown: tuple[str, ...], pin: str) -> list[Task]:
    reader = RowReader({}, "general", shown=shown, whole_episodes=True)
    allowance, score = Allowance(file.path for file in files), functools.partial(header_score, {})
    rows = []
    for file in files:
        shown_as = str(file.original or file.path)
        for number, row in read_rows(file.path, score, name=shown_as, allowance=allowance):
            if any(value not in (None, "") for value in row.values()):
                rows.append((f"{shown_as}:{number}", row))
            if len(rows) > MAX_EXAMPLES:
                raise InputError(f"{name}: has over {MAX_EXAMPLES} examples, and every prompt would show them all.")
    if not rows:
        raise InputError(f"{name}: has no examples.")
    reader.survey(row for _, row in rows)
    examples = []
    for number, (place, row) in enumerate(rows, start=1):
        try:
            task = reader.read(row)
            if not (task["answer"] or task.get("transcript")):
                raise RowError("the example has no reply to its question.")
        except RowError as error:
            raise InputError(f"{place}: {error}") from error
        examples.append(for_table(task) | {"id": f"example#{number}", "source": name})
    return examples


def questions_in(examples: Sequence[Task]) -> set[bytes]:
    """The content keys of all that a user asks in these examples, since a later turn can be a task's question too."""
    later = [message for example in examples for message in json.loads(example.get("transcript") or "[]")]
    asked = [message["content"] for message in later if message["role"] == "user"]
    return set(map(content_key, [*(example["question"] for example in examples), *asked]))
