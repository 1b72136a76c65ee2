"""Hash the policy and the files that a pipeline reads, so that a change to one is never silently resumed over."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from verigrad.config.algorithms import Dpo, Sft
from verigrad.config.kinds import is_control
from verigrad.config.pipelines_file import PipelinesFile
from verigrad.config.schema import Pipeline
from verigrad.config.yaml_document import KeyPath
from verigrad.control.settings import ControlPipeline, Environment
from verigrad.envs.rewards.verifier_files import pin_verifier
from verigrad.envs.sources.locate import Snapshot, locate, locate_in, pin_files
from verigrad.model.pinning import pin_adapter, pin_model
from verigrad.store.files import read_json
from verigrad.store.integrity import check_adapter
from verigrad.store.run_folder import LINEAGE
from verigrad.text.settings import TextPipeline
from verigrad.util.errors import InputError
from verigrad.util.user_code import file_of, names_function, pin_code

# By the section that names them, and then by name.
Inputs = dict[str, dict[str, str]]


class UnpinnedError(InputError):
    """What a key names cannot be found or read."""

    def __init__(self, key: KeyPath, cause: str) -> None:
        super().__init__(cause)
        self.key = key


@contextmanager
def pinning(*key: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise UnpinnedError(key, str(error)) from error


@contextmanager
def placing(pipelines: PipelinesFile, name: str, overrides: Sequence[str]) -> Iterator[None]:
    """Says where the key that could not be pinned was written."""
    try:
        yield
    except UnpinnedError as error:
        raise InputError(f"{pipelines.place_of(name, overrides, error.key)}: {error}") from error


def pin_policy(config: TextPipeline) -> tuple[TextPipeline, str | None]:
    """With the model's revision, and the starting adapter's hash. An adapter of verigrad's keeps its own model."""
    model, start, base = config.model, config.lora.start, {}
    with pinning("lora", "start"):
        if start and os.path.isdir(start):  # noqa: PTH112 - Path.is_dir raises on a name that is too long for a file
            check_adapter(Path(start))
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


def pin_inputs(config: Pipeline) -> Inputs:
    inputs: Inputs = {"tasks": {}, "reward": {}, "benchmarks": {}, "algorithm": {}}
    if isinstance(config, ControlPipeline):
        return inputs | {"tasks": _pin_environment(config.environment)}
    assert isinstance(config, TextPipeline)
    snapshot = config.tasks.snapshot
    if snapshot:
        with pinning("tasks", "snapshot"):
            inputs["tasks"][snapshot] = Snapshot(snapshot).pin()
    sections = {"tasks": config.tasks.entries, "retention": config.retention.sources}
    for section, source in ((section, source) for section, entries in sections.items() for source in entries):
        with pinning(section, "sources"):
            if names_function(source.name):
                inputs["tasks"][str(file_of(source.name))] = pin_code(source.name)
            elif not source.is_generated:
                for path, subset in source.locations:
                    # Two subsets of one source share its name.
                    inputs["tasks"][path] = inputs["tasks"].get(path, "") + pin_files(locate_in(snapshot, path, subset))
        with pinning(*((section, "sources") if source.verifiers else ("reward", "verifiers"))):
            for verifier in source.verifiers or config.reward.verifiers:
                inputs["reward"] |= pin_verifier(verifier)
    for entry in config.benchmarks.sets:
        from verigrad.envs.sources.benchmarks import benchmark_files

        with pinning("benchmarks", "sets"):
            inputs["benchmarks"][entry.path or entry.name] = pin_files(benchmark_files(entry))
    for name, phase in config.by_phase.items():
        inputs["algorithm"] |= _pin_given(phase, *(("phases", name) if name else ()))
    return inputs


def _pin_environment(settings: Environment) -> dict[str, str]:
    """Makes it too, so that a fault is found before anything is written."""
    from verigrad.control.simulation import Simulation

    with pinning("environment", "name"):
        Simulation(settings).close()
        return {str(file_of(settings.name)): pin_code(settings.name)} if names_function(settings.name) else {}


def _pin_given(config: TextPipeline, *place: str) -> dict[str, str]:
    """Reads them too, so that a fault is found before the model loads."""
    if not (rule := config.algorithm).is_given_answers:
        return {}
    from verigrad.envs.sources.given import pin_rollouts, read_pairs

    if isinstance(rule, Dpo) and rule.pairs:
        with pinning(*place, "algorithm", "pairs"):
            read_pairs(rule.pairs)
            return {rule.pairs: pin_files(locate(rule.pairs, None))}
    with pinning(*place, "algorithm", "run"):
        return {rule.run: pin_rollouts(rule.run)} if isinstance(rule, Sft) and rule.run else {}
