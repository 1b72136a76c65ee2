"""Log a run to Weights & Biases."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import wandb

from verigrad.report.trackers.messages import Closing, Step, TrackedRun


class WeightsAndBiases:
    def __init__(self, run: TrackedRun) -> None:
        # Only the figures and the settings leave the machine.
        settings = wandb.Settings(
            console="off",
            host="",
            save_code=False,
            disable_code=True,
            disable_git=True,
            disable_job_creation=True,
            x_disable_meta=True,
            x_disable_machine_info=True,
            x_disable_stats=True,
            x_save_requirements=False,
        )
        is_offline = wandb.setup().settings.mode in ("offline", "dryrun")
        self._run = wandb.init(
            project=run.project or os.environ.get("WANDB_PROJECT") or "verigrad",
            id=run.id,
            name=run.name,
            dir=run.place,
            # `wandb sync` would add the steps of a resumed run after those that it has sent before.
            resume=None if is_offline else "allow",
            settings=settings,
        )
        self._run.config.update(run.settings, allow_val_change=True)
        # The first step that the server lacks.
        self._first = self._run.step
        if is_offline:
            # Nothing says what a kill has lost, so the run is written whole, in place of what was there.
            own = Path(self._run.dir).parent
            for earlier in own.parent.glob(f"offline-run-*-{run.id}"):
                if earlier != own:
                    shutil.rmtree(earlier)

    def log(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if step.round >= self._first:
                self._run.log(step.figures, step=step.round, commit=True)

    def close(self, closing: Closing) -> None:
        if closing.scores:
            self._run.summary.update(closing.scores.figures)
        self._run.finish(exit_code=int(closing.status in ("failed", "interrupted")))
