"""Seconds from the command to a validation accuracy on the quick start's tasks, beside TRL. Prints JSON Lines.

Ours is `verigrad run quickstart` in a new workspace, with Prefect's start and a validation each round on its clock.
TRL gets the same model, adapter, prompts, sampling and verifiers, at each learning rate. Its clock stops while our code
validates it. `seconds` is null for a run that ended short of the accuracy.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from measuring import VERIGRAD, new_workspace

from verigrad.config.pipelines_file import PipelinesFile
from verigrad.experiments.plans import require_text, settings_class
from verigrad.store.parquet import read_table
from verigrad.store.run_folder import RunFolder
from verigrad.text.evaluation.scores import accuracy
from verigrad.text.runtime import TextRuntime
from verigrad.text.splits import draw_split
from verigrad.text.stages import TEXT_STAGES

ROOT = Path(__file__).resolve().parents[1]
# Seconds so far, and the validation accuracy then.
Course = Iterator[tuple[float, float]]


def our_course(overrides: Sequence[str]) -> Course:
    with new_workspace() as (root, environment):
        folder, started = RunFolder(root / "run"), time.perf_counter()
        command = [*VERIGRAD, "run", "quickstart", "--out", str(folder.path), *(f"--set={each}" for each in overrides)]
        with subprocess.Popen(command, cwd=root, env=environment, stdout=sys.stderr) as run:
            try:
                for number in itertools.count(1):
                    while not (path := folder.round_table("metrics", number)).exists():
                        if run.poll() is not None:
                            return sys.exit("verigrad failed") if run.returncode else None
                        time.sleep(0.2)
                    yield time.perf_counter() - started, read_table(path, "metrics")["validation_accuracy"][0].as_py()
            finally:
                run.terminate()


def plan_for_trl(runtime: TextRuntime, learning_rate: float, prompts_a_step: int) -> dict[str, Any]:
    config, tokenizer = runtime.config, runtime.learner.policy.tokenizer
    rounds = (TEXT_STAGES.generate_tasks(runtime, number + 1, 0).to_pylist() for number in range(config.rounds))
    tasks = []
    for task in itertools.chain(*rounds):
        text = tokenizer.decode(ids := runtime.renderer.prompt_ids(task))
        if tuple(tokenizer(text)["input_ids"]) != ids:
            sys.exit("TRL would not read the prompts as the same tokens")
        tasks.append({"prompt": text, "question": task["question"], "source": task["source"]})
    texts = enumerate(tokenizer.batch_decode([[token] for token in range(len(tokenizer))]))
    stopping = {token for token, text in texts if any(stop in text for stop in config.sampler.stop)}
    settings = {
        "seed": config.seed,
        "num_train_epochs": 1,
        "shuffle_dataset": False,
        "num_generations": config.algorithm.group_size,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": prompts_a_step * config.algorithm.group_size // 4,
        "max_completion_length": config.sampler.max_new_tokens,
        "temperature": config.sampler.temperature,
        "top_k": config.sampler.top_k or 0,
        "generation_kwargs": {"eos_token_id": sorted(stopping | runtime.learner.policy.end_token_ids)},
        "beta": 0.0,
        "learning_rate": learning_rate,
        "lr_scheduler_type": "constant",
        "adam_beta2": config.training.adam_beta2,
    }
    targets = runtime.learner.policy.model.peft_config["default"].target_modules
    lora = {"r": config.lora.rank, "lora_alpha": config.lora.alpha, "target_modules": targets}
    return {"model": config.model.name, "tasks": tasks, "settings": settings, "lora": lora}


def trls_course(runtime: TextRuntime, plan: dict[str, Any]) -> Course:
    validation, seconds = draw_split(runtime.config, "validation"), 0.0
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "plan.json").write_text(json.dumps(plan))
        command, started = [sys.executable, str(ROOT / "benchmarks" / "trl_learning.py"), folder], time.perf_counter()
        # It ends when its input is closed.
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as run:
            assert run.stdin
            for _ in filter("stepped\n".__eq__, run.stdout or ()):
                seconds += time.perf_counter() - started
                runtime.learner.policy.load_weights(runtime.learner.read_weights(Path(folder, "adapter")))
                yield (
                    seconds,
                    accuracy(TEXT_STAGES.evaluate(runtime, 0, validation, "current", 0).to_pylist())["accuracy"],
                )
                started = time.perf_counter()
                print(file=run.stdin, flush=True)
    if run.returncode:
        sys.exit("TRL failed")


def follow(course: Any, target: float, most_seconds: float) -> dict[str, Any]:
    points = []
    with closing(course):
        for seconds, reached in course:
            points.append((round(seconds, 1), round(reached, 3)))
            if reached >= target or seconds > most_seconds:
                return {"seconds": round(seconds, 1) if reached >= target else None, "course": points}
    return {"seconds": None, "course": points}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accuracy", type=float, default=0.6)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--learning-rates", type=float, nargs="+", default=[2e-4, 5e-4, 1e-3, 2e-3], help="TRL's")
    parser.add_argument("--prompts-a-step", type=int, default=2, help="TRL's. The quick start's own updates have 6")
    parser.add_argument("--patience", type=float, default=4, help="TRL is stopped at so many times our time")
    parser.add_argument("--set", action="append", default=[], dest="overrides", metavar="KEY=VALUE")
    args = parser.parse_args()
    for seed in args.seeds:
        overrides = [f"seed={seed}", "evaluation.every=1", "plateau.enabled=false", *args.overrides]
        ours = follow(our_course(overrides), args.accuracy, float("inf"))
        print(json.dumps({"trainer": "verigrad", "seed": seed, **ours}), flush=True)
        config = require_text(
            PipelinesFile(ROOT / "pipelines.yaml", settings_class).resolve("quickstart", overrides), "quickstart"
        )
        runtime = TextRuntime(config, TEXT_STAGES, draw_split(config, "examples").to_pylist())
        for rate in args.learning_rates:
            course = trls_course(runtime, plan_for_trl(runtime, rate, args.prompts_a_step))
            theirs = follow(course, args.accuracy, args.patience * ours["course"][-1][0])
            print(json.dumps({"trainer": "trl", "seed": seed, "learning_rate": rate, **theirs}), flush=True)


if __name__ == "__main__":
    main()
