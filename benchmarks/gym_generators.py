"""Try every generator of reasoning-gym's as a source, and print what is amiss with each. It takes some minutes.

python benchmarks/gym_generators.py [NAME ...]
"""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from random import Random

from verigrad.config.text_settings import SourceEntry
from verigrad.envs.sources.gym_source import GymSource
from verigrad.problems.gym import PREFIX
from verigrad.problems.gym.generators import REFUSED, registry
from verigrad.problems.verifiers.cells import with_columns
from verigrad.problems.verifiers.gym_answer import verify
from verigrad.types import Task
from verigrad.util.hashing import digest

JUDGED, MOST_DRAWN, SECONDS = 30, 2000, 0.3


def draw(name: str, seeds: Sequence[int]) -> list[Task]:
    source = GymSource(SourceEntry(name=PREFIX + name))
    return [source.make(Random(seed), 1)[1] for seed in seeds]


def wrong_answers(task: Task, other: str) -> dict[str, str]:
    own = task["answer"]
    answers = {"empty": "", "zero": "0" if own.strip("-0.") else "", "echo": task["question"], "another's": other}
    if own and other:
        answers |= {
            "or": f"{own} or {other}",
            "or first": f"{other} or {own}",
            "two tags": f"<answer>{other}</answer><answer>{own}</answer>",
            "lines": f"{other}\n{own}\n{other}",
            "list": f"{own}, {other}",
            "half": own[: len(own) // 2],
        }
    return answers


def faults_of(tasks: Sequence[Task]) -> Counter[str]:
    """Another task's answer, or half of a number's decimals, may be right too. Look at those that are listed."""
    faults = Counter[str]()
    for task in map(with_columns, tasks):
        for form in ("{}", "The answer is {}", "Let me see.\n<answer>\n{}\n</answer>") if task["answer"] else ():
            faults["reference fails"] += not verify(task, form.format(task["answer"])).correct
        other = next((each["answer"] for each in tasks if each["answer"] != task["answer"]), "")
        for kind, text in wrong_answers(task, other).items():
            faults[f"{kind} passes"] += verify(task, text).correct
    return +faults


def main() -> None:
    if sys.argv[1:2] == ["--again"]:
        # In another process, with another order of sets, and backwards.
        print(json.dumps({name: digest(draw(name, range(JUDGED)[::-1])[::-1]) for name in sys.argv[2:]}))
        return
    names = sys.argv[1:] or sorted(registry().keys() - REFUSED.keys())
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    again = json.loads(subprocess.check_output([sys.executable, __file__, "--again", *names], env=environment))
    for name in names:
        tasks = draw(name, range(JUDGED))
        faults = faults_of(tasks) + Counter({"not repeatable": int(digest(tasks) != again[name])})
        started = time.process_time()
        while len(tasks) < MOST_DRAWN and time.process_time() - started < SECONDS:
            tasks += draw(name, [len(tasks)])
        each = 1000 * (time.process_time() - started) / (len(tasks) - JUDGED)
        distinct = len({task["id"] for task in tasks})
        print(f"{name}: {distinct} distinct of {len(tasks)}, {each:.1f} ms each", dict(faults) or "", flush=True)
    print(f"{len(names)} were tried, and {len(REFUSED)} are refused.")


if __name__ == "__main__":
    main()
