"""Whether the model gets enough of each retention set right for a loss to show."""

from collections.abc import Iterator

import pyarrow.compute as pc

from verigrad.finding import Finding
from verigrad.sources.retention import retention_sets
from verigrad.stages import Stages
from verigrad.stages.runtime import Runtime

_TASKS = 32


def check_retention(runtime: Runtime) -> Iterator[Finding]:
    if not runtime.pipeline.retention.sources:
        return
    sets = retention_sets(runtime.pipeline)
    asking = runtime.asking(sets.config, sets.examples)
    for name in (entry.label for entry in runtime.pipeline.retention.sources):
        tasks = sets.tasks.filter(pc.field("source") == name)
        marks = Stages().evaluate(asking, 0, tasks.slice(0, _TASKS), "baseline", 0)["correct"].to_pylist()
        evidence = f"It has {len(tasks):,} tasks. The model gets {sum(marks)} of the first {len(marks)} right."
        if any(marks):
            yield Finding("retention", f"The retention set {name} can show a loss.", evidence, alarm=False)
        else:
            advice = "Its tasks may need retention.prompt, retention.max_new_tokens or verifiers of their own."
            yield Finding("retention", f"The retention set {name} cannot show a loss.", evidence, advice)
