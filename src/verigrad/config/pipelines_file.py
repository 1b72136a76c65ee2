"""Read a named pipeline: follow `extends`, apply `--set`, and validate."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from verigrad.config.explain import explain, place_of
from verigrad.config.schema import Pipeline
from verigrad.config.yaml_document import KeyPath, parse_yaml
from verigrad.errors import InputError, suggest
from verigrad.text_file import read_text

FORMAT_VERSION = 1
MAX_BYTES = 2**20
_TOP_LEVEL_KEYS = ("format_version", "experiment", "pipelines")


class PipelinesFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._text = read_text(path, MAX_BYTES)
        data, self._line_of = parse_yaml(self._text, str(path))
        if not isinstance(data, dict):
            raise InputError(f"{path}:1: expected a 'pipelines:' section that holds named pipelines.")
        if str(data.get("format_version", FORMAT_VERSION)) != str(FORMAT_VERSION):
            raise InputError(
                f"{self._place('format_version')}: this verigrad reads format_version {FORMAT_VERSION}, "
                f"not {data['format_version']!r}. Upgrade verigrad."
            )
        for key in map(str, data):
            if key not in _TOP_LEVEL_KEYS:
                raise InputError(f"{self._place(key)}: unknown key '{key}'. {suggest(key, _TOP_LEVEL_KEYS)}")
        if not isinstance(data.get("pipelines"), dict):
            raise InputError(f"{self._place('pipelines')}: expected a 'pipelines:' section that holds named pipelines.")
        self._pipelines = {str(name): body for name, body in data["pipelines"].items()}
        self.experiment = None if data.get("experiment") is None else str(data["experiment"])

    def was_edited(self) -> bool:
        """Since it was read."""
        return not self._path.exists() or read_text(self._path, MAX_BYTES) != self._text

    def _place(self, *keys: str) -> str:
        return f"{self._path}:{self._line_of.get(keys, 1)}"

    def resolve(self, name: str, overrides: Sequence[str] = ()) -> Pipeline:
        values, origins = self._gather(name, overrides)
        try:
            # A section whose keys are all commented out reads as null.
            pipeline = Pipeline.model_validate({k: v for k, v in values.items() if not (v is None and _is_section(k))})
        except ValidationError as error:
            raise InputError(explain(error, origins)) from error
        for path, cause in pipeline.conflicts().items():
            raise InputError(f"{place_of(path, origins)}: {'.'.join(path)}: {cause}.")
        return pipeline

    def place_of(self, name: str, overrides: Sequence[str], path: KeyPath) -> str:
        """The line or the `--set` that gave a key its value."""
        return place_of(path, self._gather(name, overrides)[1])

    def _gather(self, name: str, overrides: Sequence[str]) -> tuple[dict[str, Any], dict[KeyPath, str]]:
        if name not in self._pipelines:
            raise InputError(f"{self._path}: there is no pipeline '{name}'. {suggest(name, self._pipelines)}")
        if not re.fullmatch(r"\w[\w.-]*", name):
            raise InputError(f"{self._place('pipelines', name)}: a name may hold letters, digits, '.', '-' and '_'.")
        values: dict[str, Any] = {}
        origins: dict[KeyPath, str] = {(): str(self._path)}
        for ancestor in reversed(self._lineage(name)):
            values = _merge(values, self._pipelines[ancestor])
            origins |= {keys[2:]: self._place(*keys) for keys in self._line_of if keys[:2] == ("pipelines", ancestor)}
        values.pop("extends", None)
        for override in overrides:
            path, nested = _parse_override(override)
            values = _merge(values, nested)
            place = f"--set {override}"
            outer = {path[:length]: place for length in range(1, len(path))}
            untouched = {keys: origin for keys, origin in origins.items() if keys[: len(path)] != path}
            origins = outer | untouched | {path: place}
        return values, origins

    def _lineage(self, name: str) -> list[str]:
        """The pipeline, then the one that it extends, and so on."""
        lineage = [name]
        while True:
            body = self._pipelines[lineage[-1]]
            if not isinstance(body, dict):
                raise InputError(f"{self._place('pipelines', lineage[-1])}: pipeline '{lineage[-1]}' has no keys.")
            if body.get("extends") is None:
                return lineage
            parent, place = str(body["extends"]), self._place("pipelines", lineage[-1], "extends")
            if parent not in self._pipelines:
                raise InputError(f"{place}: there is no pipeline '{parent}'. {suggest(parent, self._pipelines)}")
            if parent in lineage:
                raise InputError(f"{place}: 'extends' goes in a circle: {' -> '.join([*lineage, parent])}.")
            lineage.append(parent)


def _is_section(key: str) -> bool:
    return key in Pipeline.model_fields and Pipeline.model_fields[key].annotation is not int


def _merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Sections merge key by key. Anything else, a list included, is replaced."""
    merged = dict(base)
    for key, value in changes.items():
        if not isinstance(base.get(key), dict):
            merged[key] = value
        elif value is not None:
            merged[key] = _merge(base[key], value) if isinstance(value, dict) else value
    return merged


def _parse_override(override: str) -> tuple[KeyPath, dict[str, Any]]:
    key, equals, text = override.partition("=")
    path = tuple(key.strip().split("."))
    if not equals or not all(path):
        raise InputError(f"--set {override}: expected key=value, such as training.learning_rate=1e-4.")
    nested = parse_yaml(text, f"--set {override}").data
    for part in reversed(path):
        nested = {part: nested}
    return path, nested
