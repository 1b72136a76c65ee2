"""Time verigrad and TRL one after the other, each in a process of its own. The last line is JSON."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from workloads import WORKLOADS


def measure(script: str, workload: str, steps: int) -> dict[str, Any]:
    command = [sys.executable, str(Path(__file__).with_name(script)), "--workload", workload, "--steps", str(steps)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return dict(json.loads(output.splitlines()[-1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, action="append", help="by default, both")
    parser.add_argument("--steps", type=int, default=4, help="the first is a warm-up, and is not counted")
    args = parser.parse_args()
    results = {}
    for workload in args.workload or WORKLOADS:
        ours, peer = measure("step.py", workload, args.steps), measure("trl_step.py", workload, args.steps)
        speed = round(peer["seconds_per_step"] / ours["seconds_per_step"], 2)
        memory = round(ours["peak_rss_mb"] / peer["peak_rss_mb"], 2)
        print(f"{workload}: {speed} times TRL's speed, in {memory} times its memory", flush=True)
        results[workload] = {"speed_ratio": speed, "memory_ratio": memory, "verigrad": ours, "trl": peer}
    print(json.dumps(results))


if __name__ == "__main__":
    main()
