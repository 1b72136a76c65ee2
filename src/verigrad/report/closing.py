"""The table of before and after that ends a run."""

from rich import box
from rich.console import Console
from rich.table import Table

from verigrad.report import wording
from verigrad.store.files import read_json
from verigrad.store.run_folder import RunFolder


def print_closing_table(folder: RunFolder) -> None:
    summary = read_json(folder.summary)
    table = Table("Hold-out", box=box.SIMPLE_HEAD, caption="95% intervals are in brackets.", caption_justify="left")
    for heading in (*wording.policy_headings(summary).values(), "Change, points"):
        table.add_column(heading, justify="right")
    for label, cells in wording.before_and_after(summary):
        table.add_row(label, *cells)

    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 160
    console.print(table)
    for line in (summary["message"], wording.conclusion(summary), wording.format_share(summary)):
        console.print(line, soft_wrap=True)
    console.print(
        f"\nAdapter: {folder.adapters['final'].resolve()}\nReport:  {folder.report.resolve()}", soft_wrap=True
    )
