"""Share requests among servers, in a thread of their own so that training can go on meanwhile."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Coroutine, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from verigrad.model.placement import Placement
from verigrad.model.vllm.client import Choice, Server, Snapshot, UnavailableError
from verigrad.util.errors import RunError
from verigrad.util.terminal import say_if_quiet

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


@dataclass
class Hold:
    """What the servers have of one version of the weights. A call outside a sampler's hold has one to itself."""

    snapshot: Snapshot
    # The servers that have been given the weights, and the name to sample under on each.
    models: dict[Server, str] = field(default_factory=dict)
    # The URLs of those whose answers have since agreed with the trainer.
    checked: set[str] = field(default_factory=set)
    # Why each server that is out has failed.
    lost: dict[Server, str] = field(default_factory=dict)
    placement: Placement[Server] = field(default_factory=Placement)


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

    def submit(
        self, hold: Hold, requests: _Bodies, probes: _Bodies, groups: Mapping[int, int] | None = None
    ) -> Future[Answers]:
        """Send each request to one server, and all of the probes to every server that is not checked. Returns at once.

        `groups` has the group of each request, by its number, that should go where its group has gone before.
        """
        return asyncio.run_coroutine_threadsafe(self._answer(hold, requests, probes, groups or {}), self._loop)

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

    async def _answer(self, hold: Hold, requests: _Bodies, probes: _Bodies, groups: Mapping[int, int]) -> Answers:
        """Send the requests until each has an answer. Each has one place in the result, so none is lost or doubled."""
        answers: dict[int, Answer] = {}
        probed: list[list[Answer]] = []
        # One that was lost in an earlier turn is asked only when the others fail, since it may hang each time.
        failures = {server: [hold.lost[server]] if server in hold.lost else [] for server in self._servers}

        async def work(server: Server, own: list[int], shared: list[int], share: int) -> None:
            async def take_requests(model: str) -> None:
                while own or shared:
                    number = (own or shared).pop()
                    answers[number] = Answer(server.url, await server.complete(model, requests[number]))
                    say_if_quiet("Sampling: %d of %d groups.", len(answers), len(requests))

            try:
                if server not in hold.models:
                    hold.checked.discard(server.url)
                    hold.models[server] = await server.hold(hold.snapshot)
                model = hold.models[server]
                if server.url not in hold.checked:
                    probed.append([Answer(server.url, await server.complete(model, probe)) for probe in probes])
                await _all_of(take_requests(model) for _ in range(min(self._concurrency, len(own) + share)))
                self._down.discard(server)
                hold.lost.pop(server, None)
            except UnavailableError as error:
                failures[server].append(str(error))
                if server not in self._down:
                    logger.warning("The vLLM server at %s failed: %s. Its share is sent again.", server.url, error)
                self._down.add(server)
                hold.lost[server] = str(error)
                hold.models.pop(server, None)

        async with self._turn:
            while waiting := [number for number in reversed(range(len(requests))) if number not in answers]:
                tries = min(map(len, failures.values()))
                if tries > self._retries:
                    causes = "; ".join(f"{server.url}: {said[-1]}" for server, said in failures.items())
                    raise RunError(f"No vLLM server answered, in {tries} tries. {causes}. Finished rounds are kept.")
                await asyncio.sleep(min(2**tries, _LONGEST_PAUSE) if tries else 0)
                await self._start_if_none_runs(hold)
                usable = [server for server, said in failures.items() if len(said) == tries]
                up = [server for server in usable if server not in self._down]
                grouped = [number for number in waiting if number in groups]
                sizes = [requests[number]["n"] for number in grouped]
                places = hold.placement.place([groups[number] for number in grouped], sizes, up or usable)
                own: dict[Server, list[int]] = {server: [] for server in usable}
                for number, server in zip(grouped, places, strict=True):
                    own[server].append(number)
                shared = [number for number in waiting if number not in groups]
                share = -(-len(shared) // max(1, len(up)))
                await _all_of(work(server, own[server], shared, share) for server in usable)
        return Answers([answers[number] for number in range(len(requests))], probed)

    async def _start_if_none_runs(self, hold: Hold) -> None:
        """Start the run's own servers if all are dead. A start takes minutes, so one that lives is enough."""
        if self._processes and not any(process.is_running for process in self._processes):
            hold.models.clear()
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
