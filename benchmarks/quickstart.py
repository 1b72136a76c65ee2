"""Run `make run` for several seeds, and tabulate the hold-out, the time and the memory. The last line is JSON."""

import argparse
import json
import shlex
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

from measuring import measure

ROOT = Path(__file__).resolve().parents[1]


def run_seed(seed: int, folder: Path) -> dict[str, Any]:
    if folder.exists():
        sys.exit(f"{folder} exists, so its run would resume and the time would mean nothing")
    arguments = shlex.join(["--set", f"seed={seed}", "--out", str(folder)])
    cost = measure(["make", "run", f"ARGS={arguments}"], ROOT)
    summary = json.loads((folder / "summary.json").read_text())
    return {"seed": seed, **cost._asdict(), **summary}


def print_table(runs: list[dict[str, Any]]) -> None:
    families = list(runs[0]["baseline"]["by_family"])
    print("| Hold-out accuracy, % |", *(f"Seed {run['seed']} |" for run in runs), "Mean gain |")
    print("|---" * (len(runs) + 2) + "|")
    for name in ("all", *families):
        pairs = [
            [100 * run[side]["by_family"].get(name, run[side])["accuracy"] for side in ("baseline", "final")]
            for run in runs
        ]
        cells = (f"{before:.1f} → {after:.1f} |" for before, after in pairs)
        print(f"| {name} |", *cells, f"{fmean(after - before for before, after in pairs):+.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=ROOT / "data" / "runs", help="where the run folders go")
    args = parser.parse_args()
    runs = [run_seed(seed, args.out.resolve() / f"quickstart-seed-{seed}") for seed in args.seeds]
    print_table(runs)
    print(json.dumps(runs))


if __name__ == "__main__":
    main()
