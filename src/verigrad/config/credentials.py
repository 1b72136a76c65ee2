"""Get keys to the code that needs them, although the settings that verigrad stores have none."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import ValidationError

from verigrad.config.function_options import (
    OPTION_PIN,
    FunctionEntry,
    functions_in,
    leaves,
    sections_in,
    with_variables_read,
    without_key_variables,
)
from verigrad.config.pipelines_file import PipelinesFile
from verigrad.config.schema import Pipeline
from verigrad.config.values import Section
from verigrad.config.yaml_document import parse_yaml
from verigrad.util.errors import InputError
from verigrad.util.paths import find_root
from verigrad.util.redaction import REDACTED, SURELY, hide, variable_in

# Overrides that hold a key, by what Prefect is given in their place.
_withheld: dict[str, str] = {}


def options_of(entry: FunctionEntry) -> dict[str, Any]:
    """What a function or environment is called with: its options, with every variable and key filled in."""
    if entry.is_built_in:
        return entry.options
    lacking = [place for place, value in leaves(entry.options) if isinstance(value, str) and REDACTED in value]
    return with_variables_read(entry.name, _from_workspace(entry, lacking[0]) if lacking else entry.options)


def pin_options(config: Section) -> dict[str, str]:
    """A hash of each option that is not stored and yet may be a setting, as a variable's value may."""
    by_place: dict[str, list[Any]] = {}
    for _, place, value in _unstored_options(config):
        if value != REDACTED:
            by_place.setdefault(OPTION_PIN + place, []).append(value)
    return {name: _slow_hash(json.dumps(values), name) for name, values in by_place.items()}


def keys_in(config: Section) -> list[str]:
    """The options that hold a key. The key is no part of what a run is."""
    unstored = _unstored_options(config)
    return list(dict.fromkeys(f"{place} of {name}" for name, place, value in unstored if REDACTED in str(value)))


def _unstored_options(config: Section) -> Iterator[tuple[str, str, Any]]:
    """Yield each option that is not stored: its function, its place, and its value less what surely is a key.

    What only may be a key counts as one if it comes from a variable, since that is where keys are kept.
    """
    for _, entry in functions_in(config):
        given = options_of(entry)
        forms = (entry.options, given, hide(given), hide(given, least=SURELY))
        for (place, written), (_, value), (_, hidden), (_, kept) in zip(*map(leaves, forms), strict=True):
            if variable := variable_in(written):
                yield entry.name, place, REDACTED if hide(value, variable) == REDACTED else hidden
            elif hidden != value:
                yield entry.name, place, kept


@functools.cache
def _slow_hash(text: str, salt: str) -> str:
    """Hash with scrypt. The text may be a weak password, which a quick hash would give away."""
    return hashlib.scrypt(text.encode(), salt=json.dumps(salt).encode(), n=2**14, r=8, p=1, dklen=8).hex()


def _from_workspace(stored: FunctionEntry, place: str) -> dict[str, Any]:
    """The options of the entry in pipelines.yaml that differs from a stored one only in its keys.

    All else has to match, so that a run from elsewhere cannot send a key to another function or URL.
    """
    found = {}
    with contextlib.suppress(InputError):
        for entry in _entries_named(stored.name, PipelinesFile(find_root() / "pipelines.yaml", lambda keys: Pipeline)):
            if _apart_from_keys(entry) == _apart_from_keys(stored):
                found[json.dumps(entry.options, sort_keys=True)] = entry.options
    if len(found) == 1:
        return next(iter(found.values()))
    cause = "gives it several different ones" if found else "has no pipeline that lists it with the same options"
    raise InputError(
        f"{stored.name}: its option {place} held a key, which is never stored, and pipelines.yaml {cause}. "
        "List it there with the run's options and one key, best as {env: NAME} with the key in that variable."
    )


def _entries_named(name: str, pipelines: PipelinesFile) -> Iterator[FunctionEntry]:
    """Every verifier or environment of that name, in any pipeline or arm."""
    for _, section in sections_in(pipelines.gather_all()):
        if isinstance(section, dict) and section.get("name") == name:
            with contextlib.suppress(ValidationError):
                yield FunctionEntry(name=name, options=section.get("options", {}))


def _apart_from_keys(entry: FunctionEntry) -> Any:
    return without_key_variables(hide(entry.options))


def withhold(overrides: Sequence[str]) -> list[str]:
    """Take the keys out of overrides, since Prefect stores a flow's parameters. `give_back` undoes it."""
    shown = []
    for override in overrides:
        key, _, text = override.partition("=")
        value = parse_yaml(text, f"--set {key}").data
        if hide(value, key.rpartition(".")[2]) == value:
            shown.append(override)
        else:
            shown.append(f"{key}={REDACTED}")
            _withheld[shown[-1]] = override
    return shown


def give_back(overrides: Sequence[str]) -> list[str]:
    return [_withheld.get(override, override) for override in overrides]
