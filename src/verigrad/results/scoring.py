"""Score a policy outside a run, with the stage and the tasks that a run would use."""

import logging
import time
from typing import Any

from verigrad.evaluation.scores import score_split
from verigrad.loop.plan import Plan
from verigrad.loop.splits import draw_split
from verigrad.stages import Stages
from verigrad.stages.runtime import Runtime
from verigrad.tables.schemas import check_table

logger = logging.getLogger(__name__)


def score_policy(plan: Plan, split: str) -> dict[str, Any]:
    """The policy is the one that the plan would start from."""
    config = plan.config
    tasks = draw_split(config, split)
    runtime = Runtime(config, draw_split(config, "examples").to_pylist())
    logger.info("Scoring %s on %d %s tasks.", config.lora.start or config.model.name, len(tasks), split)
    started = time.perf_counter()
    answers = Stages().evaluate(runtime, 0, tasks, "scored", config.evaluation.k)
    seconds = (time.perf_counter() - started) / len(answers)
    return {
        "model": config.model.name,
        "revision": config.model.revision,
        "adapter": config.lora.start,
        "pipeline": plan.name,
        "split": split,
        **score_split(check_table("evaluation", answers, split).to_pylist()),
        "seconds_per_answer": seconds,
    }
