"""Make a plan, or read a stored one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from verigrad.config.credentials import pin_options
from verigrad.config.kinds import class_for
from verigrad.config.pipelines_file import PipelinesFile
from verigrad.config.schema import Pipeline
from verigrad.experiments.kinds import kind_of
from verigrad.loop.inputs import placing
from verigrad.loop.plan import Plan, pin_inputs
from verigrad.store.files import read_json
from verigrad.store.run_folder import RunFolder
from verigrad.util.errors import InputError
from verigrad.util.hashing import digest


def resolve_plan(pipelines: PipelinesFile, name: str, overrides: Sequence[str] = ()) -> Plan:
    """Make the plan of a pipeline or an arm in pipelines.yaml."""
    config = pipelines.resolve(name, overrides)
    with placing(pipelines, name, overrides):
        return make_plan(name, config)


def make_plan(name: str, config: Pipeline) -> Plan:
    """Pin the exact files, sampler, model and starting adapter."""
    kind = kind_of(config)
    inputs = pin_inputs(kind)
    pinned, parent = kind.planner.pin()
    return Plan(name, kind_of(pinned), parent, inputs)


def read_plan(folder: RunFolder) -> Plan:
    stored = read_json(folder.config)
    try:
        kind = kind_of(stored_pipeline(stored["config"]))
        return Plan(stored["pipeline"], kind, stored["parent"], stored["inputs"], stored.get("former_keys", {}))
    except (AttributeError, KeyError, TypeError, ValidationError) as error:
        raise InputError(f"{folder.config}: is not a configuration that verigrad wrote.") from error


def resume_plan(plan: Plan, folder: RunFolder) -> Plan:
    """Let a plan go on from rounds that were stored while settings still held their API keys."""
    try:
        stored = read_plan(folder)
        if stored.identity("train", with_keys=True) == stored.identity("train") or stored.former_keys:
            return replace(plan, former_keys=stored.former_keys)
        former = digest(stored.identity("train", with_keys=True) | {"rounds": None})
        stored.inputs["reward"] |= pin_options(stored.config)
    except InputError:
        return plan
    return replace(plan, former_keys={stored.key("train"): former})


def stored_pipeline(values: dict[str, Any]) -> Pipeline:
    """From the settings that a run wrote. Where they lack `decides`, a pass mark of 1 means that none was set."""
    for section in (values.get("reward") or {}, *((values.get("tasks") or {}).get("sources") or ())):
        for entry in section.get("verifiers") or ():
            if "decides" not in entry and entry.get("pass_mark") == 1:
                entry["pass_mark"] = None
    return class_for(values).model_validate(values)
