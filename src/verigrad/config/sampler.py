"""The section that says how answers are sampled, and by what."""

from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, field_serializer, model_validator

from verigrad.config.values import Count, CountOrZero, Integer, Listed, Number, Positive, Section, Text
from verigrad.util.redaction import REDACTED, hide


def _server_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("expected a URL such as http://127.0.0.1:8000")
    if parts.username or parts.password or parts.query or parts.fragment:
        raise ValueError("a URL is stored with the run, so it may hold no key. Put that in VLLM_API_KEY")
    return url.rstrip("/").removesuffix("/v1")


def _as_word(value: object) -> object:
    return str(value) if isinstance(value, int | float) and not isinstance(value, bool) else value


class Vllm(Section):
    """Where the servers are, which is no part of what a run is: it may change before a resume."""

    urls: Annotated[list[Annotated[Text, AfterValidator(_server_url)]], *Listed] = []
    folder: Text | None = None
    folder_on_server: Text | None = None
    servers: Annotated[Integer, Field(ge=1, le=64)] = 1
    gpus: Annotated[list[CountOrZero], *Listed] = []
    gpu_memory: Annotated[Number, Field(gt=0, le=1)] = 0.3
    command: Text | None = None
    arguments: list[Annotated[Text, BeforeValidator(_as_word)]] = []
    timeout: Positive = 1800.0
    retries: Annotated[Integer, Field(ge=0, le=100)] = 3
    concurrency: Annotated[Integer, Field(ge=1, le=4096)] = 64
    max_logprob_gap: Positive = 0.1

    @field_serializer("arguments", when_used="json")
    def _without_keys(self, arguments: list[str]) -> list[str]:
        """Leaves out a flag such as `--hf-token` with its value. vLLM reads those from the environment too."""
        kept: list[str] = []
        for word in hide(arguments):
            if word == REDACTED:
                del kept[-1:]
            elif not word.endswith(f"={REDACTED}"):
                kept.append(word)
        return kept

    @model_validator(mode="after")
    def _go_together(self) -> Self:
        if len(self.gpus) % self.servers:
            raise ValueError(f"{len(self.gpus)} gpus cannot be shared evenly among {self.servers} servers")
        if self.folder_on_server and not (self.folder and self.urls):
            raise ValueError("folder_on_server needs folder and urls")
        return self


class Sampler(Section):
    name: Literal["auto", "local", "vllm"] = "auto"
    temperature: Annotated[Number, Field(ge=0.01, le=100)] = 1.0
    top_k: Count | None = None
    top_p: Annotated[Number, Field(gt=0, le=1)] = 1.0
    max_new_tokens: Count = 32
    min_new_tokens: CountOrZero = 0
    stop: Annotated[list[Text], *Listed] = []
    batch_tokens: Count = 8192
    tis_cap: Annotated[Number, Field(ge=1)] = 2.0
    overlap: bool = False
    vllm: Vllm = Vllm()

    @model_validator(mode="after")
    def _room_for_the_shortest(self) -> Self:
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError(f"min_new_tokens ({self.min_new_tokens}) is over max_new_tokens ({self.max_new_tokens})")
        return self
