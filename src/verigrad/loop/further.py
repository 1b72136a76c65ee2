"""What a language model is asked besides its hold-out: benchmarks, and the hold-out perturbed."""

import logging

import pyarrow as pa

from verigrad.sources.benchmarks import as_benchmarks_are_asked, benchmark_tasks
from verigrad.stages import Stages
from verigrad.stages.perturbed import evaluate_perturbed
from verigrad.stages.runtime import Runtime

logger = logging.getLogger(__name__)


def further_answers(runtime: Runtime, stages: Stages, holdout: pa.Table, name: str, number: int) -> pa.Table:
    config, tables = runtime.pipeline, []
    if config.benchmarks.sets:
        tasks = benchmark_tasks(config)
        logger.info("Scoring the %s policy on %d benchmark tasks.", name, len(tasks))
        asking = runtime.asking(as_benchmarks_are_asked(config))
        tables.append(stages.evaluate(asking, number, tasks, name, config.evaluation.k))
    if config.perturbations:
        logger.info("Scoring the %s policy on the hold-out, perturbed: %s.", name, ", ".join(config.perturbations))
        tables.append(evaluate_perturbed(runtime, holdout, lambda by, own: stages.evaluate(by, number, own, name, 0)))
    return pa.concat_tables(tables)
