"""The reports of a stored run, with the view and the curves that its folder gives."""

from verigrad.experiments.plans import read_plan
from verigrad.loop.summary import read_curves
from verigrad.report import run_reports
from verigrad.report.view import read_results


def view_and_curves(folder):
    kind = read_plan(folder).kind
    return kind.view, read_curves(folder, kind)


def write_report(folder):
    run_reports.write_report(folder, *view_and_curves(folder))


def write_metrics_and_plots(folder, out):
    run_reports.write_metrics_and_plots(folder, *view_and_curves(folder), out)


def print_closing_table(folder):
    run_reports.print_closing_table(folder, read_plan(folder).kind.view)


def summary_card(folder):
    view, results = read_plan(folder).kind.view, read_results(folder)
    return run_reports.summary(view.config, folder, results, view.account(results))
