"""Sample on vLLM's servers, which are given the policy's weights first and checked against it after."""

import contextlib
import shutil
import socket
import tempfile
import uuid
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from verigrad.config.text_settings import TextSettings
from verigrad.model.build import load_dequantized
from verigrad.model.policy import Policy
from verigrad.model.sampling.interface import Limits, Request, StoppingCriteria
from verigrad.model.vllm.client import Server, as_body, as_completion
from verigrad.model.vllm.logprob_check import Group, refuse_disagreement, trainers_logprobs
from verigrad.model.vllm.own_server import own_processes
from verigrad.model.vllm.pool import Answer, Answers, Pool
from verigrad.model.vllm.weight_sync import Snapshots
from verigrad.types import Completion, Weights
from verigrad.util.hashing import digest
from verigrad.util.memory import TokenBudget

_PROBES_A_SERVER = 4
_PROBE_TOKENS = 16


class Pending(NamedTuple):
    requests: Sequence[Request]
    limits: Limits
    # The weights that it is sampled from, or None if the policy keeps them until it is collected.
    weights: Weights | None
    # A server's log-probabilities are those after truncation, so untruncated probes are compared in their place.
    probes: Sequence[Request]
    answers: Future[Answers]


class VllmSampler:
    """Samples on vLLM. Nothing is started until it is first asked. `work` is the folder for its servers' logs."""

    def __init__(self, policy: Policy, config: TextSettings, work: Path | None) -> None:
        self._policy, self._config, self._settings, self._work = policy, config, config.sampler.vllm, work
        # A resumed run knows its earlier adapters by this, and leaves those of other runs alone.
        self._owner = "verigrad-" + digest(socket.gethostname(), str(work.resolve() if work else uuid.uuid4()))
        tokens = config.training.micro_batch_tokens
        self._budget = TokenBudget(tokens, "training.micro_batch_tokens", can_retry=not policy.is_sharded)
        self._started = contextlib.ExitStack()
        weakref.finalize(self, self._started.close)

    def sample(self, requests: Sequence[Request], limits: Limits) -> list[list[Completion]]:
        return self.collect(self._submit(requests, limits, None)) if requests else []

    def begin(self, requests: Sequence[Request], limits: Limits) -> Pending:
        """Start sampling, and return at once. The policy may be trained before `collect`."""
        return self._submit(requests, limits, self._policy.weights())

    def collect(self, pending: Pending) -> list[list[Completion]]:
        policy, answers, brief = self._policy, pending.answers.result(), self._probe_limits(pending.limits)
        groups = self._groups(pending.requests, pending.limits, answers.to_requests)
        probed = [group for own in answers.to_probes for group in self._groups(pending.probes, brief, own)]
        with policy.using(pending.weights) if pending.weights else contextlib.nullcontext():
            refuse_disagreement(policy, probed or groups, self._settings.max_logprob_gap, self._budget)
            if not probed:
                return [group.completions for group in groups]
            sampled = [(group.request, each.ids) for group in groups for each in group.completions]
            logprobs = iter(trainers_logprobs(policy, sampled, self._budget))
        return [[replace(each, logprobs=next(logprobs)) for each in group.completions] for group in groups]

    def close(self) -> None:
        self._started.close()
        vars(self).pop("_engine", None)

    def _submit(self, requests: Sequence[Request], limits: Limits, weights: Weights | None) -> Pending:
        snapshots, pool = self._engine
        probes = []
        if limits.min_new_tokens or any(request.top_k or request.top_p < 1 for request in requests):
            probes = [replace(request, count=1, top_k=None, top_p=1.0) for request in requests[:_PROBES_A_SERVER]]
        ends = self._policy.end_token_ids
        bodies = [as_body(request, limits, ends) for request in requests]
        probing = [as_body(probe, self._probe_limits(limits), ends) for probe in probes]
        return Pending(requests, limits, weights, probes, pool.submit(snapshots.of(self._policy), bodies, probing))

    @staticmethod
    def _probe_limits(limits: Limits) -> Limits:
        return Limits(min(limits.max_new_tokens, _PROBE_TOKENS))

    def _groups(self, requests: Sequence[Request], limits: Limits, answers: Sequence[Answer]) -> list[Group]:
        ending = StoppingCriteria(self._policy, limits)
        return [
            Group(answer.url, request, [as_completion(choice, ending) for choice in answer.choices])
            for request, answer in zip(requests, answers, strict=True)
        ]

    @cached_property
    def _engine(self) -> tuple[Snapshots, Pool]:
        settings, model = self._settings, self._config.model
        scratch = Path(tempfile.mkdtemp(prefix="verigrad-"))
        self._started.callback(shutil.rmtree, scratch, ignore_errors=True)
        folder = Path(settings.folder).expanduser() if settings.folder else scratch
        snapshots = Snapshots(folder, settings.folder_on_server, self._owner)
        self._started.callback(snapshots.remove)
        if settings.urls:
            servers = [Server(url, settings.timeout) for url in settings.urls]
        else:
            base, dtype = model.name, str(self._policy.model.dtype).removeprefix("torch.")
            if model.quantization:
                # The very values that the trainer computes with, and not those that they were rounded from.
                for part in load_dequantized(base, None if Path(base).is_dir() else model.revision, dtype):
                    part.save_pretrained(scratch / "base")
                base = str(scratch / "base")
            logs = self._work or scratch
            logs.mkdir(parents=True, exist_ok=True)
            processes = own_processes(self._config, base, dtype, self._policy.model.device.type, logs)
            servers = [Server(process, settings.timeout) for process in processes]
        pool = Pool(servers, settings.retries, settings.concurrency)
        self._started.callback(pool.close, self._owner)
        return snapshots, pool
