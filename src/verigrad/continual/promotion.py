"""The paired test that a candidate must pass."""

import logging

import pyarrow as pa

from verigrad.continual.generation import Generation
from verigrad.evaluation.gain import paired_gain
from verigrad.evaluation.scores import accuracy
from verigrad.loop.job import Job
from verigrad.store.files import read_json, write_json
from verigrad.store.parquet import write_table

logger = logging.getLogger(__name__)


def compare_with_incumbent(job: Job, generation: Generation) -> bool:
    """Both answer the same fresh tasks. The hold-out has no say, so it stays a fair measure of the whole line."""
    folder, runtime, tasks = job.folder, job.runtime, generation.spend_test_tasks()
    training = read_json(folder.training)
    # The best of round 0 is the incumbent itself. Validation is small, so the test still hears the last policy.
    candidate, number = ("best", training["best_round"]) if training["best_round"] else ("final", training["rounds"])
    logger.info("Testing the policy of round %d against the incumbent on %d fresh tasks.", number, len(tasks))
    with runtime.policy.using(runtime.policy.initial_weights):
        old = job.stages.evaluate(runtime, 0, tasks, "incumbent", 0)
    with runtime.policy.using(runtime.read_weights(folder.adapters[candidate])):
        new = job.stages.evaluate(runtime, number, tasks, "candidate", 0)
    write_table(folder.split("promotion"), "split", tasks, key="")
    write_table(folder.promotion_answers, "evaluation", pa.concat_tables([old, new]), job.plan.key("train"))

    before, after, significance = old.to_pylist(), new.to_pylist(), job.plan.text.promotion.significance
    gain = paired_gain(before, after)
    passed = gain is not None and gain["difference"] > 0 and gain["p_value"] < significance
    test = {
        "generation": generation.number,
        "parent": generation.parent,
        "candidate": candidate,
        "round": number,
        "incumbent_accuracy": accuracy(before)["accuracy"],
        "candidate_accuracy": accuracy(after)["accuracy"],
        "gain": gain,
        "significance": significance,
        "passed": passed,
    }
    write_json(folder.promotion, test)
    return passed
