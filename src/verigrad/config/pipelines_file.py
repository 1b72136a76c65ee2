"""Read a named pipeline: follow `extends`, apply `--set`, and validate."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from verigrad.config.explain import place_of
from verigrad.config.overrides import Origins, apply_overrides, merge, validate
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
        self.names = list(self._pipelines)
        self.experiment = None if data.get("experiment") is None else str(data["experiment"])

    def was_edited(self) -> bool:
        """Since it was read."""
        return not self._path.exists() or read_text(self._path, MAX_BYTES) != self._text

    def _place(self, *keys: str) -> str:
        return f"{self._path}:{self._line_of.get(keys, 1)}"

    def resolve(self, name: str, overrides: Sequence[str] = ()) -> Pipeline:
        return validate(*self._gather(name, overrides))

    def place_of(self, name: str, overrides: Sequence[str], path: KeyPath) -> str:
        """The line or the `--set` that gave a key its value."""
        return place_of(path, self._gather(name, overrides)[1])

    def _gather(self, name: str, overrides: Sequence[str]) -> tuple[dict[str, Any], Origins]:
        if name not in self._pipelines:
            raise InputError(f"{self._path}: there is no pipeline '{name}'. {suggest(name, self._pipelines)}")
        if not re.fullmatch(r"\w[\w.-]*", name):
            raise InputError(f"{self._place('pipelines', name)}: a name may hold letters, digits, '.', '-' and '_'.")
        values: dict[str, Any] = {}
        origins: Origins = {(): str(self._path)}
        for ancestor in reversed(self._lineage(name)):
            # A variant of a scheduled pipeline should not start running at night too.
            values.pop("schedule", None)
            values = merge(values, self._pipelines[ancestor])
            origins |= {keys[2:]: self._place(*keys) for keys in self._line_of if keys[:2] == ("pipelines", ancestor)}
        values.pop("extends", None)
        return apply_overrides(values, origins, overrides)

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
