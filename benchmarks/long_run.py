"""Memory and the time of a round at ten times the rounds, through Prefect and DVC. The last line is JSON.

The rounds are small, so that any cost which grows with their number stands out. The learning rate is next to nothing,
so that the answers, and with them a round's work, stay the same.
"""

import argparse
import itertools
import json
from statistics import fmean

from measuring import VERIGRAD, measure, new_workspace

SETTINGS = (
    "training.prompts_per_round=4 training.minibatches=1 algorithm.group_size=4 tasks.levels=1 prompt.examples=1 "
    "evaluation.size=4 evaluation.validation_size=4 training.learning_rate=1e-9 plateau.enabled=false "
    "training.max_rounds_without_signal=1000000"
).split()


def run(rounds: int, window: int, overrides: list[str]) -> dict[str, float]:
    with new_workspace() as (root, environment):
        changes = [f"--set={change}" for change in (*SETTINGS, f"rounds={rounds}", *overrides)]
        cost = measure([*VERIGRAD, "run", "quickstart", *changes], root, environment)
        # From one round's end to the next, which also counts the checkpoint and the reports to the UI.
        ends = [path.stat().st_mtime for path in sorted(root.glob("data/runs/quickstart/rounds/metrics/*.parquet"))]
    seconds = [later - earlier for earlier, later in itertools.pairwise(ends)]
    return {
        "rounds": len(ends),
        **cost._asdict(),
        "seconds_per_round": round(fmean(seconds), 3),
        "first_rounds": round(fmean(seconds[:window]), 3),
        "last_rounds": round(fmean(seconds[-window:]), 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20, help="of the short run")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    short, long = (run(times * args.rounds, args.rounds, args.set) for times in (1, 10))
    ratios = {f"{key}_ratio": round(long[key] / short[key], 3) for key in ("seconds_per_round", "peak_rss_mb")}
    print(json.dumps({**ratios, "short": short, "long": long}))


if __name__ == "__main__":
    main()
