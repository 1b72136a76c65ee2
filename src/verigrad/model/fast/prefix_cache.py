"""Finished rows that keep their slots, so that a text which begins as one of them computes only the rest."""

from bisect import bisect_left, insort

import numpy as np

from verigrad.model.fast.kv_cache import SlotCache
from verigrad.model.fast.prefix_tree import shared_length

Text = tuple[int, ...]
# The row with the lowest is the first to be given up.
Priority = tuple[float, int]


class PrefixCache:
    """It fills only the room that running rows leave in the budget."""

    def __init__(self, slots: SlotCache, budget: int) -> None:
        self._slots, self._budget = slots, budget
        # In order, so the one that shares most with any text is next to that text's place.
        self._texts: list[Text] = []
        self._paths: dict[Text, np.ndarray] = {}
        self._priorities: dict[Text, Priority] = {}

    def __contains__(self, text: Text) -> bool:
        return text in self._paths

    def keep(self, row: int, text: Text, priority: Priority) -> None:
        """Keep the slots of a row that is about to be dropped. Its text may be longer than what it has computed."""
        if text not in self._paths:
            insort(self._texts, text)
            self._paths[text] = self._slots.keep(row)
        self._priorities[text] = max(priority, self._priorities.get(text, priority))

    def prioritize(self, text: Text, priority: Priority) -> None:
        if text in self._priorities:
            self._priorities[text] = priority

    def forget(self, text: Text) -> None:
        if text in self._paths:
            del self._texts[bisect_left(self._texts, text)], self._priorities[text]
            self._slots.release(self._paths.pop(text))

    def stem_of(self, text: Text) -> np.ndarray:
        """The slots of the text's longest beginning that is kept. The last token is left out, for its logits."""
        place = bisect_left(self._texts, text)
        neighbours = self._texts[max(0, place - 1) : place + 1]
        stems = (self._paths[other][: min(shared_length(text, other), len(text) - 1)] for other in neighbours)
        return max(stems, key=len, default=np.zeros(0, dtype=np.int64))

    def make_room(self, count: int) -> None:
        """Give up rows until so many more slots fit in the budget."""
        if self._slots.filled + count <= self._budget:
            return
        for text, _ in sorted(self._priorities.items(), key=lambda item: item[1]):
            self.forget(text)
            if self._slots.filled + count <= self._budget:
                return
