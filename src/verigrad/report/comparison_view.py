"""A comparison's reports: what they ask of its arms' kind, and the figures, words and files that the kinds share."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import ClassVar, NamedTuple

from verigrad.config.schema import Pipeline
from verigrad.report import search_view
from verigrad.report.view import ComparisonPlot, Results, Rows, Summary, escape, table
from verigrad.store.files import read_json, refuse_foreign_report, replacing, write_csv, write_json, write_text
from verigrad.store.parquet import read_table, read_whole_table
from verigrad.store.run_folder import LINEAGE, RunFolder
from verigrad.types import Row
from verigrad.util.rows import mean_of
from verigrad.util.terminal import plain_table, results_console

_REPORT = "COMPARISON_REPORT.md"
_RESULTS = "full_results.json"
_TABLE = "comparison_table.csv"
_GAIN = ("gain", "gain_low", "gain_high")


class FinishedRun(NamedTuple):
    config: Pipeline
    folder: RunFolder
    # From a row for round 0.
    metrics: Sequence[Row]

    def holdout_answers(self, policy: str) -> list[Row]:
        path = self.folder.baseline if policy == "baseline" else self.folder.trained
        return [row for row in read_table(path, "evaluation").to_pylist() if row["policy"] == policy]


# Each arm's runs, in the order of the seeds.
ByArm = Mapping[str, Sequence[FinishedRun]]


class ComparisonView(ABC):
    # The keys of `run_scores` that are averaged over the seeds. The main one leads, before and after training.
    scores: Sequence[str]
    # Columns of the metrics: those averaged over the last rounds, by figure; those summed; and those kept whole.
    final_means: ClassVar[Mapping[str, str]]
    totals: Sequence[str]
    curves: Sequence[str]
    # The columns of the table of costs: each heading's figure, format and unit.
    costs: ClassVar[Mapping[str, tuple[str, str, int]]]

    @property
    def figures(self) -> Sequence[str]:
        """All that is averaged over the seeds. These are the columns of comparison_table.csv."""
        return (*self.scores, *self.final_means, "seconds", "peak_memory", "budget_used", *self.totals)

    @abstractmethod
    def gather(self, name: str, by_arm: ByArm) -> Results:
        """This kind's part of the results, with `arms` and `differences`. The other methods read the whole."""

    @abstractmethod
    def run_scores(self, summary: Summary) -> Results: ...

    @abstractmethod
    def conclusion(self, results: Results) -> str: ...

    @abstractmethod
    def score_rows(self, results: Results) -> Rows: ...

    @abstractmethod
    def difference_cells(self, difference: Results) -> dict[str, str]: ...

    @abstractmethod
    def remarks(self, results: Results) -> Iterator[str]: ...

    @abstractmethod
    def paragraphs(self, results: Results) -> list[str]:
        """The body of the report, in Markdown."""

    @abstractmethod
    def plots(self, results: Results) -> list[ComparisonPlot]: ...

    def score_cell(self, score: float) -> str:
        return f"{score:,.1f}"

    def further_scores(self, results: Results, arm: str) -> dict[str, list[float]]:
        """More columns of comparison_table.csv, each with a value for every seed."""
        return {}

    def difference_rows(self, results: Results) -> Rows:
        rows = []
        for each in results["differences"]:
            verdicts = ("no clear difference", f"{each['arm']} is better", f"{each['against']} is better")
            rows.append(self.difference_cells(each) | {"Verdict": verdicts[int(each["direction"])]})
        return rows

    def differences_section(self, results: Results, basis: str) -> list[str]:
        """`basis` begins the sentence on what the intervals cover."""
        note = (
            f"{basis}, and {confidence(len(results['differences']))}. No clear difference does not mean equal: the "
            "interval says how large a gap could still be there. More seeds narrow it most."
        )
        return ["## Differences", table(self.difference_rows(results)), note]

    def cost_section(self, results: Results) -> list[str]:
        def cell(mean: Results, figure: str, form: str, unit: int) -> str:
            return "-" if mean[figure] is None else format(mean[figure] / unit, form)

        rows = [
            {"Arm": name} | {heading: cell(arm["mean"], *column) for heading, column in self.costs.items()}
            for name, arm in results["arms"].items()
        ]
        return ["## Training and its cost", table(rows)]

    def describe_arm(self, runs: Sequence[FinishedRun], gain: Results) -> Results:
        config = runs[0].config
        described = list(map(self._describe_run, runs))
        return {
            "method": config.method,
            "is_given_answers": any(phase.algorithm.given for phase in config.by_phase.values()),
            "mean": {name: mean_of(described, name) for name in self.figures},
            "runs": described,
            "config": config.model_dump(mode="json", exclude={"seed", "schedule", "promotion"}),
            "gain": gain,
        }

    def _describe_run(self, run: FinishedRun) -> Results:
        summary = read_json(run.folder.summary)
        timings = read_whole_table(run.folder, "timings")
        seconds = [0.0, *itertools.accumulate(timings["seconds"].to_pylist())]
        start, *metrics = run.metrics
        # One round's mean depends much on its tasks.
        late = metrics[-max(1, len(metrics) // 4) :]
        rounds = [start | {"budget_used": 0}, *metrics]
        return {
            "seed": run.config.seed,
            "folder": run.folder.path.as_posix(),
            # Not config.json's, which is the code that last scored the run.
            "code": read_json(run.folder.adapters["final"] / LINEAGE)["code"],
            **{name: summary[name] for name in ("rounds", "stop_reason", "message")},
            **{name: mean_of(late, column) for name, column in self.final_means.items()},
            "seconds": seconds[-1],
            "peak_memory": max(timings["peak_memory"].to_pylist()),
            "budget_used": metrics[-1]["budget_used"],
            **{name: sum(row[name] for row in metrics) for name in self.totals},
            "alarms": [finding["headline"] for finding in summary["diagnosis"] if finding["alarm"]],
            "curves": {"seconds": seconds, **{name: [row.get(name) for row in rounds] for name in self.curves}},
            **self.run_scores(summary),
        }


def gain_verdict(gain: Results) -> str:
    return ("no clear change", "learned", "got worse")[int(gain["direction"])]


def who_wins(differences: Sequence[Results]) -> str:
    beaten: dict[str, list[str]] = {each[side]: [] for each in differences for side in ("against", "arm")}
    for each in differences:
        if each["direction"]:
            winner, loser = (each["arm"], each["against"])[:: each["direction"]]
            beaten[winner].append(loser)
    if not any(beaten.values()):
        return "There is no clear difference between any two arms."
    ranked = sorted((arm for arm in beaten if beaten[arm]), key=lambda arm: -len(beaten[arm]))
    sentences = [f"{arm} is better than {', '.join(beaten[arm])}." for arm in ranked]
    is_complete = sum(map(len, beaten.values())) == len(differences)
    return " ".join([*sentences, "" if is_complete else "Between any other two there is no clear difference."]).strip()


def conclusion(view: ComparisonView, results: Results) -> str:
    return search_view.verdict(results) if "search" in results else view.conclusion(results)


def confidence(intervals: int) -> str:
    held = {1: "hold", 2: "both hold at once"}.get(intervals, f"all {intervals} hold at once")
    return f"{held} with 95% confidence"


def write_comparison(view: ComparisonView, results: Results, out: Path) -> list[ComparisonPlot]:
    plots = view.plots(results)
    names = [_TABLE, _REPORT, *(plot.file_name for plot in plots)]
    refuse_foreign_report(out / _RESULTS, [out / name for name in names])
    write_json(out / _RESULTS, results)
    for plot in plots:
        with replacing(out / plot.file_name) as temporary:
            temporary.write_bytes(plot.png)
    rows = [row for arm in results["arms"] for row in _table_rows(view, results, arm)]
    write_csv(out / _TABLE, list(rows[0]), rows)
    write_text(out / _REPORT, as_markdown(view, results, plots, lambda plot: plot.file_name))
    return plots


def print_comparison(view: ComparisonView, out: Path) -> None:
    results = read_json(out / _RESULTS)
    console = results_console()
    lines = list(remarks(view, results))
    if search := results.get("search"):
        console.print("The search's validation scores, by samples:")
        console.print(plain_table(search_view.arm_rows(search, view.score_cell)))
        console.print("\nThe hold-out, with fresh seeds:")
        lines += ["\nThe winner's keys:\n", *search_view.keys_to_paste(search).splitlines(), ""]
        lines += search_view.scores_of_winner(results, view.score_cell)
    console.print(plain_table(view.score_rows(results)), plain_table(view.difference_rows(results)))
    for line in (*lines, conclusion(view, results)):
        console.print(line, soft_wrap=True)
    console.print(f"\nReport: {(out / _REPORT).resolve()}", soft_wrap=True)


def remarks(view: ComparisonView, results: Results) -> Iterator[str]:
    yield from view.remarks(results)
    yield from _differences_in_code(results)
    for name, arm in results["arms"].items():
        for run in arm["runs"]:
            if run["budget_used"] < results["samples"]:
                yield f"{name}, seed {run['seed']}, used only {run['budget_used']:,} samples. {run['message']}"
            yield from (f"{name}, seed {run['seed']}: {alarm}" for alarm in run["alarms"])


def _differences_in_code(results: Results) -> Iterator[str]:
    """Say where the runs' code differs. Finished runs are kept, so some may be from before an edit or an upgrade."""
    runs_with: dict[str, dict[str, list[str]]] = {}
    for name, arm in results["arms"].items():
        for run in arm["runs"]:
            hashes = {part.replace("_", " "): value for part, value in run["code"].items() if part != "packages"}
            for part, version in (run["code"]["packages"] | hashes).items():
                runs_with.setdefault(part, {}).setdefault(version, []).append(f"{name}, seed {run['seed']}")
    for part, versions in runs_with.items():
        if len(versions) > 1:
            each = (
                f"{version} in {first}" + (f" and {len(others)} more" if others else "")
                for version, (first, *others) in versions.items()
            )
            yield f"The runs differ in {part}: {'; '.join(each)}. Delete a run's folder to run it again."


def as_markdown(
    view: ComparisonView, results: Results, plots: Sequence[ComparisonPlot], link: Callable[[ComparisonPlot], str]
) -> str:
    noted = "\n".join(f"- {escape(remark)}" for remark in remarks(view, results))
    parts = [
        f"# Comparison: {escape(results['comparison'])}",
        f"**{escape(conclusion(view, results))}**",
        *(search_view.paragraphs(results, view.score_cell) if "search" in results else []),
        *view.paragraphs(results),
        *(["## Remarks", noted] if noted else []),
        "## Plots",
        *(f"![{plot.title}]({link(plot)})" for plot in plots),
    ]
    return "\n\n".join(parts) + "\n"


def _table_rows(view: ComparisonView, results: Results, name: str) -> Iterator[Row]:
    """A row for each run of an arm, then one for its mean. Names begin with a letter or digit, so none is a formula."""
    arm = results["arms"][name]
    gain = dict(zip(_GAIN, [arm["gain"]["difference"], *arm["gain"]["interval"]], strict=True))
    further = {column: [*seeds, fmean(seeds)] for column, seeds in view.further_scores(results, name).items()}
    for number, figures in enumerate([*arm["runs"], {**arm["mean"], **gain, "seed": "mean"}]):
        row = {column: figures.get(column) for column in ("seed", *view.figures, *_GAIN)}
        row |= {column: values[number] for column, values in further.items()}
        yield {"arm": name} | {key: round(cell, 5) if isinstance(cell, float) else cell for key, cell in row.items()}
