"""A few of the fault script's runs, on a tiny model."""

import resource

import pytest
from tiny import ROOT, command

from verigrad.model.loading import write_adapter
from verigrad.util.errors import RunError


@pytest.mark.slow
def test_runs_that_are_killed_or_starved_end_as_an_unbroken_one(model_folder):
    changes = [f"model.name={model_folder}", "sampler.stop=e", "rounds=8", "training.max_rounds_without_signal=99"]
    changes += ["algorithm.overlong_punishment=true", "algorithm.overlong_cache=16"]
    script = [
        ROOT / "scripts/faults.py",
        "--kills",
        1,
        "--faults",
        "disk",
        "checkpoint",
        *(f"--set={change}" for change in changes),
    ]
    result = command(*script, program="python")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "All 1 kills and 2 other faults ended identical" in result.stdout


def test_an_adapter_that_cannot_be_written_is_named_and_leaves_the_old_one(run):
    job = run(rounds=1)
    policy, before = job.runtime.learner.policy, sorted(job.folder.path.rglob("*"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(RunError, match=r"adapter: cannot be written: .*File too large"):  # noqa: PT012
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (8000, limits[1]))
            write_adapter(job.folder.adapters["final"], policy, policy.weights(), {})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(job.folder.path.rglob("*")) == before
