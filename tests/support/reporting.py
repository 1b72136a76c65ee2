"""The reports of a stored run, with the view and the curves that its folder gives."""

from verigrad.experiments.plans import read_plan
from verigrad.loop.curves import read_curves
from verigrad.report import cards, closing, for_dvc, page
from verigrad.report.view import read_results


def view_and_curves(folder):
    return read_plan(folder).kind.view, read_curves(folder)


def write_report(folder):
    page.write_report(folder, *view_and_curves(folder))


def write_metrics_and_plots(folder, out):
    for_dvc.write_metrics_and_plots(folder, *view_and_curves(folder), out)


def print_closing_table(folder):
    closing.print_closing_table(folder, read_plan(folder).kind.view)


def summary_card(folder):
    view, results = read_plan(folder).kind.view, read_results(folder)
    return cards.summary(view.config, folder, results, view.account(results))
