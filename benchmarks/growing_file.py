"""Train a line of generations of the real model on the tutorial's dates: 500 rows at first, and 50 more each time."""

import argparse
import json
import time
from pathlib import Path

import verigrad
from verigrad.experiments.continual.line import History, history_rows
from verigrad.report.view import table

DATES = Path(__file__).resolve().parents[1] / "examples" / "dates" / "dates.csv"
PIPELINE = {
    "rounds": 6,
    "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    "tasks": {"sources": [{"name": "dates.csv", "columns": {"category": "difficulty"}}], "levels": [1, 2, 3]},
    "reward": {"verifiers": ["exact"]},
    "prompt": {"question": "Write as YYYY-MM-DD: {question}", "examples": 2},
    "sampler": {"max_new_tokens": 12, "stop": ["\n"]},
    "algorithm": {"beta": 0},
    "training": {"minibatches": 2},
    "retention": {"sources": ["agreement"], "prompt": {"examples": 3}, "max_new_tokens": 16, "stop": [".", "\n"]},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for the workspace")
    parser.add_argument("--generations", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    args.folder.mkdir(parents=True)
    (args.folder / "pipelines.yaml").write_text(json.dumps({"pipelines": {"dates": PIPELINE | {"seed": args.seed}}}))
    lines, history, rows = (
        DATES.read_text().splitlines(keepends=True),
        History(args.folder / "data/continual/dates"),
        [],
    )
    for number in range(args.generations):
        size, started = 500 + 50 * number, time.monotonic()
        (args.folder / "dates.csv").write_text("".join(lines[: 1 + size]))
        run = verigrad.run("dates", workspace=args.folder, prefect=False, continual=True)
        row, test = history_rows(history.events())[-1], json.loads((run.folder / "promotion.json").read_text())
        retained = test["guarded"]["the retention set agreement"]
        rows.append(
            {
                "Rows": str(size),
                **{name: row[name] for name in ("Generation", "From", "Outcome", "Test", "Hold-out", "Why")},
                "Starting policy": str(test["holdout"]["starting"]),
                "Retention": f"{retained['incumbent']} to {retained['candidate']} of {retained['tasks']}",
                "Seconds": f"{time.monotonic() - started:.0f}",
            }
        )
    print(table(rows))


if __name__ == "__main__":
    main()
