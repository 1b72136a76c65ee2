"""Share requests among ranks or servers, so that a group stays where its cache is."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

_Place = TypeVar("_Place", bound=Hashable)


class Placement(Generic[_Place]):
    def __init__(self) -> None:
        self._homes: dict[int, _Place] = {}

    def place(self, groups: Sequence[int | None], costs: Sequence[int], places: Sequence[_Place]) -> list[_Place]:
        """Each request's place. A group that has none among these goes, dearest first, to the one that has least."""
        loads, found = dict.fromkeys(places, 0), {}
        homeless: dict[tuple[int | None, int], list[int]] = defaultdict(list)
        for number, group in enumerate(groups):
            if group in self._homes and self._homes[group] in loads:
                found[number] = self._homes[group]
                loads[found[number]] += costs[number]
            else:
                homeless[group, number if group is None else 0].append(number)
        cost_of = {unit: sum(costs[number] for number in numbers) for unit, numbers in homeless.items()}
        for unit in sorted(homeless, key=lambda unit: -cost_of[unit]):
            place = min(loads, key=loads.__getitem__)
            loads[place] += cost_of[unit]
            found |= dict.fromkeys(homeless[unit], place)
        self._homes |= {group: found[number] for number, group in enumerate(groups) if group is not None}
        return [found[number] for number in range(len(groups))]
