"""What a round's samples looked like, over all of its draws."""

from statistics import fmean

import pyarrow as pa
import pyarrow.compute as pc

from verigrad.config.algorithms import Dpo, Sdpo
from verigrad.config.schema import Pipeline
from verigrad.text.evaluation.scores import is_well_formed
from verigrad.text.filtering import have_signal, judged_groups
from verigrad.text.settings import TextPipeline
from verigrad.types import FAILURES, Row
from verigrad.util.rows import mean_or_none


def count_groups(table: pa.Table) -> int:
    return len(table["group"].unique())


def sampling_metrics(
    config: Pipeline, budget_used: int, tasks: pa.Table, rollouts: pa.Table, verdicts: pa.Table, batch: pa.Table
) -> Row:
    if isinstance(config, TextPipeline):
        return _of_answers(config, budget_used, tasks, rollouts, verdicts, batch)
    means = {"mean_reward": "reward", "accuracy": "correct", "mean_length": "length"}
    return {
        "samples": len(rollouts),
        "budget_used": budget_used + len(rollouts),
        "episodes": len(verdicts),
        **{name: pc.mean(verdicts[column]).as_py() for name, column in means.items()},
    }


def _of_answers(
    config: TextPipeline, budget_used: int, tasks: pa.Table, rollouts: pa.Table, verdicts: pa.Table, batch: pa.Table
) -> Row:
    groups = judged_groups(rollouts.select(["group", "sample", "completion", "stop_reason"]), verdicts)
    judged = verdicts.to_pylist()
    # The reward of an answer that was given says nothing of the model.
    own = [] if config.algorithm.is_given_answers else judged
    tokens, logprob = (
        len(pc.list_flatten(rollouts["completion_ids"])),
        pc.mean(pc.list_flatten(rollouts["sampler_logprobs"])).as_py(),
    )
    figures, rule = _own_figures(config, batch), config.algorithm
    # Hints that do not fit the prompt teach nothing.
    is_untaught = isinstance(rule, Sdpo) and rule.weight == 1 and not figures["teacher_coverage"]
    finished = (row for group in groups for row in group if row["stop_reason"] != "length")
    return {
        **figures,
        "groups": len(groups),
        "groups_in_batch": count_groups(batch),
        "signal_share": 0 if is_untaught else fmean(have_signal(config, groups)),
        "samples": len(rollouts),
        "budget_used": budget_used + len(groups) * config.algorithm.group_size,
        "completion_tokens": tokens,
        "accepted": 0 if rule.is_given_answers else sum(row["correct"] for row in finished),
        "masked_samples": batch["in_loss"].to_pylist().count(False),
        "verifier_errors": sum(row["status"] in FAILURES for row in judged),
        "verifier_timeouts": sum(row["status"] == "timeout" for row in judged),
        "mean_reward": mean_or_none(row["reward"] for row in own if row["reward"] is not None),
        "accuracy": mean_or_none(row["correct"] for row in own),
        "well_formed": mean_or_none(map(is_well_formed, own)),
        "cut_off": rollouts["stop_reason"].to_pylist().count("length") / len(rollouts),
        # The sampled tokens' mean surprise estimates entropy, and any sampler can give it.
        "entropy": None if logprob is None else -logprob,
        "mean_length": tokens / len(rollouts),
        "mean_level": pc.mean(tasks["difficulty"]).as_py(),
    }


def _own_figures(config: TextPipeline, batch: pa.Table) -> Row:
    if isinstance(config.algorithm, Sdpo) and config.algorithm.weight:
        return {"teacher_coverage": pc.count(batch["teacher_prompt_ids"]).as_py() / max(len(batch), 1)}
    if isinstance(config.algorithm, Dpo):
        usable = batch.filter(pc.field("advantage") > 0)["in_loss"].to_pylist()
        return {"pairs": usable.count(True), "dropped_pairs": usable.count(False)}
    return {}
