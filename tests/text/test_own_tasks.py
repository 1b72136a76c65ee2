"""Runs on a user's files and functions, with external benchmarks, and `verigrad check` on them."""

import json
from pathlib import Path

import pytest
from tiny import adapter_bytes, assert_refused, make_job, tiny_settings, write_pipelines

from verigrad.store.stored_rounds import read_whole_table
from verigrad.util.errors import InputError

REWARDS = """
def has_an_e(completion, letter):
    return letter in completion

def substring(completion, answer):
    return answer in completion

def starts(completion, answer):
    return completion.startswith(answer)

def is_part(completion, answer):
    return bool(completion) and completion in answer

def fussy(completion, answer):
    return int(completion) == int(answer) + 1

def generous(completion):
    return 1
"""
OWN = {"tasks": {"sources": "sums.csv"}, "reward": {"verifiers": "mine.py:has_an_e"}, "prompt": {"examples": 1}}


def write_sums(count, name="sums.csv"):
    rows = (f"Is it {n} + 10?,{n + 10},e\n" for n in range(count))
    Path(name).write_text("".join(["question,answer,letter\n", *rows]))


@pytest.fixture(autouse=True)
def _workspace(tmp_path, monkeypatch, model_folder):
    monkeypatch.chdir(tmp_path)
    write_sums(20)
    write_sums(500, "many.csv")
    Path("mine.py").write_text(REWARDS)
    write_pipelines(tmp_path, own=tiny_settings(model_folder, **OWN))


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
    assert_refused(cli("run", "own", "--no-prefect"), f"inputs.{name} was")


def test_a_training_row_that_is_too_long_is_skipped(model_folder, caplog):
    rows = (f"{'x' * 5000 if n == 3 else n},1,{'train' if n < 8 else 'test' if n < 10 else 'dev'}\n" for n in range(12))
    Path("long.csv").write_text("".join(["question,answer,split\n", *rows]))
    job = make_job(model_folder, "run", tasks={"sources": "long.csv"}, training={"prompts_per_round": 7}, rounds=1)
    job.run()
    assert sorted(read_whole_table(job.folder, "tasks")["question"].to_pylist()) == list("0124567")
    assert "is too long for the model" in caplog.text


def test_a_holdout_row_that_is_too_long_is_refused_before_any_round(model_folder):
    rows = (f"{'x' * 5000 if n == 9 else n},1,{'train' if n < 8 else 'test' if n < 10 else 'dev'}\n" for n in range(12))
    Path("long.csv").write_text("".join(["question,answer,split\n", *rows]))
    job = make_job(model_folder, "run", tasks={"sources": "long.csv"}, rounds=1)
    with pytest.raises(InputError, match="do not fit the model's"):
        job.run()
    assert not job.folder.finished_rounds()


def test_a_benchmark_row_that_is_too_long_is_refused_before_any_round(model_folder):
    Path("long.csv").write_text(f"question,answer\n{'x' * 5000},1\n")
    job = make_job(model_folder, "run", benchmarks={"sets": [{"name": "gsm8k", "path": "long.csv"}]}, rounds=1)
    with pytest.raises(InputError, match=r"gsm8k.*do not fit the model's"):
        job.run()
    assert not job.folder.finished_rounds()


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
    task, (example,) = read_whole_table(job.folder, "tasks").to_pylist()[0], job.runtime.examples
    assert job.runtime.policy.tokenizer.decode(job.runtime.prompt_ids(task)).split("</s>") == [
        "<s>system: Be brief.",
        f"user: {example['question']}?",
        "assistant: So. => A{answer}",
        "user: Hi.",
        "assistant: Hello.",
        f"user: {task['question']}?",
        "assistant:",
    ]


def test_benchmarks_are_scored_before_and_after_and_by_evaluate(cli):
    sets = "benchmarks={sets: [{name: gsm8k, path: many.csv}], size: 200, max_new_tokens: 2}"
    result = cli("run", "own", "--no-prefect", "--set", sets, "--set", "rounds=2", "--out", "run")
    assert result.returncode == 0, result.stderr
    gsm8k = json.loads(Path("run/summary.json").read_text())["benchmarks"]["gsm8k"]
    assert (gsm8k["baseline"]["n"], gsm8k["final"]["k"], 0 < gsm8k["trained_on"] < 20) == (200, 2, True)
    assert "holds 500 rows, and GSM8K has 1,319" in result.stderr
    for text in (result.stdout, Path("run/report.html").read_text()):
        assert all(words in text for words in ("GSM8K, 200 tasks", "truth for a small model", "no fair test"))

    Path("sums.csv").unlink()
    scores = json.loads(cli("evaluate", "run", "--benchmark", "GSM8K=many.csv").stdout)["benchmarks"]["gsm8k"]
    assert scores.items() >= gsm8k["final"].items()
    assert {"avg_at_k", "pass_at_k", "cons_at_k"} <= scores.keys()
    assert cli("export", "run", "model").returncode == 0


def test_a_model_is_benchmarked_outside_any_workspace(cli, model_folder):
    Path("pipelines.yaml").unlink()
    result = cli("evaluate", model_folder, "--benchmark", "aime2024=sums.csv", "--set", "benchmarks.max_new_tokens=2")
    assert json.loads(result.stdout)["benchmarks"]["aime2024"]["n"] == 20
    assert_refused(cli("evaluate", model_folder, "--benchmark", "gsm9k"), "'gsm8k', 'math500' or 'aime2024'")


def problems(cli, *changes):
    settings = ["tasks.sources=many.csv", "evaluation.size=50", *changes]
    result = cli("check", "own", *(f"--set={change}" for change in settings))
    found = [line.removeprefix("PROBLEM ") for line in result.stdout.splitlines() if line.startswith("PROBLEM")]
    assert result.returncode == bool(found), result.stderr
    assert all(words in result.stdout for words in ("The run will take about", "The run will need about"))
    assert not Path("data").exists()
    return found


@pytest.mark.parametrize(
    ("function", "cheats"),
    [
        ("substring", ["a list of", "one a line", "with one more digit", "after one more digit"]),
        ("starts", ["with one more digit"]),
        ("is_part", ["half of the answer"]),
    ],
)
def test_check_catches_a_verifier_that_accepts_substrings(cli, function, cheats):
    found = [line for line in problems(cli, f"reward.verifiers=mine.py:{function}") if line.endswith("passes.")]
    assert all(cheat in line for cheat, line in zip(cheats, found, strict=True))


def test_check_finds_references_that_fail_errors_and_cut_off_answers(cli):
    found = problems(cli, "reward.verifiers=mine.py:fussy", "sampler.stop=[]")
    assert found[0] == "many.csv: reference answers fail."
    assert found[-2:] == ["The verifier fails on this model's answers.", "Answers are cut off."]


def test_check_finds_a_verifier_that_passes_anything_and_a_small_holdout(cli):
    assert {
        "The hold-out is too small to show a gain.",
        "many.csv: an empty answer passes.",
        "many.csv: one constant answer passes.",
        "many.csv: the question repeated passes.",
        "The tasks are too easy for this model.",
    } <= set(problems(cli, "reward.verifiers=mine.py:generous", "evaluation.size=8"))


def test_check_finds_no_fault_in_the_built_in_verifiers(cli):
    rows = (f"Is it {n} + 10?,It is \\boxed{{{n + 10}}}.\n" for n in range(600, 700))
    Path("worked.csv").write_text("".join(["problem,solution\n", *rows]))
    sources = "tasks.sources=[many.csv, {name: worked.csv, verifiers: math}, syllogism, movement]"
    found = problems(cli, sources, "reward.verifiers=auto", "sampler.max_new_tokens=1")
    found += problems(
        cli, "tasks.sources=worked.csv", "reward.verifiers=math", "prompt.answer='{reasoning_steps} {answer}'"
    )
    assert not [line for line in found if ":" in line]
