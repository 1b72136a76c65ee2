"""The stages of a language model's round, in the order that they run."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import asdict, replace

import pyarrow as pa
import pyarrow.compute as pc

from verigrad.algorithms.algorithm import GivenAnswers
from verigrad.algorithms.registry import blaming
from verigrad.loop.runtime import Stages, check_plateau, update_ema
from verigrad.model.sampler import Request
from verigrad.problems.verifiers.verdict import Answer, right, wrong
from verigrad.store.schemas import check_table
from verigrad.store.tables import make_table
from verigrad.text.actor import Actor, Decoding
from verigrad.text.evaluation.episode_figures import episode_metrics
from verigrad.text.evaluation.scores import is_well_formed
from verigrad.text.given_episodes import given_episodes
from verigrad.text.long_prompts import fits, with_unasked
from verigrad.text.runtime import TextRuntime
from verigrad.text.settings import TextPipeline
from verigrad.text.verdict_rows import as_row, reward_metrics, verdict_in
from verigrad.types import FAILURES, Episode, Exchange, Row, Task, Verdict, by_group
from verigrad.util import ranks
from verigrad.util.errors import InputError, RunError
from verigrad.util.hashing import derive_seed
from verigrad.util.rows import group_by, mean_or_none

# The share of a draw's episodes whose environment may fail to start. In a score they would count as wrong.
_MOST_FAILED_IN_TRAINING, _MOST_FAILED_IN_SCORING = 0.5, 0.02
_RAN_OUT = {"out_of_turns": "The episode ran out of turns.", "out_of_tokens": "The episode ran out of tokens."}


def generate_tasks(runtime: TextRuntime, round_number: int, draw: int) -> pa.Table:
    """Stage 1: draw a task for each group."""
    return make_table("tasks", runtime.tasks.draw(round_number, draw, runtime.renderer))


def roll_out(runtime: TextRuntime, tasks: pa.Table) -> pa.Table:
    """Stage 2: play a group of episodes of each task, or take those that it came with."""
    rows, renderer, version = tasks.to_pylist(), runtime.renderer, runtime.learner.version
    if runtime.config.algorithm.given and not runtime.is_scoring:
        episodes = given_episodes(renderer, rows, runtime.config.episodes.max_tokens, version)
    else:
        episodes = runtime.player.play(runtime.sampler, renderer, rows, version)
        _refuse_failed_starts(episodes, _MOST_FAILED_IN_SCORING if runtime.is_scoring else _MOST_FAILED_IN_TRAINING)
    return make_table("rollouts", map(vars, episodes))


def _refuse_failed_starts(episodes: Sequence[Episode], share: float) -> None:
    failed = [episode for episode in episodes if episode.ending == "not_started"]
    if len(failed) > share * len(episodes):
        raise RunError(
            f"The environment could not start {len(failed)} of {len(episodes)} episodes: {_cause_of(vars(failed[0]))}\n"
            "Nothing is lost. Once it works again, run the same command to resume."
        )


def _cause_of(failed: Row) -> str:
    return str(json.loads(failed["outcome"])["feedback"])


def verify(runtime: TextRuntime, tasks: pa.Table, rollouts: pa.Table) -> pa.Table:
    """Stage 3: give every episode a reward and feedback. No tool or environment is called."""
    given = None if runtime.is_scoring else runtime.config.algorithm.given
    task_of = {task["group"]: task for task in tasks.to_pylist()}
    stored = rollouts.drop_columns(["prompt_ids", "sampler_logprobs"]).to_pylist()
    rows = [row for group in group_by(stored, "group").values() for row in group]
    settled = [_settled_verdict(row, given) for row in rows]
    groups = group_by((row for row, verdict in zip(rows, settled, strict=True) if not verdict), "group")
    asked = [(task_of[number], [_answer_in(runtime, row) for row in group]) for number, group in groups.items()]
    judged = itertools.chain(*runtime.judge.many(asked)) if asked else iter(())
    verdicts = (verdict or _with_ending(next(judged), row) for row, verdict in zip(rows, settled, strict=True))
    names = runtime.judge.reward_names
    return make_table("verdicts", (row | as_row(verdict, names) for row, verdict in zip(rows, verdicts, strict=True)))


def _settled_verdict(row: Row, given: GivenAnswers | None) -> Verdict | None:
    """The verdict of an episode that no verifier is asked about."""
    if row.get("ending") == "not_started":
        # With no reward, it is left out of its group's baseline and of the loss.
        return Verdict(None, False, "error", f"The environment could not start: {_cause_of(row)}")
    if given and (given.source != "references" or row.get("transcript")):
        # These were judged where they were made. The second of a pair is its rejected side.
        is_rejected = given.source == "pairs" and row["sample"]
        return (
            wrong("Given as rejected.", row["completion"])
            if is_rejected
            else right("Given as right.", row["completion"])
        )
    return None


def _answer_in(runtime: TextRuntime, row: Row) -> Answer:
    """An episode as verifiers see it. One whose last turn is a call has given no final answer."""
    if not row.get("transcript"):
        return runtime.renderer.split(row["completion"], row["completion_ids"])
    answer = runtime.renderer.split(row["completion"], Exchange((), row["completion_ids"], row["sampled"]).own_ids)
    transcript = json.loads(row["transcript"])
    last = next(message for message in reversed(transcript) if message["role"] == "assistant")
    text = "" if last.get("tool_calls") else answer.text
    return answer._replace(text=text, transcript=transcript, outcome=json.loads(row["outcome"] or "null"))


def _with_ending(verdict: Verdict, row: Row) -> Verdict:
    if verdict.correct or row.get("ending") not in _RAN_OUT:
        return verdict
    return replace(verdict, feedback=f"{_RAN_OUT[row['ending']]} {verdict.feedback}".strip())


def filter_groups(runtime: TextRuntime, tasks: pa.Table, rollouts: pa.Table, verdicts: pa.Table) -> pa.Table:
    """Stage 4: the algorithm makes a batch of the round's draws so far. The loop refills one that is short."""
    algorithm, groups = runtime.config.algorithm, judged_groups(tasks, rollouts, verdicts)
    with blaming(algorithm):
        return make_table("batch", map(vars, algorithm.make_batch(groups, runtime.config, runtime.renderer)))


def train(runtime: TextRuntime, round_number: int, batch: pa.Table) -> pa.Table:
    """Stage 5: update the policy. The result is one row of means over the round's steps."""
    learner, rows = runtime.learner, batch.to_pylist()
    ranks.announce("train", runtime.phase, learner.config.rounds, round_number, rows)
    with blaming(learner.algorithm):
        return make_table("update", [learner.train(round_number, [Episode(**row) for row in rows], runtime.renderer)])


def evaluate(runtime: TextRuntime, round_number: int, tasks: pa.Table, policy_name: str, samples: int) -> pa.Table:
    """Stage 7: one greedy answer to each held-back task, and `samples` drawn ones.

    Prompts, decoding and seeds depend on the task alone, so any two policies are compared like for like.
    """
    # Each task has a group for its greedy answer, and then one for its samples.
    config, groups_a_task = runtime.config, 2 if samples else 1

    def decoding(task: Row, prompt: tuple[int, ...]) -> Request:
        seed = derive_seed(config.evaluation_seed, "evaluation", task["id"])
        if task["group"] % groups_a_task == 0:
            return Request(prompt, 1, seed, temperature=0)
        return Request(prompt, samples, seed, temperature=config.evaluation.temperature)

    listed = tasks.to_pylist()
    asked = [task for task in listed if fits(runtime.renderer, task) for _ in range(groups_a_task)]
    groups = play(runtime, round_number, asked, decoding) if asked else []
    rows = (
        {**task, **vars(episode), **asdict(episode.judged), "greedy": episode.group % groups_a_task == 0}
        for task, group in zip(asked, groups, strict=True)
        for episode in group
    )
    answers = with_unasked(rows, listed, round_number, samples)
    return make_table("evaluation", (row | {"policy": policy_name} for row in answers))


def play(runtime: TextRuntime, round_number: int, tasks: Sequence[Task], decoding: Decoding) -> list[list[Episode]]:
    """Answer and judge tasks that are not trained on, with the run's own stages 2 and 3."""
    # The judge is started first, so that a fault in a verifier costs no sampling.
    scoring = runtime.replacing(judge=runtime.judge, sampler=Actor(runtime.sampler.engine, decoding), is_scoring=True)
    table = make_table("tasks", (task | {"round": round_number, "group": group} for group, task in enumerate(tasks)))
    rollouts = runtime.stages.roll_out(scoring, table)
    verdicts = runtime.stages.verify(scoring, table, rollouts)
    if runtime.stages.roll_out is not roll_out or runtime.stages.verify is not verify:
        check_table("rollouts", rollouts, "scoring")
        check_table("verdicts", verdicts, "scoring")
    groups = judged_groups(table, rollouts, verdicts)
    if [group[0].group for group in groups] != list(range(len(tasks))):
        raise InputError(
            "The roll_out stage left out tasks that were being scored, which would bias the score. "
            "In tasks/stages.py, leave none out while `is_scoring(runtime)`."
        )
    return groups


def judged_groups(tasks: pa.Table, rollouts: pa.Table, verdicts: pa.Table) -> list[list[Episode]]:
    """Join the first three stages' tables into episodes, by group."""
    task_of = {task["group"]: task for task in tasks.to_pylist()}
    verdict_of = {(row["group"], row["sample"]): verdict_in(row) for row in verdicts.to_pylist()}
    episodes = []
    for row in rollouts.to_pylist():
        if (row["group"], row["sample"]) not in verdict_of:
            raise InputError(f"The verify stage gave no verdict for sample {row['sample']} of group {row['group']}.")
        episodes.append(Episode(**row, task=task_of.get(row["group"]), verdict=verdict_of[row["group"], row["sample"]]))
    return sorted(by_group(episodes).values(), key=lambda group: group[0].group)


def sampling_metrics(
    config: TextPipeline, tasks: pa.Table, rollouts: pa.Table, verdicts: pa.Table, batch: pa.Table
) -> Row:
    """What a round's samples looked like, over all of its draws."""
    algorithm = config.algorithm
    groups, kept = judged_groups(tasks, rollouts, verdicts), [Episode(**row) for row in batch.to_pylist()]
    with blaming(algorithm):
        own = algorithm.describe_batch(groups, kept)
    accepted = (each.judged.correct and each.stop_reason != "length" for group in groups for each in group)
    tokens = sum(len(episode.own_ids) for group in groups for episode in group)
    played = episode_metrics([vars(each) for group in groups for each in group]) if not algorithm.given else {}
    # An episode that never started has an error for its status, and is no fault of the verifier or the model.
    started = [asdict(each.judged) for group in groups for each in group if each.ending != "not_started"]
    # The reward of an answer that was given says nothing of the model.
    sampled = [] if algorithm.given else started
    logprob = pc.mean(pc.list_flatten(rollouts["sampler_logprobs"])).as_py()
    return {
        **own,
        **played,
        **reward_metrics(groups[0][0].judged.scores if groups else (), sampled),
        "groups": len(groups),
        "groups_in_batch": len(batch["group"].unique()),
        "samples": len(rollouts),
        "budget_used": len(groups) * algorithm.group_size,
        "completion_tokens": tokens,
        "accepted": 0 if algorithm.given else sum(accepted),
        "masked_samples": sum(not episode.in_loss for episode in kept),
        "verifier_errors": sum(row["status"] in FAILURES for row in started),
        "verifier_timeouts": sum(row["status"] == "timeout" for row in started),
        "mean_reward": mean_or_none(row["reward"] for row in sampled if row["reward"] is not None),
        "accuracy": mean_or_none(row["correct"] for row in sampled),
        "well_formed": mean_or_none(map(is_well_formed, sampled)),
        "cut_off": rollouts["stop_reason"].to_pylist().count("length") / len(rollouts),
        # The sampled tokens' mean surprise estimates entropy, and any sampler can give it.
        "entropy": None if logprob is None else -logprob,
        "mean_length": tokens / len(rollouts),
        "mean_level": pc.mean(tasks["difficulty"]).as_py(),
    }


TEXT_STAGES = Stages(generate_tasks, roll_out, verify, filter_groups, train, update_ema, evaluate, check_plateau)
