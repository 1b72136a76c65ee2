"""What a round costs at ten times the group, the prompt or the answer, and an evaluation at ten times the tasks.

Each size runs in a process of its own. Prints a table, in which the arithmetic counts each shared prompt once.
"""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import workloads
from arithmetic import weight_counts
from step import make_runtime, time_rounds

from verigrad.store.run_folder import RunFolder
from verigrad.store.tables import make_table
from verigrad.text.stages import TEXT_STAGES

_TIMES, _TASKS = 10, 32
_GROWN = {"Group size": "group_size", "Prompt length": "prompt_tokens", "Answer length": "new_tokens"}


class Cost(NamedTuple):
    seconds: float
    peak_rss_mb: int
    operations: float


def operations_to_sample(model: Any, workload: workloads.Workload) -> float:
    (layers, head), config = weight_counts(model), model.config
    prompt, new, group = workload.prompt_tokens, workload.new_tokens - 1, workload.group_size
    attended = prompt**2 / 2 + group * new * (prompt + new / 2)
    attention = 2 * attended * config.hidden_size * config.num_hidden_layers
    return float(2 * workload.prompts * ((prompt + group * new) * layers + (1 + group * new) * head + attention))


def cost_of_round(model: str, workload: workloads.Workload, steps: int) -> Cost:
    with tempfile.TemporaryDirectory() as directory:
        runtime = make_runtime(model, "grpo", workload, steps, Path(directory))
        seconds = time_rounds(runtime, workload, steps, RunFolder(Path(directory, "run"))).seconds
    # Sampling, and the forward and the backward pass.
    return Cost(
        median(seconds[1:]), workloads.peak_rss_mb(), 3 * operations_to_sample(runtime.learner.policy.model, workload)
    )


def cost_of_evaluation(model: str, workload: workloads.Workload, steps: int) -> Cost:
    with tempfile.TemporaryDirectory() as directory:
        runtime = make_runtime(model, "grpo", workload, steps, Path(directory))
    tasks, seconds = make_table("split", runtime.tasks.source.take("validation", 0, workload.prompts)), []
    for _ in range(steps):
        started = time.perf_counter()
        TEXT_STAGES.evaluate(runtime, 0, tasks, "current", 0)
        seconds.append(time.perf_counter() - started)
    operations = operations_to_sample(runtime.learner.policy.model, workload._replace(group_size=1))
    return Cost(median(seconds[1:]), workloads.peak_rss_mb(), operations)


def print_row(name: str, before: Cost, after: Cost) -> None:
    cells = [
        f"{before.seconds:.1f} → {after.seconds:.1f}",
        f"{after.seconds / before.seconds:.1f} times",
        f"{after.operations / before.operations:.1f} times",
        f"{before.peak_rss_mb:,} → {after.peak_rss_mb:,}",
    ]
    print("|", " | ".join([name, *cells]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=workloads.WORKLOADS, default="short")
    parser.add_argument("--model", default=workloads.MODEL)
    parser.add_argument("--steps", type=int, default=2, help="the first is a warm-up, and is not counted")
    args = parser.parse_args()
    base = workloads.WORKLOADS[args.workload]
    print("| Ten times the | Seconds | Time | Arithmetic | Peak MiB |\n|---|---|---|---|---|", flush=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:

        def cost(measure: Any, **changes: int) -> Cost:
            return pool.submit(measure, args.model, base._replace(**changes), args.steps).result()

        usual = cost(cost_of_round)
        for name, field in _GROWN.items():
            print_row(name, usual, cost(cost_of_round, **{field: _TIMES * getattr(base, field)}))
        print_row("Evaluation's tasks", *(cost(cost_of_evaluation, prompts=n) for n in (_TASKS, _TIMES * _TASKS)))


if __name__ == "__main__":
    main()
