"""Check that the next generation of a line has rows to train on, and tasks to be tested on."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from verigrad.envs.sources.locate import read_keys
from verigrad.envs.sources.mix import files_of
from verigrad.experiments.continual.gate import TASKS_A_CATEGORY, fewest_wins
from verigrad.experiments.continual.generation import Generation
from verigrad.report.view import name_of
from verigrad.types import Finding
from verigrad.util.errors import first_few


def check_generation(generation: Generation) -> Iterator[Finding]:
    yield _training(generation)
    evidence = generation.evidence
    promotion = generation.config.promotion
    size = len(evidence.sample)
    wins = fewest_wins(promotion.significance)
    if size < wins:
        account = f"It has {size:,} tasks, and promotion.significance asks for {wins} more right answers at the least."
        yield Finding("promotion", "The promotion test cannot be passed.", account, "Raise promotion.size.")
        return
    account = (
        f"It has {size:,} tasks. A promotion takes at least {wins} more right answers than the incumbent has "
        f"({100 * wins / size:.0f} points), and more if the candidate also loses some."
    )
    advice = "A smaller gain waits for more rows, or for later gains to add to it." if size < promotion.size else ""
    yield Finding("promotion", "The promotion test can show a gain.", account, advice, alarm=False)

    counts = Counter(task["category"] for task in evidence.tasks)
    for file in files_of(generation.config).values():
        counts.update(dict.fromkeys(file.rows.category_numbers, 0))
    by_size = sorted((count, name) for name, count in counts.items())
    thin = [f"{name} ({count})" for count, name in by_size if count < TASKS_A_CATEGORY]
    if thin:
        yield Finding(
            "guard",
            "On some categories the gate sees only a large loss, or none.",
            f"These have under {TASKS_A_CATEGORY} test tasks: {first_few(thin)}.",
            "Add such rows to the validation split, or give them in retention.sources.",
            alarm=False,
        )


def _training(generation: Generation) -> Finding:
    config = generation.config
    accounts = []
    for name, file in files_of(config).items():
        keys = file.keys[file.rows_in("train")]
        new = int(np.isin(keys, read_keys(generation.snapshot.new)).sum())
        accounts.append(f"{name} has {new:,} new training rows, and {len(keys) - new:,} to rehearse.")
    draws = sum(phase.rounds * phase.training.prompts_per_round for phase in config.by_phase.values())
    headline = f"Generation {generation.number} would train from {name_of(generation.start)}."
    return Finding("generation", headline, " ".join([*accounts, f"Its rounds draw {draws:,} tasks."]), alarm=False)
