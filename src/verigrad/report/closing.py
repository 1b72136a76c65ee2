"""The table of before and after that ends a run."""

from rich import box
from rich.table import Table

from verigrad.report import wording
from verigrad.report.stored import read_results
from verigrad.store.run_folder import RunFolder
from verigrad.util.terminal import plain_table, printable, results_console


def print_closing_table(folder: RunFolder) -> None:
    summary = read_results(folder)
    console = results_console()
    console.print(_scores(summary))
    findings = (wording.conclusion, wording.format_share, wording.promotion_test)
    for line in filter(
        None, (*wording.phase_lines(summary), summary["message"], *(finding(summary) for finding in findings))
    ):
        console.print(printable(line), soft_wrap=True)
    tables = (wording.promotion_rows, wording.retention_rows, wording.perturbation_rows, wording.benchmark_rows)
    for rows in filter(None, (table(summary) for table in tables)):
        console.print(plain_table(rows))
    for line in wording.remarks_on_benchmarks(summary):
        console.print(line, soft_wrap=True)
    if problems := [finding["headline"] for finding in summary.get("checks") or [] if finding["alarm"]]:
        console.print("\nFound before training")
        for headline in problems:
            console.print(f"  {printable(headline)}", style="bold yellow", soft_wrap=True)
    console.print("\nDiagnosis")
    for finding in summary["diagnosis"]:
        console.print(f"  {finding['headline']}", style="bold yellow" if finding["alarm"] else "bold")
        for line in filter(None, (finding["evidence"], finding["advice"])):
            console.print(f"    {printable(line)}", soft_wrap=True)
    trained = "Policy:  " if summary["kind"] == "control" else "Adapter: "
    console.print(
        f"\n{trained}{folder.adapters['final'].resolve()}\nReport:  {folder.report.resolve()}", soft_wrap=True
    )


def _scores(summary: wording.Summary) -> Table:
    first, *headings = (rows := wording.score_rows(summary))[0]
    table = Table(first, box=box.SIMPLE_HEAD, caption="95% intervals are in brackets.", caption_justify="left")
    for heading in headings:
        table.add_column(heading, justify="right")
    # A family's name is indented here.
    lines = wording.before_and_after(summary) if summary["kind"] == "text" else None
    for label, *cells in [[line.label, *line.cells] for line in lines] if lines else [row.values() for row in rows]:
        table.add_row(printable(label), *cells)
    return table
