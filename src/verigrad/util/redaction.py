"""Recognise keys and passwords, and take them out of settings and text."""

import base64
import functools
import io
import json
import os
import re
import sys
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, quote_plus, unquote

# A plain word, so that it means nothing else in YAML, Markdown or a URL.
REDACTED = "REDACTED"

# A name scores 0 to 3 and its value 0 to 2. Their sum says whether the value may be a key, or surely is one.
MAYBE, SURELY = 2, 3

_KEY = (
    r"authorization|client_secret"
    r"|(?:api|access|secret|private|auth|bearer|session|refresh|subscription|hf)_?(?:key|token)"
)
_PASSWORD = r"pass(?:word|wd|phrase)|pwd|(?:db|user|admin|proxy|smtp)_pass|auth|credential|bearer"
# The first that matches a name's words, in lower case and joined by underscores, gives its score.
_NAMES = (
    (0, re.compile(r"(?:^|_)(?:answer|solution|label|target|column|field|model|sort|cache|public)_keys?$")),
    (0, re.compile(r"(?:^|_)(?:bos|eos|pad|stop|start|end)_tokens?$")),
    (3, re.compile(rf"(?:^|_)(?:{_KEY})s?(?:_\d+)?$")),
    (2, re.compile(rf"(?:^|_)(?:(?:{_PASSWORD})s?|cookie)(?:_\d+)?$")),
    (1, re.compile(rf"(?:^|_)(?:{_KEY}|{_PASSWORD})s?_")),
    (1, re.compile(r"(?:^|_)(?:key|token|secret|cookie|pass|pw|sig|signature)s?(?:_\d+)?$")),
    (0, re.compile(r"key|token(?!iz)|secret|pass|^code$")),
)
# These describe a login, as in `auth: {type: basic}`.
_BESIDE_A_KEY = ("type", "scheme", "method", "url", "description")

_ONE_WORD = re.compile(r"[\w.~+/=:%@!$#*^-]{8,}")
_RANDOM = re.compile(r"(?=[a-zA-Z]{0,15}\d)(?=\d{0,15}[a-zA-Z])[a-zA-Z\d]{16}|[\da-f]{8}(?:-[\da-f]{4}){3}-")
_ORDINARY = re.compile(r"[A-Za-z_.]{1,15}\d?|[a-z_.]+_v?\d|[<\[(/~.].*")
_RANDOM_LETTERS = re.compile(r"[a-z]{16}|[A-Z]{16}|(?=[a-zA-Z]{16})(?:[a-z]{1,3}[A-Z]{1,4}){4}")

# The group `secret` of each is a secret wherever it stands. Lengths are bounded, since a model may write the text.
_SHAPES = (
    re.compile(r"://[^\s/:'\"\[]{0,256}:(?!\d{2,5}[/?#'\"])(?P<secret>[^\s/]{1,1024}|[^\s@]{1,1024})@"),
    re.compile(r"://(?P<secret>[\w.~%-]{16,1024}):?@"),
    re.compile(r"(?<![\w-])(?P<secret>(?:sk-|hf_|gh[pos]_|gsk_|xai-|AIza|AKIA)(?=[a-z_-]{0,32}[A-Z\d])[\w-]{16,})"),
)
# In these it is judged with its name: `Pwd=...;`, `Authorization: Token ...`, `?key=...`, `--api-key ...`.
_SCHEME = r"(?:Bearer|Basic|Token|Bot|Key|ApiKey) "
_VALUE = (
    rf"(?P<quote>['\"])?(?:{_SCHEME})?"
    r"(?P<secret>(?(quote)[^'\"\n]{4,2048}|(?:[^\s'\",;&()<>\[\]{}]|&(?![\w.-]{1,64}=)){4,2048}(?<!\.)))"
)
_NAMED = (
    re.compile(rf"(?<![\w-])(?P<name>[\w-]{{2,64}})(?=['\"]?(?P<sign>=| = |: ?){_VALUE})"),
    re.compile(rf"(?<![\w-])(?P<name>--[\w-]{{2,64}})(?= (?!-){_VALUE})"),
)
# These have no name, and are judged as a `token` is.
_UNNAMED = (
    re.compile(r"\b(?:Bearer|Basic|Token) (?P<secret>[\w.~+/=-]{8,})"),
    re.compile(r"(?:-u|--user) ['\"]?[\w.@-]{1,64}:(?P<secret>[^\s'\"]{4,1024})"),
    re.compile(r"(?<![\w.-])[\w.-]{1,64}:(?P<secret>[^\s/@:]{4,256})@"),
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
    """Whether an option, header or variable of this name is likely to hold one."""
    return _name_score(name) > 0


def hide(value: Any, name: str = "", least: int = MAYBE) -> Any:
    """A copy of some JSON with its secrets redacted. From then on, `redact` knows them in any text."""
    if variable_in(value):
        return value
    if isinstance(value, dict):
        return {key: hide(part, _name_within(name, str(key)), least) for key, part in value.items()}
    if isinstance(value, list):
        return [hide(part, own, least) for own, part in zip(_names_in_list(name, value), value, strict=False)]
    is_long_number = type(value) is int and len(str(value)) >= _SHORTEST
    if (isinstance(value, str) or is_long_number) and _score(name, str(value)) >= least:
        # An `api_key` such as `test` or `EMPTY` is a stand-in, and a word that feedback needs.
        if not (_name_score(name) == SURELY and re.fullmatch(r"[a-zA-Z]{1,7}", str(value))):
            remember(str(value))
        return REDACTED
    if not isinstance(value, str):
        return value
    for start, end in _spans(value, least):
        remember(value[start:end])
    return _without_spans(value, least)


def _name_within(outer: str, name: str) -> str:
    """The name to judge a nested value by. What is under `api_keys` is a key, whatever its own name."""
    return name if name in _BESIDE_A_KEY else max(name, outer, key=_name_score)


def _names_in_list(name: str, parts: list[Any]) -> Iterator[str]:
    """The name to judge each item by. A flag names the word after it, as the first of a header's two parts does."""
    is_header = len(parts) == 2 and "header" in name.lower()
    yield name
    for part in parts:
        names_next = isinstance(part, str) and re.fullmatch(r"[\w-]+" if is_header else r"--[\w-]+", part)
        yield part if names_next else name


def remember(secret: str) -> None:
    """Have `redact` find this in any text, and also each long line of it, and the `abc` of `Token abc`."""
    lines = [line for line in secret.splitlines() if _value_score(line)]
    for part in (secret.strip(), re.sub(f"^{_SCHEME}", "", secret.strip()), *lines):
        if len(part) >= _SHORTEST and part != REDACTED:
            _known.add(part)


def known_secrets() -> list[str]:
    """The secrets that this process knows, for another to `remember`."""
    return sorted(_known | _secrets_in(tuple(os.environ.items())))


def remember_variable(name: str, variable: str) -> None:
    """Remember the value of a variable that an option names, unless it is harmless, as a model's name is."""
    value = os.environ[variable]
    hide(value, max(name, variable, key=_name_score))
    if _RANDOM.search(value):
        remember(value)


def redact(text: str) -> str:
    """Take out of a text the secrets of this process's settings and environment, and all that surely is one."""
    for spelling in _spellings(frozenset(_known), tuple(os.environ.items())):
        text = text.replace(spelling, REDACTED)
    return _without_spans(text, SURELY)


def _secrets_in(environment: tuple[tuple[str, str], ...]) -> set[str]:
    secrets: set[str] = set()
    for name, value in environment:
        secrets.update(value[start:end] for start, end in _spans(value, MAYBE))
        is_word = _ONE_WORD.fullmatch(value.strip()) and not value.startswith(("/", "~", "."))
        if is_word and (_score(name, value) >= MAYBE or _RANDOM.search(value)):
            secrets.add(value.strip())
    return secrets


@functools.lru_cache(maxsize=1)
def _spellings(known: frozenset[str], environment: tuple[tuple[str, str], ...]) -> list[str]:
    """Each secret as it is, and as Python, JSON, a URL or Base64 would quote it. The longest come first."""
    spellings = set()
    for secret in known | _secrets_in(environment):
        raw = secret.encode(errors="replace")
        spellings |= {secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], unquote(secret)}
        spellings |= {quote(raw), quote_plus(raw), base64.b64encode(raw).decode()}
    return sorted((each for each in spellings if len(each) >= _SHORTEST), key=lambda each: (-len(each), each))


def _without_spans(text: str, least: int) -> str:
    parts = []
    done = 0
    for start, end in sorted(_spans(text, least)):
        if start >= done:
            parts += [text[done:start], REDACTED]
        done = max(done, end)
    return "".join(parts) + text[done:]


def _spans(text: str, least: int) -> Iterator[tuple[int, int]]:
    """Where a text holds what looks like a secret."""
    for shape in _SHAPES:
        for match in shape.finditer(text):
            yield match.span("secret")
    for shape in (*_NAMED, *_UNNAMED):
        for match in shape.finditer(text):
            found, secret = match.groupdict(), match["secret"]
            # As in "the password: wrong".
            is_prose = found.get("sign") in (": ", " = ") and not found["quote"] and secret.isalpha()
            needs_look_of_key = is_prose or least == SURELY
            if _score(found.get("name", "token"), secret) >= least and (_value_score(secret) or not needs_look_of_key):
                yield match.span("secret")


def _score(name: str, value: str) -> int:
    named = _name_score(name)
    return named + _value_score(value) if value and named >= 0 else 0


def _value_score(value: str) -> int:
    """2 for a random word, 1 for one that mixes letters and digits as `S3cr3t&more` does, and else 0."""
    word = re.sub(f"^{_SCHEME}", "", value.strip())[:80]
    if word.startswith("-----BEGIN"):
        return 2
    if len(word) < 8 or len(word.split()) > 1 or "://" in word:
        return 0
    if _RANDOM.search(word) and len(re.findall(r"\d[a-zA-Z]", word)) >= 2:
        return 2
    is_mixed = re.search(r"\d", word) and re.search(r"[a-zA-Z]", word)
    return int(bool(is_mixed or _RANDOM_LETTERS.search(word)) and not _ORDINARY.fullmatch(word))


@functools.lru_cache(maxsize=1024)
def _name_score(name: str) -> int:
    """How likely a name is to hold a secret, or -1. `X-Api-Key` and `xApiKey` are both read as `x_api_key`."""
    words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z\d])", "_", name).strip("_").lower()
    return next((score for score, pattern in _NAMES if pattern.search(words)), -1)


class _RedactedStream(io.TextIOWrapper):
    def write(self, text: str) -> int:
        super().write(redact(text))
        return len(text)


def redact_printing() -> None:
    """Send all that this process prints to standard error, without keys.

    The run redacts what it is sent too, but cannot know a key that a user's code has only just loaded.
    """
    sys.stdout = sys.stderr = _RedactedStream(sys.stderr.buffer, errors="backslashreplace", line_buffering=True)
