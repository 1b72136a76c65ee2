"""A pipeline resolved for one run, and frozen into one file for each step that depends on it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from verigrad import __version__
from verigrad.code_version import describe_code, task_code_version
from verigrad.config.control import ControlPipeline
from verigrad.config.kinds import AnyPipeline, class_for, is_control
from verigrad.config.pipelines_file import PipelinesFile
from verigrad.config.schema import Pipeline
from verigrad.errors import InputError
from verigrad.hashing import digest
from verigrad.loop.inputs import Inputs, UnpinnedError, pin_inputs, pinning
from verigrad.policy.locate import pin_adapter, pin_model
from verigrad.sampling.vllm.locate import require_vllm, with_chosen_sampler
from verigrad.store.files import read_json, write_json
from verigrad.store.run_folder import LINEAGE, RunFolder

logger = logging.getLogger(__name__)

_FOR_TASKS = {
    "tasks": {"families", "sources", "levels", "steps"},
    "prompt": {"examples"},
    "evaluation": {"size", "validation_size"},
}
_FOR_HOLDOUT = {
    **_FOR_TASKS,
    "model": True,
    "prompt": True,
    "sampler": True,
    "reward": True,
    "benchmarks": True,
    "evaluation": {"size", "k", "temperature"},
}
_NOT_FOR_TRAINING = {
    "evaluation": {"size", "k", "temperature", "perturbations", "epsilon"},
    "benchmarks": True,
    "schedule": True,
    "promotion": True,
}
# What each step depends on, as arguments of `model_dump`.
_CONCERNS: dict[str, dict[str, Any]] = {
    "tasks": {"include": _FOR_TASKS},
    "holdout": {"include": _FOR_HOLDOUT},
    "train": {"exclude": _NOT_FOR_TRAINING},
}
_CONTROL_CONCERNS: dict[str, dict[str, Any]] = {
    "tasks": {"include": {"evaluation": {"size", "validation_size"}}},
    "holdout": {"include": {"environment": True, "model": True, "evaluation": {"size", "epsilon", "radii"}}},
    "train": {"exclude": {"evaluation": {"size", "radii"}}},
}
# The sections whose files each step depends on.
_INPUTS = {"tasks": ("tasks",), "holdout": ("tasks", "reward", "benchmarks"), "train": ("tasks", "reward", "algorithm")}


class OtherRunError(InputError):
    """A folder holds rounds that the plan cannot go on from."""


@dataclass(frozen=True)
class Plan:
    name: str
    config: AnyPipeline
    # A hash of the weights that `lora.start` names.
    parent: str | None
    inputs: Inputs

    @property
    def text(self) -> Pipeline:
        """The settings, for what only a language model has."""
        return require_text(self.config, self.name)

    @property
    def code(self) -> dict[str, Any]:
        return describe_code(self.config.kind)

    @classmethod
    def resolve(cls, pipelines: PipelinesFile, name: str, overrides: Sequence[str] = ()) -> "Plan":
        config = pipelines.resolve(name, overrides)
        try:
            return cls.pinned(name, config)
        except UnpinnedError as error:
            raise InputError(f"{pipelines.place_of(name, overrides, error.key)}: {error}") from error

    @classmethod
    def pinned(cls, name: str, config: AnyPipeline) -> "Plan":
        """Fix the exact model, sampler, starting adapter and files."""
        if isinstance(config, ControlPipeline):
            return cls(name, config, None, pin_inputs(config))
        inputs, config = pin_inputs(config), with_chosen_sampler(config)
        if config.sampler.name == "vllm" and not config.sampler.vllm.urls:
            with pinning("sampler", "name"):
                require_vllm(config.sampler.vllm.command)
        return cls(name, *pin_policy(config), inputs)

    @classmethod
    def read(cls, folder: RunFolder) -> "Plan":
        stored = read_json(folder.config)
        try:
            config = class_for(stored["config"]).model_validate(stored["config"])
            return cls(stored["pipeline"], config, stored["parent"], stored["inputs"])
        except (KeyError, TypeError, ValidationError) as error:
            raise InputError(f"{folder.config}: is not a configuration that verigrad wrote.") from error

    def refuse_changed_inputs(self, folder: RunFolder, *, files: bool = True) -> None:
        """For a plan that was read back: what it names must still be as it was."""
        config, parent = pin_policy(self.config) if isinstance(self.config, Pipeline) else (self.config, None)
        now = Plan(self.name, config, parent, pin_inputs(config) if files else self.inputs)
        if changed := [name for name, pin in self._pins().items() if now._pins().get(name) != pin]:
            raise InputError(f"{folder.config}: what is in {changed[0]} has changed since this run was planned.")

    def _pins(self) -> dict[str | None, str | None]:
        files: dict[str | None, str | None] = {name: pin for pins in self.inputs.values() for name, pin in pins.items()}
        if isinstance(self.config, ControlPipeline):
            return files
        return {self.config.lora.start: self.parent, self.config.model.name: self.config.model.revision} | files

    def settings(self, step: str) -> dict[str, Any]:
        config = self.config
        if isinstance(config, ControlPipeline):
            # The untrained networks depend on the run's own seed.
            seeds = {"seed": config.evaluation_seed, **({"weights_seed": config.seed} if step == "holdout" else {})}
            return (seeds if step != "train" else {}) | config.model_dump(mode="json", **_CONTROL_CONCERNS[step])
        settings = config.model_dump(mode="json", **_CONCERNS[step])
        settings.get("sampler", {}).pop("vllm", None)
        if step == "holdout" and config.perturbations:
            settings["evaluation"] |= {"perturbations": config.perturbations, "epsilon": config.evaluation.epsilon}
        if step != "train":
            return {"seed": config.evaluation_seed, **settings}
        if self.inputs["algorithm"]:
            # Given answers to hold-out tasks are left out of training.
            settings["evaluation"]["size"] = config.evaluation.size
        return settings

    def concern(self, step: str) -> dict[str, Any]:
        # Scoring is cheap to redo, and before and after must come from the same code.
        extras = {
            "tasks": {},
            "holdout": {"parent": self.parent, **self.code},
            "train": {"parent": self.parent, "phase_order": list(self.config.phases)},
        }
        inputs = {name: pin for section in _INPUTS[step] for name, pin in self.inputs[section].items()}
        task_code = task_code_version() if isinstance(self.config, Pipeline) else None
        versions = {"verigrad": __version__, "task_code": task_code, "inputs": inputs}
        settings = self.settings(step)
        # These change only the rounding, and a run that is out of memory needs them lowered to go on.
        settings.get("training", {}).pop("micro_batch_tokens", None)
        settings.get("sampler", {}).pop("batch_tokens", None)
        return {**versions, **extras[step], **settings}

    def key(self, *steps: str) -> str:
        """Stored results are reused only under the key that they were made with. `rounds` only says where to stop."""
        return digest(*(self.concern(step) | {"rounds": None} for step in steps))

    @property
    def variant(self) -> str:
        """Tells apart the folders of runs that have one name."""
        return digest(self.settings("train"), self.settings("holdout"), self.key("train"))[:8]

    def write(self, folder: RunFolder) -> None:
        has_rounds = folder.finished_rounds() and folder.config.exists()
        if has_rounds and (changes := _differences(read_json(folder.config), self.code)):
            logger.warning("The code has changed since the stored rounds were trained (%s).", changes)
        config = self.config.model_dump(mode="json", exclude={"schedule"})
        write_json(
            folder.config,
            {"pipeline": self.name, "config": config, "parent": self.parent, "inputs": self.inputs, **self.code},
        )
        for step in _CONCERNS:
            write_json(folder.plan(step), self.concern(step))

    def refuse_to_overwrite(self, folder: RunFolder) -> None:
        """Raise unless the folder is free, holds no finished round, or holds this very run."""
        folder.refuse_foreign_files()
        advice = "Choose another folder with --out, or delete this one."
        if _key_of_training(folder) not in (None, self.key("train")):
            raise OtherRunError(f"{folder.path}: holds a run with other settings ({self._changes(folder)}). {advice}")
        if (finished := folder.finished_rounds()) > self.config.total_rounds:
            now = self.config.total_rounds
            raise OtherRunError(f"{folder.path}: holds {finished} finished rounds, and rounds is now {now}. {advice}")

    def _changes(self, folder: RunFolder) -> str:
        wanted = {key: value for key, value in self.concern("train").items() if key != "rounds"}
        stored = read_json(folder.plan("train")) if folder.plan("train").exists() else wanted
        return _differences(stored, wanted) or "those of an earlier plan"


def require_text(config: AnyPipeline, name: object) -> Pipeline:
    if isinstance(config, ControlPipeline):
        raise InputError(f"{name}: trains in the environment {config.subject}, and this is only for language models.")
    return config


def pin_policy(config: Pipeline) -> tuple[Pipeline, str | None]:
    """With the model's revision, and the starting adapter's hash. An adapter of verigrad's keeps its own model."""
    model, start, base = config.model, config.lora.start, {}
    with pinning("lora", "start"):
        parent = start and pin_adapter(Path(start))
        if start and (Path(start) / LINEAGE).exists():
            if is_control(settings := read_json(Path(start) / LINEAGE)["config"]):
                raise InputError(f"lora.start: {start} is a control policy, and not a language model's adapter.")
            base = settings["model"]
    inherited = base["revision"] if base.get("name") == model.name else None
    with pinning("model", "name"):
        revision = pin_model(model.name, model.revision or inherited)
    if base and base["revision"] != revision:
        cause = f"{start} was trained on {base['name']} at {base['revision']}, not on {model.name} at {revision}."
        raise UnpinnedError(("lora", "start"), f"lora.start: {cause}")
    return config.model_copy(update={"model": model.model_copy(update={"revision": revision})}), parent


def _differences(stored: dict[str, Any], wanted: dict[str, Any]) -> str:
    old, new = _flatten(stored), _flatten(wanted)
    return "; ".join([f"{key} was {old.get(key)}, is {new[key]}" for key in new if old.get(key) != new[key]][:5])


def _key_of_training(folder: RunFolder) -> str | None:
    """From the results themselves: `dvc repro` may have written a new plan beside old ones."""
    if folder.training.exists():
        return str(read_json(folder.training)["key"])
    if not folder.finished_rounds():
        return None
    from verigrad.store.stored_rounds import key_of_rounds

    return key_of_rounds(folder)


def _flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
