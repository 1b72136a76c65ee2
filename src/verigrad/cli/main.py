"""The commands, their options and the exit status. Each imports what it needs itself, so that `--help` is instant."""

import contextlib
import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

import typer

from verigrad import __version__
from verigrad.types import Split
from verigrad.util.errors import InputError, RunError, stop_like_ctrl_c, stopping_cleanly
from verigrad.util.garbage import collect_garbage_less_often
from verigrad.util.telemetry import turn_off_telemetry

StepName = Literal["plan", "tasks", "baseline", "train", "evaluate", "report"]
StageName = Literal["generate", "rollout", "verify", "filter", "train", "ema", "evaluate", "plateau"]
AdapterName = Literal["final", "best", "ema"]
# Typer takes no list of a Literal.
VerdictName = StrEnum("VerdictName", ["right", "wrong", "malformed", "error", "timeout"])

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
NoPrefect = Annotated[bool, typer.Option("--no-prefect", help="Call the stages directly.")]
NextGeneration = Annotated[
    bool, typer.Option("--continual", help="For the next generation, as if the pipeline had a schedule.")
]


app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Improve a language model with rewards that a program can verify."""
    from verigrad.util.terminal import show_log

    show_log()


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="By default, this folder.")] = Path(),
    file: Annotated[
        Path | None, typer.Option("--from", metavar="FILE", help="Copy in a task file, and write a pipeline for it.")
    ] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="With --from. By default, a small one.")] = None,
    columns: Columns = None,
    verifiers: Annotated[
        list[str] | None,
        typer.Option("--verifier", metavar="NAME", help="With --from. Such as file.py:function. May be repeated."),
    ] = None,
) -> None:
    """Write a workspace, with git and DVC set up."""
    from verigrad.cli.init import OwnTasks, init_workspace

    if (model or columns or verifiers) and not file:
        raise InputError("--model, --column and --verifier are for the pipeline that --from FILE writes.")
    init_workspace(folder, OwnTasks.of(file, folder, model, columns or [], verifiers or []) if file else None)


@app.command()
def run(
    name: PipelineName,
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The run folder. By default, one in data/.")] = None,
    no_prefect: NoPrefect = False,
    continual: Annotated[
        bool, typer.Option("--continual", help="Start from the last promoted adapter, as a scheduled run does.")
    ] = False,
) -> None:
    """Run a pipeline. The same command again resumes it."""
    with stopping_cleanly():
        from verigrad import api

        finished = api.run(name, overrides or [], out=out, prefect=not no_prefect, continual=continual)

    from verigrad.experiments.plans import read_plan
    from verigrad.experiments.torchrun import is_follower
    from verigrad.report.run_reports import print_closing_table
    from verigrad.store.run_folder import RunFolder
    from verigrad.util.terminal import printable

    if is_follower():
        return
    if finished.summary["status"] == "skipped":
        print(printable(finished.summary["message"]))
    else:
        folder = RunFolder(finished.folder)
        print_closing_table(folder, read_plan(folder).kind.view)


@app.command()
def check(name: PipelineName, overrides: Overrides = None, continual: NextGeneration = False) -> None:
    """Find what would waste a run, before it starts."""
    from verigrad.cli.check import print_checks

    print_checks(name, overrides or [], continual=continual)


@app.command()
def compare(
    name: Annotated[str, typer.Argument(help="A comparison in pipelines.yaml.")],
    jobs: Annotated[int, typer.Option(min=1, max=1000, metavar="N", help="How many runs go at once.")] = 1,
    workers: Annotated[bool, typer.Option("--workers", help="Hand the runs to Prefect's workers.")] = False,
    no_prefect: NoPrefect = False,
) -> None:
    """Run a comparison's arms or search its grid, and write its report. Finished runs are kept."""
    from verigrad.experiments.arms import Arms, start_subprocess
    from verigrad.experiments.workspace import Workspace
    from verigrad.report.comparison_view import print_comparison, write_comparison

    if workers and no_prefect:
        raise InputError("--workers hands the runs to Prefect, so it does not go with --no-prefect.")
    arms = Arms(Workspace.enter(), name)
    with stopping_cleanly():
        if no_prefect:
            arms.run(lambda run: start_subprocess(run, jobs, None), jobs)
            write_comparison(arms.view, arms.results(), arms.reports)
        else:
            with arms.workspace.flows():
                from verigrad.orchestration.server import start_comparison

                start_comparison(name, jobs, workers=workers)
    print_comparison(arms.view, arms.reports)


@app.command()
def serve(
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="Unless a server is configured.")] = 4200,
) -> None:
    """Serve each pipeline as a Prefect deployment, on its schedule."""
    from verigrad.experiments.workspace import Workspace

    workspace = Workspace.enter()
    stop_like_ctrl_c()
    # Nothing else would say here that a run failed or crashed.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "ERROR")
    with contextlib.suppress(KeyboardInterrupt), workspace.flows():
        from verigrad.orchestration.deployments import serve_workspace

        serve_workspace(workspace, port)


@app.command()
def deploy(
    pool: Annotated[str, typer.Option(metavar="NAME", help="A process pool. It is created if need be.")],
    path: Annotated[str | None, typer.Option(metavar="DIR", help="The workspace's path on the workers.")] = None,
) -> None:
    """Put the same deployments on a Prefect work pool."""
    from verigrad.experiments.workspace import Workspace

    workspace = Workspace.enter()
    with workspace.flows():
        from verigrad.orchestration.deployments import deploy_to_pool

        for name in deploy_to_pool(workspace, pool, path):
            print(name)


@app.command()
def history(name: PipelineName) -> None:
    """List a pipeline's generations, and which is the incumbent."""
    from verigrad.cli.stored import print_history

    print_history(name)


@app.command()
def rollback(
    name: PipelineName,
    to: Annotated[int | None, typer.Option(min=0, metavar="N", help="A promoted generation, or 0 for none.")] = None,
) -> None:
    """Undo the last promotion."""
    from verigrad.cli.stored import existing_history

    print(existing_history(name).roll_back(to).message)


@app.command()
def evaluate(
    target: Annotated[str, typer.Argument(help="A run folder, an adapter's folder, or a model.")],
    adapter: WhichAdapter = None,
    pipeline: Annotated[
        str | None, typer.Option(metavar="NAME", help="Whose tasks to use. By default, the run's or the experiment's.")
    ] = None,
    split: Literal["validation", "holdout"] = "holdout",
    benchmarks: Annotated[
        list[str] | None,
        typer.Option("--benchmark", metavar="NAME[=PATH]", help="gsm8k, math500 or aime2024. May be repeated."),
    ] = None,
    overrides: Overrides = None,
    url: Annotated[
        str | None,
        typer.Option(
            "--url", metavar="URL", help="Ask this OpenAI-compatible server. Any key goes in VERIGRAD_API_KEY."
        ),
    ] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="With --url. By default, its only model.")] = None,
    concurrency: Annotated[
        int | None, typer.Option(min=1, max=1024, metavar="N", help="With --url: requests at once. By default, 8.")
    ] = None,
) -> None:
    """Score a run, a model or a server, and print JSON."""
    from verigrad.cli.stored import print_scores, print_served_scores

    if url is None:
        if model or concurrency:
            raise InputError("--model and --concurrency are for the server that --url names.")
        print_scores(target, adapter, pipeline, split, benchmarks or [], overrides or [])
    elif pipeline or benchmarks or overrides:
        raise InputError("--url asks a run's own tasks, so it does not go with --pipeline, --benchmark or --set.")
    else:
        print_served_scores(target, adapter, split, url, model, concurrency or 8)


@app.command()
def ask(
    run: Annotated[Path, typer.Argument(help="A run folder, or an adapter's folder.")],
    question: Annotated[str | None, typer.Argument(help="By default, each line of input: text or JSON.")] = None,
    adapter: WhichAdapter = None,
    untrained: Annotated[bool, typer.Option("--untrained", help="Also show the untrained model's answer.")] = False,
    source: Annotated[str | None, typer.Option(metavar="NAME", help="Whose prompt to use, of several.")] = None,
    columns: Annotated[
        list[str] | None,
        typer.Option("--column", metavar="NAME=TEXT", help="A cell of the question's row. May be repeated."),
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="In place of the run's system message.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON Lines.")] = False,
) -> None:
    """Answer new questions with a run's model, prompted as in training."""
    from verigrad.cli.ask import print_answers

    print_answers(
        run,
        question,
        which=adapter,
        source=source,
        columns=columns or [],
        system=system,
        untrained=untrained,
        as_json=as_json,
    )


@app.command()
def inspect(
    run: RunPath,
    rounds: Annotated[list[int] | None, typer.Option("--round", metavar="N", help="May be repeated.")] = None,
    family: Annotated[list[str] | None, typer.Option(metavar="NAME", help="May be repeated.")] = None,
    verdict: Annotated[list[VerdictName] | None, typer.Option(help="May be repeated.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, max=10**9, metavar="N", help="Show no more.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON Lines.")] = False,
) -> None:
    """Show a run's rollouts, with their questions and verdicts."""
    from verigrad.cli.stored import print_rollouts
    from verigrad.report.view import RolloutFilter

    print_rollouts(run, RolloutFilter(rounds or [], family or [], verdict or [], limit), as_json=as_json)


@app.command()
def replay(
    run: RunPath,
    number: Annotated[int, typer.Option("--round", metavar="N")],
    stage: Annotated[StageName, typer.Option()],
) -> None:
    """Run one stage of one round again, and compare it with what was stored."""
    from verigrad.cli.stored import print_replay

    print_replay(run, number, stage)


@app.command()
def export(
    run: Annotated[Path, typer.Argument(help="A run folder, or an adapter's folder.")],
    out: Annotated[Path, typer.Argument(metavar="DIR", help="A new folder for the model.")],
    adapter: WhichAdapter = None,
) -> None:
    """Write a merged model that carries its prompt, with a model card."""
    from verigrad.cli.stored import export_model

    export_model(run, out, adapter)


@app.command()
def tasks(
    source: Annotated[
        str, typer.Argument(help="A family, a file, a data set, file.py:function or reasoning-gym:NAME.")
    ],
    count: Annotated[
        int | None, typer.Option(min=0, max=10**9, metavar="N", help="By default, all of a file, or else 10.")
    ] = None,
    difficulty: Annotated[int | None, typer.Option(min=1, metavar="D", help="One level. By default, each.")] = None,
    split: Annotated[Split | None, typer.Option(help="By default, all of a file, or else train.")] = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N")] = 0,
    columns: Columns = None,
    subset: Annotated[str | None, typer.Option(metavar="NAME", help="A sheet, or a data set's configuration.")] = None,
    encoding: Annotated[str | None, typer.Option(metavar="NAME", help="A text file's. By default, detected.")] = None,
    options: Annotated[
        list[str] | None, typer.Option("--option", metavar="NAME=VALUE", help="reasoning-gym's. May be repeated.")
    ] = None,
    steps: Steps = False,
) -> None:
    """Print tasks as JSON Lines, as they are understood."""
    from verigrad.cli.standalone import entry_from_options, option_values, pairs, print_tasks
    from verigrad.config.text_settings import SourceEntry

    mapping = pairs("--column", columns or [])
    keys = {"columns": mapping, "subset": subset, "encoding": encoding, "options": option_values(options or [])}
    entry = entry_from_options(SourceEntry, name=source, **keys)
    print_tasks(entry, count, difficulty, split, seed, steps=steps)


@app.command()
def prompt(
    name: PipelineName,
    count: Annotated[int, typer.Option(min=1, max=10**6, metavar="N", help="How many to print.")] = 3,
    overrides: Overrides = None,
    continual: NextGeneration = False,
) -> None:
    """Print the first training prompts, exactly as the model gets them."""
    from verigrad.cli.check import print_prompts

    print_prompts(name, count, overrides or [], continual=continual)


@app.command()
def score(
    file: Annotated[Path, typer.Argument(help="Task rows that also have 'completion', or - to pipe in.")],
    verifiers: Annotated[
        list[str] | None,
        typer.Option("--verifier", metavar="NAME", help="Such as math or file.py:function. May be repeated."),
    ] = None,
    columns: Columns = None,
    options: Annotated[
        list[str] | None, typer.Option("--option", metavar="NAME=VALUE", help="The verifier's. May be repeated.")
    ] = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="For one answer.")] = 10,
    steps: Steps = False,
) -> None:
    """Print one verdict for each row, as JSON Lines."""
    from verigrad.cli.standalone import print_verdicts

    print_verdicts(file, verifiers or [], columns or [], options or [], timeout, steps=steps)


@app.command()
def step(name: Annotated[StepName, typer.Argument()]) -> None:
    """Run one stage of dvc.yaml. `dvc repro` calls this."""
    from verigrad.cli.step import run_step

    run_step(name)


def main() -> None:
    turn_off_telemetry()
    collect_garbage_less_often()
    try:
        app(prog_name="verigrad")
    except (InputError, RunError, OSError) as error:
        from verigrad.util.terminal import printable_lines

        print(f"Error: {printable_lines(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
