"""A run's answers as people read them, each with its question and its verdict."""

import itertools
import json
import logging
from collections.abc import Iterator, Sequence
from operator import itemgetter

from verigrad.model.plain_calls import whole_text
from verigrad.report.view import RolloutFilter, escape, fenced
from verigrad.store.parquet import read_table, read_whole_table
from verigrad.store.run_folder import RunFolder
from verigrad.text.evaluation.scores import pair_up
from verigrad.text.verdict_rows import are_worth_showing, verdict_in
from verigrad.types import Row
from verigrad.util.errors import InputError, suggest
from verigrad.util.terminal import printable, printable_lines

logger = logging.getLogger(__name__)

# By whether a task was answered right before training, and after.
_OUTCOMES = {
    (False, True): "Learned",
    (True, False): "Lost",
    (False, False): "Still wrong",
    (True, True): "Still right",
}
_FROM_TASK = ("category", "difficulty", "question", "answer")
_OF_EPISODES = ("turns", "ending", "transcript")
_FROM_VERDICT = ("reward", "correct", "status", "feedback", "scores", "logged_extra")


def verdict_word(row: Row) -> str:
    """right, wrong, malformed, error or timeout."""
    return "right" if row["correct"] else "wrong" if row["status"] == "ok" else str(row["status"])


def as_read(row: Row) -> str:
    return whole_text(row["completion"], row.get("transcript"))


def read_rollouts(folder: RunFolder, number: int) -> list[Row]:
    """Join a round's rollouts with their tasks, verdicts and advantages."""

    def rows(name: str) -> list[Row]:
        return list(read_table(folder.round_table(name, number), name).to_pylist())

    tasks = {task["group"]: task for task in rows("tasks")}
    verdicts = {(row["group"], row["sample"]): row for row in rows("verdicts")}
    advantages = {(row["group"], row["sample"]): row["advantage"] for row in rows("batch") if row["in_loss"]}
    joined = []
    for rollout in rows("rollouts"):
        key = rollout["group"], rollout["sample"]
        verdict = verdict_in(verdicts[key])
        joined.append(
            {
                **{name: rollout[name] for name in ("round", "group", "sample", "task_id")},
                **{name: tasks[rollout["group"]][name] for name in _FROM_TASK},
                **{name: rollout[name] for name in ("completion", "stop_reason")},
                **{name: rollout[name] for name in _OF_EPISODES if rollout["transcript"]},
                "verdict": verdict_word(verdicts[key]),
                **{name: getattr(verdict, name) for name in _FROM_VERDICT},
                "advantage": advantages.get(key),
            }
        )
    return joined


def print_rollouts(folder: RunFolder, wanted: RolloutFilter, *, as_json: bool) -> None:
    families, verdicts = wanted.families, wanted.verdicts
    known = set(read_whole_table(folder, "tasks")["category"].to_pylist()) if families else set()
    for family in families:
        if family not in known:
            raise InputError(f"--family: {folder.path} has no family '{family}'. {suggest(family, known)}")
    matching = (
        row
        for number in sorted(set(wanted.rounds)) or range(1, folder.finished_rounds() + 1)
        for row in read_rollouts(folder, number)
        if (not families or row["category"] in families) and (not verdicts or row["verdict"] in verdicts)
    )
    shown = 0
    for _, group in itertools.groupby(itertools.islice(matching, wanted.limit), itemgetter("round", "group")):
        rows = list(group)
        shown += len(rows)
        print("\n".join(map(_as_json, rows) if as_json else _for_reading(rows)))
    logger.info("%d rollout%s shown.", shown, "" if shown == 1 else "s")


def _as_json(row: Row) -> str:
    return json.dumps(row | {"transcript": json.loads(row["transcript"])} if "transcript" in row else row)


def _for_reading(group: Sequence[Row]) -> Iterator[str]:
    task = group[0]
    yield f"Round {task['round']}, group {task['group']}: {printable(task['category'])}, level {task['difficulty']}"
    yield printable_lines(task["question"])
    for row in group:
        advantage = "-" if row["advantage"] is None else f"{row['advantage']:+.2f}"
        start = f"  {row['sample']:>3} {row['verdict']:<9} {advantage:>5}  "
        yield start + printable_lines(_answer_and_feedback(row)).replace("\n", "\n" + " " * len(start))
        if are_worth_showing(row["scores"]):
            scores = (f"{name} {'-' if score is None else f'{score:g}'}" for name, score in row["scores"].items())
            yield " " * len(start) + printable(f"Rewards: {', '.join(scores)}")
    yield ""


def _answer_and_feedback(row: Row) -> str:
    """On one line if each is a line. Code and transcripts keep their lines."""
    text, feedback = as_read(row).rstrip("\n"), "" if row["correct"] else f"({row['feedback']})"
    if "transcript" in row:
        text = f"{row['turns']} turn{'' if row['turns'] == 1 else 's'}\n{text}"
    gap = "\n" if "\n" in text + feedback else "  "
    return text + gap + feedback if feedback else text


def _as_markdown(text: str) -> str:
    """A text of several lines, such as code or a board, keeps them."""
    return fenced(text) if "\n" in text.strip() else escape(text)


def rollout_samples(folder: RunFolder) -> str:
    """As Markdown, each family's first rollout with each verdict in the first and the last round: none is picked."""
    first: dict[tuple[int, str, str], Row] = {}
    for number in sorted({1, folder.finished_rounds()}):
        for row in read_rollouts(folder, number):
            first.setdefault((-number, row["category"], row["verdict"]), row)
    return "\n\n".join(
        f"### Round {row['round']}, {escape(row['category'])}: {row['verdict']}\n\n"
        f"{_as_markdown(row['question'])}\n\n{fenced(as_read(row))}\n\n{_as_markdown(row['feedback'])}"
        for _, row in sorted(first.items())
    )


def holdout_samples(folder: RunFolder) -> dict[str, list[Row]]:
    """For each family, the first task with each outcome and how many share it, so the sample cannot flatter."""
    before = read_table(folder.baseline, "evaluation").to_pylist()
    after = [row for row in read_table(folder.trained, "evaluation").to_pylist() if row["policy"] == "final"]
    questions = {task["id"]: task["question"] for task in read_table(folder.split("holdout"), "split").to_pylist()}
    found: dict[str, dict[str, Row]] = {}
    for old, new in pair_up(before, after):
        outcome = _OUTCOMES[old["correct"], new["correct"]]
        first = {"outcome": outcome, "count": 0, "question": questions[new["task_id"]], "before": old, "after": new}
        found.setdefault(new["category"], {}).setdefault(outcome, first)["count"] += 1
    return {family: [seen[name] for name in _OUTCOMES.values() if name in seen] for family, seen in found.items()}
