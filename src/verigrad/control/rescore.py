"""Score a stored control policy again, perhaps at another radius or in a changed environment."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from verigrad.config.overrides import with_overrides
from verigrad.control.runtime import ControlRuntime
from verigrad.control.scores import score_episodes
from verigrad.control.settings import ControlPipeline
from verigrad.control.stages import draw_episodes
from verigrad.loop.runtime import Stages
from verigrad.store.files import read_json
from verigrad.store.integrity import check_adapter
from verigrad.store.run_folder import LINEAGE


def score_policy(
    trained_under: ControlPipeline, stages: Stages, path: Path, split: str, overrides: Sequence[str]
) -> dict[str, Any]:
    check_adapter(path)
    lineage = read_json(path / LINEAGE)
    config = with_overrides(trained_under, str(path / LINEAGE), overrides)
    with closing(ControlRuntime(config, stages)) as runtime:
        runtime.learner.policy.model.load_state_dict(runtime.learner.read_weights(path))
        episodes = stages.evaluate(runtime, lineage["round"], draw_episodes(config, split), "scored", True)
    about = {"environment": config.subject, "policy": str(path), "pipeline": lineage["pipeline"], "split": split}
    return about | score_episodes(episodes.to_pylist())
