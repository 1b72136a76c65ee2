"""An adapter that a run wrote, with the settings that it was trained under."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from verigrad.config.overrides import with_overrides
from verigrad.store.files import read_json
from verigrad.store.parquet import read_table
from verigrad.store.run_folder import LINEAGE, RunFolder
from verigrad.text.inputs import pin_policy
from verigrad.text.settings import TextPipeline
from verigrad.text.shown_examples import adapter_sees_examples
from verigrad.text.splits import draw_split
from verigrad.types import Row, Task
from verigrad.util.errors import InputError


@dataclass(frozen=True)
class TrainedAdapter:
    path: Path
    lineage: dict[str, Any]
    # With `lora.start` set to this adapter, so that a runtime made from it holds these weights.
    config: TextPipeline
    # None once the adapter has been copied out of its run.
    run: RunFolder | None

    @classmethod
    def read(cls, path: Path, trained_under: TextPipeline) -> "TrainedAdapter":
        lora = trained_under.lora.model_copy(update={"start": str(path)})
        # The run's servers may be long gone, and a question or two is not worth starting one.
        sampler = trained_under.sampler.model_copy(update={"name": "local", "overlap": False})
        config = trained_under.model_copy(update={"lora": lora, "sampler": sampler})
        run = RunFolder(path.parent)
        return cls(path, read_json(path / LINEAGE), config, run if run.config.is_file() else None)

    def pinned(self, overrides: Sequence[str] | None = None) -> TextPipeline:
        """Its settings with the exact model. A model folder whose files have changed since training is refused."""
        config = self.config if overrides is None else self._overridden(overrides)
        try:
            return pin_policy(config)[0]
        except InputError as error:
            raise InputError(f"{self.path / LINEAGE}: {str(error).removeprefix('lora.start: ')}") from error

    def _overridden(self, overrides: Sequence[str]) -> TextPipeline:
        """Where `episodes.environment` made the tasks, one that replaces it makes them instead."""
        config = with_overrides(self.config, str(self.path / LINEAGE), overrides)
        old, new = self.config.episodes.environment, config.episodes.environment
        if not (new and config.tasks.sources and config.tasks.sources == self.config.tasks.sources):
            return config
        sources = [each.model_copy(update={"name": new}) if each.name == old else each for each in config.tasks.sources]
        return config.model_copy(update={"tasks": config.tasks.model_copy(update={"sources": sources})})

    def has_tasks_of(self, config: TextPipeline) -> bool:
        def drawn_by(each: TextPipeline) -> tuple[object, ...]:
            sizes = each.evaluation.size, each.evaluation.validation_size, each.prompt.examples
            return each.tasks, each.evaluation_seed, sizes, each.episodes.environment, each.episodes.examples

        return drawn_by(config) == drawn_by(self.config)

    def split(self, name: str) -> pa.Table:
        """Read its run's split, which needs none of the task files, or else draw it again."""
        stored = self.run and self.run.split(name)
        return read_table(stored, "split") if stored and stored.exists() else draw_split(self.config, name)

    @property
    def shown_examples(self) -> list[Task]:
        """The solved examples of the prompts that it was scored with."""
        return self.split("examples").to_pylist() if adapter_sees_examples(self.config, self.path) else []

    def stored_answers(self, split: str) -> list[Row]:
        """Its greedy answers to a split as its run stored them, if that did."""
        policy, rounds = self.lineage["policy"], self.lineage["round"]
        # Validation scores the policy that is being trained, and never the average.
        if not self.run or (split, policy) == ("validation", "ema"):
            return []
        path = self.run.trained if split == "holdout" else self.run.round_table("evaluation", rounds)
        rows = read_table(path, "evaluation").to_pylist() if path.exists() else []
        return [
            row for row in rows if row["greedy"] and row["round"] == rounds and row["policy"] in (policy, "current")
        ]
