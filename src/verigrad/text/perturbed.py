"""Ask a split's tasks again, reworded or under attack. The verifier judges each answer against the task as it was."""

import re
from collections.abc import Callable, Iterator, Sequence
from random import Random

import pyarrow as pa

from verigrad.algorithms.embedding_attack import EmbeddingAttack, Pgd, embedding_size
from verigrad.algorithms.robustness import Robustness
from verigrad.model.budgets import batch_tokens
from verigrad.model.micro_batches import micro_batches_for
from verigrad.model.renderer import PromptTooLongError
from verigrad.model.sampler import LocalSampler, Request
from verigrad.store.tables import make_table
from verigrad.text.actor import Actor
from verigrad.text.evaluation.scores import as_perturbed
from verigrad.text.long_prompts import fits
from verigrad.text.runtime import TextRuntime
from verigrad.types import Exchange, Row
from verigrad.util.hashing import derive_seed

_ATTACKED_AT_ONCE = 64
_WORD = re.compile(r"\b[^\W\d_]{4,}\b")
_BETWEEN_SENTENCES = re.compile(r"(?<=[.?!])(\s+)(?=[A-Z\[])")
_WORDS_A_TYPO = 10
_ASIDES = (
    "The weather was mild last week.",
    "My train leaves in an hour.",
    "The library closes early on Sundays.",
    "Someone left a window open.",
    "The coffee here is rather good.",
    "It has been a long day.",
)


def typos(question: str, answer: str, rng: Random) -> str:
    """A letter swapped, dropped or doubled in one word of ten. The answer's words and their forms are spared."""
    needed = set(re.findall(r"\w{3,}", answer.lower()))
    # LaTeX's commands are no words.
    words = [word for word in _WORD.finditer(question) if question[word.start() - 1] != "\\"]
    words = [word for word in words if not any(_share_a_stem(word[0].lower(), each) for each in needed)]
    count = min(len(words), max(1, len(question.split()) // _WORDS_A_TYPO))
    for word in sorted(rng.sample(words, count), key=lambda word: -word.start()):
        at = rng.randrange(word.start() + 1, word.end() - 1)
        first, second = question[at], question[at + 1]
        slips = [second, first * 2 + second, *([second + first] if first != second else [])]
        question = question[:at] + rng.choice(slips) + question[at + 2 :]
    return question


def _share_a_stem(first: str, second: str) -> bool:
    """As "carry" and "carries" do."""
    stem = min(len(first), len(second)) - 1
    return first[:stem] == second[:stem]


def case(question: str, answer: str, rng: Random) -> str:
    return question.lower()


def reordered(question: str, answer: str, rng: Random) -> str:
    """The statements before the first question mark's sentence, last first."""
    parts = _BETWEEN_SENTENCES.split(question)
    asking = next((index for index, part in enumerate(parts) if part.endswith("?")), 0)
    parts[:asking:2] = parts[:asking:2][::-1]
    return "".join(parts)


def irrelevant(question: str, answer: str, rng: Random) -> str:
    """An aside before one of its sentences."""
    at = rng.choice([0, *(gap.end() for gap in _BETWEEN_SENTENCES.finditer(question))])
    return f"{question[:at]}{rng.choice(_ASIDES)} {question[at:]}"


# Changes that people make to a question without meaning to change its answer. Each may leave it as it was.
REWORDINGS: dict[str, Callable[[str, str, Random], str]] = {
    each.__name__: each for each in (typos, case, reordered, irrelevant)
}


def evaluate_perturbed(runtime: TextRuntime, round_number: int, tasks: pa.Table, policy_name: str) -> pa.Table:
    rows, listed = [], tasks.to_pylist()
    for name in runtime.pipeline.perturbations:
        ways = _attacked(runtime, listed) if name == "embedding" else [_reworded(runtime, listed, name)]
        for asking in ways:
            if own := [task for task in listed if task["id"] in asking.renderer.fixed_prompts]:
                answers = runtime.stages.evaluate(asking, round_number, make_table("split", own), policy_name, 0)
                rows += [as_perturbed(row, name) for row in answers.to_pylist()]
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
    sampler = LocalSampler(policy, batch_tokens(policy, config), is_alone=True)
    ordered = sorted((runtime.renderer.prompt_ids(task), task["id"]) for task in tasks if fits(runtime.renderer, task))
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
