"""A generator of reasoning-gym's as a source of tasks, with our seeds and splits."""

import functools
import json
from random import Random

from verigrad.config.text_settings import SourceEntry
from verigrad.envs.sources.row_reader import content_key, for_table
from verigrad.problems.family import GeneratedSource
from verigrad.problems.gym import COLUMN, PREFIX
from verigrad.problems.gym.generators import Generator, generator
from verigrad.types import Task
from verigrad.util.errors import InputError

# Some generators give up on a few seeds.
_TRIES = 20


class GymSource(GeneratedSource):
    """Its options set its difficulty, so it has no levels."""

    def __init__(self, entry: SourceEntry) -> None:
        self.name = entry.name
        self._generator = generator(entry.name.removeprefix(PREFIX), entry.options)

    def how_to_get_more(self) -> str:
        return "widen the source's options"

    def make(self, rng: Random, level: int) -> tuple[str, Task]:
        for _ in range(_TRIES):
            seed = rng.getrandbits(32)
            try:
                question, answer = _question_and_answer(self._generator, seed)
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                continue
            key = content_key(question).hex()
            row = {COLUMN: {"name": self._generator.name, "options": self._generator.options, "seed": seed}}
            task = {"id": key, "question": question, "answer": answer, "category": self.name, "difficulty": 1}
            return key, for_table(task | {"row": row})
        raise InputError(f"{self.name}: made no task in {_TRIES} tries ({cause}). Change its options.")


# A run draws each split several times, and some generators take a tenth of a second.
@functools.lru_cache(maxsize=8192)
def _question_and_answer(source: Generator, seed: int) -> tuple[str, str]:
    entry = source.entry(seed)
    answer, metadata = entry["answer"], entry["metadata"]
    if answer is None:
        # A puzzle with many solutions may keep one among its metadata, or have none.
        answer = metadata.get("example_correct_answer") or metadata.get("possible_answer") or ""
    elif not str(answer).strip():
        raise ValueError("its answer is empty, and an empty answer is never right")
    return entry["question"].rstrip(), answer.rstrip() if isinstance(answer, str) else json.dumps(answer)
