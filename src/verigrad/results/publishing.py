"""What an export may say of its run: no key, and a file's name in place of its path."""

import os
import re
from pathlib import PurePath
from typing import Any

from verigrad.redaction import hide
from verigrad.results.adapter import TrainedAdapter

# Inside other text, such as a command or a file's URL.
_ABSOLUTE_PATH = re.compile(r"(?:\w+:///+|(?<![\w/:.<)\]}-])(?:~|\.\.?)?/)(?:[\w.@+-]+/)+(?=[\w.@+-])")
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w-]+(?:\.\d[\w-]*)*")
_RELATIVE_PATH = re.compile(r"(?:[\w.-]+/)+[\w.-]+\.[a-z]{2,7}")


class PublicNames:
    """Gives each of a run's files a name without its folders. Files with the same name are numbered."""

    def __init__(self, adapter: TrainedAdapter) -> None:
        self._lineage = lineage = adapter.lineage
        model = adapter.config.model
        self.is_model_local = (model.revision or "").startswith("sha256:")
        paths = [name for name in lineage["data"]["files"] if os.path.exists(name) or not _HUB_NAME.fullmatch(name)]  # noqa: PTH110
        if self.is_model_local:
            paths.append(model.name)
        if lineage["parent"]:
            paths.append(lineage["parent"]["adapter"])
        self._names: dict[str, str] = {}
        for path in dict.fromkeys(paths):
            name = own = PurePath(os.path.abspath(path)).name  # noqa: PTH100 - a link keeps its own name
            number = 1
            while name in self._names.values():
                number += 1
                name = f"{number}-{own}"
            self._names[path] = name

    def of(self, text: str) -> str:
        """For a path, a source's label, `FILE.py:function`, or any text that has a path in it."""
        for path, name in self._names.items():
            if text == path or text.startswith((f"{path}:", f"{path} (")):
                return name + text.removeprefix(path)
        is_here = "/" in text.strip("/") and os.path.exists(os.path.expanduser(text))  # noqa: PTH110, PTH111 - any text
        if is_here or _RELATIVE_PATH.fullmatch(text):
            return PurePath(text).name
        return _ABSOLUTE_PATH.sub("", text)

    def lineage(self) -> dict[str, Any]:
        """The adapter's lineage. One that release 0.1.0 wrote may hold keys too."""
        public: dict[str, Any] = self._within(hide(self._lineage))
        # What looks like a path in these is none.
        public["config"]["prompt"] = self._lineage["config"]["prompt"]
        public["pipeline"] = self._lineage["pipeline"]
        return public

    def _within(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.of(key): self._within(part) for key, part in value.items()}
        if isinstance(value, list):
            return list(map(self._within, value))
        return self.of(value) if isinstance(value, str) else value
