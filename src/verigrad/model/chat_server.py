"""Ask an OpenAI-compatible server for greedy replies to chat messages."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import httpx
from pydantic import BaseModel, Field, ValidationError

from verigrad.types import Message
from verigrad.util.errors import InputError, RunError
from verigrad.util.redaction import redact, remember
from verigrad.util.terminal import say_if_quiet
from verigrad.util.urls import server_root

# Not OPENAI_API_KEY, which would then be sent to whatever server is named.
KEY_VARIABLE = "VERIGRAD_API_KEY"
# In seconds, before each further try at a request.
PAUSES = (1.0, 4.0, 15.0)
_TIMEOUT = httpx.Timeout(600.0, connect=10.0)
_MAY_PASS = (408, 429)

_Body = TypeVar("_Body", bound=BaseModel)


class _Model(BaseModel):
    id: str


class _Models(BaseModel):
    data: list[_Model]


class _Message(BaseModel):
    content: str | None = None
    # llama.cpp's name for thoughts, and vLLM's and Ollama's.
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None


class _Usage(BaseModel):
    prompt_tokens: int | None = None


class _Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None


class Reply(NamedTuple):
    content: str
    # Those that the server took out of the content.
    thoughts: str
    is_cut_off: bool
    prompt_tokens: int | None


class ChatServer:
    def __init__(self, url: str) -> None:
        try:
            self.url = f"{server_root(url, KEY_VARIABLE)}/v1"
        except ValueError as error:
            raise InputError(f"--url: {error}.") from None
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"{KEY_VARIABLE}: holds a character that an HTTP header cannot.")
        if key:
            remember(key)
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=_TIMEOUT,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=httpx.URL(self.url).host not in ("127.0.0.1", "localhost", "::1"),
        )
        self._has_answered = False
        self._given_up = threading.Event()

    def choose_model(self, name: str | None) -> str:
        """The name that was given, or else that of the server's only model."""
        if name:
            return name
        names = [model.id for model in self._request("models", _Models).data]
        if len(names) != 1:
            listed = f"It has: {', '.join(names[:20])}." if names else "It lists none."
            raise InputError(f"--model: say which model of {self.url} to ask. {listed}")
        return names[0]

    def replies(self, model: str, chats: Sequence[Sequence[Message]], max_tokens: int, concurrency: int) -> list[Reply]:
        """A reply to every chat, or else an error: a score without some tasks would be another score."""

        def reply_to(messages: Sequence[Message]) -> Reply:
            body = {"model": model, "messages": messages, "temperature": 0, "max_tokens": max_tokens}
            completion = self._request("chat/completions", _Completion, body)
            message, reason = completion.choices[0].message, completion.choices[0].finish_reason
            if reason not in (None, "stop", "length"):
                raise RunError(f"{self.url}: ended a reply with '{reason}', so it cannot be judged. Nothing is scored.")
            thoughts = message.reasoning_content or message.reasoning or ""
            prompt_tokens = completion.usage.prompt_tokens if completion.usage else None
            return Reply(message.content or "", thoughts, reason == "length", prompt_tokens)

        # The first goes alone, so that a wrong name or key is sent only once.
        replies = [reply_to(chats[0])]
        pool = ThreadPoolExecutor(concurrency)
        try:
            for reply in pool.map(reply_to, chats[1:]):
                replies.append(reply)
                say_if_quiet("%d of %d tasks are answered.", len(replies), len(chats))
        except BaseException:
            self._given_up.set()
            raise
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return replies

    def _request(self, route: str, form: type[_Body], body: Any = None) -> _Body:
        url, pauses = f"{self.url}/{route}", list(PAUSES)
        while True:
            try:
                response = self._client.request("POST" if body else "GET", url, json=body)
            except httpx.RequestError as error:
                cause = str(error) or type(error).__name__
                if not self._has_answered and isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
                    raise InputError(f"--url: no server answers at {self.url} ({cause}).") from error
            else:
                self._has_answered = True
                if not (response.is_server_error or response.status_code in _MAY_PASS):
                    return _read(url, response, form)
                cause = _said_in(response)
            if not pauses or self._given_up.wait(pauses.pop(0)):
                raise RunError(f"{url}: failed {len(PAUSES) + 1} times on one request, so nothing is scored: {cause}")

    def close(self) -> None:
        self._client.close()


def _read(url: str, response: httpx.Response, form: type[_Body]) -> _Body:
    if response.status_code in (401, 403):
        raise InputError(f"{url}: wants a key that it accepts in the variable {KEY_VARIABLE}: {_said_in(response)}")
    if not response.is_success:
        raise InputError(f"{url}: refuses the request: {_said_in(response)}")
    try:
        return form.model_validate_json(response.content)
    except ValidationError:
        raise InputError(f"{url}: does not answer as OpenAI's interface does: {_said_in(response)}") from None


def _said_in(response: httpx.Response) -> str:
    # Redacted first, since a key that was cut in two would not be found.
    return f"HTTP {response.status_code} {' '.join(redact(response.text).split())[:300]}".strip()
