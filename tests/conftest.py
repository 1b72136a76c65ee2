import os

import pytest

from verigrad.problems import FAMILIES, VERIFIERS
from verigrad.telemetry import turn_off_telemetry

turn_off_telemetry()
if "PYTEST_XDIST_WORKER" in os.environ:
    # Workers that each spin two threads on two cores would stall one another.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def _own_prefect_and_dvc_state(tmp_path_factory):
    """No test may reach the developer's own Prefect server, or write to their database."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("PREFECT_") and os.environ[name] != "false"]:
            patch.delenv(name)
        patch.setenv("PREFECT_HOME", str(tmp_path_factory.mktemp("prefect")))
        patch.setenv("DVC_SITE_CACHE_DIR", str(tmp_path_factory.mktemp("dvc")))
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


@pytest.fixture
def use_verifier(monkeypatch):
    """Judge every family with the given function. A random model never passes the real verifiers."""

    def use(verifier):
        for name in FAMILIES:
            monkeypatch.setitem(VERIFIERS, name, verifier)

    return use
