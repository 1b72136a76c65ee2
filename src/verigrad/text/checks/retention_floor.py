"""Whether the model gets enough of each retention set right for a loss to show."""

from collections.abc import Iterator

import pyarrow.compute as pc

from verigrad.envs.sources.retention_sets import retention_sets
from verigrad.text.runtime import TextRuntime
from verigrad.types import Finding

_TASKS = 32


def check_retention(runtime: TextRuntime) -> Iterator[Finding]:
    if not runtime.pipeline.retention.sources:
        return
    sets = retention_sets(runtime.pipeline)
    asking = runtime.asking(sets.config, sets.examples)
    for name in (entry.label for entry in runtime.pipeline.retention.sources):
        tasks = sets.tasks.filter(pc.field("source") == name)
        marks = runtime.stages.evaluate(asking, 0, tasks.slice(0, _TASKS), "baseline", 0)["correct"].to_pylist()
        evidence = f"It has {len(tasks):,} tasks. The model gets {sum(marks)} of the first {len(marks)} right."
        if any(marks):
            yield Finding("retention", f"The retention set {name} can show a loss.", evidence, alarm=False)
        else:
            advice = "Its tasks may need retention.prompt, retention.max_new_tokens or verifiers of their own."
            yield Finding("retention", f"The retention set {name} cannot show a loss.", evidence, advice)
