"""Stage 2: sample a group of completions for each task, or take those that it came with."""

import logging

import pyarrow as pa

from verigrad.model.renderer import encode_answer
from verigrad.model.sampling.interface import Request
from verigrad.model.vllm.remote import VllmSampler
from verigrad.store.tables import make_table
from verigrad.text.given_tasks import stops_early
from verigrad.text.prompter import around_question
from verigrad.text.runtime import Runtime
from verigrad.text.settings import TextPipeline
from verigrad.types import Completion, Row
from verigrad.util.hashing import derive_seed

logger = logging.getLogger(__name__)


def roll_out(runtime: Runtime, tasks: pa.Table) -> pa.Table:
    rows = tasks.to_pylist()
    prompts, version = list(map(runtime.prompt_ids, rows)), runtime.policy_version
    if runtime.config.algorithm.is_given_answers:
        groups = [[_as_completion(runtime, task, answer) for answer in task["given"]] for task in rows]
        if early := [answer for task in rows for answer in task["given"] if stops_early(answer, runtime.limits.stop)]:
            logger.warning("sampler.stop would end %d given answers too soon, such as %r.", len(early), early[0][:80])
    else:
        requests = [_request(runtime.config, task, prompt) for task, prompt in zip(rows, prompts, strict=True)]
        groups, version = _sample(runtime, requests)
    rollouts = (
        {
            "round": task["round"],
            "group": task["group"],
            "sample": sample,
            "task_id": task["id"],
            "prompt_ids": prompt,
            "completion_ids": completion.ids,
            "sampler_logprobs": completion.logprobs or None,
            "stop_reason": completion.stop_reason,
            "policy_version": version,
            "completion": runtime.text_of(completion),
        }
        for task, prompt, group in zip(rows, prompts, groups, strict=True)
        for sample, completion in enumerate(group)
    )
    return make_table("rollouts", rollouts)


def begin_rollout(runtime: Runtime, tasks: pa.Table) -> None:
    """Have the servers sample the next round's tasks while this round is trained."""
    if isinstance(runtime.sampler, VllmSampler):
        requests = [_request(runtime.config, task, runtime.prompt_ids(task)) for task in tasks.to_pylist()]
        runtime.ahead = runtime.sampler.begin(requests, runtime.limits), runtime.policy_version


def _sample(runtime: Runtime, requests: list[Request]) -> tuple[list[list[Completion]], int]:
    """With the version of the policy that answered."""
    ahead, runtime.ahead = runtime.ahead, None
    if ahead and isinstance(runtime.sampler, VllmSampler):
        pending, version = ahead
        # The curriculum may have changed the tasks since.
        if pending.requests == requests:
            return runtime.sampler.collect(pending), version
        pending.answers.cancel()
    return runtime.sampler.sample(requests, runtime.limits), runtime.policy_version


def _request(config: TextPipeline, task: Row, prompt: tuple[int, ...]) -> Request:
    return Request(
        prompt,
        count=config.algorithm.group_size,
        seed=derive_seed(config.training_seed, "rollout", task["round"], task["group"]),
        temperature=config.sampler.temperature,
        top_k=config.sampler.top_k,
        top_p=config.sampler.top_p,
    )


def _as_completion(runtime: Runtime, task: Row, answer: str) -> Completion:
    """Cut to the length limit by itself, so a long answer never costs the one beside it a token."""
    _, prefill = around_question(task)
    ids = encode_answer(runtime.policy, answer, chat=runtime.config.prompt.chat, after_prefill=bool(prefill))
    limit = runtime.limits.max_new_tokens
    has_ended = len(ids) <= limit and ids[-1] in runtime.policy.end_token_ids
    return Completion(ids[:limit], [], "end_token" if has_ended else "length")
