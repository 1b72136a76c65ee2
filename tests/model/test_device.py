"""The choice of device on a machine with a GPU, of which only `nvidia-smi` and CUDA's answers are stand-ins."""

import os
import sys

import pytest
import torch
from tiny import assert_refused, tiny_settings, write_pipelines

from verigrad.model.device import allotted_gpus, choose_device
from verigrad.util.errors import InputError

pytestmark = pytest.mark.skipif(torch.backends.cuda.is_built(), reason="These need torch's build for the CPU.")

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040)."
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device"


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    def install(says="GPU 0: NVIDIA H100 80GB HBM3 (UUID: GPU-5f3a)", status=0):
        program = tmp_path / "nvidia-smi"
        program.write_text(f"#!/bin/sh\necho '{says}'\nexit {status}\n")
        program.chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return install


@pytest.mark.parametrize("sampler", ["auto", "local"])
def test_a_run_with_a_gpu_and_torch_for_the_cpu_says_so_and_stops(
    nvidia_smi, cli, model_folder, tmp_path, monkeypatch, sampler
):
    nvidia_smi()
    monkeypatch.chdir(tmp_path)
    write_pipelines(tmp_path, tiny=tiny_settings(model_folder, model={"device": "auto"}, sampler={"name": sampler}))
    assert_refused(cli("run", "tiny", "--no-prefect", "--out", "run"), "a build for the CPU", "model.device: cpu")
    assert not list(tmp_path.glob("run/rounds/*/*"))


@pytest.mark.parametrize(("is_found", "cause"), [(False, OLD_DRIVER), (True, NO_KERNEL)])
@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_a_gpu_that_torch_for_cuda_cannot_use_is_refused_with_its_reason(
    nvidia_smi, monkeypatch, device, is_found, cause
):
    def ones(*_, **__):
        raise RuntimeError(f"{cause}\nCompile with `TORCH_USE_CUDA_DSA`.")

    nvidia_smi()
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: is_found)
    monkeypatch.setattr(torch, "ones", ones)
    with pytest.raises(InputError, match="cannot use it") as refusal:
        choose_device(device)
    assert cause in str(refusal.value)


def test_a_driver_that_waits_for_a_restart_is_a_gpu_that_cannot_be_used(nvidia_smi):
    nvidia_smi("Failed to initialize NVML: Driver/library version mismatch", 18)
    with pytest.raises(InputError, match="cannot use it"):
        choose_device("auto")


@pytest.mark.parametrize(("device", "visible"), [("cpu", "0"), ("auto", ""), ("auto", "-1")])
def test_the_cpu_can_be_chosen_on_purpose(nvidia_smi, monkeypatch, runtime_with, device, visible):
    nvidia_smi()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    runtime = runtime_with(model={"device": device}, sampler={"vllm": {"command": sys.executable}})
    assert (runtime.learner.policy.model.device.type, runtime.config.sampler.name) == ("cpu", "local")


def test_a_driver_without_a_gpu_leaves_the_cpu(nvidia_smi):
    nvidia_smi("No devices were found", 6)
    assert choose_device("auto") == "cpu"
    with pytest.raises(InputError, match="finds no GPU"):
        choose_device("cuda")


@pytest.mark.slow
def test_a_control_pipeline_runs_whatever_the_gpu(nvidia_smi, cli, tmp_path, monkeypatch, without_plots):
    nvidia_smi()
    monkeypatch.chdir(tmp_path)
    sizes = {"sampler": {"n_envs": 2, "n_steps": 32}, "evaluation": {"size": 1, "validation_size": 1}}
    write_pipelines(tmp_path, pole={"environment": {"name": "CartPole-v1"}, "rounds": 1, **sizes})
    result = cli("run", "pole", "--no-prefect", "--out", "run")
    assert result.returncode == 0, result.stderr


def test_a_trainer_on_the_cpu_knows_the_gpus_that_it_can_give_to_vllm(nvidia_smi):
    nvidia_smi("GPU 0: NVIDIA H100 (UUID: GPU-5f3a)\nGPU 1: NVIDIA H100 (UUID: GPU-77b0)")
    assert allotted_gpus() == ["0", "1"]
