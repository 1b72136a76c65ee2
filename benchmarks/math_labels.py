"""`verigrad score --verifier math` against GSM8K's labelled solutions and MATH-500's own. The last line is JSON.

DATA_DIR holds gsm8k/model_solutions.jsonl and math500/test.parquet. Times are from the command to its exit.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from measuring import VERIGRAD


def score(file: Path, *options: str) -> tuple[list[dict[str, Any]], int]:
    """The verdicts, and how many came in a second."""
    started = time.perf_counter()
    command = [*VERIGRAD, "score", str(file), "--verifier", "math", *options]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    return list(map(json.loads, lines)), round(len(lines) / (time.perf_counter() - started))


def labelled_solutions(path: Path) -> list[dict[str, Any]]:
    return [
        {"id": f"line {number}, {model}", "answer": row["ground_truth"], "completion": given["solution"], **given}
        for number, row in enumerate(map(json.loads, path.read_text(encoding="utf-8").splitlines()), start=1)
        for model, given in row.items()
        if isinstance(given, dict)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA_DIR")
    data = parser.parse_args().data
    rows = labelled_solutions(data / "gsm8k" / "model_solutions.jsonl")
    with tempfile.TemporaryDirectory() as folder:
        (flat := Path(folder, "solutions.jsonl")).write_text("\n".join(map(json.dumps, rows)))
        verdicts, gsm8k_rate = score(flat)
    differing = [
        verdict for row, verdict in zip(rows, verdicts, strict=True) if verdict["correct"] != row["is_correct"]
    ]
    references, math_rate = score(data / "math500" / "test.parquet", "--column", "completion=solution")
    rejected = [verdict for verdict in references if not verdict["correct"]]
    result = {
        "gsm8k": {"answers": len(rows), "answers_a_second": gsm8k_rate, "differing": differing},
        "math500": {"answers": len(references), "answers_a_second": math_rate, "rejected": rejected},
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
