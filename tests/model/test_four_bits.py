"""A base in NF4 is the model that its rounded weights make, in sampling, training and export."""

import subprocess
import sys

import pytest
import torch
from gradients import GRPO, gradient, make_step
from samples import REQUESTS, assert_trainer_agrees, sample
from tiny import Killed, counting_rollouts, files_of, make_model, policy_for, relative_gap, tiny_settings
from transformers import AutoModelForCausalLM

from verigrad.experiments.export import export_merged
from verigrad.experiments.plans import find_adapter
from verigrad.model.build import load_base, load_dequantized
from verigrad.text.settings import TextPipeline

NF4 = {"model": {"quantization": "nf4"}}


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_gradient_is_that_of_the_rounded_weights_and_not_of_the_original_ones(tokenizer, tmp_path, kind):
    make_model(kind, hidden_size=64).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    source = str(tmp_path), None, "float32"
    policy = policy_for(*load_base(*source, "cpu", nf4=True))
    assert policy.fast
    assert torch.uint8 in {each.dtype for each in policy.model.parameters()}
    assert_trainer_agrees(policy, REQUESTS, sample(policy))
    step = make_step(policy)
    found, _ = gradient(policy, step, GRPO)
    rounded, original = policy_for(*load_dequantized(*source)), policy_for(*load_base(*source, "cpu"))
    assert relative_gap(found, gradient(rounded, step, GRPO, fast=False)[0]) < 1e-5
    assert relative_gap(found, gradient(original, step, GRPO)[0]) > 1e-2


def test_it_resumes_exactly_and_exports_the_model_that_was_trained(run, tmp_path):
    with pytest.raises(Killed):
        run(stages=counting_rollouts([], kill_after=1), **NF4)
    job = run(**NF4)
    assert files_of(job.folder.path) == files_of(run("unbroken", **NF4).folder.path)
    export_merged(find_adapter(job.folder.path), tmp_path / "merged")
    ids = torch.tensor([[1, 5, 6, 7]])
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(exported(ids).logits, job.runtime.learner.policy.model(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"lora": {"enabled": False}, **NF4}, "quantization"),
        ({"model": {"quantization": "nf4", "parallel": "fsdp"}}, "parallel"),
        ({"lora": {"enabled": False}, "model": {"parallel": "fsdp"}}, "parallel"),
    ],
)
def test_what_does_not_go_together_is_refused(changes, key):
    assert list(TextPipeline.model_validate(tiny_settings("model", **changes)).conflicts()) == [("model", key)]


def test_importing_bitsandbytes_asks_the_hub_for_no_code():
    script = """
import kernels, sys
kernels.get_kernel = lambda *_, **__: sys.exit("asked")
from verigrad.model.quantization import import_bitsandbytes
assert import_bitsandbytes() and sys.modules["kernels"] is kernels
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
