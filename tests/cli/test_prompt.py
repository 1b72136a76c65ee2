"""What the model is shown, and `verigrad prompt`, which prints it."""

import json
import shutil
from pathlib import Path

import pytest
from tiny import assert_refused, make_job, tiny_settings, write_pipelines

from verigrad.config.text_settings import Prompt
from verigrad.store.parquet import read_whole_table


@pytest.fixture
def prompts(cli, tmp_path, monkeypatch, model_folder):
    """Runs the command on forty rows, each made from its number."""
    monkeypatch.chdir(tmp_path)

    def prompts(row, *options, **prompt):
        Path("a.jsonl").write_text("".join(json.dumps(row(number)) + "\n" for number in range(40)))
        write_pipelines(tmp_path, own=tiny_settings(model_folder, tasks={"sources": "a.jsonl"}, prompt=prompt))
        return cli("prompt", "own", *(options or ["--count=1"]))

    return prompts


def test_the_command_prints_the_ids_that_training_sends(prompts, model_folder, tokenizer):
    prompt = {"examples": 1, "question": "Schema: {schema} {question}"}
    shown = prompts(lambda n: {"system": "S", "schema": f"t{n}", "question": "Q?", "answer": n}, "--count=6", **prompt)
    job = make_job(model_folder, "run", tasks={"sources": "a.jsonl"}, prompt=prompt, rounds=2)
    job.run()
    rollouts = read_whole_table(job.folder, "rollouts").to_pylist()
    sent = [tokenizer.decode(row["prompt_ids"]) for row in rollouts if row["sample"] == 0]
    assert shown.stdout.splitlines() == sent[:6]
    assert len(set(sent)) == 8


def test_the_command_needs_no_weights_and_writes_nothing(prompts, model_folder):
    shutil.copytree(model_folder, "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    result = prompts(lambda n: {"question": f"Q{n}", "answer": n}, "--set=model.name=bare")
    assert (result.returncode, result.stdout.count("<s>user: Q"), result.stderr.count(" tokens\n")) == (0, 3, 3)
    assert not Path("data").exists()


@pytest.mark.parametrize(
    ("chat", "before", "after"),
    [(True, "<s>system: Be brief.</s>user: Q", "</s>assistant: I think"), (False, "<s>Be brief.", "\nAnswer: I think")],
)
def test_a_system_column_and_a_prefill_reach_the_prompt(prompts, chat, before, after):
    def row(number):
        turns = [{"role": "user", "content": f"Q{number}"}, {"role": "assistant", "content": "I think"}]
        return {"system": "Be brief.", "prompt": turns, "answer": number}

    shown = prompts(row, chat=chat).stdout
    assert shown.startswith(before)
    assert shown.endswith(f"{after}\n")


def test_a_passage_that_the_template_places_is_shown_once(prompts):
    def row(number):
        return {"context": "t({question})", "question": f"Q{number} {{context}}", "answer": number}

    shown = prompts(row, question="Schema: {context} {question} {other}").stdout
    assert shown.startswith("<s>user: Schema: t({question}) Q")
    assert shown.endswith(" {context} {other}</s>assistant:\n")


def test_a_slot_may_reach_inside_a_column_but_never_shows_the_answer(prompts):
    task = {"question": "Q", "row": json.dumps({"Info": {"unit": "kg"}, "answer": "7", "x": "1"})}
    template = "{question} in {info.unit}, as {answer} or \\boxed{x}"
    assert Prompt(question=template).asked(task) == "Q in kg, as {answer} or \\boxed{x}"
    result = prompts(lambda n: {"question": f"Q{n}", "target": n}, question="{question} {target}")
    assert_refused(result, "{target} would show the model the answers")
