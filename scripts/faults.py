"""Break real runs in five ways, and check that each ends with the bytes of an unbroken one. Linux only.

It works in a temporary workspace with its own Prefect database, on a short form of the quick start.
"""

import argparse
import os
import random
import resource
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from verigrad.store.run_folder import RunFolder
from verigrad.util.telemetry import turn_off_telemetry

SHORT = (
    "rounds=4 training.prompts_per_round=4 training.minibatches=2 tasks.levels=1 prompt.examples=1 ema.enabled=true "
    "algorithm.group_size=8 algorithm.beta=0.01 evaluation.size=4 evaluation.validation_size=4 evaluation.every=2"
).split()
# What differs between any two runs: clock readings, and working state.
_NOT_COMPARED = (".work", "timings", "report.html")


def expect(holds: object, fault: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {fault}")


def files_of(folder: RunFolder) -> dict[Path, bytes]:
    paths = (path.relative_to(folder.path) for path in folder.path.rglob("*") if path.is_file())
    return {path: (folder.path / path).read_bytes() for path in paths if path.parts[0] not in _NOT_COMPARED}


class Trial:
    """One run folder, and the command that fills it."""

    def __init__(self, workspace: Path, name: str, overrides: list[str], *, prefect: bool) -> None:
        self.workspace, self.folder = workspace, RunFolder(workspace / "data" / "runs" / name)
        self.command = [sys.executable, "-m", "verigrad", "run", "quickstart", "--out", str(self.folder.path)]
        self.command += [f"--set={override}" for override in overrides] + ([] if prefect else ["--no-prefect"])
        self.environment = dict(os.environ)

    @contextmanager
    def running(self) -> Iterator[subprocess.Popen[str]]:
        """Kills whatever is left of the run on leaving."""
        with subprocess.Popen(
            self.command,
            cwd=self.workspace,
            env=self.environment,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as process:
            try:
                yield process
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    def run(self) -> tuple[int, str]:
        with self.running() as process:
            return ending_of(process)

    def finish(self, expected: dict[Path, bytes]) -> str:
        """Run the same command again, and give what it said."""
        finished = range(1, self.folder.finished_rounds() + 1)
        before = [self.folder.round_table("rollouts", number).stat().st_mtime_ns for number in finished]
        status, said = self.run()
        expect(status == 0, f"the same command did not resume:\n{said}")
        after = [self.folder.round_table("rollouts", number).stat().st_mtime_ns for number in finished]
        expect(before == after, "a finished round was sampled again")
        self.compare(expected, said)
        return said

    def compare(self, expected: dict[Path, bytes], said: str) -> None:
        found = files_of(self.folder)
        different = sorted(str(path) for path in found | expected if found.get(path) != expected.get(path))
        expect(not different, f"{self.folder.path.name} differs from the unbroken run in {different}")
        expect(self.folder.report.exists() and "Recorded in DVC." in said, f"the run was not recorded:\n{said}")


def ending_of(process: subprocess.Popen[str]) -> tuple[int, str]:
    said = process.stderr.read() if process.stderr else ""
    expect("Traceback" not in said, f"a traceback was shown:\n{said}")
    return process.wait(), said


def read_until(process: subprocess.Popen[str], words: str) -> str:
    line = next((line for line in process.stderr or () if words in line), "")
    expect(line, f"the run ended without saying '{words}'")
    return line.strip()


def wait_until(condition: Callable[[], object], process: subprocess.Popen[str] | subprocess.Popen[bytes]) -> None:
    while not condition():
        expect(process.poll() is None, f"{process.args!r} ended early")
        time.sleep(0.01)


class Faults:
    def __init__(self, workspace: Path, overrides: list[str]) -> None:
        self._workspace, self._overrides = workspace, overrides
        unbroken = self._trial("unbroken", prefect=False)
        with unbroken.running() as process:
            wait_until(unbroken.folder.config.exists, process)
            started = time.monotonic()
            status, said = ending_of(process)
        expect(status == 0, f"the unbroken run failed:\n{said}")
        self._seconds, self._expected = time.monotonic() - started, files_of(unbroken.folder)
        self._checkpoint_bytes = max(unbroken.folder.checkpoints.iterdir()).stat().st_size
        weights = {self._expected[Path(name, "adapter_model.safetensors")] for name in ("adapter", "ema")}
        expect(len(weights) == 2, "the unbroken run made no update, so any resume would match it")
        print(f"unbroken: {len(self._expected)} files, {self._seconds:.0f} s from the first to the exit")

    def _trial(self, name: str, *, prefect: bool) -> Trial:
        return Trial(self._workspace, name, self._overrides, prefect=prefect)

    def kill(self, number: int, rng: random.Random) -> None:
        """At any time after the first file is written. Every other run goes through Prefect."""
        trial = self._trial(f"kill-{number}", prefect=number % 2 == 0)
        while True:
            with trial.running() as process:
                wait_until(trial.folder.config.exists, process)
                time.sleep(delay := rng.uniform(0, self._seconds))
            if process.returncode == -signal.SIGKILL:
                break
            expect(process.returncode == 0, "the run failed before it was killed")
            shutil.rmtree(trial.folder.path)
        left = f"{trial.folder.finished_rounds()} rounds and {len(files_of(trial.folder))} files"
        trial.finish(self._expected)
        print(f"kill {number}: after {delay:.1f} s, with {left} stored. Identical.")

    def server(self) -> None:
        trial = self._trial("server", prefect=True)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        api = trial.environment["PREFECT_API_URL"] = f"http://127.0.0.1:{port}/api"
        with prefect_server(self._workspace, port) as first, trial.running() as process:
            read_until(process, "Round 1/")
            first.kill()
            warning = read_until(process, "Prefect server")
            with prefect_server(self._workspace, port):
                status, said = ending_of(process)
                newest = {"sort": "START_TIME_DESC", "limit": 1}
                (flow_run,) = httpx.post(f"{api}/flow_runs/filter", json=newest, trust_env=False).json()
        expect((status, flow_run["state_type"]) == (0, "COMPLETED"), f"the run did not outlive its server:\n{said}")
        trial.compare(self._expected, said)
        print(f"server: {warning} Identical.")

    def disk(self) -> None:
        """First every write fails, and then only a checkpoint's."""
        trial = self._trial("disk", prefect=False)
        for limit, place in [(0, ""), (self._checkpoint_bytes // 2, "checkpoints")]:
            with trial.running() as process:
                read_until(process, "Round ")
                resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (limit, limit))
                status, said = ending_of(process)
            error = said.strip().rpartition("\n")[2]
            expect(status == 1 and place in error and "cannot be written: File too large" in error, said)
            print(f"disk, files of at most {limit} bytes: {error}")
        trial.finish(self._expected)
        print("disk: Identical.")

    def checkpoint(self) -> None:
        trial = self._trial("checkpoint", prefect=False)
        with trial.running() as process:
            read_until(process, "Round 2/")
        newest = max(trial.folder.checkpoints.glob("0*"))
        os.truncate(newest, newest.stat().st_size // 2)
        warnings = [line for line in trial.finish(self._expected).splitlines() if f"{newest.name}: " in line]
        expect(warnings and "damaged" in warnings[0], "the damaged checkpoint was not named")
        print(f"checkpoint: {warnings[0]} Identical.")

    def second(self) -> None:
        trial = self._trial("second", prefect=True)
        with trial.running() as process:
            read_until(process, "Round 1/")
            process.send_signal(signal.SIGSTOP)
            status, refusal = trial.run()
            process.send_signal(signal.SIGCONT)
            expect(status == 2 and "another run is using this folder" in refusal, refusal)
            trial.compare(self._expected, ending_of(process)[1])
        print(f"second: {refusal.strip()} The first is identical.")


@contextmanager
def prefect_server(workspace: Path, port: int) -> Iterator[subprocess.Popen[bytes]]:
    def answers() -> bool:
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/api/health", trust_env=False).is_success
        time.sleep(0.5)
        return False

    command = [sys.executable, "-m", "prefect", "server", "start", "--host=127.0.0.1", f"--port={port}", "--no-ui"]
    with subprocess.Popen(command, cwd=workspace, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(answers, process)
            yield process
        finally:
            process.kill()


def main() -> None:
    others = ["server", "disk", "checkpoint", "second"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--faults", nargs="*", choices=others, default=others, help="besides the kills")
    parser.add_argument("--seed", type=int, default=0, help="of the moments to kill at")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    turn_off_telemetry()
    with tempfile.TemporaryDirectory() as temporary:
        os.environ.pop("PREFECT_API_URL", None)
        os.environ["PREFECT_HOME"] = str(Path(temporary, "prefect"))
        workspace = Path(temporary, "workspace")
        subprocess.run([sys.executable, "-m", "verigrad", "init", workspace], check=True, capture_output=True)
        faults, rng = Faults(workspace, SHORT + args.set), random.Random(args.seed)
        for name in args.faults:
            getattr(faults, name)()
        for number in range(1, args.kills + 1):
            faults.kill(number, rng)
    print(f"All {args.kills} kills and {len(args.faults)} other faults ended identical to the unbroken run.")


if __name__ == "__main__":
    main()
