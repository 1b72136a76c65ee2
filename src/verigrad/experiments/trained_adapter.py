"""An adapter that a run wrote, with the settings that it was trained under."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
from pydantic import ValidationError

from verigrad.config.kinds import is_control
from verigrad.experiments.kinds import require_text
from verigrad.experiments.plans import stored_pipeline
from verigrad.loop.splits import draw_split
from verigrad.model.pinning import weights_file
from verigrad.store.files import read_json
from verigrad.store.parquet import read_table
from verigrad.store.run_folder import LINEAGE, RunFolder
from verigrad.text.planner import pin_policy
from verigrad.text.settings import TextPipeline
from verigrad.util.errors import InputError


def find_trained(target: Path, which: str | None) -> Path:
    """`target` is a run folder or an adapter's."""
    if (target / LINEAGE).is_file():
        if which:
            raise InputError(f"--adapter: {target} is one adapter already.")
        return target.resolve()
    path = RunFolder.existing(target).adapters[which or "final"].resolve()
    if not weights_file(path).is_file():
        cause = "ema.enabled was off" if path.is_dir() else "its training has not finished"
        raise InputError(f"{target}: has no {which or 'final'} adapter, since {cause}.")
    return path


def is_control_policy(path: Path) -> bool:
    return isinstance(settings := read_json(path / LINEAGE).get("config"), dict) and is_control(settings)


@dataclass(frozen=True)
class TrainedAdapter:
    path: Path
    lineage: dict[str, Any]
    # With `lora.start` set to this adapter, so that a runtime made from it holds these weights.
    config: TextPipeline
    # None once the adapter has been copied out of its run.
    run: RunFolder | None

    @classmethod
    def find(cls, target: Path, which: str | None) -> "TrainedAdapter":
        path = find_trained(target, which)
        lineage, run = read_json(path / LINEAGE), RunFolder(path.parent)
        if is_control_policy(path):
            raise InputError(
                f"{path}: is a control policy, and is whole as it is. "
                "docs/control.md, in a checkout of verigrad, shows how to use it."
            )
        try:
            settings = lineage["config"] | {"lora": lineage["config"]["lora"] | {"start": str(path)}}
            # The run's servers may be long gone, and a question or two is not worth starting one.
            settings["sampler"] = settings["sampler"] | {"name": "local", "overlap": False}
            if run.config.is_file():
                settings |= {name: read_json(run.config)["config"][name] for name in ("evaluation", "benchmarks")}
            return cls(
                path, lineage, require_text(stored_pipeline(settings), path), run if run.config.is_file() else None
            )
        except (KeyError, TypeError, ValidationError) as error:
            raise InputError(f"{path / LINEAGE}: is not a lineage that verigrad wrote.") from error

    def pinned(self, config: TextPipeline | None = None) -> TextPipeline:
        """Refuses a model folder whose files are no longer those that the adapter was trained on."""
        try:
            return pin_policy(config or self.config)[0]
        except InputError as error:
            raise InputError(f"{self.path / LINEAGE}: {str(error).removeprefix('lora.start: ')}") from error

    def has_tasks_of(self, config: TextPipeline) -> bool:
        def drawn_by(each: TextPipeline) -> tuple[object, ...]:
            sizes = each.evaluation.size, each.evaluation.validation_size, each.prompt.examples
            return each.tasks, each.evaluation_seed, sizes

        return drawn_by(config) == drawn_by(self.config)

    def split(self, name: str) -> pa.Table:
        """The run's own, which needs none of its task files, or else drawn again."""
        stored = self.run and self.run.split(name)
        return read_table(stored, "split") if stored and stored.exists() else draw_split(self.config, name)
