"""A pipeline resolved for one run, and frozen into one file for each step that depends on it."""

import logging
from dataclasses import dataclass, field
from typing import Any

from verigrad.config.credentials import keys_in, pin_options
from verigrad.config.function_options import without_key_variables
from verigrad.config.schema import Pipeline
from verigrad.loop.code_version import describe_code
from verigrad.loop.identity import beyond_defaults, differences, flatten
from verigrad.loop.kind import Kind
from verigrad.loop.planner import Inputs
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
    # By today's key of training, the one that stored rounds have. Release 0.1.0 hashed API keys into it.
    former_keys: dict[str, str] = field(default_factory=dict)

    @property
    def config(self) -> Pipeline:
        return self.kind.config

    @property
    def code(self) -> dict[str, Any]:
        return describe_code(self.kind.planner.packages)

    def refuse_changed_inputs(self, folder: RunFolder, *, files: bool = True) -> None:
        """Raise unless the model, the starting adapter and the `files` are still as they were pinned."""
        changed = self.kind.planner.changed_weights(self.parent)
        if files and not changed:
            now = flatten(pin_inputs(self.kind))
            pins = flatten(self.inputs).items()
            changed = next((name.partition(".")[2] for name, pin in pins if now.get(name) != pin), None)
        if changed:
            raise InputError(f"{folder.config}: what is in {changed} has changed since this run was planned.")

    def settings(self, step: str) -> dict[str, Any]:
        """The settings that a step depends on, with the values that follow from them."""
        return self.kind.planner.settings(step) | self._derived(step)

    def concern(self, step: str) -> dict[str, Any]:
        """All that a step depends on. DVC runs the step again when this changes."""
        code = self.code if step == "holdout" else {"task_code": self.kind.planner.task_code}
        return code | self._pinned(step) | _without_rounding(self.settings(step))

    def identity(self, step: str, *, with_keys: bool = False) -> dict[str, Any]:
        """The part of that which the user chose. It holds no code and no default, so it outlasts a release."""
        settings = self.kind.planner.settings(step)
        if with_keys:
            whole = self.config.model_dump()
            settings |= {name: whole[name] for name in settings.keys() & {"tasks", "reward", "environment"}}
        chosen = beyond_defaults(self.config, _without_rounding(settings))
        return self._pinned(step) | (chosen if with_keys else without_key_variables(chosen)) | self._derived(step)

    def key(self, *steps: str) -> str:
        """The hash that these steps' results are stored and reused under. `rounds` only says where to stop."""
        # Scoring is cheap to redo, and before and after must come from the same code.
        parts = (self.concern(step) if step == "holdout" else self.identity(step) for step in steps)
        key = digest(*(part | {"rounds": None} for part in parts))
        return self.former_keys.get(key, key)

    def split_key(self, name: str) -> str:
        """The same for a split. Only the hold-out's has its size, so that the others keep their bytes for DVC."""
        chosen = flatten(self.identity("tasks"))
        return digest({key: value for key, value in chosen.items() if name == "holdout" or key != "evaluation.size"})

    @property
    def variant(self) -> str:
        """A short hash that tells apart the folders of runs that have one name."""
        return digest(self.identity("train"), self.identity("holdout"))[:8]

    def _derived(self, step: str) -> dict[str, Any]:
        seed = {} if step == "train" else {"seed": self.config.evaluation_seed}
        return seed | self.kind.planner.derived(step)

    def _pinned(self, step: str) -> dict[str, Any]:
        pinned: dict[str, Any] = {"inputs": self._files(step), "sources": self.kind.planner.sources}
        if step != "tasks":
            pinned["parent"] = self.parent
        if step == "train":
            pinned["phase_order"] = list(self.config.phases)
        return pinned

    def _files(self, step: str) -> dict[str, str]:
        return {name: pin for section in _INPUTS[step] for name, pin in self.inputs[section].items()}

    def lineage(self, folder: RunFolder, rounds: int) -> dict[str, Any]:
        """Where the policy came from, as it was after `rounds`. It names no time or machine, so equal runs agree."""
        own = self.kind.planner.lineage(folder, rounds, self.parent)
        own["data"]["files"] = self._files("train")
        return {"pipeline": self.name, "round": rounds, **own, "config": self.settings("train"), "code": self.code}

    def write(self, folder: RunFolder) -> None:
        """Store config.json, and the concern of each step."""
        has_rounds = folder.finished_rounds() and folder.config.exists()
        if has_rounds and (changes := differences(read_json(folder.config), self.code)):
            logger.warning("The code has changed since the stored rounds were trained (%s).", changes)
            # Or the run would pass for one that this code had finished.
            folder.report.unlink(missing_ok=True)
        if keys := keys_in(self.config):
            logger.info("Taken for keys, which are not stored and may change before a resume: %s.", ", ".join(keys))
        config = self.config.model_dump(mode="json", exclude={"schedule"})
        stored = {"pipeline": self.name, "config": config, "parent": self.parent, "inputs": self.inputs, **self.code}
        write_json(folder.config, stored | ({"former_keys": self.former_keys} if self.former_keys else {}))
        for step in _INPUTS:
            write_json(folder.plan(step), self.concern(step))


def pin_inputs(kind: Kind) -> Inputs:
    """Hash the files that a pipeline names, and the options whose values are not stored."""
    inputs = kind.planner.pin_files()
    inputs["reward"] |= pin_options(kind.config)
    return inputs


def _without_rounding(settings: dict[str, Any]) -> dict[str, Any]:
    """Drop the token budgets. They change only the rounding, and a run that is out of memory needs them lowered."""
    for own in (settings, *settings.get("phases", {}).values()):
        own.get("training", {}).pop("micro_batch_tokens", None)
        own.get("sampler", {}).pop("batch_tokens", None)
    return settings
