"""Score a served model on a run's tasks, and compare its answers with those that the run stored."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from verigrad.envs.rewards.judge import Judge
from verigrad.loop.runtime import Stages
from verigrad.model.chat_server import ChatServer, Reply
from verigrad.model.chat_template import template_of
from verigrad.model.loading import outline_of
from verigrad.model.renderer import Renderer
from verigrad.problems.verifiers.verdict import END_THINK, THINK
from verigrad.store.tables import make_table
from verigrad.text.checks.lengths import long_prompts, warn_of
from verigrad.text.evaluation.scores import accuracy, pair_up, paired_gain, score_split
from verigrad.text.long_prompts import fits, with_unasked
from verigrad.text.plain_chat import as_chat, carried_wording
from verigrad.text.question_form import question_forms
from verigrad.text.runtime import TextRuntime
from verigrad.text.stages import judged_groups
from verigrad.text.trained_adapter import TrainedAdapter
from verigrad.types import Episode, Row, Task

logger = logging.getLogger(__name__)


def score_served(
    adapter: TrainedAdapter, stages: Stages, split: str, server: ChatServer, model: str, concurrency: int
) -> dict[str, Any]:
    config, held_back = adapter.config, adapter.split(split).to_pylist()
    # Only the tokenizer is loaded. The judge is made first, so that a fault in a verifier costs no requests.
    runtime = TextRuntime(config, stages)
    runtime.judge, runtime.is_scoring = Judge.of(config, held_back), True
    outline = outline_of(config.model)
    runtime.renderer = renderer = Renderer(config, adapter.shown_examples, outline.tokenizer, outline.context)
    warn_of(long_prompts(renderer, held_back, split, {}))
    tasks = [task for task in held_back if fits(renderer, task)]
    prompts = list(map(renderer.prompt_ids, tasks))

    logger.info("Asking %s at %s %d %s tasks.", model, server.url, len(tasks), split)
    wording = carried_wording(question_forms(adapter))
    chats = [as_chat(config, task, wording, whole=True) for task in tasks]
    replies = server.replies(model, chats, config.sampler.max_new_tokens, concurrency)
    texts = [as_completion(renderer, prompt, reply) for prompt, reply in zip(prompts, replies, strict=True)]
    answers = with_unasked(_judged(runtime, tasks, texts, [reply.is_cut_off for reply in replies]), held_back, 0, 0)
    scores = {"url": server.url, "model": model, "pipeline": adapter.lineage["pipeline"], "split": split}
    scores |= score_split(answers)

    counted = zip(prompts, replies, strict=True)
    scores["other_prompts"] = sum(reply.prompt_tokens not in (None, len(prompt)) for prompt, reply in counted)
    if scores["other_prompts"]:
        logger.warning(
            "For %d of %d tasks, the server's prompt has another length than the run's. "
            "It may not be using the exported chat template, or that cannot carry this run's prompt.",
            scores["other_prompts"],
            len(tasks),
        )
    scores["with_stop"] = None
    stopped = [_until_stop(renderer, text) for text in texts]
    if overruns := sum(short.strip() != text.strip() for short, text in zip(stopped, texts, strict=True)):
        logger.warning("%d replies run on past the run's stop text. Send `stop` with each request.", overruns)
        are_cut_off = [reply.is_cut_off and a == b for reply, a, b in zip(replies, stopped, texts, strict=True)]
        scores["with_stop"] = accuracy(with_unasked(_judged(runtime, tasks, stopped, are_cut_off), held_back, 0, 0))
    return scores | _beside(adapter.stored_answers(split), answers)


def as_completion(renderer: Renderer, prompt: Sequence[int], reply: Reply) -> str:
    """A reply as a run would have stored it, with any thoughts between think tags."""
    if reply.thoughts:
        is_unfinished = reply.is_cut_off and not reply.content
        return THINK + reply.thoughts + ("" if is_unfinished else END_THINK + reply.content)
    # A server that leaves thoughts in the content does not repeat a tag that the prompt wrote.
    has_thought = THINK not in reply.content and (END_THINK in reply.content or reply.is_cut_off)
    is_opened = has_thought and template_of(renderer.tokenizer).starts_in_thought(prompt)
    return THINK + reply.content if is_opened else reply.content


def _until_stop(renderer: Renderer, text: str) -> str:
    """Through the first stop text of the content, which is where a run's answer ends."""
    answer = renderer.split(text)
    ends = [answer.text.index(stop) + len(stop) for stop in renderer.limits.stop if stop in answer.text]
    return answer.thinking + answer.text[: min(ends, default=None)]


def _judged(
    runtime: TextRuntime, tasks: Sequence[Task], texts: Sequence[str], are_cut_off: Sequence[bool]
) -> list[Row]:
    """Rows of the `evaluation` table, by way of the run's own verify stage."""
    episodes = []
    for group, (task, text, is_cut_off) in enumerate(zip(tasks, texts, are_cut_off, strict=True)):
        ids = runtime.renderer.tokenizer.encode(text, add_special_tokens=False)
        episodes.append(
            Episode(
                (),
                ids,
                group=group,
                task_id=task["id"],
                sampled=[True] * len(ids),
                stop_reason="length" if is_cut_off else "end_token",
                completion=text,
            )
        )
    asked = make_table("tasks", (task | {"round": 0, "group": group} for group, task in enumerate(tasks)))
    rollouts = make_table("rollouts", map(vars, episodes))
    groups = judged_groups(asked, rollouts, runtime.stages.verify(runtime, asked, rollouts))
    return [
        {**task, **vars(episode), **asdict(episode.judged), "greedy": True}
        for task, (episode,) in zip(tasks, groups, strict=True)
    ]


def _beside(stored: Sequence[Row], served: Sequence[Row]) -> Row:
    if not stored:
        logger.warning("The run has stored no answers of this adapter to these tasks, so there is nothing to compare.")
        return dict.fromkeys(("stored", "difference", "different_answers"))
    different = sum(old["completion"].strip() != new["completion"].strip() for old, new in pair_up(stored, served))
    return {"stored": accuracy(stored), "difference": paired_gain(stored, served), "different_answers": different}
