"""A run that starts vLLM itself, and leaves nothing of it behind."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import httpx
import psutil
import pytest
from architectures import save_architecture
from tiny import BY_LENGTH, has_an_e, make_job, tiny_settings, write_pipelines
from vllm_servers import SHAPE, are_gone, save_model

from verigrad.config.overrides import merge
from verigrad.model.sampler import Limits, Request
from verigrad.store.parquet import read_whole_table
from verigrad.text.runtime import TextRuntime
from verigrad.text.settings import TextPipeline
from verigrad.text.stages import TEXT_STAGES
from verigrad.util.errors import RunError

pytestmark = pytest.mark.vllm

ON_VLLM = {"sampler": {"name": "vllm", "temperature": 0.7}}
ANY_NAME = """
from unittest.mock import MagicMock

__version__ = "0.28.0"

def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return MagicMock()
"""
LARGE_UPDATES = {"training": {"learning_rate": 0.02, "warmup_updates": 0}}


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory, tokenizer):
    return save_model(tmp_path_factory.mktemp("model"), tokenizer)


@pytest.fixture
def command(model_folder, tmp_path):
    """Runs to its end, or is sent `stop` after a round. Gives its status, its output and all that it started."""
    write_pipelines(
        tmp_path,
        tiny=tiny_settings(
            model_folder, **merge(merge(BY_LENGTH, ON_VLLM), {"rounds": 999, "plateau": {"enabled": False}})
        ),
    )
    (scratch := tmp_path / "scratch").mkdir()

    def command(*overrides, stop=None):
        arguments = [sys.executable, "-m", "verigrad", "run", "tiny", "--no-prefect", "--out", "run"]
        with (tmp_path / "log").open("w") as log:
            arguments += [f"--set={each}" for each in overrides]
            environment = os.environ | {"TMPDIR": str(scratch)}
            process = subprocess.Popen(
                arguments, cwd=tmp_path, stdout=log, stderr=log, env=environment, start_new_session=True
            )
        started, addresses = set(), set()
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                started.update(psutil.Process(process.pid).children(recursive=True))
                for each in filter(psutil.Process.is_running, started):
                    addresses.update(c.laddr.ip for c in each.net_connections() if c.status == psutil.CONN_LISTEN)
            if stop and (tmp_path / "run/rounds/metrics/0000001.parquet").exists():
                os.killpg(process.pid, stop)
                process.wait()
            time.sleep(0.2)
        assert len(started) >= 3, (tmp_path / "log").read_text()
        assert addresses <= {"127.0.0.1"}
        assert not list(scratch.glob("verigrad-*"))
        return process.returncode, (tmp_path / "log").read_text(), started

    return command


def test_no_process_is_left_after_ctrl_c_or_after_the_resumed_run_finishes(command, tmp_path):
    status, said, started = command(stop=signal.SIGINT)
    assert (status, "Interrupted" in said, "Traceback" in said) == (1, True, False), said
    assert are_gone(started)
    done = len(list((tmp_path / "run/rounds/metrics").glob("0*")))
    status, said, started = command(f"rounds={done + 1}")
    assert status == 0, said
    assert f"Resuming after round {done}" in said
    assert json.loads((tmp_path / "run/summary.json").read_text())["status"] == "completed"
    assert are_gone(started)


def test_no_process_is_left_after_an_error(command):
    status, said, started = command("sampler.vllm.max_logprob_gap=1e-12")
    assert (status, "samples from another policy" in said, "Traceback" in said) == (1, True, False), said
    assert are_gone(started)


def test_a_server_that_cannot_start_says_why(model_folder, tmp_path):
    settings = merge(ON_VLLM, {"sampler": {"vllm": {"arguments": ["--no-such-option"]}}})
    job = make_job(model_folder, tmp_path, **settings)
    with contextlib.closing(job), pytest.raises(RunError, match=r"vLLM did not start.*--no-such-option"):
        job.run()


@pytest.mark.parametrize(
    "changes", [{"lora": {"enabled": False}}, {"model": {"quantization": "nf4"}}], ids=["all weights", "4 bits"]
)
def test_the_server_follows_the_trainer(model_folder, tmp_path, use_verifier, changes):
    use_verifier(has_an_e)
    before, started = set(psutil.Process().children(recursive=True)), set()

    def verify(*given):
        started.update(set(psutil.Process().children(recursive=True)) - before)
        return TEXT_STAGES.verify(*given)

    with contextlib.closing(
        make_job(model_folder, tmp_path, replace(TEXT_STAGES, verify=verify), **ON_VLLM, **LARGE_UPDATES, **changes)
    ) as job:
        job.run()
    metrics = read_whole_table(job.folder, "metrics").to_pylist()
    assert all(row["updates"] for row in metrics[:2])
    assert all(row["logprob_gap"] < 1e-3 for row in metrics if row["updates"])
    assert started
    assert are_gone(started)


def test_the_server_applies_the_adapter_of_a_multimodal_hybrid_model(tmp_path, tokenizer, use_verifier, monkeypatch):
    # vLLM imports torchvision with any multimodal model. Its build for the CPU has none, and text never calls it.
    for package in ("", "io", "transforms", "transforms/functional", "transforms/v2", "transforms/v2/functional"):
        (stub := tmp_path / "stubs/torchvision" / package).mkdir(parents=True)
        (stub / "__init__.py").write_text(ANY_NAME)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "stubs"))
    use_verifier(has_an_e)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2], "mrope_interleaved": True}
    widths = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    folder = save_architecture("qwen3_5", tmp_path / "model", tokenizer, **SHAPE, **widths, rope_parameters=rope)
    changes = {"rounds": 2, "model": {"dtype": "bfloat16"}, **ON_VLLM, **LARGE_UPDATES}
    with contextlib.closing(make_job(folder, tmp_path / "run", **changes)) as job:
        job.run()
    metrics = read_whole_table(job.folder, "metrics").to_pylist()
    assert [bool(row["updates"]) and row["mean_logprob_gap"] < 0.05 for row in metrics] == [True, True]


def test_only_its_owner_reaches_a_server_that_takes_new_weights_also_after_a_restart(model_folder):
    settings = tiny_settings(model_folder, **ON_VLLM, lora={"enabled": False})
    before = set(psutil.Process().children(recursive=True))
    with contextlib.closing(TextRuntime(TextPipeline.model_validate(settings), TEXT_STAGES).sampler.engine) as sampler:
        asked = [Request((5, 6, 7), 1, 0, 1.0)], Limits(2)
        sampler.sample(*asked)
        (process,) = sampler._engine[1]._processes
        process.stop()
        assert len(sampler.sample(*asked)) == 1

        family = set(psutil.Process().children(recursive=True)) - before
        links = [link for each in family for link in each.net_connections("all")]
        sockets = {Path(link.laddr) for link in links if isinstance(link.laddr, str) and link.laddr.startswith("/")}
        assert process.socket in sockets
        assert {(path.parent.stat().st_uid, path.parent.stat().st_mode & 0o777) for path in sockets} == {
            (os.getuid(), 0o700)
        }
        # Only torch's own exchange among the server's ranks has ports, and a page can speak nothing but HTTP.
        for address in {link.laddr for link in links if link.status == psutil.CONN_LISTEN}:
            assert address.ip == "127.0.0.1"
            with pytest.raises(httpx.TransportError):
                httpx.get(f"http://127.0.0.1:{address.port}/health", trust_env=False, timeout=2)
