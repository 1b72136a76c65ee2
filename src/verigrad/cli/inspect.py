"""`verigrad inspect`."""

import itertools
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from verigrad.experiments.plans import read_plan
from verigrad.store.rollouts import read_rollouts
from verigrad.store.run_folder import RunFolder
from verigrad.store.stored_rounds import read_whole_table
from verigrad.types import Row
from verigrad.util.errors import InputError, suggest
from verigrad.util.terminal import printable

logger = logging.getLogger(__name__)


def print_rollouts(
    run: Path,
    rounds: Sequence[int],
    families: Sequence[str],
    verdicts: Sequence[str],
    limit: int | None,
    *,
    as_json: bool,
) -> None:
    folder = RunFolder.existing(run.expanduser())
    for number in rounds:
        folder.refuse_unfinished_round(number)
    if read_plan(folder).config.kind == "control":
        if families or verdicts:
            raise InputError(f"{run}: has episodes, which have no family or verdict. Use --round and --limit.")
        _print_episodes(folder, rounds, limit, as_json=as_json)
        return
    known = set(read_whole_table(folder, "tasks")["category"].to_pylist()) if families else set()
    for family in families:
        if family not in known:
            raise InputError(f"--family: {run} has no family '{family}'. {suggest(family, known)}")

    def matching() -> Iterator[Row]:
        for number in sorted(set(rounds)) or range(1, folder.finished_rounds() + 1):
            for row in read_rollouts(folder, number):
                if (not families or row["category"] in families) and (not verdicts or row["verdict"] in verdicts):
                    yield row

    shown = 0
    for _, group in itertools.groupby(itertools.islice(matching(), limit), lambda row: (row["round"], row["group"])):
        rows = list(group)
        shown += len(rows)
        print("\n".join(map(json.dumps, rows) if as_json else _for_reading(rows)))
    logger.info("%d rollout%s shown.", shown, "" if shown == 1 else "s")


def _print_episodes(folder: RunFolder, rounds: Sequence[int], limit: int | None, *, as_json: bool) -> None:
    episodes = (row for row in read_whole_table(folder, "verdicts").to_pylist() if not rounds or row["round"] in rounds)
    for row in itertools.islice(episodes, limit):
        place = f"Round {row['round']}, copy {row['group']}, episode {row['episode']}"
        end = "it ended" if row["terminated"] else "its time ran out"
        print(json.dumps(row) if as_json else f"{place}: {row['reward']:,.1f} in {row['length']:,} steps, until {end}")


def _for_reading(group: Sequence[Row]) -> Iterator[str]:
    task = group[0]
    yield f"Round {task['round']}, group {task['group']}: {printable(task['category'])}, level {task['difficulty']}"
    yield printable(task["question"])
    for row in group:
        advantage = "-" if row["advantage"] is None else f"{row['advantage']:+.2f}"
        feedback = "" if row["correct"] else f"  ({printable(row['feedback'])})"
        yield f"  {row['sample']:>3} {row['verdict']:<9} {advantage:>5}  {printable(row['completion'])}{feedback}"
    yield ""
