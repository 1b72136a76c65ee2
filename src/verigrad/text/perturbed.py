"""Ask a split's tasks again, reworded or under attack. The verifier judges each answer against the task as it was."""

from collections.abc import Iterator, Sequence
from random import Random

import pyarrow as pa

from verigrad.algorithms.embedding_attack import EmbeddingAttack, Pgd, embedding_size
from verigrad.algorithms.robustness import Robustness
from verigrad.model.micro_batches import micro_batches_for
from verigrad.model.renderer import PromptTooLongError
from verigrad.model.sampling.interface import Request
from verigrad.model.sampling.local import LocalSampler
from verigrad.store.tables import make_table
from verigrad.text.actor import Actor
from verigrad.text.evaluation.perturbations import marked
from verigrad.text.evaluation.rewording import REWORDINGS
from verigrad.text.runtime import TextRuntime
from verigrad.types import Exchange, Row
from verigrad.util.hashing import derive_seed

_ATTACKED_AT_ONCE = 64


def evaluate_perturbed(runtime: TextRuntime, round_number: int, tasks: pa.Table, policy_name: str) -> pa.Table:
    rows, listed = [], tasks.to_pylist()
    for name in runtime.pipeline.perturbations:
        ways = _attacked(runtime, listed) if name == "embedding" else [_reworded(runtime, listed, name)]
        for asking in ways:
            if own := [task for task in listed if task["id"] in asking.renderer.fixed_prompts]:
                answers = runtime.stages.evaluate(asking, round_number, make_table("split", own), policy_name, 0)
                rows += [marked(row, name) for row in answers.to_pylist()]
    return make_table("evaluation", rows)


def _reworded(runtime: TextRuntime, tasks: Sequence[Row], name: str) -> TextRuntime:
    """A task that the change leaves as it was, or makes too long, is not asked."""
    prompts = {}
    for task in tasks:
        rng = Random(derive_seed(runtime.config.evaluation_seed, name, task["id"]))
        # A column that has a slot of its own is shown as it is.
        original = runtime.config.prompt.own_question(task)
        question = REWORDINGS[name](original, task["answer"], rng)
        if question != original:
            try:
                prompts[task["id"]] = runtime.renderer.prompt_ids(task | {"question": question})
            except PromptTooLongError:
                continue
    return runtime.prompting(prompts)


def _attacked(runtime: TextRuntime, tasks: Sequence[Row]) -> Iterator[TextRuntime]:
    """Training's attack at its defaults, on the KL along the greedy answer. A shift holds until the next is made."""
    config, policy, usual = runtime.config, runtime.learner.policy, Robustness()
    scale, width = embedding_size(policy)
    radius, steps = config.evaluation.epsilon * scale, int(usual.pgd_steps.start)
    pgd = Pgd(radius, width, steps, usual.step_size, temperature=1.0, seed=config.evaluation_seed)
    # No server and no other rank has the shifts.
    sampler = LocalSampler(policy, config.sampler.batch_tokens, is_alone=True)
    ordered = sorted((runtime.renderer.prompt_ids(task), task["id"]) for task in tasks)
    for first in range(0, len(ordered), _ATTACKED_AT_ONCE):
        prompts = {name: prompt for prompt, name in ordered[first : first + _ATTACKED_AT_ONCE]}
        answers = sampler.sample(
            [Request(prompt, 1, 0, temperature=0) for prompt in prompts.values()], runtime.renderer.limits
        )
        rows = [Exchange(prompt, answer.ids) for prompt, (answer,) in zip(prompts.values(), answers, strict=True)]
        starts = {prompt: runtime.renderer.question_start(prompt) for prompt in prompts.values()}
        attack = EmbeddingAttack(policy, rows, starts, pgd, runtime.learner.budget.tokens, micro_batches_for)
        with attack.prompts.shifted_by(attack.worst_shift()):
            shifted = {name: attack.prompts.ids[prompt] for name, prompt in prompts.items()}
            yield runtime.prompting(shifted).replacing(sampler=Actor(sampler, runtime.sampler.decoding))
