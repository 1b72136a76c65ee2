"""Score a policy outside a run, with the stage and the tasks that a run would use."""

import logging
import time
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from verigrad.envs.rewards.judge import Judge
from verigrad.envs.sources.benchmarks import BENCHMARKS, as_benchmarks_are_asked, benchmark_tasks
from verigrad.loop.runtime import Stages
from verigrad.store.schemas import check_table
from verigrad.text.checks.lengths import long_prompts, warn_of
from verigrad.text.evaluation.scores import accuracy, by_perturbation, score_split
from verigrad.text.perturbed import evaluate_perturbed
from verigrad.text.runtime import TextRuntime
from verigrad.text.settings import TextPipeline
from verigrad.text.splits import draw_split
from verigrad.text.trained_adapter import TrainedAdapter
from verigrad.text.view import benchmark_remarks

logger = logging.getLogger(__name__)


def score_policy(
    config: TextPipeline, stages: Stages, pipeline: str | None, split: str | None, adapter: TrainedAdapter | None = None
) -> dict[str, Any]:
    """Score the policy that the pipeline would start from: on a split, or with none, on the benchmarks."""
    about = {"model": config.model.name, "revision": config.model.revision, "adapter": config.lora.start}
    scores = score_on_split(config, stages, split, adapter) if split else _score_on_benchmarks(config, stages)
    return {**about, "pipeline": pipeline, **scores}


def score_on_split(
    config: TextPipeline, stages: Stages, split: str, adapter: TrainedAdapter | None = None
) -> dict[str, Any]:
    """Score a split's tasks. An adapter's run gives them, if it has them."""
    split_of = adapter.split if adapter and adapter.has_tasks_of(config) else partial(draw_split, config)
    tasks = split_of(split)
    runtime = TextRuntime(config, stages, split_of("examples").to_pylist())
    runtime.judge = Judge.of(config, tasks.to_pylist())
    scores = {"split": split, **_score(runtime, tasks, split)}
    if config.perturbations:
        answers = evaluate_perturbed(runtime, 0, tasks, "scored")
        scores["perturbations"] = {name: accuracy(own) for name, own in by_perturbation(answers.to_pylist()).items()}
    return scores


def _score_on_benchmarks(config: TextPipeline, stages: Stages) -> dict[str, Any]:
    tasks = benchmark_tasks(config)
    results = {}
    runtime = TextRuntime(as_benchmarks_are_asked(config), stages)
    for name in (entry.name for entry in config.benchmarks.sets):
        scores = _score(runtime, tasks.filter(pc.field("source") == name), BENCHMARKS[name].title, "benchmarks")
        results[name] = {**scores, "remarks": benchmark_remarks(BENCHMARKS[name].title, scores)}
        for remark in results[name]["remarks"]:
            logger.info("%s", remark)
    return {"max_new_tokens": config.benchmarks.max_new_tokens, "benchmarks": results}


def _score(runtime: TextRuntime, tasks: pa.Table, label: str, section: str = "sampler") -> dict[str, Any]:
    config = runtime.config
    # Starting these is no part of an answer's time.
    _ = runtime.judge, runtime.sampler
    warn_of(long_prompts(runtime.renderer, tasks.to_pylist(), label, {}, section))
    started = time.perf_counter()
    logger.info("Scoring %s on %d %s tasks.", config.lora.start or config.model.name, len(tasks), label)
    answers = runtime.stages.evaluate(runtime, 0, tasks, "scored", config.evaluation.k)
    seconds = (time.perf_counter() - started) / len(answers)
    return {**score_split(check_table("evaluation", answers, label).to_pylist()), "seconds_per_answer": seconds}
