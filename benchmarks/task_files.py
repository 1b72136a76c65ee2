"""The time and memory to load a task file in each format, at some size and at ten times it. Prints a line a format.

`verigrad tasks FILE --count 1` reads every row, finds repeats and assigns the splits. The peer is pandas, which only
reads the same file.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from measuring import VERIGRAD

COLUMNS = ("id", "question", "correct_answer", "reasoning_steps", "difficulty", "category")
PEERS = {
    "csv": "read_csv(path, dtype=str)",
    "jsonl": "read_json(path, lines=True, dtype=False)",
    "parquet": "read_parquet(path)",
    "xlsx": "read_excel(path, dtype=str)",
}


def rows(count: int) -> Iterator[tuple[str, ...]]:
    for n in range(count):
        question = f"A café sold {n} rolls on Monday and {n % 97} more on Tuesday. How many did it sell on Tuesday?"
        steps = f"Add them: {n} + {n % 97} = {n + n % 97}."
        yield f"q{n}", question, str(n + n % 97), steps, ("easy", "medium", "hard")[n % 3], "sums"


def write(path: Path, count: int) -> None:
    if path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        pq.write_table(pa.table(list(map(list, zip(*rows(count), strict=True))), names=COLUMNS), path)
    elif path.suffix == ".xlsx":
        import openpyxl

        sheet = (book := openpyxl.Workbook(write_only=True)).create_sheet()
        sheet.append(COLUMNS)
        for row in rows(count):
            sheet.append(row)
        book.save(path)
    else:
        with path.open("w", encoding="utf-8", newline="") as file:
            if path.suffix == ".csv":
                csv.writer(file).writerows([COLUMNS, *rows(count)])
            else:
                file.writelines(json.dumps(dict(zip(COLUMNS, row, strict=True))) + "\n" for row in rows(count))


def cost(command: Sequence[str]) -> dict[str, float]:
    started = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return {
        "seconds": round(time.perf_counter() - started, 1),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_rss_mb": usage.ru_maxrss >> 10,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--formats", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--folder", type=Path, help="keep the files here, and use those that are there")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary, ProcessPoolExecutor(1) as writer:
        for kind in args.formats:
            paths = {count: Path(args.folder or temporary, f"{count}.{kind}") for count in (args.rows // 10, args.rows)}
            for count, path in paths.items():
                # In another process, since a child's peak memory starts from its parent's.
                if not path.exists():
                    writer.submit(write, path, count).result()
            result = {str(count): cost([*VERIGRAD, "tasks", str(path), "--count=1"]) for count, path in paths.items()}
            peer = f"import pandas; path = {str(paths[args.rows])!r}; pandas.{PEERS[kind]}"
            print(json.dumps({"format": kind, **result, "pandas": cost([sys.executable, "-c", peer])}), flush=True)


if __name__ == "__main__":
    main()
