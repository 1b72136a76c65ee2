"""Time how long 64 answers take to score with a judge that needs 0.5 s for each, and with verifiers that are cheap.

python benchmarks/slow_judge.py [CONCURRENCY]
"""

import contextlib
import json
import statistics
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from verigrad.envs.rewards.judge import Judge, sample_of
from verigrad.envs.sources.mix import task_source
from verigrad.problems.verifiers.verdict import Answer
from verigrad.text.settings import TextPipeline

ANSWERS, SECONDS, REPEATS = 64, 0.5, 3
FUNCTIONS = f"""
import asyncio, time
import httpx

CLIENT, ASYNC_CLIENT = httpx.Client(trust_env=False), httpx.AsyncClient(trust_env=False)

def sleeps(completion, answer):
    time.sleep({SECONDS})
    return float(completion == answer)

async def sleeps_async(completion, answer):
    await asyncio.sleep({SECONDS})
    return float(completion == answer)

def asks(completion, answer, url):
    return CLIENT.post(url, json=[completion, answer]).json()

async def asks_async(completion, answer, url):
    return (await ASYNC_CLIENT.post(url, json=[completion, answer])).json()

async def trl_gathers(completions, answer, url, **kwargs):
    return await asyncio.gather(*(asks_async(*pair, url) for pair in zip(completions, answer)))

def trl_loops(completions, answer, url, **kwargs):
    return [asks(*pair, url) for pair in zip(completions, answer)]

def cheap(completion, answer):
    return float(completion == answer)
"""


class SlowJudge(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        completion, answer = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        time.sleep(SECONDS)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(float(completion == answer)).encode())

    def log_message(self, *_: object) -> None:
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256


def measure(verifier: object, reward: dict[str, object]) -> dict[str, float]:
    """Seconds to make the judge, which tries a function on references, and the median for each shape of a draw."""
    settings = {"model": {"name": "none"}, "tasks": {"sources": "rows.jsonl"}}
    config = TextPipeline.model_validate(settings | {"reward": {"verifiers": [verifier], **reward}})
    tasks = sample_of(task_source(config), "rows.jsonl", ANSWERS)
    started = time.perf_counter()
    judge = Judge.of(config)
    figures = {"start": time.perf_counter() - started}
    for count in (4, ANSWERS):
        size = ANSWERS // count
        groups = [(task, [Answer(str(int(task["answer"]) + n)) for n in range(size)]) for task in tasks[:count]]
        seconds = []
        for _ in range(REPEATS):
            started = time.perf_counter()
            verdicts = judge.many(groups)
            seconds.append(time.perf_counter() - started)
            assert [[each.correct for each in group] for group in verdicts] == [[True] + [False] * (size - 1)] * count
        figures[f"{count} groups of {size}"] = statistics.median(seconds)
    return {name: round(value, 3) for name, value in figures.items()}


def main() -> None:
    reward: dict[str, object] = {"concurrency": int(sys.argv[1])} if sys.argv[1:] else {}
    with Server(("127.0.0.1", 0), SlowJudge) as server, tempfile.TemporaryDirectory() as root, contextlib.chdir(root):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        Path("r.py").write_text(FUNCTIONS)
        rows = ({"question": f"What is {n} plus 6?", "answer": str(n + 6)} for n in range(200))
        Path("rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        url = {"url": f"http://127.0.0.1:{server.server_port}"}
        for name in ("sleeps", "sleeps_async", "asks", "asks_async", "trl_gathers", "trl_loops", "cheap"):
            verifier = {"name": f"r.py:{name}", "options": url if name.startswith(("asks", "trl")) else {}}
            print(json.dumps({"verifier": name, **measure(verifier, reward)}), flush=True)
        for name in ("exact", "math"):
            print(json.dumps({"verifier": name, **measure(name, reward)}), flush=True)
        server.shutdown()


if __name__ == "__main__":
    main()
