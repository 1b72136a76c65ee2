"""Share requests among servers, in a thread of their own so that training can go on meanwhile."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Coroutine, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from verigrad.model.vllm.client import Choice, Server, Snapshot, UnavailableError
from verigrad.util.errors import RunError

logger = logging.getLogger(__name__)

_LONGEST_PAUSE = 30
_SECONDS_TO_UNLOAD = 5
_Bodies = Sequence[dict[str, Any]]


class Answer(NamedTuple):
    url: str
    choices: list[Choice]


class Answers(NamedTuple):
    to_requests: list[Answer]
    # A list for each server.
    to_probes: list[list[Answer]]


class Pool:
    def __init__(self, servers: Sequence[Server], retries: int, concurrency: int) -> None:
        self._servers, self._retries, self._concurrency = servers, retries, concurrency
        self._processes = [server.process for server in servers if server.process]
        self._down: set[Server] = set()
        # A server holds one version of the weights at a time.
        self._turn = asyncio.Lock()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def submit(self, snapshot: Snapshot, requests: _Bodies, probes: _Bodies) -> Future[Answers]:
        """Send each request to one server, and all of the probes to every server. Returns at once."""
        return asyncio.run_coroutine_threadsafe(self._answer(snapshot, requests, probes), self._loop)

    def close(self, owner: str) -> None:
        try:
            asyncio.run_coroutine_threadsafe(self._release(owner), self._loop).result()
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            children = [process.child for process in self._processes if process.child]
            for child in children:
                child.ask_to_stop()
            for child in children:
                child.stop()
        self._thread.join()
        self._loop.close()

    async def _answer(self, snapshot: Snapshot, requests: _Bodies, probes: _Bodies) -> Answers:
        """Send the requests until each has an answer. Each has one place in the result, so none is lost or doubled."""
        answers: dict[int, Answer] = {}
        probed: list[list[Answer]] = []
        failures: dict[Server, list[str]] = {server: [] for server in self._servers}

        async def work(server: Server, waiting: list[int], at_once: int) -> None:
            async def take_requests(model: str) -> None:
                while waiting:
                    number = waiting.pop()
                    answers[number] = Answer(server.url, await server.complete(model, requests[number]))

            try:
                model = await server.hold(snapshot)
                probed.append([Answer(server.url, await server.complete(model, probe)) for probe in probes])
                await _all_of(take_requests(model) for _ in range(at_once))
                self._down.discard(server)
            except UnavailableError as error:
                failures[server].append(str(error))
                if server not in self._down:
                    logger.warning("The vLLM server at %s failed: %s. Its share is sent again.", server.url, error)
                self._down.add(server)

        async with self._turn:
            while waiting := [number for number in reversed(range(len(requests))) if number not in answers]:
                tries = min(map(len, failures.values()))
                if tries > self._retries:
                    causes = "; ".join(f"{server.url}: {said[-1]}" for server, said in failures.items())
                    raise RunError(f"No vLLM server answered, in {tries} tries. {causes}. Finished rounds are kept.")
                await asyncio.sleep(min(2**tries, _LONGEST_PAUSE) if tries else 0)
                await self._start_if_none_runs()
                usable = [server for server, said in failures.items() if len(said) == tries]
                at_once = min(self._concurrency, -(-len(waiting) // max(1, len(set(usable) - self._down))))
                await _all_of(work(server, waiting, at_once) for server in usable)
        return Answers([answers[number] for number in range(len(requests))], probed)

    async def _start_if_none_runs(self) -> None:
        """Start the run's own servers if all are dead. A start takes minutes, so one that lives is enough."""
        if self._processes and not any(process.is_running for process in self._processes):
            logger.info("Starting vLLM, which takes a minute or two.")
            for server in self._servers:
                assert server.process
                server.process.start()
                if server.process.starts_alone:
                    await server.wait_until_up()
            await _all_of(server.wait_until_up() for server in self._servers)

    async def _release(self, owner: str) -> None:
        running = asyncio.all_tasks() - {asyncio.current_task()}
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SECONDS_TO_UNLOAD):
                await asyncio.gather(*(server.release(owner) for server in self._servers), return_exceptions=True)


async def _all_of(jobs: Iterable[Coroutine[Any, Any, None]]) -> None:
    """Run the jobs together. The first error ends the others, and is raised as itself."""
    try:
        async with asyncio.TaskGroup() as group:
            for job in jobs:
                group.create_task(job)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
