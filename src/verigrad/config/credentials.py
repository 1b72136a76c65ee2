"""Get keys to the code that needs them, although the settings that verigrad stores have none."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from verigrad.config.function_options import OPTION_PIN, leaves, with_variables_read, without_key_variables
from verigrad.config.pipelines_file import MAX_BYTES, PipelinesFile
from verigrad.config.reward import VerifierEntry
from verigrad.config.yaml_document import parse_yaml
from verigrad.control.settings import Environment
from verigrad.experiments.workspace import Workspace, find_root
from verigrad.util.errors import InputError
from verigrad.util.redaction import REDACTED, SURELY, hide, variable_in
from verigrad.util.text_file import read_text

Entry = VerifierEntry | Environment

# Overrides that hold a key, by what Prefect is given in their place.
_withheld: dict[str, str] = {}


def options_of(entry: Entry) -> dict[str, Any]:
    """What a function or environment is called with: its options, with every variable and key filled in."""
    if isinstance(entry, VerifierEntry) and entry.is_built_in:
        return entry.options
    lacking = [place for place, value in leaves(entry.options) if isinstance(value, str) and REDACTED in value]
    return with_variables_read(entry.name, _from_workspace(entry, lacking[0]) if lacking else entry.options)


def pin_options(config: BaseModel) -> dict[str, str]:
    """A hash of each option that is not stored and yet may be a setting, as a variable's value may."""
    by_place: dict[str, list[Any]] = {}
    for _, place, value in _unstored_options(config):
        if value != REDACTED:
            by_place.setdefault(OPTION_PIN + place, []).append(value)
    return {name: _slow_hash(json.dumps(values), name) for name, values in by_place.items()}


def keys_in(config: BaseModel) -> list[str]:
    """The options that hold a key. The key is no part of what a run is."""
    unstored = _unstored_options(config)
    return list(dict.fromkeys(f"{place} of {name}" for name, place, value in unstored if REDACTED in str(value)))


def _unstored_options(config: BaseModel) -> Iterator[tuple[str, str, Any]]:
    """Each one's function, its place, and its value less what surely is a key.

    What only may be a key counts as one if it comes from a variable, since that is where keys are kept.
    """
    for entry in _entries_in(config):
        if isinstance(entry, VerifierEntry) and entry.is_built_in:
            continue
        given = options_of(entry)
        forms = (entry.options, given, hide(given), hide(given, least=SURELY))
        for (place, written), (_, value), (_, hidden), (_, kept) in zip(*map(leaves, forms), strict=True):
            if variable := variable_in(written):
                yield entry.name, place, REDACTED if hide(value, variable) == REDACTED else hidden
            elif hidden != value:
                yield entry.name, place, kept


@functools.cache
def _slow_hash(text: str, salt: str) -> str:
    """The text may be a weak password, which a quick hash would give away."""
    return hashlib.scrypt(text.encode(), salt=json.dumps(salt).encode(), n=2**14, r=8, p=1, dklen=8).hex()


def _from_workspace(stored: Entry, place: str) -> dict[str, Any]:
    """The options of the entry in pipelines.yaml that differs from a stored one only in its keys.

    All else has to match, so that a run from elsewhere cannot send a key to another function or URL.
    """
    found = {}
    with contextlib.suppress(InputError):
        for entry in _entries(PipelinesFile(find_root() / "pipelines.yaml")):
            if entry.name == stored.name and _apart_from_keys(entry) == _apart_from_keys(stored):
                found[json.dumps(entry.options, sort_keys=True)] = entry.options
    if len(found) == 1:
        return next(iter(found.values()))
    cause = "gives it several different ones" if found else "has no pipeline that lists it with the same options"
    raise InputError(
        f"{stored.name}: its option {place} held a key, which is never stored, and pipelines.yaml {cause}. "
        "List it there with the run's options and one key, best as {env: NAME} with the key in that variable."
    )


def _apart_from_keys(entry: Entry) -> Any:
    return without_key_variables(hide(entry.options))


def _entries(pipelines: PipelinesFile) -> Iterator[Entry]:
    """Every verifier and environment of every pipeline and arm that is valid."""
    names = list(pipelines.names)
    for comparison in pipelines.comparison_names:
        with contextlib.suppress(InputError):
            names += [f"{comparison}/{arm}" for arm in pipelines.comparison(comparison).arms]
    for name in names:
        with contextlib.suppress(InputError):
            yield from _entries_in(pipelines.resolve(name))


def _entries_in(value: object) -> Iterator[Entry]:
    if isinstance(value, Entry):
        yield value
    elif isinstance(value, BaseModel | dict):
        yield from _entries_in(list(dict(value).values()))
    elif isinstance(value, list):
        for part in value:
            yield from _entries_in(part)


def refuse_key_in_dvc_lock(workspace: Workspace) -> None:
    """DVC copies a stage's `params` into dvc.lock, and release 0.1.0's dvc.yaml lists all of pipelines.yaml there."""
    if not workspace.graph.exists():
        return
    pipelines, graph = (_read_yaml(workspace.root / name) for name in ("pipelines.yaml", "dvc.yaml"))
    with contextlib.suppress(KeyError, TypeError):
        if {"pipelines.yaml": None} in graph["stages"]["plan"]["params"] and hide(pipelines) != pipelines:
            raise InputError(
                "dvc.yaml: would copy a key from pipelines.yaml into dvc.lock. Give the key as {env: NAME}, or "
                "move pipelines.yaml from the plan stage's `params` to its `deps`."
            )


def _read_yaml(path: Path) -> Any:
    return parse_yaml(read_text(path, MAX_BYTES), path.name).data


def withhold(overrides: Sequence[str]) -> list[str]:
    """Valid overrides as a flow's parameters, which Prefect stores. In this process, `give_back` undoes it."""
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
