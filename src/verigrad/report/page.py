"""report.html: one page that needs no other file and runs no script."""

import json
from collections.abc import Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from verigrad.report.plots import draw_curves
from verigrad.report.view import View, read_results
from verigrad.report.wording import best_checkpoint
from verigrad.store.files import read_json, write_text
from verigrad.store.run_folder import RunFolder
from verigrad.types import Row


def write_report(folder: RunFolder, view: View[Any], metrics: Sequence[Row]) -> None:
    """Write a completed run's page. `metrics` begins with a row for round 0."""
    summary = read_results(folder)
    environment = Environment(loader=PackageLoader("verigrad", "."), autoescape=True, undefined=StrictUndefined)
    page = environment.get_template(view.template).render(
        summary=summary,
        config=view.config,
        settings=json.dumps(read_json(folder.config), indent=2),
        account=view.account(summary),
        best_checkpoint=best_checkpoint(summary),
        plots=draw_curves(view, metrics),
        **view.page_context(folder, summary, metrics),
    )
    write_text(folder.report, page)
