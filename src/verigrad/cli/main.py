"""The commands, their options and the exit status."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from verigrad import __version__
from verigrad.errors import InputError, RunError
from verigrad.telemetry import turn_off_telemetry

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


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


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Improve a language model with rewards that a program can verify."""


@app.command()
def run(
    name: Annotated[str, typer.Argument(help="A pipeline in pipelines.yaml.")],
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change one key. May be repeated.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The run folder. By default, one in data/.")] = None,
    no_prefect: Annotated[bool, typer.Option("--no-prefect", help="Call the stages directly.")] = False,
) -> None:
    """Run a pipeline. The same command again resumes it."""
    from verigrad.cli.run import run_pipeline

    run_pipeline(name, overrides or [], out, prefect=not no_prefect)


@app.command()
def tasks(
    source: Annotated[str, typer.Argument(help="syllogism, propositional, agreement or movement.")],
    count: Annotated[int, typer.Option(min=0, max=1_000_000, metavar="N", help="How many to print.")] = 10,
    difficulty: Annotated[
        int | None, typer.Option(min=1, max=5, metavar="D", help="One level. By default, each in turn.")
    ] = None,
    split: Annotated[SplitName, typer.Option(help="No question is in two splits.")] = SplitName.train,
    seed: Annotated[int, typer.Option(min=0, metavar="N")] = 0,
) -> None:
    """Print tasks as JSON Lines."""
    from verigrad.cli.tasks import print_tasks

    print_tasks(source, count, difficulty, split.value, seed)


@app.command()
def score(
    file: Annotated[Path, typer.Argument(help="JSON Lines of task rows that also have 'completion', or - to pipe in.")],
    verifier: Annotated[
        str | None, typer.Option(metavar="NAME", help="A task family, or exact. By default, each row's category.")
    ] = None,
) -> None:
    """Print one verdict for each row, as JSON Lines."""
    from verigrad.cli.score import print_verdicts

    print_verdicts(file, verifier)


@app.command()
def step(name: Annotated[StepName, typer.Argument()]) -> None:
    """Run one stage of dvc.yaml. `dvc repro` calls this."""
    from verigrad.cli.step import run_step

    run_step(name.value)


def main() -> None:
    turn_off_telemetry()
    try:
        app(prog_name="verigrad")
    except (InputError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except OSError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
