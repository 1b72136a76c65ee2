"""The time and memory that a command takes to read or refuse each file of a folder, under a cap on its memory.

Prints a line a file. The cap is on the process's data, and needs Linux.
"""

import argparse
import json
import os
import resource
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from measuring import VERIGRAD


def cost(command: Sequence[str], cap_mb: int, cpu_seconds: int) -> dict[str, Any]:
    def cap() -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (cap_mb << 20, cap_mb << 20))
        resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds, cpu_seconds))

    with tempfile.TemporaryFile("w+") as messages:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=messages, preexec_fn=cap)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        messages.seek(0)
        return {
            "status": os.waitstatus_to_exitcode(status),
            "seconds": round(seconds, 1),
            "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
            "peak_rss_mb": usage.ru_maxrss >> 10,
            "message": messages.read().strip().rpartition("\n")[2][:200],
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cap-mb", type=int, default=2048)
    parser.add_argument("--cpu-seconds", type=int, default=60, help="stop a command after this many")
    parser.add_argument(
        "--command", default="tasks {} --count=1", help="verigrad's arguments, with {} for the file (%(default)s)"
    )
    args = parser.parse_args()
    for path in sorted(args.folder.iterdir()):
        command = [*VERIGRAD, *(word.replace("{}", str(path)) for word in args.command.split())]
        print(json.dumps({"file": path.name, **cost(command, args.cap_mb, args.cpu_seconds)}), flush=True)


if __name__ == "__main__":
    main()
