"""Ask a split's tasks again, reworded or under attack. The verifier judges each answer against the task as it was."""

from collections.abc import Callable, Iterator, Sequence
from random import Random

import pyarrow as pa

from verigrad.algorithms.embedding_attack import EmbeddingAttack, Pgd
from verigrad.algorithms.steps import pieces_of
from verigrad.config.robustness import Robustness
from verigrad.model.logprobs import Exchange
from verigrad.model.sampling.interface import Request
from verigrad.model.sampling.local import LocalSampler
from verigrad.store.tables import make_table
from verigrad.text.evaluation.perturbations import marked
from verigrad.text.evaluation.rewording import REWORDINGS
from verigrad.text.prompter import PromptTooLongError
from verigrad.text.runtime import Runtime
from verigrad.types import Row
from verigrad.util.hashing import derive_seed

# The evaluate stage, for greedy answers.
Evaluate = Callable[[Runtime, pa.Table], pa.Table]
_ATTACKED_AT_ONCE = 64


def evaluate_perturbed(runtime: Runtime, tasks: pa.Table, evaluate: Evaluate) -> pa.Table:
    rows, listed = [], tasks.to_pylist()
    for name in runtime.pipeline.perturbations:
        ways = _attacked(runtime, listed) if name == "embedding" else [_reworded(runtime, listed, name)]
        for asking in ways:
            if own := [task for task in listed if task["id"] in asking.prompts]:
                rows += [marked(row, name) for row in evaluate(asking, make_table("split", own)).to_pylist()]
    return make_table("evaluation", rows)


def _reworded(runtime: Runtime, tasks: Sequence[Row], name: str) -> Runtime:
    """A task that the change leaves as it was, or makes too long, is not asked."""
    prompts = {}
    for task in tasks:
        rng = Random(derive_seed(runtime.config.evaluation_seed, name, task["id"]))
        # A column that has a slot of its own is shown as it is.
        original = runtime.config.prompt.own_question(task)
        question = REWORDINGS[name](original, task["answer"], rng)
        if question != original:
            try:
                prompts[task["id"]] = runtime.prompt_ids(task | {"question": question})
            except PromptTooLongError:
                continue
    return runtime.prompting(prompts, runtime.sampler)


def _attacked(runtime: Runtime, tasks: Sequence[Row]) -> Iterator[Runtime]:
    """Training's attack at its defaults, on the KL along the greedy answer. A shift holds until the next is made."""
    config, (scale, width), usual = runtime.config, runtime.embedding_size, Robustness()
    radius, steps = config.evaluation.epsilon * scale, int(usual.pgd_steps.start)
    pgd = Pgd(radius, width, steps, usual.step_size, temperature=1.0, seed=config.evaluation_seed)
    # No server and no other rank has the shifts.
    sampler = LocalSampler(runtime.policy, config.sampler.batch_tokens, is_alone=True)
    ordered = sorted((runtime.prompt_ids(task), task["id"]) for task in tasks)
    for first in range(0, len(ordered), _ATTACKED_AT_ONCE):
        prompts = {name: prompt for prompt, name in ordered[first : first + _ATTACKED_AT_ONCE]}
        answers = sampler.sample([Request(prompt, 1, 0, temperature=0) for prompt in prompts.values()], runtime.limits)
        rows = [Exchange(prompt, answer.ids) for prompt, (answer,) in zip(prompts.values(), answers, strict=True)]
        starts = {prompt: runtime.question_start(prompt) for prompt in prompts.values()}
        attack = EmbeddingAttack(runtime.policy, rows, starts, pgd, runtime.budget.tokens, pieces_of)
        with attack.prompts.shifted_by(attack.worst_shift()):
            yield runtime.prompting({name: attack.prompts.ids[prompt] for name, prompt in prompts.items()}, sampler)
