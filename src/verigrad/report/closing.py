"""The table of before and after that ends a run."""

from typing import Any

from rich.table import Table

from verigrad.report.view import View, read_results
from verigrad.report.wording import Rows
from verigrad.store.run_folder import RunFolder
from verigrad.util.terminal import plain_table, printable, results_console


def print_closing_table(folder: RunFolder, view: View[Any]) -> None:
    summary = read_results(folder)
    account = view.account(summary)
    console = results_console()
    console.print(_scores(account.scores))
    lines = (*account.phases, summary["message"], account.conclusion, account.breakdown, account.promotion)
    for line in filter(None, lines):
        console.print(printable(line), soft_wrap=True)
    for table in account.tables.values():
        console.print(plain_table(table.rows))
    for line in account.remarks:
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
    console.print(f"\n{view.product + ':':<9}{folder.adapters['final'].resolve()}", soft_wrap=True)
    console.print(f"Report:  {folder.report.resolve()}", soft_wrap=True)


def _scores(rows: Rows) -> Table:
    table = plain_table(rows)
    table.caption = "95% intervals are in brackets."
    table.caption_justify = "left"
    for column in table.columns[1:]:
        column.justify = "right"
    return table
