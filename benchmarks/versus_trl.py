"""Time verigrad and TRL in turns, each in a process of its own. Prints a table, and then a line of JSON."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import Any

from workloads import ALGORITHMS, TRL_SAMPLERS, WORKLOADS

Result = dict[str, Any]
_COLUMNS = "Algorithm | Workload | verigrad | TRL | Speed | Memory | Sampling, training, the rest | Share of peak"


def measure(script: str, *arguments: object) -> Result:
    command = [sys.executable, str(Path(__file__).with_name(script)), *map(str, arguments)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    print(script, *arguments, line := output.splitlines()[-1], file=sys.stderr)
    return dict(json.loads(line))


def summarise(turns: list[Result]) -> Result:
    steps = [seconds for turn in turns for seconds in turn["all_steps"][1:]]
    memory = median(turn["peak_rss_mb"] for turn in turns)
    return {"seconds": median(steps), "range": [min(steps), max(steps)], "peak_rss_mb": memory, "turns": turns}


def compare(algorithm: str, workload: str, steps: int, micro_batches: list[int]) -> Result:
    """TRL has a turn at each micro-batch, and then with each other sampler at the quickest of those.

    Its quickest turn is the peer in speed, and its smallest the peer in memory.
    """
    common = "--algorithm", algorithm, "--workload", workload, "--steps", steps
    own, theirs = [], dict[str, Result]()

    def take_turns(sampler: str, size: int) -> float:
        own.append(measure("step.py", *common))
        peer = summarise([measure("trl_step.py", *common, "--sampler", sampler, "--micro-batch", size)])
        theirs[f"{sampler} {size}"] = peer
        return float(peer["seconds"])

    usual, *others = TRL_SAMPLERS[algorithm]
    _, quickest = min((take_turns(usual, size), size) for size in micro_batches)
    for sampler in others:
        take_turns(sampler, quickest)
    ours = summarise(own)
    best = min(theirs.values(), key=lambda each: each["seconds"])
    least = min(each["peak_rss_mb"] for each in theirs.values())
    stages = {name: median(turn["seconds_by_stage"][name] for turn in own) for name in own[0]["seconds_by_stage"]}
    ratios = {
        "speed_ratio": round(best["seconds"] / ours["seconds"], 2),
        "memory_ratio": round(ours["peak_rss_mb"] / least, 2),
        "share_of_peak": median(turn["share_of_peak"] for turn in own),
    }
    main_stages = [stages.pop("roll_out"), stages.pop("train")]
    cells = [
        *(algorithm.upper(), f"`{workload}`", _cost(ours), _cost(best | {"peak_rss_mb": least})),
        *(f"{ratios['speed_ratio']:.1f} times", f"{ratios['memory_ratio']:.2f} times"),
        ", ".join(f"{seconds:.1f}" for seconds in (*main_stages, sum(stages.values()))) + " s",
        f"{ratios['share_of_peak']:.0%}",
    ]
    print("|", " | ".join(cells), "|", flush=True)
    return {"algorithm": algorithm, "workload": workload, **ratios, "verigrad": ours, "trl": theirs}


def _cost(side: Result) -> str:
    return "{:.1f} s ({:.1f} to {:.1f}), {:,.0f} MiB".format(side["seconds"], *side["range"], side["peak_rss_mb"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithm", choices=ALGORITHMS, action="append", help="by default, all")
    parser.add_argument("--workload", choices=WORKLOADS, action="append", help="by default, short and long")
    parser.add_argument("--steps", type=int, default=3, help="of a turn. The first is a warm-up, and is not counted")
    parser.add_argument(
        "--micro-batches", type=int, nargs="+", default=[2, 4, 8, 16], help="TRL's, in answers: a turn each"
    )
    args = parser.parse_args()
    print(f"| {_COLUMNS} |\n" + "|---" * len(_COLUMNS.split("|")) + "|", flush=True)
    results = [
        compare(algorithm, workload, args.steps, args.micro_batches)
        for algorithm in args.algorithm or ALGORITHMS
        for workload in args.workload or ("short", "long")
    ]
    print(json.dumps(results))


if __name__ == "__main__":
    main()
