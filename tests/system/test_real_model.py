"""The quick start's model learns, and its adapter works without verigrad."""

import json
import subprocess
import sys

import pandas as pd
import pytest
from tiny import command

pytestmark = pytest.mark.slow

WITH_PEFT_ALONE = """
import json, sys, torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

model = AutoPeftModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(model.peft_config["default"].base_model_name_or_path)
for messages in json.load(sys.stdin):
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=16, stop_strings=[".", "?", "\\n"], tokenizer=tokenizer)
    print(json.dumps(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)))
assert "verigrad" not in sys.modules
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    smaller = {
        "rounds": 4,
        "tasks.families": "agreement",
        "training.prompts_per_round": 12,
        "training.minibatches": 3,
        "evaluation.size": 36,
        "evaluation.validation_size": 6,
    }
    overrides = [word for key, value in smaller.items() for word in ("--set", f"{key}={value}")]
    result = command("run", "quickstart", *overrides, "--no-prefect", "--out", folder)
    assert result.returncode == 0, result.stderr
    return folder


def test_a_few_rounds_make_sampled_holdout_answers_much_more_often_right(folder):
    summary = json.loads((folder / "summary.json").read_text())
    assert summary["final"]["avg_at_k"] >= summary["baseline"]["avg_at_k"] + 0.2
    assert (summary["trained_weights"], summary["fast_path"]) == (921_600, True)


def test_the_adapter_names_the_exact_base_that_it_was_trained_on(folder):
    commit = json.loads((folder / "config.json").read_text())["config"]["model"]["revision"]
    assert len(commit) == 40
    assert json.loads((folder / "adapter/adapter_config.json").read_text())["revision"] == commit


def test_sampler_and_trainer_agree_in_every_round(folder):
    assert pd.read_parquet(folder / "rounds/metrics").logprob_gap.max() < 1e-3


def test_with_peft_alone_the_adapter_gives_the_answers_that_were_scored(folder):
    solved = [
        {"role": role, "content": content}
        for example in pd.read_parquet(folder / "splits/examples.parquet").itertuples()
        for role, content in (("user", example.question), ("assistant", example.answer))
    ]
    before = pd.read_parquet(folder / "holdout/baseline.parquet").query("greedy").set_index("task_id").completion
    trained = pd.read_parquet(folder / "holdout/trained.parquet").query("greedy and policy == 'final'")
    after = trained.set_index("task_id").completion
    changed = after[after != before][:3]
    assert len(changed) > 0
    questions = pd.read_parquet(folder / "splits/holdout.parquet").set_index("id").question[changed.index]
    chats = [[*solved, {"role": "user", "content": question}] for question in questions]
    arguments = [sys.executable, "-c", WITH_PEFT_ALONE, folder / "adapter"]
    result = subprocess.run(arguments, input=json.dumps(chats), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert [json.loads(line) for line in result.stdout.splitlines()] == changed.tolist()
