"""Read a named pipeline, or a comparison's arm: follow `extends`, apply `--set`, and validate."""

import functools
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from verigrad.config.comparison import UNCHANGED, Comparison, nested
from verigrad.config.explain import explain, place_of
from verigrad.config.overrides import Origins, apply_overrides, merge, parse_override, validate
from verigrad.config.schema import Pipeline
from verigrad.config.values import check_name
from verigrad.config.yaml_document import KeyPath, parse_yaml
from verigrad.types import KindName
from verigrad.util.errors import InputError, suggest
from verigrad.util.text_file import read_text

FORMAT_VERSION = 1
MAX_BYTES = 2**20
_TOP_LEVEL_KEYS = ("format_version", "experiment", "pipelines", "comparisons")
# Values, and the place of each.
_Layer = tuple[dict[str, Any], Origins]
# A command resolves its pipeline several times.
_warn_once = functools.cache(logging.getLogger(__name__).warning)


class UnpinnedError(InputError):
    """What a key names cannot be found or read."""

    def __init__(self, key: KeyPath, cause: str) -> None:
        super().__init__(cause)
        self.key = key


@contextmanager
def pinning(*key: str) -> Iterator[None]:
    """Blame this key for any bad input that the block finds."""
    try:
        yield
    except InputError as error:
        raise UnpinnedError(key, str(error)) from error


class PipelinesFile:
    def __init__(self, path: Path, settings_class: Callable[[Collection[str]], type[Pipeline]]) -> None:
        """`settings_class` gives the class of a pipeline that has these top-level keys."""
        self._path, self._settings_class = path, settings_class
        self._text = read_text(path, MAX_BYTES)
        parsed, self._line_of = parse_yaml(self._text, str(path))
        data = parsed if isinstance(parsed, dict) else {}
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
        if not isinstance(comparisons := data.get("comparisons") or {}, dict):
            raise InputError(f"{self._place('comparisons')}: expected a section that holds named comparisons.")
        self._comparisons = {str(name): body for name, body in comparisons.items()}
        self.comparison_names = list(self._comparisons)
        self.experiment = None if data.get("experiment") is None else str(data["experiment"])

    def was_edited(self) -> bool:
        """Since it was read."""
        return not self._path.exists() or read_text(self._path, MAX_BYTES) != self._text

    def _place(self, *keys: str) -> str:
        return f"{self._path}:{self._line_of.get(keys, 1)}"

    def resolve(self, name: str, overrides: Sequence[str] = ()) -> Pipeline:
        """`name` is a pipeline's, or COMPARISON/ARM."""
        values, origins = self._gather(name, overrides)
        schema = self._settings_class(values)
        config = validate(schema, values, origins)
        _warn_of_dropped_keys(config, self._gather(name, overrides, drops=False)[0])
        is_set = origins.get(("rounds",), "").startswith("--set")
        if name not in self._pipelines and not config.phases and not is_set:
            # An arm's budget decides when it stops.
            return validate(schema, values | {"rounds": (config.max_samples or 0) // config.samples_a_draw}, origins)
        return config

    def comparison(self, name: str) -> Comparison:
        if name not in self._comparisons:
            raise InputError(f"{self._path}: there is no comparison '{name}'. {suggest(name, self._comparisons)}")
        self._check_name("comparisons", name)
        if not isinstance(self._comparisons[name], dict):
            raise InputError(f"{self._place('comparisons', name)}: comparison '{name}' has no keys.")
        try:
            declared = Comparison.model_validate(self._comparisons[name])
        except ValidationError as error:
            raise InputError(explain(error, self._origins("comparisons", name), Comparison)) from error
        if conflict := declared.conflict():
            key, cause = conflict
            raise InputError(f"{place_of((key,), self._origins('comparisons', name))}: {cause}.")
        if not declared.grid:
            return declared
        arms = {arm: nested(values) for arm, values in declared.combinations.items()}
        return declared.model_copy(update={"arms": {UNCHANGED: None, **arms}})

    def kind_of(self, name: str) -> KindName:
        return self._settings_class(self._gather(name, ())[0]).kind

    def gather_all(self) -> dict[str, dict[str, Any]]:
        """The values of every pipeline and arm by name, not yet validated. One that cannot be read is left out."""
        names = list(self.names)
        for comparison in self.comparison_names:
            with suppress(InputError):
                names += [f"{comparison}/{arm}" for arm in self.comparison(comparison).arms]
        gathered = {}
        for name in names:
            with suppress(InputError):
                gathered[name] = self._gather(name, ())[0]
        return gathered

    def place_of(self, name: str, overrides: Sequence[str], path: KeyPath) -> str:
        """The line or the `--set` that gave a key its value."""
        return place_of(path, self._gather(name, overrides)[1])

    @contextmanager
    def placing(self, name: str, overrides: Sequence[str]) -> Iterator[None]:
        """Add the line or the `--set` at which the key that `pinning` blames was written."""
        try:
            yield
        except UnpinnedError as error:
            raise InputError(f"{self.place_of(name, overrides, error.key)}: {error}") from error

    def _origins(self, *outer: str) -> Origins:
        return {keys[len(outer) :]: self._place(*keys) for keys in self._line_of if keys[: len(outer)] == outer}

    def _check_name(self, section: str, name: str) -> None:
        try:
            check_name(name)
        except ValueError as error:
            raise InputError(f"{self._place(section, name)}: {error}.") from error

    def _gather(self, name: str, overrides: Sequence[str], *, drops: bool = True) -> _Layer:
        is_arm = name not in self._pipelines and name.partition("/")[0] in self._comparisons and "/" in name
        values: dict[str, Any] = {}
        origins: Origins = {(): str(self._path)}
        layers = self._layers_of_arm(name) if is_arm else self._layers(name, str(self._path))
        keys = [key for own, _ in layers for key in own] + [parse_override(each)[0][0] for each in overrides]
        # The base class chooses no algorithm by name, so it keeps every key.
        schema = self._settings_class(keys) if drops else Pipeline
        for own, places in layers:
            # A variant of a scheduled pipeline should not start running at night too.
            values.pop("schedule", None)
            values, origins = merge(values, own, schema), origins | places
        values.pop("extends", None)
        return apply_overrides(schema, values, origins, overrides)

    def _layers(self, name: str, asked_at: str) -> list[_Layer]:
        """The pipeline, after the one that it extends, and so on."""
        lineage: list[str] = []
        while True:
            if name not in self._pipelines:
                raise InputError(f"{asked_at}: there is no pipeline '{name}'. {suggest(name, self._pipelines)}")
            if name in lineage:
                raise InputError(f"{asked_at}: 'extends' goes in a circle: {' -> '.join([*lineage, name])}.")
            if not lineage:
                self._check_name("pipelines", name)
            lineage.append(name)
            body = self._pipelines[name]
            if not isinstance(body, dict):
                raise InputError(f"{self._place('pipelines', name)}: pipeline '{name}' has no keys.")
            if body.get("extends") is None:
                return [(self._pipelines[each], self._origins("pipelines", each)) for each in reversed(lineage)]
            name, asked_at = str(body["extends"]), self._place("pipelines", name, "extends")

    def _layers_of_arm(self, name: str) -> list[_Layer]:
        outer, _, arm = name.partition("/")
        comparison, at = self.comparison(outer), ("comparisons", outer)
        if arm not in comparison.arms:
            place = self._place(*at, "grid" if comparison.grid else "arms")
            raise InputError(f"{place}: there is no arm '{arm}'. {suggest(arm, comparison.arms)}")
        own, shared = comparison.arms[arm] or {}, comparison.shared or {}
        of_shared = self._origins(*at, "shared")
        of_own = self._origins_in_grid(outer, own) if comparison.grid else self._origins(*at, "arms", arm)
        for keys, origins in [(shared, of_shared), (own, of_own)]:
            for key in keys.keys() & {"seed", "max_samples", "rounds"}:
                raise InputError(f"{place_of((key,), origins)}: the comparison's seeds and samples decide '{key}'.")
        base, asked_at = comparison.extends, self._place(*at, "extends")
        if own.get("extends"):
            base, asked_at = own["extends"], place_of(("extends",), of_own)
        fixed = {"max_samples": comparison.samples, "plateau": {"enabled": False}}
        return [
            *(self._layers(str(base), asked_at) if base else []),
            # Every seed answers the same tasks, whichever seeds are listed.
            ({"evaluation": {"seed": 0}}, {}),
            (shared, of_shared),
            (own, of_own),
            (fixed, {("max_samples",): self._place(*at, "samples")}),
        ]

    def _origins_in_grid(self, name: str, own: dict[str, Any]) -> Origins:
        """A dotted key's line stands for each section on the way to it, and for all that its values hold."""
        origins: Origins = {}
        for keys, place in self._origins("comparisons", name, "grid").items() if own else ():
            if keys:
                path = tuple(keys[0].split("."))
                # The second of the keys is a value's index.
                origins.setdefault((*path, *keys[2:]), place)
                origins = {path[:length]: place for length in range(1, len(path))} | origins
        return origins


def _warn_of_dropped_keys(config: Pipeline, stated: dict[str, Any]) -> None:
    """Name the settings that a change of `algorithm.name` left behind. `stated` still has them."""
    for name, phase in config.by_phase.items():
        written = merge(stated, stated["phases"][name] or {}) if name else stated
        for key, value in (written.get("algorithm") or {}).items():
            is_its_own = key in type(phase.algorithm).model_fields
            # A class without a KL penalty does what `beta: 0` asks for.
            if key not in phase.algorithm.model_fields_set and (is_its_own or (key, value) != ("beta", 0)):
                cause = "does not inherit it from another algorithm" if is_its_own else "has no such setting"
                _warn_once(f"algorithm.{key} is left out, since {phase.method} {cause}.")
