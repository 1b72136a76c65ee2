"""A pipeline resolved for one run, and frozen into one file for each step that depends on it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from verigrad import __version__
from verigrad.config.pipelines_file import PipelinesFile
from verigrad.config.schema import Pipeline
from verigrad.errors import InputError
from verigrad.hashing import digest
from verigrad.policy.locate import pin_model
from verigrad.store.files import read_json, write_json
from verigrad.store.run_folder import RunFolder

_LIBRARY = Path(__file__).resolve().parents[1]
_PACKAGES = ("verigrad", "torch", "transformers", "peft", "pyarrow")
_FOR_TASKS = {"seed": True, "tasks": True, "prompt": {"examples"}, "evaluation": {"size", "validation_size"}}
_FOR_HOLDOUT = {
    **_FOR_TASKS,
    "model": True,
    "prompt": True,
    "sampler": True,
    "evaluation": {"size", "k", "temperature"},
}
# What each step depends on, as arguments of `model_dump`.
_CONCERNS: dict[str, dict[str, Any]] = {
    "tasks": {"include": _FOR_TASKS},
    "holdout": {"include": _FOR_HOLDOUT},
    "train": {"exclude": {"evaluation": {"size", "k", "temperature"}}},
}


@dataclass(frozen=True)
class Plan:
    name: str
    config: Pipeline

    @classmethod
    def resolve(cls, pipelines: PipelinesFile, name: str, overrides: Sequence[str] = ()) -> "Plan":
        config = pipelines.resolve(name, overrides)
        try:
            revision = pin_model(config.model.name, config.model.revision)
        except InputError as error:
            raise InputError(f"{pipelines.place_of(name, overrides, ('model', 'name'))}: {error}") from error
        model = config.model.model_copy(update={"revision": revision})
        return cls(name, config.model_copy(update={"model": model}))

    @classmethod
    def read(cls, folder: RunFolder) -> "Plan":
        stored = read_json(folder.config)
        if stored.get("task_code") != task_code_version():
            raise InputError(
                f"{folder.config}: a task family or verifier has changed since this plan. Use `dvc repro --force`."
            )
        try:
            return cls(stored["pipeline"], Pipeline.model_validate(stored["config"]))
        except (KeyError, ValidationError) as error:
            raise InputError(f"{folder.config}: is not a configuration that verigrad wrote.") from error

    def concern(self, step: str) -> dict[str, Any]:
        code = {"verigrad": __version__, "task_code": task_code_version()}
        return {**code, **self.config.model_dump(mode="json", **_CONCERNS[step])}

    def key(self, *steps: str) -> str:
        """Stored results are reused only under the key that they were made with."""
        return digest(*map(self.concern, steps))

    def write(self, folder: RunFolder) -> None:
        packages = {package: version(package) for package in _PACKAGES}
        config = self.config.model_dump(mode="json")
        write_json(
            folder.config,
            {"pipeline": self.name, "config": config, "packages": packages, "task_code": task_code_version()},
        )
        for step in _CONCERNS:
            write_json(folder.plan(step), self.concern(step))

    def refuse_to_overwrite(self, folder: RunFolder) -> None:
        """Raise unless the folder is free, holds no trained round, or holds this very run."""
        folder.refuse_foreign_files()
        if _key_of_training(folder) in (None, self.key("train")):
            return
        wanted = _flatten(self.concern("train"))
        stored = _flatten(read_json(folder.plan("train"))) if folder.plan("train").exists() else wanted
        changes = [f"{key} was {stored.get(key)}, is {new}" for key, new in wanted.items() if stored.get(key) != new]
        raise InputError(
            f"{folder.path}: holds a run with other settings ({'; '.join(changes[:5]) or 'those of an earlier plan'}). "
            "Choose another folder with --out, or delete this one."
        )


def _key_of_training(folder: RunFolder) -> str | None:
    """From the results themselves: `dvc repro` may have written a new plan beside old ones."""
    if folder.training.exists():
        return str(read_json(folder.training)["key"])
    if not (first_round := folder.round_table("metrics", 1)).exists():
        return None
    from verigrad.store.parquet import key_of, read_table

    return key_of(read_table(first_round, "metrics"))


@functools.cache
def task_code_version() -> str:
    """Changes with any edit to a task family or a verifier, which users make without a new release."""
    files = (path for folder in ("problems", "verifiers") for path in sorted((_LIBRARY / folder).glob("*.py")))
    return digest(*(path.read_text(encoding="utf-8") for path in files))


def _flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
