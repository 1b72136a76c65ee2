"""The quick start's hold-out, time and memory over several seeds, in turns with an earlier commit's.

Each run is `verigrad run quickstart` in a new workspace, from the command to its exit. Each side has its own
pipelines.yaml and verifiers. The last line is JSON.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import pyarrow.parquet as pq
from measuring import VERIGRAD, measure, new_workspace

from verigrad.store.run_folder import RunFolder

ROOT = Path(__file__).resolve().parents[1]
Run = dict[str, Any]


def run_seed(checkout: Path, folder: Path, overrides: Sequence[str]) -> Run:
    if folder.exists():
        sys.exit(f"{folder} exists, so its run would resume and the time would mean nothing")
    with new_workspace(checkout) as (root, environment):
        command = [*VERIGRAD, "run", "quickstart", "--out", str(folder), *(f"--set={each}" for each in overrides)]
        started = time.time()
        cost = measure(command, root, environment)
    summary, course = json.loads((folder / "summary.json").read_text()), []
    for number in itertools.count():
        if (path := RunFolder(folder).round_table("evaluation", number)).exists():
            course.append((round(path.stat().st_mtime - started, 1), fmean(pq.read_table(path)["correct"].to_pylist())))
        elif not RunFolder(folder).round_table("metrics", number).exists():
            break
    kept = {key: summary.get(key) for key in ("trained_weights", "baseline", "final", "gain", "guessing")}
    return {**cost._asdict(), "validation": course, **kept}


def seconds_to(accuracy: float, course: Sequence[tuple[float, float]]) -> float | None:
    """Read off the line between two validations, so that validating seldom costs neither side anything."""
    for (start, before), (end, after) in itertools.pairwise(course):
        if before < accuracy <= after:
            return round(start + (end - start) * (accuracy - before) / (after - before), 1)
    return None


def print_table(title: str, runs: Sequence[Run], accuracy: float) -> None:
    print(f"\n| {title} |", *(f"Seed {run['seed']} |" for run in runs), "Mean |")
    print("|---" * (len(runs) + 2) + "|")
    for name in ("All", *runs[0]["baseline"]["by_family"]):
        pairs = [
            [100 * run[side]["by_family"].get(name, run[side])["accuracy"] for side in ("baseline", "final")]
            for run in runs
        ]
        means = [fmean(side) for side in zip(*pairs, strict=True)]
        print(f"| {name}, % |", *(f"{before:.1f} → {after:.1f} |" for before, after in (*pairs, means)))
    for label, key in [("Seconds", "seconds"), (f"Seconds to {accuracy:.0%}", "reached"), ("Peak MiB", "peak_rss_mb")]:
        values = [run[key] for run in runs]
        values.append(None if None in values else fmean(values))
        print(f"| {label} |", *("Never |" if value is None else f"{value:,.0f} |" for value in values))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--against", metavar="COMMIT", help="also run this commit. Release 0.1.0 is e150cee")
    parser.add_argument("--accuracy", type=float, default=0.7, help="the validation accuracy whose time is given")
    parser.add_argument("--set", action="append", default=[], dest="overrides", metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, default=ROOT / "data" / "runs", help="where the run folders go")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as earlier:
        checkouts = {"today": ROOT}
        if args.against:
            subprocess.run(["git", "clone", "--quiet", "--no-checkout", ROOT, earlier], check=True)
            subprocess.run(["git", "-C", earlier, "checkout", "--quiet", args.against], check=True)
            checkouts[args.against] = Path(earlier)
        runs: dict[str, list[Run]] = {name: [] for name in checkouts}
        for seed, (name, checkout) in itertools.product(args.seeds, checkouts.items()):
            folder = args.out.resolve() / f"quickstart-{name}-seed-{seed}"
            run = run_seed(checkout, folder, [f"seed={seed}", *args.overrides])
            runs[name].append({"seed": seed, "reached": seconds_to(args.accuracy, run["validation"]), **run})
    for name, own in runs.items():
        print_table(name, own, args.accuracy)
    print(json.dumps(runs))


if __name__ == "__main__":
    main()
