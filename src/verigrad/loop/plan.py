"""A pipeline resolved for one run, and frozen into one file for each step that depends on it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import ValidationError

from verigrad.config.credentials import keys_in, pin_options
from verigrad.config.function_options import WITH_KEYS, without_key_variables
from verigrad.config.kinds import stored_pipeline
from verigrad.config.pipelines_file import PipelinesFile
from verigrad.config.schema import Pipeline
from verigrad.control.settings import ControlPipeline
from verigrad.experiments.kinds import kind_of, require_text
from verigrad.loop.code_version import describe_code, task_code_version
from verigrad.loop.identity import beyond_defaults, differences
from verigrad.loop.inputs import Inputs, pin_inputs, pin_policy, pinning, placing
from verigrad.loop.kind import Kind
from verigrad.model.vllm.discovery import require_vllm, with_chosen_sampler
from verigrad.store.files import read_json, write_json
from verigrad.store.run_folder import RunFolder
from verigrad.text.settings import TextPipeline
from verigrad.util.errors import InputError
from verigrad.util.hashing import digest

logger = logging.getLogger(__name__)

_FOR_TASKS = {
    "tasks": {"families", "sources", "levels", "steps", "snapshot"},
    # Their questions are kept out of the splits.
    "retention": {"sources"},
    "prompt": {"examples"},
    "evaluation": {"size", "validation_size"},
}
_FOR_HOLDOUT = {
    **_FOR_TASKS,
    "model": True,
    "prompt": True,
    "sampler": True,
    "reward": True,
    "retention": True,
    "benchmarks": True,
    "evaluation": {"size", "k", "temperature"},
}
_NOT_FOR_TRAINING = {
    "evaluation": {"size", "k", "temperature", "perturbations", "epsilon"},
    "retention": {"size", "prompt", "max_new_tokens", "stop"},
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


@dataclass(frozen=True)
class Plan:
    name: str
    config: Pipeline
    # A hash of the weights that `lora.start` names.
    parent: str | None
    inputs: Inputs
    # By today's key of training, the one that stored rounds have. Release 0.1.0 hashed API keys into it.
    former_keys: dict[str, str] = field(default_factory=dict)

    @property
    def kind(self) -> Kind:
        return kind_of(self.config)

    @property
    def text(self) -> TextPipeline:
        """The settings, for what only a language model has."""
        return require_text(self.config, self.name)

    @property
    def code(self) -> dict[str, Any]:
        return describe_code(self.config.kind)

    @classmethod
    def resolve(cls, pipelines: PipelinesFile, name: str, overrides: Sequence[str] = ()) -> "Plan":
        config = pipelines.resolve(name, overrides)
        with placing(pipelines, name, overrides):
            return cls.pinned(name, config)

    @classmethod
    def pinned(cls, name: str, config: Pipeline) -> "Plan":
        """Fix the exact model, sampler, starting adapter and files."""
        if isinstance(config, ControlPipeline):
            return cls(name, config, None, _pin_inputs(config))
        assert isinstance(config, TextPipeline)
        inputs, config = _pin_inputs(config), with_chosen_sampler(config)
        if config.sampler.name == "vllm" and not config.sampler.vllm.urls:
            with pinning("sampler", "name"):
                require_vllm(config.sampler.vllm.command)
        return cls(name, *pin_policy(config), inputs)

    @classmethod
    def read(cls, folder: RunFolder) -> "Plan":
        stored = read_json(folder.config)
        try:
            config = stored_pipeline(stored["config"])
            return cls(stored["pipeline"], config, stored["parent"], stored["inputs"], stored.get("former_keys", {}))
        except (AttributeError, KeyError, TypeError, ValidationError) as error:
            raise InputError(f"{folder.config}: is not a configuration that verigrad wrote.") from error

    def continuing(self, folder: RunFolder) -> "Plan":
        """This plan, able to go on from rounds that were stored while settings still held their API keys."""
        try:
            stored = Plan.read(folder)
        except InputError:
            return self
        if stored.config.model_dump_json(context=WITH_KEYS) == stored.config.model_dump_json():
            return replace(self, former_keys=stored.former_keys)
        former = digest(stored.identity("train", WITH_KEYS) | {"rounds": None})
        try:
            stored = replace(stored, inputs=_with_options(stored.inputs, stored.config))
        except InputError:
            return self
        return replace(self, former_keys={stored.key("train"): former})

    def refuse_changed_inputs(self, folder: RunFolder, *, files: bool = True) -> None:
        """For a plan that was read back: what it names must still be as it was."""
        config, parent = pin_policy(self.config) if isinstance(self.config, TextPipeline) else (self.config, None)
        now = Plan(self.name, config, parent, _pin_inputs(config) if files else self.inputs)
        if changed := [name for name, pin in self._pins().items() if now._pins().get(name) != pin]:
            raise InputError(f"{folder.config}: what is in {changed[0]} has changed since this run was planned.")

    def _pins(self) -> dict[str | None, str | None]:
        files: dict[str | None, str | None] = {name: pin for pins in self.inputs.values() for name, pin in pins.items()}
        if isinstance(self.config, ControlPipeline):
            return files
        assert isinstance(self.config, TextPipeline)
        return {self.config.lora.start: self.parent, self.config.model.name: self.config.model.revision} | files

    def settings(self, step: str) -> dict[str, Any]:
        return self._dumped(step) | self._derived(step)

    def concern(self, step: str) -> dict[str, Any]:
        """All that a step depends on. DVC runs the step again when this changes."""
        task_code = task_code_version() if isinstance(self.config, TextPipeline) else None
        code = self.code if step == "holdout" else {"task_code": task_code}
        return code | self._pinned(step) | _without_rounding(self.settings(step))

    def identity(self, step: str, context: str | None = None) -> dict[str, Any]:
        """The part of that which the user chose. It holds no code and no default, so it outlasts a release."""
        chosen = beyond_defaults(self.config, _without_rounding(self._dumped(step, context)))
        if context != WITH_KEYS:
            chosen = without_key_variables(chosen)
        return self._pinned(step) | chosen | self._derived(step)

    def key(self, *steps: str) -> str:
        """Stored results are reused only under the key that they were made with. `rounds` only says where to stop."""
        # Scoring is cheap to redo, and before and after must come from the same code.
        parts = (self.concern(step) if step == "holdout" else self.identity(step) for step in steps)
        key = digest(*(part | {"rounds": None} for part in parts))
        return self.former_keys.get(key, key)

    @property
    def variant(self) -> str:
        """Tells apart the folders of runs that have one name."""
        return digest(self.identity("train"), self.identity("holdout"))[:8]

    def _dumped(self, step: str, context: str | None = None) -> dict[str, Any]:
        config = self.config
        if isinstance(config, ControlPipeline):
            return config.model_dump(mode="json", context=context, **_CONTROL_CONCERNS[step])
        assert isinstance(config, TextPipeline)
        settings = config.model_dump(mode="json", context=context, **_CONCERNS[step])
        settings.get("sampler", {}).pop("vllm", None)
        settings.get("reward", {}).pop("retry_seconds", None)
        if step == "holdout" and config.perturbations:
            settings["evaluation"] |= {"epsilon": config.evaluation.epsilon}
        if step == "train" and self.inputs["algorithm"]:
            # Given answers to hold-out tasks are left out of training.
            settings["evaluation"]["size"] = config.evaluation.size
        return settings

    def _derived(self, step: str) -> dict[str, Any]:
        config = self.config
        if step == "train":
            return {}
        derived: dict[str, Any] = {"seed": config.evaluation_seed}
        if step == "tasks" and isinstance(config, TextPipeline) and config.prompt.columns:
            # They are read as parts of a file's tasks.
            derived["columns"] = list(config.prompt.columns)
        if step == "holdout" and isinstance(config, ControlPipeline):
            # The untrained networks depend on the run's own seed.
            derived["weights_seed"] = config.seed
        elif step == "holdout" and self.text.perturbations:
            derived["perturbations"] = self.text.perturbations
        return derived

    def _pinned(self, step: str) -> dict[str, Any]:
        config = self.config
        pinned: dict[str, Any] = {
            "inputs": {name: pin for section in _INPUTS[step] for name, pin in self.inputs[section].items()},
            # A pipeline that lists none trains on every family that there is.
            "sources": [entry.label for entry in config.tasks.entries] if isinstance(config, TextPipeline) else [],
        }
        if step != "tasks":
            pinned["parent"] = self.parent
        if step == "train":
            pinned["phase_order"] = list(config.phases)
        return pinned

    def write(self, folder: RunFolder) -> None:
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
        for step in _CONCERNS:
            write_json(folder.plan(step), self.concern(step))


def _pin_inputs(config: Pipeline) -> Inputs:
    return _with_options(pin_inputs(config), config)


def _with_options(inputs: Inputs, config: Pipeline) -> Inputs:
    """With the hashes of the options whose values the stored settings lack."""
    return inputs | {"reward": inputs["reward"] | pin_options(config)}


def _without_rounding(settings: dict[str, Any]) -> dict[str, Any]:
    """These change only the rounding, and a run that is out of memory needs them lowered to go on."""
    for own in (settings, *settings.get("phases", {}).values()):
        own.get("training", {}).pop("micro_batch_tokens", None)
        own.get("sampler", {}).pop("batch_tokens", None)
    return settings
