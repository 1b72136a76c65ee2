"""`verigrad tasks` and `verigrad score`, which try a source or a verifier that options describe, with no pipeline."""

import functools
import itertools
import json
import logging
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from verigrad.config.text_settings import BUILT_IN_VERIFIERS, ENVIRONMENT, Prompt, Reward, SourceEntry, VerifierEntry
from verigrad.config.yaml_document import parse_yaml
from verigrad.envs.episodes.opening import columns_of
from verigrad.envs.formats.any_file import read_rows
from verigrad.envs.formats.limits import checked_size
from verigrad.envs.rewards.calibration import TaskSample
from verigrad.envs.rewards.judge import SAMPLE_SIZE, Judge, for_functions, is_table, make_rubric
from verigrad.envs.rewards.scorers import VerifierProcesses
from verigrad.envs.sources.code_rows import row_tests
from verigrad.envs.sources.columns import RowError, header_score
from verigrad.envs.sources.coverage import coverage_findings
from verigrad.envs.sources.mix import generated_source, task_files
from verigrad.envs.sources.row_reader import RowReader, for_table
from verigrad.envs.sources.task_file import LEFT_OUT
from verigrad.envs.sources.unused_columns import refuse_lost_columns
from verigrad.problems import FAMILIES
from verigrad.problems.family import LEVELS
from verigrad.problems.task_source import TaskSource
from verigrad.problems.verifiers import NEED_AN_ANSWER
from verigrad.problems.verifiers.cells import plain_name, row_of
from verigrad.problems.verifiers.verdict import Answer
from verigrad.text.checks.reward_quality import blindness
from verigrad.types import FAILURES, SPLITS, Split, Task
from verigrad.util.errors import InputError, suggest
from verigrad.util.rows import group_by

logger = logging.getLogger(__name__)

Entry = TypeVar("Entry", bound=BaseModel)
_GENERATED = 10
_FIELDS = ("id", "question", "answer", "category", "difficulty")


def pairs(option: str, given: Sequence[str]) -> dict[str, str]:
    for text in given:
        if not all(text.partition("=")):
            raise InputError(f"{option} {text}: expected NAME=VALUE.")
    return {name.strip(): value for name, _, value in (text.partition("=") for text in given)}


def option_values(given: Sequence[str]) -> dict[str, Any]:
    """Each `--option NAME=VALUE`, whose value is JSON or else text."""
    return {name: _option_value(text) for name, text in pairs("--option", given).items()}


def entry_from_options(kind: type[Entry], **values: Any) -> Entry:
    """Turn a command's options into the entry that pipelines.yaml would hold."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
        given = "" if isinstance(fault["input"], dict) else f"{fault['input']!r}: "
        raise InputError(f"{given}{fault['msg'].removeprefix('Value error, ')}.") from error


def print_tasks(
    entry: SourceEntry, count: int | None, difficulty: int | None, split: Split | None, seed: int, *, steps: bool
) -> None:
    if entry.is_generated:
        tasks = _generated(entry, difficulty, split or "train", seed, steps=steps)
        count = _GENERATED if count is None else count
    else:
        tasks = (t for t in _of_file(entry) if difficulty in (None, t["difficulty"]) and split in (None, t["split"]))
    for task in itertools.islice(tasks, count):
        print(json.dumps(task, default=str))


def _generated(entry: SourceEntry, difficulty: int | None, split: Split, seed: int, *, steps: bool) -> Iterator[Task]:
    if difficulty not in (None, *LEVELS):
        raise InputError(f"--difficulty {difficulty}: the levels are 1 to {max(LEVELS)}.")
    source = generated_source(entry, steps=steps)
    for task in TaskSource([source], LEVELS if difficulty is None else [difficulty]).stream(split, seed):
        parsed = {name: json.loads(task.get(name) or "null") for name in ("messages", "transcript")}
        yield _shown(task | parsed | {"row": columns_of(task)}, set(_FIELDS))


def _of_file(entry: SourceEntry) -> Iterator[Task]:
    """Every row, in the file's order. One that is left out has no split."""
    # As for a pipeline that names no verifier.
    file = task_files([entry], {entry.label: ("auto",)})[entry.label]
    refuse_lost_columns(file.rows)
    for finding in coverage_findings([file]):
        logger.warning("%s %s", finding.headline, finding.evidence)
    logger.info("%s rows: %s.", f"{len(file.rows):,}", ", ".join(f"{n:,} {name}" for name, n in file.sizes().items()))
    for index, number in enumerate(file.splits.tolist()):
        task = file.task(index)
        layout = file.rows.reader.layout(task["row"])
        used = layout.used | (layout.with_transcripts if "transcript" in task else set())
        yield _shown(task, used) | {"split": None if number == LEFT_OUT else SPLITS[number]}


def _shown(task: Task, used: set[str]) -> dict[str, Any]:
    own = {name: task[name] for name in _FIELDS}
    own |= {name: task[name] for name in ("reasoning_steps", "messages", "transcript") if task.get(name)}
    others = {plain_name(column): value for column, value in (task["row"] or {}).items() if column not in used}
    return own | {name: value for name, value in others.items() if name not in own}


def print_verdicts(
    file: Path, verifiers: list[str], columns: list[str], options: list[str], timeout: float, *, steps: bool
) -> None:
    """Print a verdict for each row. Every row is judged first, so a fault gives no partial output."""
    mapping, reward = pairs("--column", columns), entry_from_options(Reward, timeout=timeout)
    completion = mapping.pop("completion", "completion")
    entry_from_options(SourceEntry, name="rows", columns=mapping)
    settings = option_values(options)
    if settings and len(verifiers) > 1:
        raise InputError("--option: with several verifiers, give each its own, as in '{name: regex, options: {...}}'.")
    entries = [_entry(text, settings) for text in verifiers]

    if any(entry.name == ENVIRONMENT for entry in entries):
        raise InputError(
            f"--verifier {ENVIRONMENT}: gives the reward of an episode that was played, and a row is none."
        )

    rows = list(_read(file, mapping | {"completion": completion}, [entry.name for entry in entries]))
    processes, rubrics = VerifierProcesses(reward, rounds=0), {}
    for own, tasks in group_by((task for task, _ in rows), "source").items():
        named = [entry.model_copy(update={"name": own}) if entry.name == "auto" else entry for entry in entries]
        distinct = {(task["question"], task["answer"]): task for task in tasks}
        sample = TaskSample(list(distinct.values())[:SAMPLE_SIZE], is_table=is_table(file.name))
        rubric = make_rubric(named or [_entry(own, settings)], processes, sample, steps=steps)
        rubrics[own] = rubric
        deciders = "; ".join(scorer.describe() for scorer in rubric.deciders)
        if len(entries) > 1 or deciders not in BUILT_IN_VERIFIERS:
            logger.info("What is right is decided by %s.", deciders)
        if blind := blindness(str(file), rubric):
            logger.warning("%s %s", blind.headline, blind.evidence)

    groups = []
    for _, members in itertools.groupby(rows, lambda row: _without_completion(row[0], completion)):
        tasks_of_group, answers = zip(*members, strict=True)
        groups.append((tasks_of_group[0], answers))
    verdicts = [verdict for group in Judge(rubrics).many(groups) for verdict in group]
    for (task, _), verdict in zip(rows, verdicts, strict=True):
        print(json.dumps(({"id": task["id"]} if task["id"] else {}) | asdict(verdict)))
    if failures := sum(verdict.status in FAILURES for verdict in verdicts):
        logger.warning("The verifier failed on %d of %d rows. Their feedback says why.", failures, len(rows))


def _without_completion(task: Task, column: str) -> dict[str, Any]:
    """A row without its completion. Neighbours that are then equal are a group, whose answers a reward may compare."""
    own = (plain_name(column), "completion_ids")
    return {name: cell for name, cell in row_of(task).items() if plain_name(name) not in own}


def _entry(text: str, options: Mapping[str, Any]) -> VerifierEntry:
    """A name, or an entry of `reward.verifiers` in braces."""
    values = parse_yaml(text, "--verifier").data if text.lstrip().startswith("{") else {"name": text}
    own = {str(key): value for key, value in values.items()}
    return entry_from_options(VerifierEntry, **own | ({"options": options} if options else {}))


def _option_value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _read(file: Path, mapping: Mapping[str, str], verifiers: Sequence[str]) -> Iterator[tuple[Task, Answer]]:
    interpreter = RowReader(mapping, category="", needs_question=False)
    with tempfile.NamedTemporaryFile() as piped:
        name = "standard input" if str(file) == "-" else str(file)
        if str(file) == "-" or file.is_fifo():
            with sys.stdin.buffer if str(file) == "-" else file.open("rb") as stream:
                while piece := stream.read(2**22):
                    piped.write(piece)
                    piped.flush()
                    checked_size(Path(piped.name), name)
            file = Path(piped.name)
        rows = list(read_rows(file, functools.partial(header_score, mapping), name=name))
        interpreter.survey(row for _, row in rows)
        for number, row in rows:
            try:
                task, text = interpreter.read(row), interpreter.layout(row).parts(row)["completion"]
                if isinstance(text, bool) or not isinstance(text, str | int | float):
                    raise RowError(f"'completion' should be text, not {json.dumps(text, default=str)[:40]}.")
                task["source"] = _own_verifier(task, verifiers)
            except RowError as error:
                raise InputError(f"{name}:{number}: {error}") from error
            ids = row.get("completion_ids")
            answer = Answer.split(str(text), ids if isinstance(ids, list) else ())
            yield for_functions(interpreter, Prompt(), for_table(task)), answer
    if not rows:
        raise InputError(f"{name}: has no rows.")


def _own_verifier(task: Task, given: Sequence[str]) -> str:
    """The built-in verifier that the row's category names, if none was given, or else what `auto` is for the row."""
    category = task["category"].lower()
    own = category if category in FAMILIES or not given else "auto"
    if not own:
        raise RowError("the row has no 'category'. Add one, or choose a verifier with --verifier.")
    # Only a built-in one, since a data file must not choose code to run.
    if own not in BUILT_IN_VERIFIERS or own == ENVIRONMENT:
        raise RowError(f"no verifier is named '{own}'; use --verifier. {suggest(own, BUILT_IN_VERIFIERS)}")
    for name in (own if name == "auto" else name for name in given or [own]):
        needed = "question" if name in FAMILIES else "answer" if name in NEED_AN_ANSWER else None
        has_tests = name in ("auto", "code") and row_tests(task["row"]) is not None
        if name == "code" and not (has_tests or task["answer"]):
            raise RowError(f"the row has no tests. Its columns are: {', '.join(task['row'])}.")
        if needed and not (task[needed] or has_tests):
            raise RowError(f"the row has no '{needed}'. Its columns are: {', '.join(task['row'])}.")
    return own if not given or "auto" in given else "auto"
