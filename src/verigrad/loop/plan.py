"""A pipeline resolved for one run, and frozen into one file for each step that depends on it."""

import json
import logging
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from verigrad.algorithms.algorithm import Algorithm
from verigrad.algorithms.registry import StoredAlgorithm
from verigrad.config.credentials import keys_in, pin_options, without_key_variables
from verigrad.config.schema import Pipeline
from verigrad.config.values import Section
from verigrad.loop.code_version import describe_code, task_code_version
from verigrad.loop.kind import Fitted, Inputs, Kind
from verigrad.store.files import read_json, write_json
from verigrad.store.run_folder import RunFolder
from verigrad.util.errors import InputError
from verigrad.util.hashing import digest

logger = logging.getLogger(__name__)

# The steps, each with the sections whose files it depends on.
_INPUTS = {"tasks": ("tasks",), "holdout": ("tasks", "reward", "benchmarks"), "train": ("tasks", "reward", "algorithm")}


@dataclass(frozen=True)
class Plan:
    name: str
    kind: Kind
    # A hash of the weights that `lora.start` names.
    parent: str | None
    inputs: Inputs
    # The names of the sources of tasks. A pipeline that lists none has those that the code had at the time.
    sources: list[str]
    # The dotted keys whose values are not defaults.
    stated: list[str]
    # Those of `keys` that it takes over from a stored run, whose release may have hashed other settings.
    stored_keys: dict[str, str] = field(default_factory=dict)
    # Today's defaults, by dotted key, where it keeps older ones.
    newer_defaults: dict[str, Any] = field(default_factory=dict)
    fitted: Fitted = field(default_factory=dict)

    @property
    def config(self) -> Pipeline:
        return self.kind.config

    @property
    def code(self) -> dict[str, Any]:
        return describe_code(self.kind.packages)

    def refuse_changed_inputs(self, folder: RunFolder, *, files: bool = True) -> None:
        """Raise unless the model, the starting adapter and the `files` are still as they were pinned."""
        changed = self.kind.changed_weights(self.parent)
        if files and not changed:
            now = pin_inputs(self.kind)
            edited = (name for section, pins in self.inputs.items() for name, _ in pins.items() - now[section].items())
            changed = min(edited, default=None)
        if changed:
            raise InputError(f"{folder.config}: what is in {changed} has changed since this run was planned.")

    def concern(self, step: str) -> dict[str, Any]:
        """All that a step depends on. DVC runs the step again when this changes."""
        task_code = task_code_version() if self.kind.uses_task_code else None
        code = self.code if step == "holdout" else {"task_code": task_code}
        return code | self._pinned(step) | _without_rounding(self.kind.settings(step))

    def identity(self, step: str) -> dict[str, Any]:
        """What a step's results are known by: its resolved settings and its files, without the code and API keys."""
        return self._pinned(step) | without_key_variables(_without_rounding(self.kind.settings(step)))

    @property
    def identities(self) -> dict[str, dict[str, Any]]:
        """Those of the results that outlast a change of code: the rounds, the hold-out's tasks and the other splits."""
        tasks = flatten(self.identity("tasks"))
        return {
            # `rounds` only says where to stop.
            "train": self.identity("train") | {"rounds": None},
            "holdout_split": tasks,
            # Or DVC would train again for another size of hold-out, as these files' bytes would change.
            "other_splits": tasks | {"evaluation.size": None},
        }

    @property
    def keys(self) -> dict[str, str]:
        return {name: digest(identity) for name, identity in self.identities.items()} | self.stored_keys

    def key(self, *steps: str) -> str:
        """The hash that the results of "train", "holdout" or both are stored and reused under."""
        # Scoring is cheap to redo, and before and after must come from the same code.
        keys = [digest(self.concern(step)) if step == "holdout" else self.keys[step] for step in steps]
        return keys[0] if len(keys) == 1 else digest(*keys)

    def split_key(self, name: str) -> str:
        return self.keys["holdout_split" if name == "holdout" else "other_splits"]

    @property
    def variant(self) -> str:
        """A short hash that tells apart the folders of runs that have one name."""
        return digest(self.identity("train"), self.identity("holdout"))[:8]

    def _pinned(self, step: str) -> dict[str, Any]:
        pinned: dict[str, Any] = {"inputs": self._files(step), "sources": self.sources}
        if step != "tasks":
            pinned["parent"] = self.parent
        if step == "train":
            pinned["phase_order"] = list(self.config.phases)
        return pinned

    def _files(self, step: str) -> dict[str, str]:
        return {name: pin for section in _INPUTS[step] for name, pin in self.inputs[section].items()}

    def lineage(self, folder: RunFolder, rounds: int) -> dict[str, Any]:
        """Where the policy came from, as it was after `rounds`. It names no time or machine, so equal runs agree."""
        own = self.kind.lineage(folder, rounds, self.parent)
        own["data"]["files"] = self._files("train")
        return {"pipeline": self.name, "round": rounds, **own, "config": self.kind.settings("train"), "code": self.code}

    def write(self, folder: RunFolder) -> None:
        """Store config.json, and the concern of each step."""
        has_rounds = folder.finished_rounds() and folder.config.exists()
        if has_rounds and (changes := differences(read_json(folder.config), self.code)):
            logger.warning("The code has changed since the stored rounds were trained (%s).", changes)
            # Or the run would pass for one that this code had finished.
            folder.report.unlink(missing_ok=True)
        if keys := keys_in(self.config):
            logger.info("Taken for keys, which are not stored and may change before a resume: %s.", ", ".join(keys))
        if kept := differences(self.config.model_dump(mode="json"), self.newer_defaults):
            logger.info("A default has changed since this run began (%s). The run keeps the old value.", kept)
        self.say_what_is_fitted()
        write_json(folder.config, self.as_stored())
        self.remember(folder)
        for step in _INPUTS:
            write_json(folder.plan(step), self.concern(step))

    def say_what_is_fitted(self) -> None:
        values, lines = flatten(self.config.model_dump(mode="json")), {}
        for key, reason in self.fitted.items():
            # An algorithm and a verifier go by their names.
            own = next(each for each in (key, f"{key}.name", f"{key}.0.name") if each in values)
            shown = values[own] if isinstance(values[own], str) else json.dumps(values[own])
            lines[f"{own.removesuffix('.0.name')}: {shown}"] = reason
        if lines:
            width = max(map(len, lines))
            listed = "".join(f"\n  {line:<{width}}  # {reason}" for line, reason in lines.items())
            logger.info("These keys are fitted to the tasks and this machine. State one to change it.%s", listed)

    def remember(self, folder: RunFolder) -> None:
        """Keep a copy of config.json out of DVC's reach, for rounds that are set aside and come back."""
        write_json(remembered(folder, self.key("train")).config, self.as_stored())

    def as_stored(self) -> dict[str, Any]:
        config = self.config.model_dump(mode="json", exclude={"schedule"})
        if self.config.tracking:
            # DVC's stages read it from here. Only `report` depends on this file, and gives a new tracker the rounds.
            config["tracking"] = [tracker.model_dump(exclude_none=True) for tracker in self.config.tracking]
        return {
            "pipeline": self.name,
            "config": config,
            "parent": self.parent,
            "inputs": self.inputs,
            "sources": self.sources,
            "stated": [key for key in self.stated if not key.startswith("schedule")],
            "fitted": self.fitted,
            "keys": self.keys,
            **self.code,
        }


def remembered(folder: RunFolder, key: str) -> RunFolder:
    """The folder that holds the config.json of the rounds with this key."""
    return RunFolder(folder.work / "plans" / key)


def pin_inputs(kind: Kind) -> Inputs:
    """Hash the files that a pipeline names, and the options whose values are not stored."""
    inputs = kind.pin_files()
    inputs["reward"] |= pin_options(kind.config)
    return inputs


def _without_rounding(settings: dict[str, Any]) -> dict[str, Any]:
    """Drop the token budgets. They change only the rounding, and a run that is out of memory needs them lowered."""
    for own in (settings, *settings.get("phases", {}).values()):
        own.get("training", {}).pop("micro_batch_tokens", None)
        own.get("sampler", {}).pop("batch_tokens", None)
    return settings


def flatten(values: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Give each value under its dotted key. The sections in a list go by their index, and an empty one is a value."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        is_entries = isinstance(value, list) and all(isinstance(entry, dict) for entry in value)
        if value and (is_entries or isinstance(value, dict)):
            flat |= flatten(dict(enumerate(value)) if is_entries else value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def differences(stored: dict[str, Any], wanted: dict[str, Any]) -> str:
    """Name the first few keys of `wanted` whose stored value is another."""
    old, new = flatten(stored), flatten(wanted)
    changed = [key for key in new if old.get(key) != new[key] and (key in old or new[key] not in ({}, []))]
    return "; ".join(_describe_change(key, old.get(key), new[key]) for key in changed[:5])


def _describe_change(key: str, old: object, new: object) -> str:
    if key.startswith("inputs."):
        # The values are hashes, which tell a reader nothing.
        return f"{key.removeprefix('inputs.')} {'has changed' if old and new else 'is new' if new else 'is not used'}"
    return f"{key} was {old}, is {new}"


def stated_keys(config: Section) -> list[str]:
    """The dotted keys that were given a value, by the pipeline or by pinning. The others hold defaults."""
    return sorted(flatten(config.model_dump(mode="json", exclude_unset=True)))


def with_old_defaults(value: Any, old: Any, stated: Collection[str], prefix: str = "") -> Any:
    """Return the settings `value`, with the value from `old` at every key that is not `stated`."""

    def merged(key: object, own: Any, earlier: Any) -> Any:
        return with_old_defaults(own, earlier, stated, f"{prefix}{key}.")

    if isinstance(old, StoredAlgorithm) and old.name == value.name:
        # If its file has changed so far that this fails, it is another run anyway.
        with suppress(ValidationError):
            old = type(value).model_validate(old.model_dump())
    if isinstance(old, Algorithm) and type(value) is not type(old) and f"{prefix}name" not in stated:
        # The default algorithm is another now. If the old one lacks a stated key, it is another run anyway.
        with suppress(ValidationError):
            value = type(old).model_validate(value.model_dump(exclude_unset=True))
    if isinstance(value, Section) and type(value) is type(old):
        # One that is never dumped is no setting of the run's.
        fields = [key for key, about in type(value).model_fields.items() if not about.exclude]
        kept = value.model_copy(update={key: merged(key, getattr(value, key), getattr(old, key)) for key in fields})
        # `model_copy` counts every update as stated.
        kept.model_fields_set.intersection_update(value.model_fields_set)
        return kept
    if not any(f"{key}.".startswith(prefix) for key in stated):
        return old
    if isinstance(value, list) and isinstance(old, list) and len(value) == len(old):
        return [merged(i, own, old[i]) if isinstance(own, Section) else own for i, own in enumerate(value)]
    if isinstance(value, dict) and isinstance(old, dict):
        return {
            key: merged(key, own, old[key]) if isinstance(own, Section) and key in old else own
            for key, own in value.items()
        }
    return value
