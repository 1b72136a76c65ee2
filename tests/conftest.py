import contextlib
import gc
import logging
import os
import shutil
import signal
import subprocess
import sys

import pytest

from verigrad.problems import FAMILIES, VERIFIERS
from verigrad.util.garbage import collect_garbage_less_often
from verigrad.util.telemetry import turn_off_telemetry

turn_off_telemetry()
collect_garbage_less_often()
# A shell's background job ignores Ctrl-C, and so would the commands that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)
if "PYTEST_XDIST_WORKER" in os.environ:
    # Workers that each spin two threads on two cores would stall one another.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_modifyitems(items):
    # System tests take longest, so a worker that began one last would be left to finish alone.
    items.sort(key=lambda item: item.path.parent.name != "system")
    for item in items:
        # These train the real model, install packages or start servers.
        if item.get_closest_marker("slow") or item.get_closest_marker("vllm"):
            item.add_marker(pytest.mark.timeout(1800))


@pytest.fixture(scope="module", autouse=True)
def _short_garbage_collections():
    """Hide what earlier modules left alive from the collector, which would take seconds each time to go through it."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _own_prefect_and_dvc_state(tmp_path_factory):
    """No test may reach the developer's own Prefect server, or write to their database."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("PREFECT_") and os.environ[name] != "false"]:
            patch.delenv(name)
        patch.setenv("PREFECT_HOME", str(tmp_path_factory.mktemp("prefect")))
        patch.setenv("DVC_SITE_CACHE_DIR", str(tmp_path_factory.mktemp("dvc")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _no_waiting_for_the_disk():
    """Only a power cut could tell the difference. The commands that tests start still wait."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(scope="session")
def tokenizer():
    from tiny import make_tokenizer

    return make_tokenizer()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory, tokenizer):
    from tiny import make_model

    folder = tmp_path_factory.mktemp("model")
    make_model().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def page():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        assert not os.environ.get("CI"), "CI should have installed Chromium"
        pytest.skip("Chromium is not on the PATH. `.ci/run` installs it.")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"]).new_page()
        page.route(lambda url: not url.startswith(("http://127.0.0.1:", "file:")), lambda route: route.abort())
        page.set_default_timeout(90_000)
        yield page


@pytest.fixture(scope="session")
def ticket_model(tmp_path_factory):
    from tickets import save_model

    return save_model(tmp_path_factory.mktemp("ticket model"))


@pytest.fixture(scope="module")
def without_plots():
    """Drawing a report's curves takes a quarter of a tiny run, and other tests look at them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("verigrad.report.run_reports.draw_curves", lambda *given: [])
        yield


@pytest.fixture
def use_verifier(monkeypatch):
    """Judge every family with the given function. A random model never passes the real verifiers."""

    def use(verifier):
        for name in FAMILIES:
            monkeypatch.setitem(VERIFIERS, name, verifier)

    return use


@pytest.fixture
def runtime_with(model_folder):
    from tiny import tiny_settings

    from verigrad.text.runtime import TextRuntime
    from verigrad.text.settings import TextPipeline
    from verigrad.text.splits import draw_split
    from verigrad.text.stages import TEXT_STAGES

    def runtime_with(**changes):
        config = TextPipeline.model_validate(tiny_settings(model_folder, **changes))
        return TextRuntime(config, TEXT_STAGES, draw_split(config, "examples").to_pylist())

    return runtime_with


@pytest.fixture
def run(model_folder, tmp_path, use_verifier):
    """Run a tiny pipeline to its end, in a folder of the given name."""
    from tiny import has_an_e, make_job

    use_verifier(has_an_e)

    def run(name="run", stages=None, **changes):
        job = make_job(model_folder, tmp_path / name, stages, **changes)
        with job.folder.locked():
            job.run()
        return job

    return run


@pytest.fixture
def among_own_tasks(tmp_path, monkeypatch, model_folder):
    from own_tasks import write_own_tasks

    monkeypatch.chdir(tmp_path)
    write_own_tasks(model_folder)


@pytest.fixture
def warnings(caplog):
    """The log, with the warnings about settings that a process gives only once."""
    from verigrad.config import pipelines_file

    pipelines_file._warn_once.cache_clear()
    return caplog


@pytest.fixture
def cli(monkeypatch, capsys):
    """Call a command in this process, which saves importing torch again."""
    from verigrad.cli.main import main

    def cli(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["verigrad", *map(str, arguments)])
        with contextlib.chdir("."), pytest.raises(SystemExit) as ended:
            main()
        return subprocess.CompletedProcess(arguments, ended.value.code, *capsys.readouterr())

    return cli


@pytest.fixture(autouse=True)
def _own_log_and_signals():
    """A command sends the log to the terminal alone, and takes over SIGTERM."""
    yield
    logger = logging.getLogger("verigrad")
    logger.handlers, logger.propagate = [], True
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
