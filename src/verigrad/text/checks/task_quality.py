"""Check that there are enough tasks, and that they are clean."""

import math
from collections.abc import Iterator

from verigrad.envs.sources.benchmarks import benchmark_tasks, count_trained_on
from verigrad.envs.sources.coverage import coverage_findings
from verigrad.envs.sources.mix import files_of
from verigrad.envs.sources.unused_columns import left_out_note
from verigrad.text.settings import TextPipeline
from verigrad.text.splits import draw_split
from verigrad.types import Finding

_FEW_HOLDOUT_TASKS = 50


def check_tasks(config: TextPipeline) -> Iterator[Finding]:
    files = files_of(config)
    # Drawing refuses a file that cannot serve, before anything is said in its favour.
    size = len(draw_split(config, "holdout"))
    for name, file in files.items():
        sizes = ", ".join(f"{count:,} {split}" for split, count in file.sizes().items())
        advice = "Mend those rows, if they are not meant so." if file.notes else ""
        columns = [left_out_note(file.rows)] if file.rows.left_out else []
        evidence = " ".join([f"Its {len(file.rows):,} rows give {sizes}.", *columns, *file.notes])
        yield Finding("tasks", f"{name} is read.", evidence, advice, alarm=False)
    yield from coverage_findings(list(files.values()))

    evidence = f"It has {size:,} tasks, so an accuracy is known to about {math.ceil(98 / size**0.5)} points either way."
    if size < min(_FEW_HOLDOUT_TASKS, config.evaluation.size) and config.tasks.snapshot:
        yield Finding("holdout", "The hold-out is still small, and grows with the files.", evidence, alarm=False)
    elif size < _FEW_HOLDOUT_TASKS:
        advice = "Raise evaluation.size." if size == config.evaluation.size else "Add rows, or a `holdout:` file."
        yield Finding("holdout", "The hold-out is too small to show a gain.", evidence, advice)
    else:
        yield Finding("holdout", "The hold-out can show a gain.", evidence, alarm=False)

    seen = count_trained_on(config, benchmark_tasks(config)["id"].to_pylist()) if config.benchmarks.sets else 0
    if seen:
        evidence = f"{seen:,} of their questions are training rows."
        yield Finding("benchmarks", "The benchmarks leak.", evidence, "Take those rows out of tasks.sources.")
