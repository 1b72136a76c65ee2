"""What tools and environments cost by themselves: drawing their tasks, and a round of episodes with no model.

python benchmarks/worlds.py
"""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from verigrad.envs.episodes.worlds import World, Worlds, describe
from verigrad.envs.sources.mix import task_source
from verigrad.text.settings import TextPipeline
from verigrad.types import ToolCall

TASKS, GROUP, TURNS, AT_ONCE, HOLDOUT = 50, 8, 3, 256, 300
ENVIRONMENT = '''
import random


class Counter:
    def reset(self, **row):
        self.count, self.target = 0, random.randrange(10**6)
        return f"Count to {self.target}."

    def add(self, step: int) -> int:
        """Add to the count.

        Args:
            step: How much.
        """
        self.count += step
        return self.count

    def get_reward(self):
        return float(self.count == self.target)
'''


@contextlib.contextmanager
def timed(what: str) -> Iterator[None]:
    used, started = processor_seconds(), time.perf_counter()
    yield
    seconds = time.perf_counter() - started
    print(f"{what}: {seconds:.2f} s, and {processor_seconds() - used:.2f} s of processor time")


def processor_seconds() -> float:
    """Of this process and of those under it that are still there."""
    seconds = time.process_time()
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(OSError):
            seconds += int(Path(f"/proc/{child.pid}/schedstat").read_text().split()[0]) / 1e9
    return seconds


def finish(world: World) -> None:
    world.outcome()
    world.close()


def main() -> None:
    Path("counter.py").write_text(ENVIRONMENT)
    values = {"model": {"name": "unused"}, "episodes": {"environment": "counter.py:Counter"}}
    config = TextPipeline.model_validate(values)
    with timed("Starting the host and describing the tools"):
        describe(config)
    source = task_source(config)
    with timed(f"Drawing {HOLDOUT} hold-out tasks"):
        source.take("holdout", 0, HOLDOUT)
    with contextlib.closing(Worlds(config)) as worlds, ThreadPoolExecutor(config.reward.concurrency) as pool:
        for number in range(3):
            with timed(f"A round of {TASKS * GROUP} episodes with {TURNS} calls each"):
                tasks = source.take("train", number, TASKS) * GROUP
                for first in range(0, len(tasks), AT_ONCE):
                    opened = list(pool.map(worlds.open, tasks[first : first + AT_ONCE]))
                    for _ in range(TURNS):
                        list(pool.map(lambda world: world.call(ToolCall("add", {"step": 1})), opened))
                    list(pool.map(finish, opened))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        main()
