"""Make episodes of the answers and transcripts that tasks came with, as if they had been played."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace

from verigrad.model.renderer import Renderer
from verigrad.types import Episode, Row

logger = logging.getLogger(__name__)


def given_episodes(renderer: Renderer, tasks: Sequence[Row], max_tokens: int | None, version: int) -> list[Episode]:
    episodes, early = [], []
    for task in tasks:
        prompt = renderer.prompt_ids(task)
        played = json.loads(task.get("given_episodes") or "null") or [None] * len(task["given"])
        for sample, (answer, own) in enumerate(zip(task["given"], played, strict=True)):
            if own:
                episode = _of_transcript(renderer, task, prompt, own, max_tokens)
            else:
                episode = _of_answer(renderer, task, prompt, answer)
                early += [answer] if renderer.stops_early(answer) else []
            place = {"round": task["round"], "group": task["group"], "sample": sample, "task_id": task["id"]}
            episodes.append(replace(episode, **place, policy_version=version))
    if early:
        logger.warning("sampler.stop would end %d given answers too soon, such as %r.", len(early), early[0][:80])
    return episodes


def _of_answer(renderer: Renderer, task: Row, prompt: Sequence[int], answer: str) -> Episode:
    completion = renderer.completion_of(task, answer)
    text, ids = renderer.reply_to(prompt, completion), completion.ids
    return Episode(prompt, ids, sampled=[True] * len(ids), stop_reason=completion.stop_reason, completion=text)


def _of_transcript(renderer: Renderer, task: Row, prompt: Sequence[int], given: Row, max_tokens: int | None) -> Episode:
    """An episode that a run played keeps its ids, since its text need not give the same ones again."""
    transcript = given["transcript"]
    own_turns = [number for number, message in enumerate(transcript) if message["role"] == "assistant"]
    if given.get("completion_ids"):
        ids, sampled = given["completion_ids"], given["sampled"]
    else:
        ids, sampled = renderer.episode_of(task, transcript[: own_turns[-1] + 1])
    end = min(len(ids), renderer.room_after(prompt, max_tokens) or len(ids))
    is_cut = end < len(ids)
    while not sampled[end - 1]:
        end -= 1
    return Episode(
        prompt,
        ids[:end],
        sampled=sampled[:end],
        turns=len(own_turns),
        stop_reason="length" if is_cut else "end_token",
        completion=transcript[own_turns[-1]].get("content") or "",
        ending="out_of_tokens" if is_cut else "finished",
        transcript=json.dumps(transcript),
    )
