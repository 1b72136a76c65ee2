"""`verigrad score`."""

import functools
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from verigrad.cli.entries import entry_from_options, pairs
from verigrad.config.reward import BUILT_IN_VERIFIERS, Reward, VerifierEntry
from verigrad.config.sources import SourceEntry
from verigrad.errors import InputError, suggest
from verigrad.formats.any_file import read_rows
from verigrad.problems import FAMILIES
from verigrad.problems.source import Task
from verigrad.rewards.built_in import NEED_AN_ANSWER
from verigrad.rewards.judge import Judge, make_scorer, own_verifier
from verigrad.sources.columns import RowError, header_score
from verigrad.sources.understanding import Interpreter, for_table
from verigrad.verifiers.verdict import Answer


def print_verdicts(
    file: Path, verifiers: list[str], columns: list[str], options: list[str], timeout: float, *, steps: bool
) -> None:
    """The whole file is checked first, so a bad row gives no partial output."""
    verifier = verifiers[-1] if verifiers else None
    mapping, reward = pairs("--column", columns), entry_from_options(Reward, timeout=timeout)
    completion = mapping.pop("completion", "completion")
    entry_from_options(SourceEntry, name="rows", columns=mapping)
    settings = {name: _option_value(text) for name, text in pairs("--option", options).items()}
    if verifier is not None:
        entry_from_options(VerifierEntry, name=verifier)

    def judge(name: str) -> Judge:
        entry = entry_from_options(VerifierEntry, name=name, options=settings)
        return Judge({name: [(entry, make_scorer(entry, reward, steps=steps))]})

    rows, unscored = list(_read(file, mapping | {"completion": completion}, verifier)), 0
    judges = {name: judge(name) for name in dict.fromkeys(task["source"] for task, _ in rows)}
    for task, answer in rows:
        (verdict,) = judges[task["source"]](task, [answer])
        unscored += verdict.reward is None
        print(json.dumps(({"id": task["id"]} if task["id"] else {}) | asdict(verdict)))
    if unscored:
        print(f"Warning: {unscored} of {len(rows)} rows have no reward. Their feedback says why.", file=sys.stderr)


def _option_value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _read(file: Path, mapping: Mapping[str, str], verifier: str | None) -> Iterator[tuple[Task, Answer]]:
    interpreter, found = Interpreter(mapping, category="", needs_question=False), False
    with tempfile.NamedTemporaryFile() as piped:
        name = "standard input" if str(file) == "-" else str(file)
        if str(file) == "-" or file.is_fifo():
            with sys.stdin.buffer if str(file) == "-" else file.open("rb") as stream:
                shutil.copyfileobj(stream, piped)
            piped.flush()
            file = Path(piped.name)
        for number, row in read_rows(file, functools.partial(header_score, mapping), name=name):
            try:
                task, text = interpreter.read(row), interpreter.layout(row).parts(row)["completion"]
                if isinstance(text, bool) or not isinstance(text, str | int | float):
                    raise RowError(f"'completion' should be text, not {json.dumps(text, default=str)[:40]}.")
                task["source"], found = _verifier_for(task, verifier), True
            except RowError as error:
                raise InputError(f"{name}:{number}: {error}") from error
            ids = row.get("completion_ids")
            yield for_table(task), Answer(str(text), ids if isinstance(ids, list) else ())
    if not found:
        raise InputError(f"{name}: has no rows.")


def _verifier_for(task: Task, name: str | None) -> str:
    if name is None:
        if not (name := task["category"].lower()):
            raise RowError("the row has no 'category'. Add one, or choose a verifier with --verifier.")
        # Only a built-in one, since a data file must not choose code to run.
        if name not in BUILT_IN_VERIFIERS:
            raise RowError(f"no verifier is named '{name}'; use --verifier. {suggest(name, BUILT_IN_VERIFIERS)}")
    if name == "auto":
        name = own_verifier(task["category"].lower())
    needed = "question" if name in FAMILIES else "answer" if name in NEED_AN_ANSWER else None
    if needed and not task[needed]:
        raise RowError(f"the row has no '{needed}'. Its columns are: {', '.join(task['row'])}.")
    return name
