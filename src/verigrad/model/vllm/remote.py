"""Sample on vLLM's servers, which are given the policy's weights first and checked against it after."""

import contextlib
import shutil
import socket
import tempfile
import uuid
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from verigrad.config.text_settings import TextSettings
from verigrad.model.budgets import BYTES_A_COPY, OPTIMIZER_COPIES, micro_batch_tokens
from verigrad.model.build import load_dequantized
from verigrad.model.chat_template import template_of
from verigrad.model.micro_batches import ask_for_logprobs
from verigrad.model.policy import Policy
from verigrad.model.sampler import Limits, Request, StoppingCriteria
from verigrad.model.vllm.adapter_probe import AdapterProbe, growing_adapters, random_adapter
from verigrad.model.vllm.client import Server, Snapshots, as_body, as_completion
from verigrad.model.vllm.gpu_memory import Demand, ModelSize
from verigrad.model.vllm.own_server import own_processes
from verigrad.model.vllm.pool import Answer, Answers, Hold, Pool
from verigrad.types import Completion, Exchange, Weights
from verigrad.util.errors import RunError
from verigrad.util.hashing import digest
from verigrad.util.memory import TokenBudget

_PROBES_A_SERVER = 4
_PROBE_TOKENS = 16
_ADAPTER_PROBE_PROMPT_TOKENS = 64
_ADAPTER_PROBE_ANSWERS = 8
# How much of what was sampled is compared with the trainer's log-probabilities.
_ANSWERS_A_SERVER = 8
_TOKENS_AN_ANSWER = 256


class _Group(NamedTuple):
    url: str
    request: Request
    completions: list[Completion]


class Pending(NamedTuple):
    requests: Sequence[Request]
    limits: Limits
    # The weights that it is sampled from, or None if the policy keeps them until it is collected.
    weights: Weights | None
    # A server's log-probabilities are those after truncation, so untruncated probes are compared in their place.
    probes: Sequence[Request]
    hold: Hold
    answers: Future[Answers]


class VllmSampler:
    """Samples on vLLM. Nothing is started until it is first asked. `work` is the folder for its servers' logs."""

    # A server decides for itself what it keeps.
    capacity = None

    def __init__(self, policy: Policy, config: TextSettings, work: Path | None) -> None:
        self._policy, self._config, self._settings, self._work = policy, config, config.sampler.vllm, work
        # A resumed run knows its earlier adapters by this, and leaves those of other runs alone.
        self._owner = "verigrad-" + digest(socket.gethostname(), str(work.resolve() if work else uuid.uuid4()))
        tokens = micro_batch_tokens(policy, config)
        self._budget = TokenBudget(tokens, "training.micro_batch_tokens", can_retry=not policy.is_sharded)
        self._engine: tuple[Snapshots, Pool] | None = None
        self._is_adapter_proven = False
        self._is_holding = False
        # The latest turn of the hold.
        self._turn: Pending | None = None
        self._started = contextlib.ExitStack()
        weakref.finalize(self, self._started.close)

    def sample(self, requests: Sequence[Request], limits: Limits) -> list[list[Completion]]:
        if not requests:
            return []
        if not self._is_holding:
            return self.collect(self._submit(requests, limits))
        groups = {number: request.group for number, request in enumerate(requests) if request.group is not None}
        self._turn = self._submit(requests, limits, self._turn.hold if self._turn else None, groups)
        return self.collect(self._turn)

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        if self._is_holding:
            yield
            return
        self._is_holding = True
        try:
            yield
            # A server that was restarted between turns has no adapter and says so, but has whole weights of its own.
            if self._turn and self._settings.urls and not self._policy.has_adapter:
                self._check_again(self._turn)
        finally:
            self._is_holding, self._turn = False, None

    def forget(self, texts: Iterable[Sequence[int]]) -> None:
        """A server gives up what it has not used for longest."""

    def begin(self, requests: Sequence[Request], limits: Limits) -> Pending:
        """Start sampling, and return at once. The policy may be trained before `collect`."""
        return self._submit(requests, limits)._replace(weights=self._policy.weights())

    def collect(self, pending: Pending) -> list[list[Completion]]:
        policy, answers, brief = self._policy, pending.answers.result(), self._probe_limits(pending.limits)
        groups = self._groups(pending.requests, pending.limits, answers.to_requests)
        probed = [group for own in answers.to_probes for group in self._groups(pending.probes, brief, own)]
        with policy.using(pending.weights) if pending.weights else contextlib.nullcontext():
            unchecked = [
                each for each in (probed if pending.probes else groups) if each.url not in pending.hold.checked
            ]
            self._refuse_disagreement(unchecked)
            pending.hold.checked.update(group.url for group in unchecked)
            if not pending.probes:
                return [group.completions for group in groups]
            sampled = [(group.request, each.ids) for group in groups for each in group.completions]
            logprobs = iter(self._trainers_logprobs(sampled))
        return [[replace(each, logprobs=next(logprobs)) for each in group.completions] for group in groups]

    def close(self) -> None:
        self._started.close()
        self._engine = None

    def _submit(
        self,
        requests: Sequence[Request],
        limits: Limits,
        hold: Hold | None = None,
        groups: Mapping[int, int] | None = None,
    ) -> Pending:
        self._engine = self._engine or self._open(max(len(request.prompt_ids) for request in requests))
        snapshots, pool = self._engine
        if self._policy.has_adapter and not self._is_adapter_proven:
            self._prove_adapter(snapshots, pool, requests[0].prompt_ids[:_ADAPTER_PROBE_PROMPT_TOKENS])
            self._is_adapter_proven = True
        probes = []
        if limits.min_new_tokens or any(request.top_k or request.top_p < 1 for request in requests):
            probes = list(map(_as_probe, requests[:_PROBES_A_SERVER]))
        ends = self._policy.end_token_ids
        # A server would end an answer at a stop text inside a thought. `as_completion` cuts it at the right one.
        on_server = replace(limits, stop=()) if template_of(self._policy.tokenizer).marks else limits
        bodies = [as_body(request, on_server, ends) for request in requests]
        probing = [as_body(probe, self._probe_limits(limits), ends) for probe in probes]
        hold = hold or Hold(snapshots.of(self._policy))
        return Pending(requests, limits, None, probes, hold, pool.submit(hold, bodies, probing, groups))

    def _check_again(self, turn: Pending) -> None:
        """Raise unless every server still has the hold's weights."""
        assert self._engine
        _, pool = self._engine
        probe, brief = _as_probe(turn.requests[0]), self._probe_limits(turn.limits)
        body = as_body(probe, brief, self._policy.end_token_ids)
        turn.hold.checked.clear()
        answers = list(chain(*pool.submit(turn.hold, [body], [body]).result().to_probes))
        self._refuse_disagreement(self._groups([probe] * len(answers), brief, answers))

    def _prove_adapter(self, snapshots: Snapshots, pool: Pool, prompt: tuple[int, ...]) -> None:
        """Raise unless a large adapter changes each server's log-probabilities as it changes the trainer's."""
        policy, request, limits = self._policy, Request(prompt, _ADAPTER_PROBE_ANSWERS, 0, 1.0), Limits(_PROBE_TOKENS)
        body, without = as_body(request, limits, policy.end_token_ids), random_adapter(policy, 0)

        def logprobs_under(weights: Weights, group: _Group) -> list[float]:
            with policy.using(weights):
                return list(chain(*self._trainers_logprobs([(request, each.ids) for each in group.completions])))

        probes: list[AdapterProbe] = []
        for adapter in growing_adapters(policy):
            with policy.using(adapter):
                snapshot = snapshots.of(policy)
            answers = list(chain(*pool.submit(Hold(snapshot), [body], [body]).result().to_probes))
            probes = []
            for group in self._groups([request] * len(answers), limits, answers):
                served = [value for each in group.completions for value in each.logprobs]
                probes.append(
                    AdapterProbe(group.url, served, logprobs_under(adapter, group), logprobs_under(without, group))
                )
            if all(probe.is_clear for probe in probes):
                break
        for probe in probes:
            probe.refuse_if_wrong(self._settings.max_logprob_gap)

    @staticmethod
    def _probe_limits(limits: Limits) -> Limits:
        return Limits(min(limits.max_new_tokens, _PROBE_TOKENS))

    def _groups(self, requests: Sequence[Request], limits: Limits, answers: Sequence[Answer]) -> list[_Group]:
        def ending(request: Request) -> StoppingCriteria:
            return StoppingCriteria(self._policy, limits.within(request.room), request.latest_ids)

        return [
            _Group(answer.url, request, [as_completion(choice, ending(request)) for choice in answer.choices])
            for request, answer in zip(requests, answers, strict=True)
        ]

    def _refuse_disagreement(self, groups: Sequence[_Group]) -> None:
        """Raise if a few answers of any server differ too much from the trainer's, in the mean a token."""
        limit = self._settings.max_logprob_gap
        by_server: dict[str, list[_Group]] = defaultdict(list)
        for group in groups:
            by_server[group.url].append(group)
        for url, served in by_server.items():
            # Greedy answers say nothing of how a server applies the temperature.
            chosen = sorted(served, key=lambda group: group.request.temperature == 0)[:_ANSWERS_A_SERVER]
            asked = [(group.request, group.completions[0].ids[:_TOKENS_AN_ANSWER]) for group in chosen]
            gap = fmean(
                abs(own - theirs)
                for group, logprobs in zip(chosen, self._trainers_logprobs(asked), strict=True)
                for own, theirs in zip(logprobs, group.completions[0].logprobs, strict=False)
            )
            if not gap <= limit:
                raise RunError(
                    f"{url} samples from another policy than the one being trained: their log-probabilities differ by "
                    f"{gap:.2g} a token, and sampler.vllm.max_logprob_gap is {limit:g}. A server must serve model.name "
                    "at the same revision and precision, with --logprobs-mode processed_logprobs and "
                    "--generation-config vllm."
                )

    def _trainers_logprobs(self, answers: Sequence[tuple[Request, Sequence[int]]]) -> list[list[float]]:
        """The trainer's log-probabilities of the answers, each at its own request's temperature."""
        by_temperature: dict[float, list[int]] = defaultdict(list)
        for number, (request, _) in enumerate(answers):
            by_temperature[request.temperature or 1.0].append(number)
        found: dict[int, list[float]] = {}
        for temperature, numbers in by_temperature.items():
            rows = [Exchange(answers[number][0].prompt_ids, answers[number][1]) for number in numbers]
            found.update(zip(numbers, ask_for_logprobs(self._policy, rows, temperature, self._budget), strict=True))
        return [found[number] for number in range(len(answers))]

    def _open(self, longest_prompt: int) -> tuple[Snapshots, Pool]:
        settings, model = self._settings, self._config.model
        scratch = Path(tempfile.mkdtemp(prefix="verigrad-"))
        self._started.callback(shutil.rmtree, scratch, ignore_errors=True)
        folder = Path(settings.folder).expanduser() if settings.folder else scratch
        snapshots = Snapshots(folder, settings.folder_on_server, self._owner)
        self._started.callback(snapshots.remove)
        if settings.urls:
            servers = [Server(url, settings.timeout) for url in settings.urls]
        else:
            base, dtype = model.name, str(self._policy.dtype).removeprefix("torch.")
            if model.quantization:
                # The very values that the trainer computes with, and not those that they were rounded from.
                for part in load_dequantized(base, None if Path(base).is_dir() else model.revision, dtype):
                    part.save_pretrained(scratch / "base")
                base = str(scratch / "base")
            logs = self._work or scratch
            logs.mkdir(parents=True, exist_ok=True)
            demand = self._demand(dtype, longest_prompt)
            processes = own_processes(self._config, base, dtype, self._policy.model.device.type, logs, demand)
            servers = [Server(process, settings.timeout) for process in processes]
        pool = Pool(servers, settings.retries, settings.concurrency)
        self._started.callback(pool.close, self._owner)
        return snapshots, pool

    def _demand(self, dtype: str, longest_prompt: int) -> Demand:
        trained = sum(parameter.numel() for parameter in self._policy.parameters.values())
        growth = trained * OPTIMIZER_COPIES * BYTES_A_COPY
        return Demand(ModelSize.of(self._policy.model.config, dtype), longest_prompt, growth)


def _as_probe(request: Request) -> Request:
    return replace(request, count=1, top_k=None, top_p=1.0)
