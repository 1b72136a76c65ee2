"""Run the quick start on two vLLM servers, and kill one while it samples. Prints JSON."""

import argparse
import json
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import psutil
from measuring import VERIGRAD

from verigrad import Run

ROOT = Path(__file__).resolve().parents[1]
# Time for the round's requests to have gone out.
_SECONDS_INTO_ROUND = 4


def kill_a_server(run: subprocess.Popen[bytes], folder: Path, number: int) -> None:
    """A round's tasks are stored just before they are sampled, and its rollouts just after."""
    tasks, rollouts = (folder / "rounds" / table / f"{number:07d}.parquet" for table in ("tasks", "rollouts"))
    while not tasks.exists():
        if run.poll() is not None:
            sys.exit(f"The run ended before round {number}.")
        time.sleep(0.1)
    time.sleep(_SECONDS_INTO_ROUND)
    server = next(child for child in psutil.Process(run.pid).children() if "serve" in child.cmdline())
    for process in [*server.children(recursive=True), server]:
        process.kill()
    if rollouts.exists():
        run.terminate()
        sys.exit("The round had been sampled before the kill, so nothing was tested.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--round", type=int, default=3, help="the round during which a server is killed")
    parser.add_argument("--out", type=Path, default=ROOT / "data" / "runs" / "losing-a-server")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    if (folder := args.out.resolve()).exists():
        sys.exit(f"{folder} exists, so its run would resume")
    settings = ["--set", "sampler.name=vllm", "--set", "sampler.vllm.servers=2", "--out", str(folder)]
    settings += [f"--set={change}" for change in args.set]
    started = time.perf_counter()
    with subprocess.Popen([*VERIGRAD, "run", "quickstart", *settings], cwd=ROOT, stdout=sys.stderr) as run:
        kill_a_server(run, folder, args.round)
    if run.returncode:
        sys.exit("The run failed.")

    finished = Run(folder)
    asked, answered = (
        Counter((row["round"], row["group"]) for row in finished.table(name).select(["round", "group"]).to_pylist())
        for name in ("tasks", "rollouts")
    )
    figures = {
        "seconds": round(time.perf_counter() - started),
        "groups_by_number_of_answers": Counter(answered[group] for group in asked | answered),
        "largest_logprob_gap": max(finished.table("metrics")["logprob_gap"].drop_null().to_pylist()),
        **{name: finished.summary[name]["accuracy"] for name in ("baseline", "final")},
        "gain_interval": finished.summary["gain"]["interval"],
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
