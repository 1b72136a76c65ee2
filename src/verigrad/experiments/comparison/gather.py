"""Everything that a comparison's reports show. It is stored as full_results.json."""

from verigrad.experiments.comparison.accuracies import gather_accuracies
from verigrad.experiments.comparison.arms import Arms
from verigrad.experiments.comparison.finished_run import Results
from verigrad.experiments.comparison.returns import gather_returns
from verigrad.util.intervals import SIGNIFICANCE


def gather(arms: Arms) -> Results:
    by_arm = {arm: [run for run in arms.runs if run.arm == arm] for arm in arms.declared.arms}
    kind = arms.runs[0].plan.config.kind
    found = gather_returns(by_arm) if kind == "control" else gather_accuracies(arms.name, by_arm)
    first, *others = (run["code"]["packages"] for arm in found["arms"].values() for run in arm["runs"])
    return {
        "comparison": arms.name,
        "kind": kind,
        "seeds": arms.declared.seeds,
        "samples": arms.declared.samples,
        "significance": SIGNIFICANCE,
        "packages": {name: used for name, used in first.items() if all(other.get(name) == used for other in others)},
        **found,
    }
