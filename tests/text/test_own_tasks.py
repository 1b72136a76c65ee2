"""Runs on a user's files and functions."""

import json
from pathlib import Path

import pytest
from own_tasks import OWN
from tiny import adapter_bytes, assert_refused, make_job

from verigrad.store.parquet import read_whole_table

pytestmark = pytest.mark.usefixtures("among_own_tasks")


@pytest.mark.parametrize("batch", [4, 5])
def test_a_small_file_resumes_across_its_epochs(run, batch):
    settings = OWN | {"training": {"prompts_per_round": batch}, "evaluation": {"every": 1}}
    whole = run("whole", **settings, rounds=5)
    for rounds in (2, 3, 5):
        resumed = run("resumed", **settings, rounds=rounds)
    tasks = read_whole_table(whole.folder, "tasks")
    assert len(set(tasks["id"].to_pylist())) < len(tasks)
    assert read_whole_table(resumed.folder, "tasks") == tasks
    assert adapter_bytes(resumed) == adapter_bytes(whole) != adapter_bytes(run("short", **settings, rounds=1))


@pytest.mark.parametrize("name", ["sums.csv", "mine.py"])
def test_a_changed_file_is_never_resumed_over(cli, name):
    assert cli("run", "own", "--no-prefect", "--set", "rounds=1").returncode == 0
    with Path(name).open("a") as file:
        file.write("#,1,e\n")
    assert_refused(cli("run", "own", "--no-prefect"), f"{name} has changed")


def test_a_training_row_that_is_too_long_is_skipped(model_folder, caplog):
    rows = (f"{'x' * 5000 if n == 3 else n},1,{'train' if n < 8 else 'test' if n < 10 else 'dev'}\n" for n in range(12))
    Path("long.csv").write_text("".join(["question,answer,split\n", *rows]))
    job = make_job(model_folder, "run", tasks={"sources": "long.csv"}, training={"prompts_per_round": 7}, rounds=1)
    job.run()
    assert sorted(read_whole_table(job.folder, "tasks")["question"].to_pylist()) == list("0124567")
    assert "long.csv:5: is too long for the model" in caplog.text


def test_a_fault_in_a_file_is_refused_before_anything_is_written(cli):
    Path("sums.csv").write_text("question,answer\nx,1,2\n")
    assert_refused(cli("run", "own"), "sums.csv:2: the row has 3 cells")
    assert_refused(
        cli("run", "own", "--set", "tasks.sources=sum.csv"), "--set tasks.sources=sum.csv: sum.csv: there is"
    )
    assert not Path("data").exists()


def test_a_conversation_keeps_its_turns_and_the_templates_shape_the_prompt(model_folder):
    def chat(n):
        turns = [("system", "Be brief."), ("user", "Hi."), ("assistant", "Hello."), ("user", f"Q{n}")]
        return [{"role": role, "content": content} for role, content in turns]

    rows = ({"prompt": chat(n), "answer": "A{answer}", "reasoning_steps": ["So."]} for n in range(40))
    Path("chat.jsonl").write_text("\n".join(map(json.dumps, rows)))
    prompt = {"examples": 1, "system": "Unused.", "question": "{question}?", "answer": "{reasoning_steps} => {answer}"}
    job = make_job(model_folder, "run", tasks={"sources": "chat.jsonl"}, prompt=prompt, rounds=1)
    job.run()
    task, (example,) = read_whole_table(job.folder, "tasks").to_pylist()[0], job.runtime.renderer.examples
    assert job.runtime.learner.policy.tokenizer.decode(job.runtime.renderer.prompt_ids(task)).split("</s>") == [
        "<s>system: Be brief.",
        f"user: {example['question']}?",
        "assistant: So. => A{answer}",
        "user: Hi.",
        "assistant: Hello.",
        f"user: {task['question']}?",
        "assistant:",
    ]
