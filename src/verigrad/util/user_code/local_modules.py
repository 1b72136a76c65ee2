"""Make a folder's modules importable for a while. Python keeps one module of a name, so they are swapped in and out."""

import contextlib
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType


class LocalModules:
    """The top-level modules and packages `names` of `folder`. Only these come before an installed one of their name."""

    def __init__(self, folder: Path, names: set[str]) -> None:
        self.names = names
        self._folder = folder
        self._own: dict[str, ModuleType] = {}
        self._hidden: dict[str, ModuleType] = {}

    def swap_in(self) -> None:
        """Hide any other modules of these names, and bring back those of the folder that were imported before."""
        self._hidden = _take_out(self.names)
        sys.modules.update(self._own)
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        # For a module that is imported by a computed name. The slash tells this entry from the calling program's own.
        sys.path.append(f"{self._folder}/")

    def swap_out(self) -> None:
        self._own = _take_out({name for name in self.names if self._is_from_here(name)})
        sys.modules.update(self._hidden)
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)
            sys.path.remove(f"{self._folder}/")

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [str(self._folder), *sys.path]) if name in self.names else None

    def _is_from_here(self, name: str) -> bool:
        module = sys.modules.get(name)
        places = getattr(module, "__path__", None) or [getattr(module, "__file__", "")]
        return any(Path(place).parent == self._folder for place in places)


def _take_out(names: set[str]) -> dict[str, ModuleType]:
    """Remove these modules from `sys.modules`, with their submodules, and return them."""
    if not names:
        return {}
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in names}
