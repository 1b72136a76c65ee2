"""Time a whole round of verigrad: its eight stages, the checked Parquet and the checkpoint. The last line is JSON.

This is the loop that `verigrad run --no-prefect` runs. Only the tasks and their verifier are the benchmark's.
"""

import functools
import itertools
import json
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import torch
import workloads
from arithmetic import OperationCounter, peak_operations_a_second

from verigrad.config.text_settings import VerifierEntry
from verigrad.envs.rewards.judge import Judge, Rubric
from verigrad.envs.rewards.protocol import judged_by
from verigrad.envs.rewards.scorers import Scorer
from verigrad.experiments.plans import kind_of
from verigrad.loop.ledger import Ledger
from verigrad.loop.rounds import run_rounds
from verigrad.problems.family import Family, Problem
from verigrad.problems.task_source import TaskSource
from verigrad.store.parquet import read_table
from verigrad.store.run_folder import RunFolder
from verigrad.store.tables import make_table
from verigrad.text.runtime import TextRuntime
from verigrad.text.settings import TextPipeline
from verigrad.text.stages import TEXT_STAGES
from verigrad.types import Verdict

_SDPO = {
    "alpha": workloads.ALPHA,
    "top_k": workloads.TOP_K,
    "reprompt": {
        "threshold": workloads.SUCCESS,
        "template": workloads.REPROMPT,
        "solution_template": workloads.SOLUTION,
    },
}


class Timings(NamedTuple):
    seconds: list[float]
    completion_tokens: list[int]
    # Means over the rounds after the first.
    seconds_by_stage: dict[str, float]
    operations: float


def make_runtime(
    model: str, algorithm: str, workload: workloads.Workload, steps: int, folder: Path, *, fast_path: bool = True
) -> TextRuntime:
    pairs, sampled = folder / "pairs.jsonl", {"group_size": workload.group_size, "beta": 0}
    own: dict[str, Any] = {
        "grpo": sampled,
        "sdpo": sampled | _SDPO,
        "dpo": {"beta": workloads.DPO_BETA, "pairs": str(pairs)},
    }
    settings = {
        # One more than is run, since the last round also validates, which a step of TRL does not.
        "rounds": steps + 1,
        "model": {"name": model, "device": "cpu", "fast_path": fast_path},
        "lora": {"rank": workloads.LORA_RANK, "alpha": workloads.LORA_ALPHA, "targets": workloads.LORA_TARGETS},
        "prompt": {"examples": 0, "chat": False},
        "sampler": {"min_new_tokens": workload.new_tokens, "max_new_tokens": workload.new_tokens},
        "algorithm": {"name": algorithm, **own[algorithm]},
        "training": {
            "prompts_per_round": workload.pairs if algorithm == "dpo" else workload.prompts,
            "learning_rate": workloads.LEARNING_RATE,
        },
        "evaluation": {"every": steps + 1},
    }
    runtime = TextRuntime(TextPipeline.model_validate(settings), TEXT_STAGES)
    tokenizer = runtime.learner.policy.tokenizer
    pairs.write_text("\n".join(map(json.dumps, workloads.make_pairs(tokenizer, workload, steps))))
    # A new one each time, since some fall in another split.
    prompts, calls = workloads.endless_prompts(tokenizer, workload.prompt_tokens), itertools.count()
    family = Family(
        "benchmark",
        generate=lambda rng, level: Problem(next(prompts), ""),
        verify=lambda task, completion: Verdict(workloads.reward_of(next(calls)), False, "ok", ""),
    )
    runtime.tasks.source = TaskSource([family], [1])
    scorer = Scorer(VerifierEntry(name="auto"), functools.partial(judged_by, family.verify))
    runtime.judge = Judge({family.name: Rubric([scorer])})
    return runtime


def time_rounds(runtime: TextRuntime, workload: workloads.Workload, steps: int, folder: RunFolder) -> Timings:
    by_stage, counter = Counter[str](), OperationCounter(runtime.learner.policy.model)

    def timed(name: str, stage: Callable[..., pa.Table]) -> Callable[..., pa.Table]:
        def run(*arguments: Any) -> pa.Table:
            started, table = time.perf_counter(), stage(*arguments)
            by_stage[name] += time.perf_counter() - started  # type: ignore[assignment]
            return table

        return run

    stages = replace(TEXT_STAGES, **{name: timed(name, stage) for name, stage in vars(TEXT_STAGES).items()})
    runtime.stages, kind = stages, kind_of(runtime.pipeline)
    ledger = Ledger(kind, runtime, folder, key="benchmark")
    rounds = run_rounds(kind, runtime, ledger, make_table("split", runtime.tasks.source.take("train", 0, 1)))
    times = [time.perf_counter()]
    for row in itertools.islice(rounds, steps):
        times.append(time.perf_counter())
        if row["round"] == 1:
            by_stage.clear()
            counter.total = 0

    batches = pa.concat_tables(read_table(folder.round_table("batch", n + 1), "batch") for n in range(steps))
    if {len(ids) for ids in batches["prompt_ids"].to_pylist()} != {workload.prompt_tokens}:
        sys.exit("the prompts do not have the workload's length")
    if 0 in batches["advantage"].to_pylist() or runtime.learner.version != steps:
        sys.exit("not every row was trained on")
    if runtime.config.algorithm.name == "sdpo" and {row["teacher_coverage"] for row in ledger.metrics} != {1}:
        sys.exit("not every row had a teacher")
    shares = {**by_stage, "storing": times[-1] - times[1] - by_stage.total()}
    return Timings(
        [end - start for start, end in itertools.pairwise(times)],
        [row["completion_tokens"] for row in ledger.metrics],
        {name: round(seconds / (steps - 1), 3) for name, seconds in shares.items()},
        counter.total / (steps - 1),
    )


def main() -> None:
    parser = workloads.argument_parser(__doc__)
    parser.add_argument("--plain", action="store_true", help="turn the fast path off")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    workload = workloads.WORKLOADS[args.workload]
    with tempfile.TemporaryDirectory() as directory:
        runtime = make_runtime(
            args.model, args.algorithm, workload, args.steps, Path(directory), fast_path=not args.plain
        )
        timings = time_rounds(runtime, workload, args.steps, RunFolder(Path(directory, "run")))
    result = workloads.result_of(args.workload, timings.seconds, timings.completion_tokens)
    # Only now, so that its matrices are no part of the peak memory.
    peak = peak_operations_a_second()
    share = timings.operations / sum(timings.seconds_by_stage.values()) / peak
    result |= {
        **runtime.learner.describe(),
        "seconds_by_stage": timings.seconds_by_stage,
        "peak_gflops": round(peak / 1e9),
        "share_of_peak": round(share, 2) if runtime.learner.policy.fast else None,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
