"""`verigrad ask`: read questions, and print a trained policy's answers."""

import json
import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

from verigrad.cli.standalone import pairs
from verigrad.cli.stored import enter_workspace_of
from verigrad.experiments.plans import find_adapter
from verigrad.model.plain_calls import transcript_text
from verigrad.problems.verifiers.verdict import END_THINK, THINK
from verigrad.types import Row, Task
from verigrad.util.errors import InputError
from verigrad.util.terminal import printable_lines

logger = logging.getLogger(__name__)


def print_answers(
    run: Path,
    question: str | None,
    *,
    which: str | None,
    source: str | None,
    columns: list[str],
    system: str | None,
    untrained: bool,
    as_json: bool,
) -> None:
    if question is not None and not question.strip():
        raise InputError("The question is empty. Leave it out to read questions from standard input.")
    for text in (question, system, *columns):
        _refuse_stray_bytes(text or "", "An argument")
    cells = pairs("--column", columns)
    adapter = find_adapter(run.expanduser(), which, "and takes no questions.")
    enter_workspace_of(adapter.path)

    from verigrad.text.asking import Asker

    with closing(Asker(adapter, source, cells, system)) as asker:
        if question is None and not asker.has_whole_row:
            tasks: Iterable[Task] = (asker.task_for(line, place) for place, line in _lines())
        else:
            tasks = [asker.task_for(question and question.strip())]
        for task in tasks:
            row = {"question": task["question"], **asker.answer(task)}
            if untrained:
                row["untrained"] = asker.answer(task, untrained=True)
            if row["stop_reason"] == "length" and not as_json:
                logger.warning("The answer was cut off at the run's limit on its length.")
            print(json.dumps(row) if as_json else printable_lines(_for_reading(row)), flush=True)


def _lines() -> Iterator[tuple[str, str]]:
    """The place and the text of each line that has any."""
    if sys.stdin.isatty():
        logger.info("Type one question a line, or a row as JSON. Ctrl-D ends.")
    for number, line in enumerate(sys.stdin.buffer, start=1):
        text = line.decode("utf-8-sig", "surrogateescape").strip()
        place = f"Line {number} of standard input"
        _refuse_stray_bytes(text, place)
        if text:
            yield place, text


def _refuse_stray_bytes(text: str, place: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{place} is not UTF-8 text.") from None


def _for_reading(row: Row) -> str:
    # An environment may have written the question, or added to it.
    opening = f"{row['question']}\n" if "transcript" in row else ""
    if "untrained" not in row:
        return opening + _answer_in(row)
    answers = {"trained:   ": row, "untrained: ": row["untrained"]}
    return opening + "\n".join(
        label + _answer_in(answer).replace("\n", "\n" + " " * len(label)) for label, answer in answers.items()
    )


def _answer_in(row: Row) -> str:
    if "transcript" not in row:
        return f"{THINK}{row['thoughts']}{END_THINK}\n{row['answer']}" if row["thoughts"] else str(row["answer"])
    outcome = row["outcome"] or {}
    reward = "" if outcome.get("reward") is None else f", reward {outcome['reward']:g}"
    feedback = f": {outcome['feedback']}" if outcome.get("feedback") else ""
    return f"{transcript_text(row['transcript']).strip()}\n({row['ending'].replace('_', ' ')}{reward}{feedback})"
