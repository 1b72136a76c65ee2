"""Ways to start a run, to act between its rounds and to read what it stored."""

import json
import shutil

from tiny import make_job

from verigrad.loop.resuming import write_splits


def as_dvc_does(model_folder, path, stages=None, **changes):
    """DVC deletes the stage's outputs, but for the rounds, and refuses nothing."""
    job = make_job(model_folder, path, stages, **changes)
    job.plan.write(job.folder)
    write_splits(job.plan, job.folder)
    job.folder.training.unlink(missing_ok=True)
    for adapter in job.folder.adapters.values():
        shutil.rmtree(adapter, ignore_errors=True)
    job.train()
    return job


def read(path):
    return json.loads(path.read_text())


def in_round(number, action):
    """A stand-in for the loop's progress display that does something after a round."""

    def with_progress(rounds, *_):
        for row in rounds:
            if row["round"] == number:
                action()
            yield row

    return with_progress


def interrupt():
    raise KeyboardInterrupt
