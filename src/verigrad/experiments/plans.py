"""Make a plan, read the one that a run or a policy was trained under, and tell whether one goes on from another."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from verigrad.config.comparison import UNCHANGED
from verigrad.config.credentials import pin_options
from verigrad.config.pipelines_file import PipelinesFile
from verigrad.config.schema import Pipeline
from verigrad.config.values import as_stored, is_stated, with_default
from verigrad.control.kind import ControlKind
from verigrad.control.settings import ControlPipeline
from verigrad.experiments.migration import migrate
from verigrad.loop.kind import Kind
from verigrad.loop.plan import Plan, differences, flatten, pin_inputs, remembered, stated_keys, with_old_defaults
from verigrad.loop.resuming import keys_of_rounds, other_settings
from verigrad.model.pinning import weights_file
from verigrad.store.files import read_json
from verigrad.store.run_folder import LINEAGE, RunFolder
from verigrad.text.kind import TextKind
from verigrad.text.settings import TextPipeline
from verigrad.text.trained_adapter import TrainedAdapter
from verigrad.util.errors import InputError

_Config = TypeVar("_Config", bound=Pipeline)


def settings_class(keys: Collection[str]) -> type[Pipeline]:
    """The class of a pipeline that has these top-level keys."""
    return ControlPipeline if "environment" in keys else TextPipeline


def kind_of(config: Pipeline) -> Kind:
    """The one place that chooses between the kinds of pipeline."""
    return ControlKind(config) if isinstance(config, ControlPipeline) else TextKind(require_text(config, ""))


def require_text(config: Pipeline, name: object) -> TextPipeline:
    if not isinstance(config, TextPipeline):
        raise InputError(f"{name}: trains in the environment {config.subject}, and this is only for language models.")
    return config


def resolve_plan(pipelines: PipelinesFile, name: str, overrides: Sequence[str] = ()) -> Plan:
    """Make the plan of a pipeline or an arm in pipelines.yaml."""
    config = pipelines.resolve(name, overrides)
    with pipelines.placing(name, overrides):
        plan = fitted(make_plan(name, config), _fixed_sections(pipelines, name))
    outer, _, arm = name.partition("/")
    if name in pipelines.names or arm == UNCHANGED or not pipelines.comparison(outer).grid:
        return plan
    return _scored_like(resolve_plan(pipelines, f"{outer}/{UNCHANGED}", overrides), plan)


def _scored_like(unchanged: Plan, plan: Plan) -> Plan:
    """A grid's arm with the sizes of evaluation that were fitted for the unchanged pipeline."""
    config, reasons = plan.config, dict(plan.fitted)
    for key, reason in unchanged.fitted.items():
        path = key.split(".")
        if path[0] == "evaluation" and not is_stated(config, path):
            config = with_default(config, path, getattr(unchanged.config.evaluation, path[1]))
            reasons[key] = reason
    return replace(plan, kind=kind_of(config), fitted=reasons)


def _fixed_sections(pipelines: PipelinesFile, name: str) -> tuple[str, ...]:
    """The arms of a comparison are scored alike. Where one names its algorithm, the others have the plain default."""
    if name in pipelines.names:
        return ()
    outer, _, own = name.partition("/")
    comparison = pipelines.comparison(outer)
    if comparison.grid:
        # The winner's keys will be pasted into the pipeline, so an arm is fitted as that would be.
        return () if own == UNCHANGED else ("evaluation",)
    arms = comparison.arms.values()
    compares_algorithms = any({"algorithm", "phases", "extends"} & set(arm or ()) for arm in arms)
    return ("evaluation", "algorithm", "training") if compares_algorithms else ("evaluation",)


def fitted(plan: Plan, fixed: Sequence[str] = ()) -> Plan:
    """The plan with defaults that suit its tasks and this machine, but for the `fixed` sections."""
    config, reasons = plan.kind.fit(fixed)
    return replace(plan, kind=kind_of(_within_budget(config, plan)), fitted=reasons)


def _within_budget(config: Pipeline, earlier: Plan) -> Pipeline:
    """An arm has as many rounds as its budget buys, also once its batch has changed."""
    old = earlier.config
    if "/" in earlier.name and old.max_samples and old.rounds == old.max_samples // old.samples_a_draw:
        return config.model_copy(update={"rounds": old.max_samples // config.samples_a_draw})
    return config


def make_plan(name: str, config: Pipeline) -> Plan:
    """Pin the exact files, sampler, model and starting adapter."""
    kind = kind_of(config)
    inputs = pin_inputs(kind)
    pinned, parent = kind.pin()
    return Plan(name, kind_of(pinned), parent, inputs, kind.sources, stated_keys(pinned))


def read_plan(folder: RunFolder, *, trains: bool = False) -> Plan:
    """Only for a plan that `trains` is the file of a user's algorithm run."""
    stored = read_json(folder.config)
    try:
        config = stored_pipeline(stored["config"], trains=trains)
        if "keys" not in stored:
            stored |= migrate(stored["config"], config.kind, folder)
            # That release stored the options themselves, and no hashes of them.
            with suppress(InputError):
                stored["inputs"]["reward"] |= pin_options(config)
        parts = (stored[name] for name in ("parent", "inputs", "sources", "stated", "keys"))
        return replace(Plan(stored["pipeline"], kind_of(config), *parts), fitted=stored.get("fitted", {}))
    except (AttributeError, KeyError, TypeError, ValidationError) as error:
        raise InputError(f"{folder.config}: is not a configuration that verigrad wrote.") from error


def stored_pipeline(values: dict[str, Any], *, trains: bool = False) -> Pipeline:
    """Validate the settings that a run wrote. A key that is newer than the run takes today's default."""
    with nullcontext() if trains else as_stored():
        return settings_class(values).model_validate(values)


def stored_plans(folder: RunFolder) -> Iterator[Plan]:
    """The plans that the folder has rounds of, starting with the rounds that are in place.

    The rounds' key says which those are, since `dvc repro` writes a new config.json beside old rounds.
    """
    for key in keys_of_rounds(folder):
        for place in (folder, remembered(folder, key)):
            try:
                stored = read_plan(place)
            except InputError:
                continue
            if stored.key("train") == key:
                yield stored
                break


def with_defaults_of(stored: Plan, config: _Config) -> _Config:
    """Give each key that neither the run nor the pipeline states the value that the run has.

    So a key that was deleted from the pipeline gets today's default, and never its old value.
    """
    kept: _Config = with_old_defaults(config, stored.config, {*stored.stated, *stated_keys(config)})
    return kept


def keep_defaults(plan: Plan, stored: Plan) -> Plan:
    """Make the plan again with the defaults of a stored run, if any has changed."""
    today = plan.config
    config = with_defaults_of(stored, today)
    old, new = (flatten(each.model_dump(mode="json")) for each in (config, today))
    if old == new:
        return plan
    newer = {key: value for key, value in new.items() if old.get(key) != value}
    kept = {key: reason for key, reason in stored.fitted.items() if key in plan.fitted}
    return replace(make_plan(plan.name, _within_budget(config, plan)), newer_defaults=newer, fitted=kept)


def resume_plan(plan: Plan, folder: RunFolder) -> Plan:
    """Return the plan as it goes on in the folder. Raise if the rounds there have other settings."""
    stored = next(stored_plans(folder), None)
    if stored is None or not folder.finished_rounds():
        return continuing(plan, folder)
    plan = keep_defaults(plan, stored)
    old, new = (flatten(each.identities["train"]) for each in (stored, plan))
    if old != new:
        gone = {key: None for key in old if key not in new and old[key] not in ({}, [])}
        raise other_settings(folder, differences(old, new | gone))
    return _with_keys_of(stored, plan)


def continuing(plan: Plan, folder: RunFolder) -> Plan:
    """Return the plan as it goes on from any rounds that the folder has of it, or else as a new run."""
    runs = list(stored_plans(folder))
    for stored in runs:
        kept = keep_defaults(plan, stored)
        if kept.identities["train"] == stored.identities["train"]:
            return _with_keys_of(stored, kept)
    # DVC leaves the splits in place if the tasks are the same.
    return _with_keys_of(runs[0], plan) if runs else plan


def replace_plan(plan: Plan, folder: RunFolder) -> None:
    """Write a plan whatever rounds the folder holds, as `dvc repro` does. Their own plan is remembered."""
    for stored in stored_plans(folder):
        stored.remember(folder)
    continuing(plan, folder).write(folder)


def _with_keys_of(stored: Plan, plan: Plan) -> Plan:
    """Take over the keys of those results whose settings are the same."""
    same = [name for name, identity in plan.identities.items() if identity == stored.identities[name]]
    return replace(plan, stored_keys={name: stored.keys[name] for name in same})


def variant_folder(plan: Plan, stem: Path) -> RunFolder:
    """The folder STEM-HASH for a plan's settings. A run that an earlier release began keeps the name that it has."""
    own = RunFolder(Path(f"{stem}-{plan.variant}"))
    if own.path.exists():
        return own
    for folder in map(RunFolder, sorted(stem.parent.glob(f"{stem.name}-{'[0-9a-f]' * 8}"))):
        stored = next(stored_plans(folder), None)
        if stored and stored.name == plan.name and keep_defaults(plan, stored).variant == stored.variant:
            return folder
    return own


_NEEDS_NO_EXPORT = "and is whole as it is. docs/control.md, in a checkout of verigrad, shows how to use it."


def find_trained(target: Path, which: str | None) -> Path:
    """Find a policy's folder. `target` is a run folder, or a policy's."""
    if (target / LINEAGE).is_file():
        if which:
            raise InputError(f"--adapter: {target} is one adapter already.")
        return target.resolve()
    path = RunFolder.existing(target).adapters[which or "final"].resolve()
    if not weights_file(path).is_file():
        cause = "ema.enabled was off" if path.is_dir() else "its training has not finished"
        raise InputError(f"{target}: has no {which or 'final'} adapter, since {cause}.")
    return path


def settings_of(policy: Path) -> Pipeline:
    """Read a policy's settings. While it lies in its run, it is scored as that run last was."""
    run = RunFolder(policy.parent)
    try:
        latest = read_json(run.config)["config"] if run.config.is_file() else {}
        scoring = {name: latest[name] for name in ("evaluation", "benchmarks") if name in latest}
        return stored_pipeline(read_json(policy / LINEAGE)["config"] | scoring)
    except (AttributeError, KeyError, TypeError, ValidationError) as error:
        raise InputError(f"{policy / LINEAGE}: is not a lineage that verigrad wrote.") from error


def find_adapter(target: Path, which: str | None = None, refusal: str = _NEEDS_NO_EXPORT) -> TrainedAdapter:
    """Find a language model's adapter. `refusal` ends the error for any other policy."""
    path = find_trained(target, which)
    config = settings_of(path)
    if not isinstance(config, TextPipeline):
        raise InputError(f"{path}: is a {config.kind} policy, {refusal}")
    return TrainedAdapter.read(path, config)
