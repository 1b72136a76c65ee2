"""Whether a policy's prompts have the solved examples, which a phase may leave out.

A policy is asked as it was last trained. So the untrained model keeps the examples, and a gain is never the
result of taking them away from the baseline.
"""

from pathlib import Path

from verigrad.store.files import read_json
from verigrad.store.parquet import read_table
from verigrad.store.run_folder import LINEAGE, RunFolder
from verigrad.text.settings import TextPipeline

# A key of the lineage, which only such an adapter has.
WITHOUT_EXAMPLES = "without_examples"


def adapter_sees_examples(pipeline: TextPipeline, adapter: str | Path | None) -> bool:
    """For a stored adapter, or with None for the base. A pipeline that never drops its examples shows them to all."""
    if adapter is None or all(map(pipeline.shows_examples_in, pipeline.by_phase)):
        return True
    lineage = Path(adapter) / LINEAGE
    return not (lineage.is_file() and read_json(lineage).get(WITHOUT_EXAMPLES))


def sees_examples_after(pipeline: TextPipeline, folder: RunFolder | None, rounds: int) -> bool:
    """For a run's policy as it was after so many rounds."""
    if not (rounds and folder and pipeline.phases):
        return adapter_sees_examples(pipeline, pipeline.lora.start)
    return pipeline.shows_examples_in(read_table(folder.round_table("metrics", rounds), "metrics")["phase"][0].as_py())
