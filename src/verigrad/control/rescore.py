"""Score a stored control policy again, perhaps at another radius or in a changed environment."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from verigrad.config.overrides import apply_overrides, validate
from verigrad.control.evaluation import evaluate
from verigrad.control.runtime import ControlRuntime
from verigrad.control.scores import score_episodes
from verigrad.control.settings import ControlPipeline
from verigrad.loop.splits import draw_episodes
from verigrad.store.files import read_json
from verigrad.store.run_folder import LINEAGE, RunFolder


def score_policy(path: Path, split: str, overrides: Sequence[str]) -> dict[str, Any]:
    """On the episodes of its run. Once it has been copied out of that, their number is the default."""
    lineage, run = read_json(path / LINEAGE), RunFolder(path.parent)
    settings = (read_json(run.config) if run.config.is_file() else lineage)["config"]
    config = validate(*apply_overrides(settings, {(): str(path / LINEAGE)}, overrides))
    assert isinstance(config, ControlPipeline)
    with closing(ControlRuntime(config)) as runtime, runtime.policy.using(runtime.read_weights(path)):
        episodes = evaluate(runtime, lineage["round"], draw_episodes(config, split), "scored", sweep=True)
    about = {"environment": config.subject, "policy": str(path), "pipeline": lineage["pipeline"], "split": split}
    return about | score_episodes(episodes.to_pylist())
