"""The choices and options that commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class SplitName(StrEnum):
    train = "train"
    validation = "validation"
    holdout = "holdout"


class StepName(StrEnum):
    plan = "plan"
    tasks = "tasks"
    baseline = "baseline"
    train = "train"
    evaluate = "evaluate"
    report = "report"


class ScoredSplit(StrEnum):
    validation = "validation"
    holdout = "holdout"


class AdapterName(StrEnum):
    final = "final"
    best = "best"
    ema = "ema"


class VerdictName(StrEnum):
    right = "right"
    wrong = "wrong"
    malformed = "malformed"
    error = "error"
    timeout = "timeout"


class StageName(StrEnum):
    generate = "generate"
    rollout = "rollout"
    verify = "verify"
    filter = "filter"
    train = "train"
    ema = "ema"
    evaluate = "evaluate"
    plateau = "plateau"


Columns = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="PART=NAME", help="Which column is the question, answer... May be repeated."),
]
Steps = Annotated[bool, typer.Option("--steps", help="Step-by-step answers, in the logic families.")]
PipelineName = Annotated[str, typer.Argument(help="A pipeline in pipelines.yaml.")]
RunPath = Annotated[Path, typer.Argument(help="A run folder.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change one key. May be repeated.")
]
WhichAdapter = Annotated[AdapterName | None, typer.Option(help="Which of a run's adapters. By default, final.")]
NextGeneration = Annotated[
    bool, typer.Option("--continual", help="For the next generation, as if the pipeline had a schedule.")
]
