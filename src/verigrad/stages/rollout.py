"""Stage 2: sample a group of completions for each task."""

import pyarrow as pa

from verigrad.hashing import derive_seed
from verigrad.sampling.interface import Request
from verigrad.stages.runtime import Runtime
from verigrad.tables.columns import make_table


def roll_out(runtime: Runtime, tasks: pa.Table) -> pa.Table:
    config, rows = runtime.config, tasks.to_pylist()
    requests = [
        Request(
            runtime.prompt_ids(task),
            count=config.algorithm.group_size,
            seed=derive_seed(config.training_seed, "rollout", task["round"], task["group"]),
            temperature=config.sampler.temperature,
            top_k=config.sampler.top_k,
            top_p=config.sampler.top_p,
        )
        for task in rows
    ]
    groups = runtime.sampler.sample(requests, runtime.limits)
    rollouts = (
        {
            "round": task["round"],
            "group": task["group"],
            "sample": sample,
            "task_id": task["id"],
            "prompt_ids": request.prompt_ids,
            "completion_ids": completion.ids,
            "sampler_logprobs": completion.logprobs,
            "stop_reason": completion.stop_reason,
            "policy_version": runtime.policy_version,
            "completion": runtime.text_of(completion),
        }
        for task, request, group in zip(rows, requests, groups, strict=True)
        for sample, completion in enumerate(group)
    )
    return make_table("rollouts", rollouts)
