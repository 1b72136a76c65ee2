"""Run the reference answers of HumanEval and MBPP through `verigrad score --verifier code`.

    python benchmarks/code_references.py DATA_DIR

DATA_DIR holds humaneval/HumanEval.jsonl.gz and mbpp/mbpp.jsonl. The time runs from the command to its exit.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from pathlib import Path

# Each file, and its column of reference answers.
SETS = {"humaneval/HumanEval.jsonl.gz": "canonical_solution", "mbpp/mbpp.jsonl": "code"}


def machine_seconds() -> float:
    """The processor time that the whole machine has worked, which includes the kernel's clearing away of sandboxes."""
    user, nice, system = Path("/proc/stat").read_text().split()[1:4]
    return (int(user) + int(nice) + int(system)) / 100


def own_seconds() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data

    for name, column in SETS.items():
        command = [sys.executable, "-m", "verigrad", "score", str(data / name), "--verifier", "code"]
        before = time.perf_counter(), own_seconds(), machine_seconds()
        printed = subprocess.run([*command, "--column", f"completion={column}"], stdout=subprocess.PIPE, check=True)
        seconds, own, machine = (
            time.perf_counter() - before[0],
            own_seconds() - before[1],
            machine_seconds() - before[2],
        )
        verdicts = [json.loads(line) for line in printed.stdout.splitlines()]
        failed = [verdict for verdict in verdicts if not verdict["correct"]]
        count = len(verdicts)
        print(f"{name}: {count - len(failed)} of {count} pass ({1 - len(failed) / count:.1%}).")
        print(f"  {count / seconds:.1f} answers a second.")
        print(f"  Processor time an answer: {1000 * own / count:.0f} ms, and {1000 * machine / count:.0f} ms in all.")
        for verdict in failed:
            print(f"  {verdict['id']}: {' '.join(verdict['feedback'].split())}")


if __name__ == "__main__":
    main()
