"""What a comparison's reports ask of its arms' kind, and the figures and words that the kinds share."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple

from verigrad.config.schema import Pipeline
from verigrad.report.markdown import table
from verigrad.report.plots import ComparisonPlot
from verigrad.report.view import Results, Rows, Summary
from verigrad.store.files import read_json
from verigrad.store.parquet import read_table, read_whole_table
from verigrad.store.run_folder import LINEAGE, RunFolder
from verigrad.types import Row
from verigrad.util.rows import mean_of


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
    # The keys of `run_scores` that are averaged over the seeds.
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


def confidence(intervals: int) -> str:
    held = {1: "hold", 2: "both hold at once"}.get(intervals, f"all {intervals} hold at once")
    return f"{held} with 95% confidence"
