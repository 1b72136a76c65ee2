"""What is settled before any vLLM server starts, and the process that keeps one."""

import sys
from types import SimpleNamespace

import pytest
from pydantic import ValidationError
from tiny import make_job, tiny_settings

from verigrad.config.text_settings import Vllm
from verigrad.model.vllm import discovery
from verigrad.model.vllm.own_server import ServerProcess, own_processes
from verigrad.text.settings import TextPipeline
from verigrad.util.errors import InputError


@pytest.mark.parametrize(
    ("has_gpu", "device", "vllm", "chosen"),
    [
        (True, "auto", {"command": sys.executable}, "vllm, since it is installed and there is a GPU"),
        (True, "auto", {"command": "absent"}, "local, since vLLM is not installed"),
        (True, "cpu", {"command": sys.executable}, "local, since no GPU"),
        (False, "auto", {"command": sys.executable}, "local, since no GPU"),
        (False, "auto", {"urls": "http://127.0.0.1:1"}, "vllm, since sampler.vllm.urls"),
    ],
)
def test_auto_says_what_it_chose(monkeypatch, caplog, model_folder, has_gpu, device, vllm, chosen):
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: SimpleNamespace(total_memory=2**34))
    monkeypatch.setattr(discovery, "has_gpu", lambda: has_gpu)
    model = {"device": device, "dtype": "bfloat16"}
    config = TextPipeline.model_validate(tiny_settings(model_folder, model=model, sampler={"vllm": vllm}))
    with caplog.at_level("INFO"):
        assert discovery.with_chosen_sampler(config).sampler.name == chosen.partition(",")[0]
    assert f"The sampler is {chosen}" in caplog.text


def test_overlap_is_turned_off_with_a_warning_where_auto_is_local(caplog):
    config = TextPipeline.model_validate(tiny_settings("model", model={"device": "cpu"}, sampler={"overlap": True}))
    assert not discovery.with_chosen_sampler(config).sampler.overlap
    assert "sampler.overlap needs vLLM" in caplog.text


def test_an_adapter_in_float32_is_kept_from_vllm_on_a_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(discovery, "has_gpu", lambda: True)
    model, sampler = {"device": "auto", "dtype": "float32"}, {"vllm": {"command": sys.executable}}
    config = TextPipeline.model_validate(tiny_settings("model", model=model, sampler=sampler))
    assert discovery.with_chosen_sampler(config).sampler.name == "local"
    with pytest.raises(InputError, match="no adapter in float32"):
        own_processes(config, "model", "float32", "cuda", tmp_path, demand=None)


def test_vllm_that_is_not_installed_is_refused_before_the_run_starts(model_folder, tmp_path):
    with pytest.raises(InputError, match="'absent' is not a program"):
        make_job(model_folder, tmp_path, sampler={"name": "vllm", "vllm": {"command": "absent"}})


@pytest.mark.parametrize(
    ("logged", "cause"),
    [
        (
            "subprocess.CalledProcessError: Command 'python' returned non-zero exit status 1.\n"
            "RuntimeError: Error raised in subprocess:\nModuleNotFoundError: No module named 'torchvision'",
            "ModuleNotFoundError: No module named 'torchvision'",
        ),
        (
            "pydantic_core.ValidationError: 1 validation error for VllmConfig\n  Prefill is required. [type=assertion]",
            "ValidationError: 1 validation error for VllmConfig Prefill is required.",
        ),
    ],
)
def test_a_server_that_failed_gives_the_cause_behind_vllms_wrapping(tmp_path, logged, cause):
    log = tmp_path / "vllm-1.log"
    log.write_text(f"Traceback (most recent call last):\n{logged}\nRuntimeError: Engine core initialization failed.")
    assert ServerProcess([], {}, log).cause_of_failure() == f"{cause} (from {log})"


def test_servers_may_move_between_resumes_but_the_kind_of_sampler_may_not(model_folder, tmp_path):
    first, moved, local = (
        make_job(model_folder, tmp_path, sampler={"vllm": {"urls": urls}}).plan.key("train", "holdout")
        for urls in (["http://127.0.0.1:1"], ["http://127.0.0.1:2"], [])
    )
    assert first == moved != local


@pytest.mark.parametrize(
    "url",
    [
        "127.0.0.1:8000",
        "ftp://127.0.0.1",
        "http://127.0.0.1:99999",
        "http://me:key@127.0.0.1",
        "http://127.0.0.1?key=1",
    ],
)
def test_a_url_that_is_not_one_or_holds_a_key_is_refused(url):
    with pytest.raises(ValidationError):
        Vllm(urls=[url])


def test_a_url_may_be_written_as_openais_clients_take_it():
    assert Vllm(urls="http://127.0.0.1:8000/v1/").urls == ["http://127.0.0.1:8000"]


def test_a_key_in_a_url_is_not_repeated_in_the_refusal(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pipelines.yaml").write_text(
        "pipelines: {a: {model: {name: m}, sampler: {vllm: {urls: 'http://me:sesame@127.0.0.1'}}}}"
    )
    result = cli("run", "a")
    assert (result.returncode, "VLLM_API_KEY" in result.stderr, "sesame" in result.stderr) == (2, True, False)
