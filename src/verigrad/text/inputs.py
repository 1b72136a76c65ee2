"""Hash what a text pipeline names: its files, its model and its starting adapter."""

import os
from pathlib import Path
from typing import Any

from verigrad.algorithms.algorithm import Algorithm
from verigrad.config.pipelines_file import UnpinnedError, pinning
from verigrad.config.text_settings import Episodes, SourceEntry
from verigrad.envs.rewards.verifier_process import pin_verifier
from verigrad.envs.sources.benchmarks import benchmark_files
from verigrad.envs.sources.given import pin_rollouts, read_pairs
from verigrad.envs.sources.gym_source import GymSource
from verigrad.envs.sources.locate import Snapshot, locate, locate_in, pin_files
from verigrad.loop.kind import Inputs
from verigrad.model.pinning import pin_adapter, pin_model
from verigrad.problems.gym.generators import installed_version
from verigrad.store.files import read_json
from verigrad.store.integrity import check_adapter
from verigrad.store.run_folder import LINEAGE
from verigrad.text.settings import TextPipeline
from verigrad.util.errors import InputError
from verigrad.util.user_code import file_of, names_function, pin_code


def pin_inputs(config: TextPipeline) -> Inputs:
    inputs: Inputs = {"tasks": {}, "reward": {}, "benchmarks": {}, "algorithm": {}}
    if config.tasks.snapshot:
        with pinning("tasks", "snapshot"):
            inputs["tasks"][config.tasks.snapshot] = Snapshot(config.tasks.snapshot).pin()
    for source in config.tasks.entries:
        _pin_source(config, "tasks", source, inputs)
    for source in config.retention.sources:
        _pin_source(config, "retention", source, inputs)
    _pin_episodes(config.episodes, config.tasks.snapshot, inputs)
    for entry in config.benchmarks.sets:
        with pinning("benchmarks", "sets"):
            inputs["benchmarks"][entry.path or entry.name] = pin_files(benchmark_files(entry))
    for name, phase in config.by_phase.items():
        inputs["algorithm"] |= _pin_algorithm(phase.algorithm, *(("phases", name) if name else ()))
    return inputs


def _pin_source(config: TextPipeline, section: str, source: SourceEntry, inputs: Inputs) -> None:
    """Add the hashes of a source's files and of its verifiers' to `inputs`."""
    with pinning(section, "sources"):
        if names_function(source.name):
            inputs["tasks"][str(file_of(source.name))] = pin_code(source.name)
        elif source.is_reasoning_gym:
            # Refuses a name or an option, while its line is known.
            GymSource(source)
            inputs["tasks"]["the version of reasoning-gym"] = installed_version()
        elif not source.is_generated:
            for path, subset in source.locations:
                files = locate_in(config.tasks.snapshot, path, subset)
                # Two subsets of one source share its name.
                inputs["tasks"][path] = inputs["tasks"].get(path, "") + pin_files(files)
    with pinning(*((section, "sources") if source.verifiers else ("reward", "verifiers"))):
        for verifier in source.verifiers or config.reward.verifiers:
            inputs["reward"] |= pin_verifier(verifier)


def _pin_episodes(episodes: Episodes, snapshot: str | None, inputs: Inputs) -> None:
    """Tools change only what the model is told and paid. The environment and the examples are parts of the tasks."""
    with pinning("episodes", "tools"):
        inputs["reward"] |= {str(file_of(tool)): pin_code(tool) for tool in episodes.tools if names_function(tool)}
    if episodes.environment:
        with pinning("episodes", "environment"):
            inputs["tasks"][str(file_of(episodes.environment))] = pin_code(episodes.environment)
    if episodes.examples:
        with pinning("episodes", "examples"):
            inputs["tasks"].setdefault(episodes.examples, pin_files(locate_in(snapshot, episodes.examples, None)))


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
        if given.source == "pairs":
            with pinning(*place, "algorithm", "pairs"):
                read_pairs(given.path)
                pins[given.path] = pin_files(locate(given.path, None))
        else:
            with pinning(*place, "algorithm", "run"):
                pins[given.path] = pin_rollouts(given.path)
    return pins
