"""`verigrad compare`."""

from verigrad.cli.run import stopping_cleanly
from verigrad.experiments.comparison.arms import Arms
from verigrad.experiments.comparison.scheduling import run_arms, start_subprocess
from verigrad.experiments.workspace import Workspace
from verigrad.store.files import read_json
from verigrad.util.errors import InputError
from verigrad.util.terminal import plain_table, results_console


def compare_arms(name: str, jobs: int, *, prefect: bool, workers: bool) -> None:
    if workers and not prefect:
        raise InputError("--workers hands the runs to Prefect, so it does not go with --no-prefect.")
    arms = Arms(Workspace.enter(), name)

    from verigrad.experiments.comparison import report_files as comparison

    view = comparison.view_of(arms)

    with stopping_cleanly():
        if prefect:
            with arms.workspace.flows():
                from verigrad.orchestration.server import start_comparison

                start_comparison(name, jobs, workers=workers)
        else:
            run_arms(arms, lambda run: start_subprocess(run, jobs, None), jobs)
            comparison.write_comparison(view, comparison.gather(arms), arms.reports)

    results = read_json(arms.reports / comparison.RESULTS)
    console = results_console()
    console.print(plain_table(view.score_rows(results)), plain_table(view.difference_rows(results)))
    for line in (*comparison.remarks(view, results), view.conclusion(results)):
        console.print(line, soft_wrap=True)
    console.print(f"\nReport: {(arms.reports / comparison.REPORT).resolve()}", soft_wrap=True)
