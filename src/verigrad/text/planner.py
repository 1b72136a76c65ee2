"""What each step of a text run depends on: its settings, its model and its files."""

import os
from pathlib import Path
from typing import Any, ClassVar

from verigrad.algorithms.algorithm import Algorithm
from verigrad.config.text_settings import SourceEntry
from verigrad.envs.rewards.verifier_process import pin_verifier
from verigrad.envs.sources.locate import Snapshot, locate, locate_in, pin_files
from verigrad.loop.planner import Inputs, Planner, UnpinnedError, pinning
from verigrad.model.pinning import pin_adapter, pin_model
from verigrad.model.vllm.discovery import require_vllm, with_chosen_sampler
from verigrad.store.files import read_json
from verigrad.store.integrity import check_adapter
from verigrad.store.parquet import read_table
from verigrad.store.run_folder import LINEAGE, RunFolder
from verigrad.text.settings import TextPipeline
from verigrad.util.errors import InputError
from verigrad.util.hashing import digest
from verigrad.util.user_code import file_of, names_function, pin_code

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


class TextPlanner(Planner[TextPipeline]):
    packages = ("verigrad", "torch", "transformers", "peft", "pyarrow")
    sections: ClassVar = {
        "tasks": {"include": _FOR_TASKS},
        "holdout": {"include": _FOR_HOLDOUT},
        "train": {"exclude": _NOT_FOR_TRAINING},
    }
    uses_task_code = True

    @property
    def sources(self) -> list[str]:
        # A pipeline that lists none trains on every family that there is.
        return [entry.label for entry in self.config.tasks.entries]

    def settings(self, step: str) -> dict[str, Any]:
        config = self.config
        settings = super().settings(step)
        settings.get("sampler", {}).pop("vllm", None)
        settings.get("reward", {}).pop("retry_seconds", None)
        if step == "holdout" and config.perturbations:
            settings["evaluation"]["epsilon"] = config.evaluation.epsilon
            settings["perturbations"] = config.perturbations
        if step == "tasks" and config.prompt.columns:
            # They are read as parts of a file's tasks.
            settings["columns"] = list(config.prompt.columns)
        answers = (phase.algorithm.given for phase in config.by_phase.values())
        if step == "train" and any(given and given.path for given in answers):
            # Given answers to hold-out tasks are left out of training.
            settings["evaluation"]["size"] = config.evaluation.size
        return settings

    def pin_files(self) -> Inputs:
        config = self.config
        inputs: Inputs = {"tasks": {}, "reward": {}, "benchmarks": {}, "algorithm": {}}
        if config.tasks.snapshot:
            with pinning("tasks", "snapshot"):
                inputs["tasks"][config.tasks.snapshot] = Snapshot(config.tasks.snapshot).pin()
        for source in config.tasks.entries:
            self._pin_source("tasks", source, inputs)
        for source in config.retention.sources:
            self._pin_source("retention", source, inputs)
        for entry in config.benchmarks.sets:
            from verigrad.envs.sources.benchmarks import benchmark_files

            with pinning("benchmarks", "sets"):
                inputs["benchmarks"][entry.path or entry.name] = pin_files(benchmark_files(entry))
        for name, phase in config.by_phase.items():
            inputs["algorithm"] |= _pin_algorithm(phase.algorithm, *(("phases", name) if name else ()))
        return inputs

    def _pin_source(self, section: str, source: SourceEntry, inputs: Inputs) -> None:
        """Add the hashes of a source's files and of its verifiers' to `inputs`."""
        with pinning(section, "sources"):
            if names_function(source.name):
                inputs["tasks"][str(file_of(source.name))] = pin_code(source.name)
            elif not source.is_generated:
                for path, subset in source.locations:
                    files = locate_in(self.config.tasks.snapshot, path, subset)
                    # Two subsets of one source share its name.
                    inputs["tasks"][path] = inputs["tasks"].get(path, "") + pin_files(files)
        with pinning(*((section, "sources") if source.verifiers else ("reward", "verifiers"))):
            for verifier in source.verifiers or self.config.reward.verifiers:
                inputs["reward"] |= pin_verifier(verifier)

    def pin(self) -> tuple[TextPipeline, str | None]:
        config = with_chosen_sampler(self.config)
        if config.sampler.name == "vllm" and not config.sampler.vllm.urls:
            with pinning("sampler", "name"):
                require_vllm(config.sampler.vllm.command)
        return pin_policy(config)

    def changed_weights(self, parent: str | None) -> str | None:
        config, now = pin_policy(self.config)
        if now != parent:
            return config.lora.start
        return None if config.model.revision == self.config.model.revision else config.model.name

    def lineage(self, folder: RunFolder, rounds: int, parent: str | None) -> dict[str, Any]:
        data: dict[str, Any] = {"tasks_drawn": 0, "tasks": None}
        for number in range(1, rounds + 1):
            tasks = read_table(folder.round_table("tasks", number), "tasks").to_pylist()
            data["tasks_drawn"] += len(tasks)
            data["tasks"] = digest(data["tasks"] or "", tasks)
        for name in ("examples", "validation"):
            data[name] = digest(read_table(folder.split(name), "split").to_pylist())
        return {"parent": parent and {"adapter": self.config.lora.start, "weights": parent}, "data": data}


def pin_policy(config: TextPipeline) -> tuple[TextPipeline, str | None]:
    """Return the settings with the model's revision, and the starting adapter's hash.

    An adapter of verigrad's keeps the revision that it was trained on.
    """
    model = config.model
    start = config.lora.start
    with pinning("lora", "start"):
        if start and os.path.isdir(start):  # noqa: PTH112 - Path.is_dir raises on a name that is too long for a file
            check_adapter(Path(start))
        parent = start and pin_adapter(Path(start))
        base = _model_under(start) if start else {}
    inherited = base["revision"] if base.get("name") == model.name else None
    with pinning("model", "name"):
        revision = pin_model(model.name, model.revision or inherited)
    if base and base["revision"] != revision:
        cause = f"{start} was trained on {base['name']} at {base['revision']}, not on {model.name} at {revision}."
        raise UnpinnedError(("lora", "start"), f"lora.start: {cause}")
    return config.model_copy(update={"model": model.model_copy(update={"revision": revision})}), parent


def _model_under(adapter: str) -> dict[str, Any]:
    """The `model` section that an adapter was trained with. It is empty for another tool's adapter."""
    lineage = Path(adapter) / LINEAGE
    if not lineage.exists():
        return {}
    settings = read_json(lineage)["config"]
    if "environment" in settings:
        raise InputError(f"lora.start: {adapter} is a control policy, and not a language model's adapter.")
    return dict(settings["model"])


def _pin_algorithm(algorithm: Algorithm, *place: str) -> dict[str, str]:
    """Hash a user's algorithm, and the answers that it is given. Pairs are read too, to find a fault early."""
    pins, given = {}, algorithm.given
    if names_function(algorithm.name):
        with pinning(*place, "algorithm", "name"):
            pins[str(file_of(algorithm.name))] = pin_code(algorithm.name)
    if given and given.path:
        from verigrad.envs.sources.given import pin_rollouts, read_pairs

        if given.source == "pairs":
            with pinning(*place, "algorithm", "pairs"):
                read_pairs(given.path)
                pins[given.path] = pin_files(locate(given.path, None))
        else:
            with pinning(*place, "algorithm", "run"):
                pins[given.path] = pin_rollouts(given.path)
    return pins
