"""One vLLM server: give it weights, and ask it for completions."""

import asyncio
import hashlib
import os
import shutil
import uuid
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

import httpx
import torch
from pydantic import BaseModel, ValidationError

from verigrad.model.policy import Policy
from verigrad.model.sampler import Limits, Request, StoppingCriteria
from verigrad.model.vllm.own_server import ServerProcess
from verigrad.store.files import replacing_folder
from verigrad.types import Completion
from verigrad.util.errors import InputError, RunError
from verigrad.util.hashing import derive_seed

# The newest, and the one that a round sampled ahead may still need.
_KEPT = 2


class Snapshot(NamedTuple):
    # Never used twice, and nor is the path: a server would answer from what it cached for the earlier weights.
    name: str
    # How the names of this run's snapshots begin.
    owner: str
    path_on_server: str
    is_adapter: bool


class Snapshots:
    def __init__(self, folder: Path, folder_on_server: str | None, owner: str) -> None:
        self._folder, self._owner = folder, owner
        self._on_server = PurePosixPath(folder_on_server or folder.resolve())
        self._written: list[tuple[bytes, Snapshot]] = []
        self.remove()

    def of(self, policy: Policy) -> Snapshot:
        """Save the policy's weights if they have changed. They are known by their hash, so no change goes unnoticed."""
        content = _hash_weights(policy)
        if not self._written or self._written[-1][0] != content:
            name = f"{self._owner}-{uuid.uuid4().hex}"
            with replacing_folder(self._folder / name) as staged:
                policy.save(staged)
            snapshot = Snapshot(name, self._owner, str(self._on_server / name), policy.has_adapter)
            self._written.append((content, snapshot))
            if len(self._written) > _KEPT:
                shutil.rmtree(self._folder / self._written.pop(0)[1].name, ignore_errors=True)
        return self._written[-1][1]

    def remove(self) -> None:
        """Delete this run's snapshots, with those that a killed process of it left."""
        for path in self._folder.glob(f"{self._owner}-*"):
            shutil.rmtree(path, ignore_errors=True)


def _hash_weights(policy: Policy) -> bytes:
    total = hashlib.sha256()
    for parameter in policy.parameters.values():
        total.update(parameter.detach().cpu().contiguous().view(torch.uint8).numpy().data)
    return total.digest()


_Reply = TypeVar("_Reply", bound=BaseModel)
# A server takes no more. It runs on past the others, and `as_completion` cuts there.
_MOST_STOP_TEXTS = 4
# For a question that takes a server no work, so that one which hangs does not hold up every round.
_QUICK_SECONDS = 30.0


class UnavailableError(Exception):
    """A server gave no usable answer. Another server, or a later try, may do better."""


class _Logprobs(BaseModel):
    token_logprobs: list[float]


class Choice(BaseModel):
    index: int
    token_ids: list[int]
    logprobs: _Logprobs
    finish_reason: str


class _Choices(BaseModel):
    choices: list[Choice]


class _Model(BaseModel):
    id: str
    parent: str | None = None


class _Models(BaseModel):
    data: list[_Model]


class _Reset(BaseModel):
    success: bool


def key_from_environment() -> str:
    key = os.environ.get("VLLM_API_KEY", "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError("VLLM_API_KEY: holds a character that an HTTP header cannot.")
    return key


class Server:
    def __init__(self, place: str | ServerProcess, timeout: float) -> None:
        """`place` is a URL, or a process of the run's own."""
        self.url = place.url if isinstance(place, ServerProcess) else place
        self._timeout = timeout
        self.process = place if isinstance(place, ServerProcess) else None
        self._key = self.process.key if self.process else key_from_environment()
        # A connection kept from the last round may be closed just as it is used again.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._client = httpx.AsyncClient(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=None,
            limits=limits,
            transport=httpx.AsyncHTTPTransport(uds=str(self.process.socket), limits=limits) if self.process else None,
            trust_env=not self.process and urlsplit(self.url).hostname not in ("127.0.0.1", "localhost", "::1"),
        )

    async def wait_until_up(self) -> None:
        assert self.process
        deadline = asyncio.get_running_loop().time() + self._timeout
        while self.process.is_running:
            try:
                await self._models()
                return
            except UnavailableError:
                if asyncio.get_running_loop().time() > deadline:
                    raise RunError(f"vLLM did not start within sampler.vllm.timeout ({self._timeout:g} s).") from None
                await asyncio.sleep(0.5)
        raise RunError(f"vLLM did not start. {self.process.cause_of_failure()}")

    async def hold(self, snapshot: Snapshot) -> str:
        """Give the server these weights unless it has them, and return the name to sample under."""
        models = await self._models()
        if not snapshot.is_adapter:
            advice = "To reload all weights, a server needs VLLM_SERVER_DEV_MODE=1."
            reload = {"method": "reload_weights", "kwargs": {"weights_path": snapshot.path_on_server}}
            await self._send("/collective_rpc", reload, if_missing=advice)
            if not self._read(_Reset, await self._send("/reset_prefix_cache", {}, if_missing=advice)).success:
                raise UnavailableError("it is busy, so it kept what it had cached for earlier weights")
            return next(model.id for model in models if model.parent is None)
        if snapshot.name not in (model.id for model in models):
            await self._send(
                "/v1/load_lora_adapter",
                {"lora_name": snapshot.name, "lora_path": snapshot.path_on_server},
                if_missing="A server needs --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, and must be able to "
                "read sampler.vllm.folder.",
            )
        await self._unload(models, snapshot.owner, but=snapshot.name)
        return snapshot.name

    async def complete(self, model: str, request: dict[str, Any]) -> list[Choice]:
        choices = self._read(_Choices, await self._send("/v1/completions", {"model": model, **request})).choices
        is_whole = [choice.index for choice in sorted(choices, key=lambda each: each.index)] == [*range(request["n"])]
        # A server that is shutting down answers with what it has so far.
        if not is_whole or any(choice.finish_reason not in ("stop", "length") for choice in choices):
            raise UnavailableError("it broke off an answer")
        if any(not 0 < len(choice.token_ids) == len(choice.logprobs.token_logprobs) for choice in choices):
            raise UnavailableError("its tokens and log-probabilities do not match")
        return sorted(choices, key=lambda choice: choice.index)

    async def release(self, owner: str) -> None:
        try:
            if not self.process:
                await self._unload(await self._models(), owner)
        finally:
            await self._client.aclose()

    async def _unload(self, models: list[_Model], owner: str, but: str | None = None) -> None:
        for name in (model.id for model in models if model.id.startswith(f"{owner}-") and model.id != but):
            await self._send("/v1/unload_lora_adapter", {"lora_name": name})

    async def _models(self) -> list[_Model]:
        advice = "sampler.vllm.urls should name vLLM's servers."
        return self._read(_Models, await self._send("/v1/models", None, if_missing=advice)).data

    async def _send(self, path: str, body: dict[str, Any] | None, if_missing: str | None = None) -> httpx.Response:
        seconds = min(self._timeout, _QUICK_SECONDS) if body is None else self._timeout
        try:
            async with asyncio.timeout(seconds):
                response = await self._client.request("GET" if body is None else "POST", self.url + path, json=body)
        except TimeoutError:
            raise UnavailableError(f"it did not answer within {seconds:g} s") from None
        except httpx.HTTPError as error:
            raise UnavailableError(self._without_key(f"{type(error).__name__} {error}".strip())) from None
        if response.is_success:
            return response
        status, said = response.status_code, self._without_key(" ".join(response.text.split()))[:400]
        if status in (401, 403):
            raise InputError(f"{self.url}: {'refuses the key in' if self._key else 'needs a key in'} VLLM_API_KEY.")
        if status == 404 and if_missing:
            raise InputError(f"{self.url}{path}: {said} {if_missing}")
        if status in (400, 422):
            raise InputError(f"{self.url}{path}: refuses the request: {said}")
        raise UnavailableError(f"it answered {path} with status {status}: {said}")

    def _read(self, shape: type[_Reply], response: httpx.Response) -> _Reply:
        try:
            return shape.model_validate_json(response.content)
        except ValidationError:
            raise UnavailableError(f"its answer to {response.url.path} is not what vLLM gives") from None

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text


def as_body(request: Request, limits: Limits, end_tokens: frozenset[int]) -> dict[str, Any]:
    """A request for /v1/completions. Every setting is stated, so that none of a server's own defaults applies."""
    limits = limits.within(request.room)
    return {
        "prompt": request.prompt_ids,
        "n": request.count,
        # Sample i takes seed + i, so neighbouring seeds would repeat each other's samples.
        "seed": derive_seed(request.seed) >> 1,
        "temperature": request.temperature,
        "top_k": request.top_k or 0,
        "top_p": request.top_p,
        "min_p": 0,
        "repetition_penalty": 1,
        "presence_penalty": 0,
        "frequency_penalty": 0,
        "max_tokens": limits.max_new_tokens,
        "min_tokens": limits.min_new_tokens,
        "stop": limits.stop[:_MOST_STOP_TEXTS],
        "stop_token_ids": sorted(end_tokens),
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
        "logprobs": 0,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
    }


def as_completion(choice: Choice, ending: StoppingCriteria) -> Completion:
    ids, logprobs = [], [min(value, 0.0) for value in choice.logprobs.token_logprobs]
    for token in choice.token_ids:
        ids.append(token)
        if (reason := ending.reason(ids)) != "length":
            return Completion(ids, logprobs[: len(ids)], reason)
    return Completion(ids, logprobs, "length" if choice.finish_reason == "length" else "stop_text")
