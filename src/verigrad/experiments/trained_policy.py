"""Find a policy that a run wrote, and the settings that it was trained under."""

from pathlib import Path

from pydantic import ValidationError

from verigrad.config.schema import Pipeline
from verigrad.experiments.plans import stored_pipeline
from verigrad.model.pinning import weights_file
from verigrad.store.files import read_json
from verigrad.store.run_folder import LINEAGE, RunFolder
from verigrad.text.settings import TextPipeline
from verigrad.text.trained_adapter import TrainedAdapter
from verigrad.util.errors import InputError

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
