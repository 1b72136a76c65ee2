"""Levels 4 and 5 with and without the curriculum and partial credit, at equal samples. Prints a line of JSON a run.

Every arm trains the `steps` pipeline to its last round, and gives one greedy answer to the same hold-out tasks.
"""

import argparse
import itertools
import json
import tempfile
from pathlib import Path

from verigrad.config.overrides import with_overrides
from verigrad.experiments.plans import require_text, resolve_plan
from verigrad.experiments.workspace import Workspace
from verigrad.loop.job import Job
from verigrad.loop.resuming import write_splits
from verigrad.store.parquet import read_whole_table
from verigrad.store.run_folder import RunFolder
from verigrad.text.evaluation.scores import accuracy, paired_gain
from verigrad.text.splits import draw_split
from verigrad.text.stages import TEXT_STAGES
from verigrad.types import Row
from verigrad.util.rows import group_by
from verigrad.util.terminal import show_log


def answer_levels_4_and_5(job: Job) -> list[Row]:
    harder = with_overrides(job.plan.config, "steps", ["tasks.levels=[4, 5]"])
    tasks = draw_split(require_text(harder, "steps"), "holdout")
    return list(job.stages.evaluate(job.runtime, 0, tasks, "scored", 0).to_pylist())


def by_level(answers: list[Row]) -> dict[int, float]:
    return {level: accuracy(rows)["accuracy"] for level, rows in group_by(answers, "difficulty").items()}


def run_seed(seed: int, overrides: list[str], out: Path) -> None:
    before: list[Row] = []
    plain: list[Row] = []
    for curriculum, credit in itertools.product((False, True), (0, 1)):
        arm = [f"seed={seed}", f"curriculum.enabled={curriculum}", f"reward.partial_credit={credit}"]
        plan = resolve_plan(Workspace.enter().pipelines, "steps", [*overrides, *arm])
        job = Job(plan, RunFolder(out / "_".join(arm)), TEXT_STAGES)
        with job.folder.locked():
            plan.write(job.folder)
            write_splits(plan, job.folder)
            before = before or answer_levels_4_and_5(job)
            job.train()
        after = answer_levels_4_and_5(job)
        plain = plain or after
        levels = read_whole_table(job.folder, "tasks")["difficulty"].to_pylist()
        result = {
            "seed": seed,
            "curriculum": curriculum,
            "partial_credit": credit,
            "samples": len(levels) * plan.config.algorithm.group_size,
            "prompts_by_level": {level: levels.count(level) for level in sorted(set(levels))},
            "before": by_level(before),
            "after": by_level(after),
            "sentences_an_answer": sum(row["completion"].count(".") for row in after) / len(after),
            "against_neither": paired_gain(plain, after),
        }
        print(json.dumps(result), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, help="keep the runs in this folder")
    args = parser.parse_args()
    show_log()
    with tempfile.TemporaryDirectory() as temporary:
        for seed in args.seeds:
            run_seed(seed, args.set, (args.out or Path(temporary)).resolve())


if __name__ == "__main__":
    main()
