"""Stage 7: answer the tasks of a split that training never draws from."""

from dataclasses import asdict

import pyarrow as pa

from verigrad.model.sampling.interface import Request
from verigrad.problems.verifiers.verdict import Answer
from verigrad.store.tables import make_table
from verigrad.text.runtime import Runtime
from verigrad.util.hashing import derive_seed


def evaluate(runtime: Runtime, round_number: int, tasks: pa.Table, policy_name: str, samples: int) -> pa.Table:
    """One greedy answer to each task, and `samples` drawn ones.

    Prompts, decoding and seeds depend on the task alone, so any two policies are compared like for like.
    """
    # The judge is started first, so that a fault in a verifier costs no sampling.
    config, judge = runtime.config, runtime.judge
    asked = []
    for task in tasks.to_pylist():
        prompt, seed = runtime.prompt_ids(task), derive_seed(config.evaluation_seed, "evaluation", task["id"])
        asked.append((task, Request(prompt, 1, seed, temperature=0)))
        if samples:
            asked.append((task, Request(prompt, samples, seed, temperature=config.evaluation.temperature)))
    groups = runtime.sampler.sample([request for _, request in asked], runtime.limits)

    rows = []
    for (task, request), group in zip(asked, groups, strict=True):
        answers = [Answer(runtime.text_of(completion), completion.ids) for completion in group]
        verdicts = judge(task, answers)
        for sample, completion in enumerate(group):
            rows.append(
                {
                    **task,
                    "round": round_number,
                    "policy": policy_name,
                    "task_id": task["id"],
                    "greedy": request.temperature == 0,
                    "sample": sample,
                    "completion": answers[sample].text,
                    "stop_reason": completion.stop_reason,
                    **asdict(verdicts[sample]),
                }
            )
    return make_table("evaluation", rows)
