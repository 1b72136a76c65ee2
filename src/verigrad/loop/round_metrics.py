"""What a round's samples looked like, over all of its draws."""

from statistics import fmean

import pyarrow as pa
import pyarrow.compute as pc

from verigrad.evaluation.scores import group_by, mean_or_none
from verigrad.stages.filtering import has_signal
from verigrad.tables.columns import Row


def count_groups(table: pa.Table) -> int:
    return len(table["group"].unique())


def sampling_metrics(tasks: pa.Table, rollouts: pa.Table, verdicts: pa.Table, batch: pa.Table) -> Row:
    judged = verdicts.to_pylist()
    scored = [row for row in judged if row["reward"] is not None]
    logprobs = pc.list_flatten(rollouts["sampler_logprobs"])
    return {
        "groups": count_groups(rollouts),
        "groups_in_batch": count_groups(batch),
        "signal_share": fmean(map(has_signal, group_by(judged, "group").values())),
        "samples": len(rollouts),
        "completion_tokens": len(logprobs),
        "masked_samples": batch["in_loss"].to_pylist().count(False),
        "verifier_errors": len(judged) - len(scored),
        "verifier_timeouts": sum(row["status"] == "timeout" for row in judged),
        "mean_reward": mean_or_none(row["reward"] for row in scored),
        "accuracy": mean_or_none(row["correct"] for row in scored),
        "well_formed": mean_or_none(row["status"] == "ok" for row in scored),
        "cut_off": rollouts["stop_reason"].to_pylist().count("length") / len(rollouts),
        # The sampled tokens' mean surprise estimates entropy, and any sampler can give it.
        "entropy": -pc.mean(logprobs).as_py(),
        "mean_length": len(logprobs) / len(rollouts),
        "mean_level": pc.mean(tasks["difficulty"]).as_py(),
    }
