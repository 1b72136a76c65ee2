"""Memory and the time of a round at ten times the rounds, through Prefect and DVC. The last line is JSON.

One run is past ten times the rounds when a second starts, and the two are timed side by side on a thread each. So a
change in the machine's speed touches both alike. The rounds are small, so that any cost which grows with their number
stands out. The learning rate is next to nothing, so that the answers, and with them a round's work, stay the same.
"""

import argparse
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measuring import VERIGRAD, measure, new_workspace

SETTINGS = (
    "training.prompts_per_round=4 training.minibatches=1 algorithm.group_size=4 tasks.levels=1 prompt.examples=1 "
    "evaluation.size=4 evaluation.validation_size=4 training.learning_rate=1e-9 plateau.enabled=false "
    "training.max_rounds_without_signal=1000000 rounds=1000000"
).split()


def ends_of_rounds(root: Path) -> list[float]:
    """From one round's end to the next also counts the checkpoint and the reports to the UI."""
    return [path.stat().st_mtime for path in sorted(root.glob("data/runs/quickstart/rounds/metrics/*.parquet"))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20, help="of the short run")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    command = [*VERIGRAD, "run", "quickstart", *(f"--set={change}" for change in (*SETTINGS, *args.set))]
    stop, runs = threading.Event(), {}
    with new_workspace() as long, new_workspace() as short, ThreadPoolExecutor() as pool:
        try:
            for name, (root, environment), rounds in [("long", long, 10 * args.rounds), ("short", short, args.rounds)]:
                runs[name] = pool.submit(measure, command, root, environment | {"OMP_NUM_THREADS": "1"}, stop)
                while len(ends_of_rounds(root)) <= rounds and not runs[name].done():
                    time.sleep(2)
        finally:
            stop.set()
        peaks = {name: run.result().peak_rss_mb for name, run in runs.items()}
        ends = {"long": ends_of_rounds(long[0]), "short": ends_of_rounds(short[0])[: args.rounds + 1]}

    result = {}
    for name, times in ends.items():
        shared = [number for number, end in enumerate(times) if ends["short"][0] <= end <= ends["short"][-1]]
        seconds = (times[shared[-1]] - times[shared[0]]) / (len(shared) - 1)
        timed = {"first_round": shared[0] + 2, "last_round": shared[-1] + 1}
        result[name] = {**timed, "seconds_per_round": round(seconds, 3), "peak_rss_mb": peaks[name]}
    ratios = {key: round(result["long"][key] / result["short"][key], 3) for key in ("seconds_per_round", "peak_rss_mb")}
    print(json.dumps({"ratios": ratios, **result}))


if __name__ == "__main__":
    main()
