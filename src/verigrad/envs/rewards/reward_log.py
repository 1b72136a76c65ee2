"""Keep what a reward function written for TRL gives to `log_metric` and `log_extra`."""

import contextlib
import math
from collections.abc import Callable, Iterable
from typing import Any

from verigrad.types import Logged

# The largest float32, which is what trackers store.
_LARGEST = 3e38
_LONGEST_NAME = 100


class RewardLog:
    """Collects during one call. A value that cannot be stored is dropped, so that logging never changes a reward."""

    def __init__(self) -> None:
        self._metrics: list[tuple[object, float]] = []
        self._extra: list[tuple[object, list[Any]]] = []

    def log_metric(self, name: str, value: float) -> None:
        with contextlib.suppress(Exception):
            if abs(number := float(value)) <= _LARGEST:
                self._metrics.append((name, number))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        with contextlib.suppress(Exception):
            self._extra.append((column, list(values)))

    def by_answer(self, count: int, as_text: Callable[[object], str]) -> list[Logged]:
        """What goes with each of the call's answers. The metrics are of the whole call, and go with its first."""
        metrics: dict[str, list[float]] = {}
        for name, value in self._metrics:
            metrics.setdefault(as_text(name)[:_LONGEST_NAME], []).append(value)
        columns: dict[str, list[Any]] = {}
        for name, values in self._extra:
            columns.setdefault(as_text(name)[:_LONGEST_NAME], []).extend(_cell(value, as_text) for value in values)
        whole = {name: cells for name, cells in columns.items() if len(cells) == count}
        return [
            Logged({} if number else metrics, {name: cells[number] for name, cells in whole.items()})
            for number in range(count)
        ]


def _cell(value: Any, as_text: Callable[[object], str]) -> Any:
    is_plain = value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain else as_text(value)
