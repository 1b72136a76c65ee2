"""Recognise keys and passwords, and take them out of settings and text."""

import base64
import functools
import json
import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, quote_plus, unquote

# A plain word, so that it means nothing else in YAML, Markdown or a URL.
REDACTED = "REDACTED"

# These match a name's words in lower case, joined by underscores.
_SECRET_NAME = re.compile(
    r"(?:^|_)(?:pass(?:word|wd|phrase)|secret|auth|authorization|credential|cookie|bearer|apikey"
    r"|(?:api|access|secret|private|auth|bearer|session|refresh|subscription|hf)_?(?:key|token))s?(?:_\d+)?$"
)
_DOUBTFUL_NAME = re.compile(r"(?:^|_)(key|token|pass|pwd|pw|sig|signature)(?:_\d+)?$")
_INNOCENT_NAME = re.compile(
    r"(?:^|_)(?:answer|solution|label|target|column|field|sort|cache|public|bos|eos|pad|stop|start|end)_(?:key|token)$"
)
_ONE_WORD = re.compile(r"[\w.~+/=:%@!$#*^-]{8,}")
_FIELD_NAME = re.compile(r"[a-z_.]+\d?")
_RANDOM = re.compile(r"(?=[a-zA-Z]{0,15}\d)(?=\d{0,15}[a-zA-Z])[a-zA-Z\d]{16}|[\da-f]{8}(?:-[\da-f]{4}){3}-")

# The group `secret` of each is a secret wherever it stands. Lengths are bounded, since a model may write the text.
_SHAPES = (
    re.compile(r"://[^\s/:'\"]{0,256}:(?P<secret>[^\s/]{1,1024})@"),
    re.compile(r"://(?P<secret>[\w.~%-]{16,1024}):?@"),
    re.compile(r"\b(?:Bearer|Basic) (?![a-zA-Z][a-z-]{0,64}(?![\w-]))(?P<secret>[\w.~+/=-]{8,})"),
    re.compile(r"(?<![\w-])(?P<secret>(?:sk-|hf_|gh[pos]_|gsk_|xai-|AIza|AKIA)(?=[a-z_-]{0,32}[A-Z\d])[\w-]{16,})"),
)
_IN_QUERY = re.compile(r"(?<=[?&;])(?P<name>[\w.-]{1,64})=(?P<secret>[^\s&#'\"<>]*[^\s&#'\"<>,.)\]}])")
_ASSIGNED = re.compile(
    r"(?<![\w-])(?P<name>[\w-]{2,64})"
    r"(?=(?P<sign>['\"]?(?:=|: ?)['\"]?)(?P<secret>[^\s'\",&()<>\[\]{}]{4,512}))"
)

# A shorter one would match ordinary text.
_SHORTEST = 4
_known: set[str] = set()


def variable_in(value: object) -> str | None:
    """The name in `{env: NAME}`, if that is what the value is."""
    if isinstance(value, dict) and value.keys() == {"env"} and isinstance(value["env"], str):
        return value["env"]
    return None


def may_name_secret(name: str) -> bool:
    """Whether an option, header or variable of this name could hold one."""
    words = _words(name)
    return bool(_SECRET_NAME.search(words) or (_DOUBTFUL_NAME.search(words) and not _INNOCENT_NAME.search(words)))


def is_secret(name: str, value: str) -> bool:
    """`api_key` always holds one. `key` or `token` holds one unless its value is like `ground_truth` or `<think>`."""
    if not value or not may_name_secret(name):
        return False
    words = _words(name)
    if _SECRET_NAME.search(words):
        return True
    return bool(_ONE_WORD.fullmatch(value)) and not ("key" in words.split("_") and _FIELD_NAME.fullmatch(value))


def hide(value: Any, name: str = "") -> Any:
    """A copy of some JSON with its secrets redacted. From then on, `redact` knows them in any text."""
    if variable_in(value):
        return value
    if isinstance(value, dict):
        is_login = bool(_SECRET_NAME.search(_words(name)))
        return {key: hide(part, name if is_login else str(key)) for key, part in value.items()}
    if isinstance(value, list):
        # A command's flag names the word after it.
        flags = [each if isinstance(each, str) and re.fullmatch(r"--[\w-]+", each) else name for each in value]
        return [hide(part, before) for before, part in zip([name, *flags], value, strict=False)]
    is_long_number = type(value) is int and len(str(value)) >= _SHORTEST
    if (isinstance(value, str) or is_long_number) and is_secret(name, str(value)):
        remember(str(value))
        return REDACTED
    if not isinstance(value, str):
        return value
    for start, end in _spans(value):
        remember(value[start:end])
    return _without_shapes(value)


def remember(secret: str) -> None:
    """Have `redact` find this in any text. Of a header's value such as `Token abc`, it finds `abc` alone too."""
    for part in (secret.strip(), *secret.split()[1:][-1:]):
        if len(part) >= _SHORTEST and part != REDACTED:
            _known.add(part)


def known_secrets() -> list[str]:
    """For another process to `remember`."""
    return sorted(_known)


def remember_variable(name: str, value: str) -> None:
    """For a variable that an option names. It may also hold something harmless, such as a model's name."""
    hide(value, name)
    if may_name_secret(name) or _RANDOM.search(value):
        remember(value)


def redact(text: str) -> str:
    """Without the secrets of this process's settings and environment, or anything that has the shape of one."""
    for spelling in _spellings(frozenset(_known), tuple(os.environ.items())):
        text = text.replace(spelling, REDACTED)
    return _without_shapes(text)


@functools.lru_cache(maxsize=1)
def _spellings(known: frozenset[str], environment: tuple[tuple[str, str], ...]) -> list[str]:
    """Each secret as it is, and as Python, JSON, a URL or Base64 would quote it. The longest come first."""
    secrets = set(known)
    for name, value in environment:
        secrets.update(value[start:end] for start, end in _spans(value))
        is_word = _ONE_WORD.fullmatch(value.strip()) and not value.startswith(("/", "~", "."))
        if is_word and (is_secret(name, value.strip()) or _RANDOM.search(value)):
            secrets.add(value.strip())
    spellings = set()
    for secret in secrets:
        raw = secret.encode(errors="replace")
        spellings |= {secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], unquote(secret)}
        spellings |= {quote(raw), quote_plus(raw), base64.b64encode(raw).decode()}
    return sorted((each for each in spellings if len(each) >= _SHORTEST), key=lambda each: (-len(each), each))


def _without_shapes(text: str) -> str:
    parts, done = [], 0
    for start, end in sorted(_spans(text)):
        if start >= done:
            parts += [text[done:start], REDACTED]
        done = max(done, end)
    return "".join(parts) + text[done:]


def _spans(text: str) -> Iterator[tuple[int, int]]:
    """Where a text holds what looks like a secret."""
    for shape in _SHAPES:
        for match in shape.finditer(text):
            yield match.span("secret")
    for match in _IN_QUERY.finditer(text):
        if may_name_secret(match["name"]):
            yield match.span("secret")
    for match in _ASSIGNED.finditer(text):
        # As in "Unexpected token: identifier".
        is_prose = match["sign"] == ": " and match["secret"].rstrip(".").isalpha()
        is_keyword = match["secret"] in ("Bearer", "Basic", "None")
        if not (is_prose or is_keyword) and is_secret(match["name"], match["secret"]):
            yield match.span("secret")


@functools.lru_cache(maxsize=1024)
def _words(name: str) -> str:
    """`X-Api-Key` and `xApiKey` both give `x_api_key`."""
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z\d])", "_", name).strip("_").lower()
