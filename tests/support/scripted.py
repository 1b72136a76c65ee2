"""A sampler that writes what it is told to, since a random model never writes a call. And small environments."""

import contextlib
from pathlib import Path

from verigrad.text.actor import Actor
from verigrad.text.stages import TEXT_STAGES, judged_groups
from verigrad.types import Completion

WORLDS = '''
import asyncio
import random
from pathlib import Path


def note(what):
    with open("calls.log", "a") as log:
        log.write(what + "\\n")


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    note("add")
    return a + b


async def later(flag: bool) -> str:
    """Wait, and then answer.

    Args:
        flag: Any.
    """
    await asyncio.sleep(0.05)
    note("later")
    return "Waited."


def sums(rng):
    a, b = rng.randrange(1000), rng.randrange(1000)
    return f"What is {a} + {b}?", str(a + b)


class Desk:
    def reset(self, **row):
        if Path("down").exists():
            raise ConnectionError("the desk is closed")
        self.submitted, self.stamps = None, 0

    def submit(self, answer: str) -> str:
        """Hand in the answer.

        Args:
            answer: The answer.
        """
        self.submitted = answer
        return "Taken."

    def get_reward(self):
        return float(self.submitted == "yes")


class Riddle(Desk):
    """Makes up its own tasks."""

    def reset(self, **row):
        super().reset()
        return f"Riddle {random.randrange(10**6)}"


class Walk:
    """Has state of its own, and draws from the global generator. An action with an e in it is a step forward."""

    def reset(self, seed=None, options=None):
        random.seed(seed)
        self.place, self.steps = 0, 0
        return f"Walk {random.randrange(10**6)}", {}

    def step(self, text):
        note("step")
        if "crash" in text:
            raise ValueError("no such move")
        self.steps += 1
        self.place += "e" in text
        is_over = self.steps == 3 or self.place == 2
        info = {"correct": self.place == 2, "feedback": "Use an e."}
        return f"At {self.place}, wind {random.randrange(9)}", float("e" in text) / 2, is_over, False, info


class Farm(Walk):
    """Pays for every step, whatever it is."""

    def step(self, text):
        self.steps += 1
        return "Go on", 1.0, self.steps == 2, False, {}
'''


def write_worlds():
    Path("worlds.py").write_text(WORLDS)


class Script:
    """Sample `i` of every group takes the turns of `scripts[i]`, round and round. A turn is text, or ids."""

    capacity = None

    def __init__(self, runtime, *scripts, ends=True):
        self._policy, self._scripts, self._ends = runtime.learner.policy, scripts, ends
        self._next, self.asked = {}, []

    def sample(self, requests, limits):
        self.asked += requests
        return [[self._turn(request, index) for index in range(request.count)] for request in requests]

    def _turn(self, request, index):
        which, number = self._next[request.prompt_ids[: request.known]].pop(0) if request.known else (index, 0)
        script = self._scripts[which % len(self._scripts)]
        turn, tokenizer = script[number % len(script)], self._policy.tokenizer
        ids = tokenizer(turn, add_special_tokens=False)["input_ids"] if isinstance(turn, str) else turn
        whole = [*ids, *([tokenizer.eos_token_id] if self._ends else [])]
        ids = whole[: request.room]
        self._next.setdefault((*request.prompt_ids, *ids), []).append((which, number + 1))
        return Completion(ids, [-1.0] * len(ids), "end_token" if self._ends and ids == whole else "length")

    def holding(self):
        return contextlib.nullcontext()

    def forget(self, texts):
        pass

    def close(self):
        pass


def follow(runtime, *scripts, **options):
    script = Script(runtime, *scripts, **options)
    runtime.sampler = Actor(script, runtime.sampler.decoding)
    return script


def one_draw(runtime):
    """The first three stages' tables, and their episodes by group."""
    tasks = TEXT_STAGES.generate_tasks(runtime, 1, 0)
    rollouts = TEXT_STAGES.roll_out(runtime, tasks)
    tables = tasks, rollouts, TEXT_STAGES.verify(runtime, tasks, rollouts)
    return tables, judged_groups(*tables)
