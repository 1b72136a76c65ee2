"""What Prefect, DVC, pandera and Parquet add to the quick start, from command to exit. The last line is JSON."""

import argparse
import hashlib
import json
import sys
from pathlib import Path

from measuring import VERIGRAD, measure, new_workspace

PROGRAMS = {"full": VERIGRAD, "bare": (sys.executable, str(Path(__file__).resolve().with_name("bare.py")))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=1, help="they take turns at going first")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    costs: dict[str, list[dict[str, float]]] = {name: [] for name in PROGRAMS}
    adapters = set()
    for pair in range(args.pairs):
        for name in sorted(PROGRAMS, reverse=pair % 2 == 0):
            with new_workspace() as (root, environment):
                command = [*PROGRAMS[name], "run", "quickstart", *(f"--set={change}" for change in args.set)]
                costs[name].append(measure(command, root, environment)._asdict())
                (weights,) = root.glob("data/*/quickstart/adapter/*.safetensors")
                adapters.add(hashlib.sha256(weights.read_bytes()).hexdigest())
    if len(adapters) > 1:
        sys.exit("the runs trained different adapters, so they did not do the same work")
    full, bare = (sum(cost["seconds"] for cost in costs[name]) for name in PROGRAMS)
    print(json.dumps({"overhead": round(full / bare - 1, 3), **costs, "adapter_sha256": adapters.pop()}))


if __name__ == "__main__":
    main()
