"""What a text round's samples looked like."""

import pyarrow as pa
import pyarrow.compute as pc

from verigrad.algorithms.registry import blaming
from verigrad.text.evaluation.scores import is_well_formed
from verigrad.text.settings import TextPipeline
from verigrad.text.stages import judged_groups
from verigrad.types import FAILURES, Episode, Row
from verigrad.util.rows import mean_or_none


def sampling_metrics(
    config: TextPipeline, tasks: pa.Table, rollouts: pa.Table, verdicts: pa.Table, batch: pa.Table
) -> Row:
    """Over all of the round's draws."""
    algorithm, judged = config.algorithm, verdicts.to_pylist()
    groups, kept = judged_groups(tasks, rollouts, verdicts), [Episode(**row) for row in batch.to_pylist()]
    with blaming(algorithm):
        own = algorithm.describe_batch(groups, kept)
    # The reward of an answer that was given says nothing of the model.
    sampled = [] if algorithm.given else judged
    accepted = (each.judged.correct and each.stop_reason != "length" for group in groups for each in group)
    tokens = len(pc.list_flatten(rollouts["completion_ids"]))
    logprob = pc.mean(pc.list_flatten(rollouts["sampler_logprobs"])).as_py()
    return {
        **own,
        "groups": len(groups),
        "groups_in_batch": len(batch["group"].unique()),
        "samples": len(rollouts),
        "budget_used": len(groups) * algorithm.group_size,
        "completion_tokens": tokens,
        "accepted": 0 if algorithm.given else sum(accepted),
        "masked_samples": sum(not episode.in_loss for episode in kept),
        "verifier_errors": sum(row["status"] in FAILURES for row in judged),
        "verifier_timeouts": sum(row["status"] == "timeout" for row in judged),
        "mean_reward": mean_or_none(row["reward"] for row in sampled if row["reward"] is not None),
        "accuracy": mean_or_none(row["correct"] for row in sampled),
        "well_formed": mean_or_none(map(is_well_formed, sampled)),
        "cut_off": rollouts["stop_reason"].to_pylist().count("length") / len(rollouts),
        # The sampled tokens' mean surprise estimates entropy, and any sampler can give it.
        "entropy": None if logprob is None else -logprob,
        "mean_length": tokens / len(rollouts),
        "mean_level": pc.mean(tasks["difficulty"]).as_py(),
    }
