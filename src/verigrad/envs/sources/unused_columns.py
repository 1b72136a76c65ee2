"""Decide whether a column that no part of a task reads may hold something that the model needs."""

import ast
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

from verigrad.config.text_settings import VerifierEntry
from verigrad.envs.sources.columns import ASIDES, MATERIAL, MEDIA, PASSAGES, REPLIES, column_series, mapping_of
from verigrad.envs.sources.row_reader import words_of
from verigrad.envs.sources.task_rows import TaskRows
from verigrad.problems.verifiers.cells import as_text, listed, plain_name, structure_in
from verigrad.types import Task
from verigrad.util.errors import InputError
from verigrad.util.user_code import file_of, names_function

_SENTENCE_WORDS = 4
_PUNCTUATION = re.compile(r"[.?!:;=\n\[{\u3002\uff01\uff1f]")
# Of a file's rows. Fewer questions with two answers are mistakes, and more are a missing part.
_MANY = 0.2
_VERDICTS = ("label", "correct", "is_correct")
_OPTION_LABEL = re.compile(r"[A-J]|\d")
_LISTS_OPTIONS = re.compile(r"(?<!\w)[AB][.):]")


def left_out_note(rows: TaskRows) -> str:
    return f"Only reward functions get these columns, and the model does not see them: {', '.join(rows.left_out)}."


def refuse_lost_columns(rows: TaskRows, for_rewards: Collection[str] = ()) -> None:
    """Refuse a file with a column that may be a part of the task, or as well give the answer away.

    `for_rewards` are the plain names of the columns that reward functions take.
    """
    columns = [column for column in rows.left_out if plain_name(column) not in for_rewards]
    if not columns:
        return
    sample = [rows[index] for index in rows.sample()]
    twins = [(rows[first], rows[second]) for first, second in rows.twins(_MANY)]
    unknown = [column for column in columns if not _is_aside(column, sample)]
    layout = rows.reader.layout(sample[0]["row"])

    suspects = {"tells apart rows that have one question": [name for name in unknown if _tells_apart(name, twins)]}
    # Without answers, what is left is for a reward function. And a mapping that joins columns has chosen among them.
    if any(task["answer"] for task in sample) and not layout.is_template("question"):
        if not layout.has("choices"):
            if options := _option_columns(columns, sample):
                raise _refusal(rows.name, options, "may hold the options", "choices")
            _refuse_judged_answers(rows.name, layout.column_of("answer"), columns, sample)
        if plain_name(layout.column_of("answer")) == "label":
            suspects["seems to be what `label` judges"] = [name for name in columns if _is_judged(name, sample)]
        suspects["holds text that is not in the question"] = [name for name in unknown if _holds_prose(name, sample)]
    suspects["holds a picture or a sound, which cannot be shown"] = [
        name for name in columns if _holds_media(name, sample)
    ]
    for cause, found in reversed(suspects.items()):
        if found:
            raise _refusal(rows.name, found, cause, "context")


def _refuse_judged_answers(name: str, answer_column: str, columns: Sequence[str], sample: Sequence[Task]) -> None:
    """Refuse a label of two values beside answers of many, which may say which of the answers are wrong."""
    for column in columns:
        if plain_name(column) not in _VERDICTS:
            continue
        labels = {as_text(task["row"].get(column)).lower() for task in sample}
        if labels in ({"0", "1"}, {"false", "true"}) and len({task["answer"] for task in sample}) > len(labels):
            raise InputError(
                f"{name}: the column '{column}' seems to say whether '{answer_column}' is right, so wrong answers "
                f"would be paid. To ask for that verdict, write {mapping_of('answer', column)}, and map "
                f"'{answer_column}' to `context`. If it says something else, write {mapping_of('unused', column)}."
            )


def _refusal(name: str, columns: Sequence[str], cause: str, part: str) -> InputError:
    subject = f"the column '{columns[0]}'" if len(columns) == 1 else f"each of the columns {', '.join(columns)}"
    joined = columns[0] if len(columns) == 1 else " ".join(f"{{{column}}}" for column in columns)
    return InputError(
        f"{name}: {subject} {cause}, and the model would not see it. "
        f"If it is a part of the task, write {mapping_of(part, joined)}. "
        f"If it is not, write {mapping_of('unused', ', '.join(columns))}."
    )


def _is_aside(column: str, sample: Sequence[Task]) -> bool:
    """Whether its name says that it is about the task or its answer, or else the keys inside it do."""
    if MATERIAL.fullmatch(plain_name(column)):
        return False
    if not ASIDES.isdisjoint(plain_name(column).split("_")):
        return True
    cells = (structure_in(task["row"].get(column)) for task in sample)
    keys = {plain_name(str(key)) for cell in cells if isinstance(cell, dict) for key in cell}
    # A JSON schema is for the json verifier.
    if plain_name(column) == "schema":
        return bool(keys)
    return bool(keys & {"solution", "completion", "response", "output"}) and PASSAGES.isdisjoint(keys)


def _new_text(column: str, task: Task) -> str:
    """What a cell holds, unless that is in the task already, or restates the question."""
    text = as_text(task["row"].get(column))
    words = " ".join(words_of(text))
    asked = " ".join(words_of(task["question"]))
    is_known = f" {words} " in f" {asked} " or asked in words or text == task["answer"]
    return "" if is_known else text


def _holds_prose(column: str, sample: Sequence[Task]) -> bool:
    texts = [_new_text(column, task) for task in sample if as_text(task["row"].get(column))]
    # An input is a part of its task, however short it is.
    is_input = plain_name(column) in ("input", "inputs")
    return 2 * sum(map(bool if is_input else _is_prose, texts)) >= len(texts) > 0


def _is_judged(column: str, sample: Sequence[Task]) -> bool:
    """Whether it holds replies that do not come to the answer, as worked solutions would."""
    if plain_name(column) not in REPLIES:
        return False
    replies = [(task["answer"], as_text(task["row"].get(column))) for task in sample]
    return 2 * sum(bool(reply) and answer not in reply for answer, reply in replies) > len(replies)


def _is_prose(text: str) -> bool:
    """Whether it is a sentence, a list or a program, and not a label, a path or a hash."""
    if text.isascii() and " " not in text:
        return False
    return len(words_of(text)) >= (_SENTENCE_WORDS if _PUNCTUATION.search(text) else 2 * _SENTENCE_WORDS)


def _holds_media(column: str, sample: Sequence[Task]) -> bool:
    is_named_so = re.sub(r"_?(?:\d+|path|url|file)$", "", plain_name(column)) in MEDIA
    return is_named_so and any(task["row"].get(column) for task in sample)


def _tells_apart(column: str, twins: Sequence[tuple[Task, Task]]) -> bool:
    differing = sum(_new_text(column, first) != _new_text(column, second) for first, second in twins)
    return 2 * differing > len(twins)


def _option_columns(columns: Sequence[str], sample: Sequence[Task]) -> list[str]:
    """The columns that the answers seem to choose among, by a label or by the text."""
    answered = [task for task in sample if task["answer"]]
    are_labels = all(
        _OPTION_LABEL.fullmatch(task["answer"]) and not _LISTS_OPTIONS.search(task["question"]) for task in answered
    )
    are_letters = are_labels and all(task["answer"].isalpha() for task in answered)
    series = column_series({plain_name(column): column for column in columns})
    for group in [*series.values(), *([name] for name in columns)]:
        words = set(plain_name(group[0]).split("_"))
        if not (words <= {"answers"} or ASIDES.isdisjoint(words) or words & {"options", "choices"}):
            continue
        options = [_texts_in(group, task) for task in answered]
        if not all(len(texts) > 1 for texts in options):
            continue
        are_words = not any(text.lstrip("-").isdecimal() for texts in options for text in texts)
        are_chosen = all(task["answer"] in texts for task, texts in zip(answered, options, strict=True))
        if are_letters or (are_words and (are_labels or are_chosen)):
            return group
    return []


def _texts_in(columns: Sequence[str], task: Task) -> list[str]:
    cells = [structure_in(task["row"].get(column)) for column in columns]
    if len(cells) > 1:
        return listed(cells)
    return listed(list(cells[0].values()) if isinstance(cells[0], dict) else cells[0])


def columns_for_rewards(verifiers: Iterable[VerifierEntry]) -> set[str]:
    """The plain names that reward functions may take as columns: parameters, and keys that their files spell."""
    names = []
    for path in {file_of(entry.name) for entry in verifiers if names_function(entry.name)}:
        # The file is not run. One that cannot be read is reported where its function is loaded.
        with suppress(OSError, SyntaxError, ValueError):
            nodes = list(ast.walk(ast.parse(path.read_bytes())))
            names += [node.arg for node in nodes if isinstance(node, ast.arg)]
            names += [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    return {plain_name(name) for name in names}
