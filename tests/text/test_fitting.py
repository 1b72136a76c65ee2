"""A pipeline that names only a model and a file gets keys that suit them, and a stored run keeps those it had."""

import json
import logging
import shutil
from pathlib import Path

import pytest
from tiny import ROOT, assert_refused, make_model, make_tokenizer, write_pipelines

import verigrad
from verigrad.envs.rewards.judge import Judge
from verigrad.envs.sources.mix import retention_sets
from verigrad.experiments.launch import Launch
from verigrad.experiments.plans import read_plan, resolve_plan
from verigrad.experiments.workspace import Workspace
from verigrad.store.run_folder import RunFolder
from verigrad.text import fitting
from verigrad.text.checks.reward_quality import check_verifiers
from verigrad.util import terminal
from verigrad.util.errors import InputError

pytestmark = pytest.mark.usefixtures("without_plots")

FILES = ROOT / "examples" / "files"
QUICK = {"rounds": 1, "evaluation": {"size": 4, "validation_size": 4}, "training": {"prompts_per_round": 2}}


@pytest.fixture(autouse=True)
def declare(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("verigrad.api.show_log", lambda: None)
    for name in ("tickets.csv", "calls.jsonl"):
        shutil.copy(FILES / name, name)

    def declare(tasks="tickets.csv", **keys):
        write_pipelines(tmp_path, mine={"model": str(model_folder), "tasks": tasks, **keys})

    declare()
    return declare


def planned(*overrides, name="mine"):
    return resolve_plan(Workspace(Path()).pipelines, name, overrides)


def examples_of(plan):
    return plan.kind.draw_split("examples").to_pylist()


def write_rows(rows, name="rows.jsonl"):
    Path(name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return name


def sums(count=200, start=0, answer=str):
    return [{"question": f"What is {n} + 1?", "answer": answer(n + 1)} for n in range(start, start + count)]


def train(*overrides, **options):
    return verigrad.run("mine", overrides, prefect=False, **options)


def test_the_examples_show_every_label_once():
    plan = planned()
    labels = sorted(task["answer"] for task in examples_of(plan))
    assert labels == ["account", "billing", "repairs", "returns", "shipping"]
    assert plan.fitted["reward.verifiers"] == "it takes exact"


def test_a_mistyped_label_is_no_example(declare):
    slips = {0: "YES", 1: "no.", 2: "\uff59\uff45\uff53"}
    rows = [row | {"answer": slips.get(n, ("yes", "no")[n % 2]), "split": "train"} for n, row in enumerate(sums())]
    declare(write_rows([*rows, {"question": "And this?", "answer": "no", "split": "test"}]))
    assert {task["answer"] for task in examples_of(planned())} == {"yes", "no"}


def test_more_examples_than_labels_stay_balanced():
    labels = [task["answer"] for task in examples_of(planned("prompt.examples=10"))]
    assert sorted(map(labels.count, set(labels))) == [2] * 5


def test_the_examples_show_every_function_and_every_category(declare):
    declare("calls.jsonl")
    assert len({json.loads(task["answer"])["name"] for task in examples_of(planned())}) == 5
    declare(write_rows(row | {"category": f"c{n % 40 // 34 * (n % 40)}"} for n, row in enumerate(sums(400))))
    assert len({task["category"] for task in examples_of(planned())}) == 7


def test_examples_that_do_not_fit_are_left_out_and_that_is_said(declare):
    declare(write_rows({"question": f"{n} {'word ' * 60}", "answer": f"label{n % 8}"} for n in range(200)))
    plan = planned()
    assert 1 <= plan.config.prompt.examples < 8
    assert "are not shown" in plan.fitted["prompt.examples"]


def test_one_recurring_answer_does_not_crowd_out_the_others(declare):
    declare(write_rows({"question": f"Order {n}?", "answer": str(n) if n % 10 else "none"} for n in range(400)))
    assert [task["answer"] for task in examples_of(planned())].count("none") == 1


@pytest.mark.parametrize("labels", [60, 77])
def test_many_labels_give_examples_that_differ(declare, labels):
    declare(write_rows({"question": f"{n}?", "answer": f"intent_{n % labels}"} for n in range(400)))
    answers = [task["answer"] for task in examples_of(planned())]
    assert len(set(answers)) == len(answers) >= 3


def programs(body):
    return [
        {
            "question": f"Write add{n}(x).",
            "answer": f"def add{n}(x):\n{body(n)}    return x + {n}",
            "tests": [f"assert add{n}(1) == {n + 1}"],
        }
        for n in range(200)
    ]


def test_the_longest_programs_are_not_picked_as_examples(declare):
    declare(write_rows(programs(lambda n: "")))
    usual = [task["question"] for task in examples_of(planned())]
    others = [n for n in range(200) if f"Write add{n}(x)." not in usual]
    write_rows(programs(lambda n: "    import heapq, collections\n" * (n in others[:20])))
    assert [task["question"] for task in examples_of(planned())] == usual


def test_other_functions_beside_the_right_one_are_no_shortcut(declare):
    declare(write_rows(programs(lambda n: "")))
    config = planned().config
    findings = {each.kind: each.alarm for each in check_verifiers(config, Judge.of(config), thorough=False)}
    assert findings == {"deciders": False, "references": False, "shortcuts": False}


def test_one_overlong_row_changes_no_fitted_value(declare):
    rows = [json.loads(line) | {"split": "train"} for line in Path("calls.jsonl").read_text().splitlines()]
    rows[0]["split"] = "test"
    declare(write_rows(rows))
    before = planned().config
    write_rows([*rows, rows[1] | {"prompt": "word " * 9000}])
    after = planned().config
    assert (after.prompt, after.sampler) == (before.prompt, before.sampler)


def test_chosen_examples_are_shown_and_are_in_no_split(declare, cli):
    chosen = planned().kind.draw_split("holdout").to_pylist()[:2]
    rows = ({"question": task["question"], "answer": task["answer"]} for task in chosen)
    declare(prompt={"examples": write_rows(rows, "chosen.jsonl")})
    plan, questions = planned(), [task["question"] for task in chosen]
    assert [task["question"] for task in examples_of(plan)] == questions
    assert not set(questions) & set(plan.kind.draw_split("holdout")["question"].to_pylist())
    assert all(question in cli("prompt", "mine", "--count", 1).stdout for question in questions)


def test_every_reference_fits_and_only_answers_of_one_line_stop_there(declare, tokenizer):
    declare("calls.jsonl")
    answers = [json.loads(line)["completion"] for line in Path("calls.jsonl").read_text().splitlines()]
    longest, sampler = max(len(tokenizer.encode(each)) for each in answers), planned().config.sampler
    assert longest < sampler.max_new_tokens < 2 * longest
    assert sampler.stop == ["\n"]
    declare(write_rows(sums(answer=lambda n: f"{n}\nexactly")))
    assert planned().config.sampler.stop == []


@pytest.mark.parametrize("override", ["prompt.examples=0", "sampler.max_new_tokens=256"])
def test_an_answer_that_may_reason_has_room_and_no_stop(override):
    sampler = planned(override).config.sampler
    assert (sampler.max_new_tokens, sampler.stop) == (256, [])


def test_a_model_that_thinks_has_room_to_within_its_context(tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template += "{% if enable_thinking is false %}<think></think>{% endif %}"
    for context in (4096, 1024):
        tokenizer.save_pretrained(f"m{context}")
        make_model(max_position_embeddings=context).save_pretrained(f"m{context}")
    assert planned("model=m4096").config.sampler.max_new_tokens > 1024
    assert 100 < planned("model=m1024").config.sampler.max_new_tokens < 1000
    assert planned("model=m4096", "prompt.template_options.enable_thinking=false").config.sampler.max_new_tokens < 32


def test_a_retention_set_is_not_cut_to_the_length_of_labels(declare, tokenizer):
    answer = "It makes\n{}, no more and no less.".format
    declare(retention={"sources": write_rows(sums(answer=answer))})
    config = planned().config
    asked = retention_sets(config).config.sampler
    assert (config.sampler.stop, asked.stop) == (["\n"], [])
    assert config.sampler.max_new_tokens < len(tokenizer.encode(answer(200))) < asked.max_new_tokens


def test_no_held_back_row_is_read(declare):
    declare(write_rows(row | {"split": "train"} for row in sums()))
    long = {"question": "And this?", "answer": "a long\n" * 50, "split": "test"}
    before = planned().config.sampler
    write_rows([*(row | {"split": "train"} for row in sums()), long])
    assert planned().config.sampler == before


def test_a_stated_key_stays_and_the_others_are_still_fitted():
    plan = planned("algorithm.group_size=4", "training.learning_rate=1e-4", "sampler.stop=[]")
    config = plan.config
    assert (config.algorithm.group_size, config.training.learning_rate, config.sampler.stop) == (4, 1e-4, [])
    assert (config.algorithm.name, config.training.whitening) == ("maxrl", True)
    assert not set(plan.fitted) & set(plan.stated)


@pytest.mark.parametrize("override", ["algorithm.name=grpo", "algorithm.beta=0.1", "lora.enabled=false"])
def test_the_tuned_settings_go_only_where_they_were_tried(override):
    config = planned(override).config
    assert (config.algorithm.name, config.training.learning_rate, config.training.whitening) == ("grpo", 5e-4, False)


def test_a_large_model_gets_less_work_on_a_cpu_and_more_on_a_gpu(tmp_path, monkeypatch, declare, tokenizer):
    tokenizer.save_pretrained("large")
    config = make_model().config
    config.update({"hidden_size": 4096, "intermediate_size": 8192, "num_hidden_layers": 64})
    config.save_pretrained("large")
    declare(write_rows(sums(4000)))
    written = Workspace(Path()).pipelines.resolve("mine", ["model=large"])

    def sizes():
        config, _ = fitting.fit(written)
        assert config.algorithm.name == "grpo"
        return config.training.prompts_per_round, config.rounds, config.evaluation.k, config.evaluation.size

    assert sizes()[:3] == (8, 10, 1)
    assert sizes()[3] < 300
    monkeypatch.setattr(fitting, "has_gpu", lambda: True)
    assert sizes() == (32, pytest.approx(188, abs=6), 4, 300)


def test_labels_get_large_groups_and_longer_answers_small_ones(declare):
    declare(write_rows(sums(answer=lambda n: "AB"[n % 2])))
    assert planned().config.algorithm.group_size == 32
    declare("calls.jsonl")
    assert planned().config.algorithm.group_size == 8


def test_a_budget_that_could_be_spent_exactly_still_can():
    assert 1536 % planned("max_samples=1536").config.samples_a_draw == 0


def test_a_value_that_conflicts_with_a_stated_one_is_not_taken():
    config = planned("max_samples=128", "algorithm.group_size=16").config
    assert config.samples_a_draw == 128


def test_each_phase_is_fitted(declare):
    declare(phases={"first": {"algorithm": {"name": "sft"}}, "v1.1": {"rounds": 3}})
    first, second = planned().config.by_phase.values()
    assert (first.algorithm.name, first.training.whitening) == ("sft", False)
    assert (second.algorithm.name, second.training.whitening, second.rounds) == ("maxrl", True, 3)


@pytest.mark.parametrize(
    ("other", "name"), [({"algorithm": {"name": "dapo"}}, "grpo"), ({"lora": {"rank": 2}}, "maxrl")]
)
def test_an_arm_is_its_pipeline_unless_algorithms_are_compared(other, name):
    comparison = {"extends": "mine", "samples": 1024, "arms": {"plain": None, "other": other}}
    declared = json.loads(Path("pipelines.yaml").read_text())
    Path("pipelines.yaml").write_text(json.dumps(declared | {"comparisons": {"two": comparison}}))
    config = planned(name="two/plain").config
    assert (config.algorithm.name, config.rounds * config.samples_a_draw) == (name, 1024)


def test_the_values_are_printed_and_stored_and_a_resume_keeps_them(declare, caplog, monkeypatch):
    declare(**QUICK)
    with caplog.at_level(logging.INFO, "verigrad"):
        folder = RunFolder(train(out="run").folder)
    assert 'sampler.stop: ["\\n"]' in caplog.text
    stored = read_plan(folder)
    assert (stored.config.algorithm.name, stored.fitted["sampler.stop"]) == ("maxrl", "every answer is one line")

    # As on another machine, or after a release that changes the rules.
    monkeypatch.setattr(fitting, "_GROUP", 2)
    monkeypatch.setattr(fitting, "_MOST_WEIGHTS_TUNED_FOR", 0)
    assert planned().config.algorithm.name == "grpo"
    assert train("rounds=2", out="run").summary["rounds"] == 2
    assert read_plan(folder).config.algorithm == stored.config.algorithm
    with pytest.raises(InputError, match="group_size was 8, is 4"):
        train("rounds=2", "algorithm.group_size=4", out="run")


def test_a_run_from_before_fitting_is_extended_as_it_began(declare, monkeypatch):
    declare(**QUICK, algorithm={"group_size": 2})
    with monkeypatch.context() as patch:
        patch.setattr("verigrad.text.kind.fit", lambda config, fixed: (config, {}))
        began = read_plan(RunFolder(train(out="run").folder)).config
    assert (began.algorithm.name, planned().config.algorithm.name) == ("grpo", "maxrl")
    assert Launch(Workspace(Path()), "mine", [], Path("run")).plan.config == began


def test_a_line_keeps_its_fit_but_makes_room_for_longer_answers(declare, caplog):
    declare(write_rows(sums(400)), **QUICK, promotion={"size": 8})
    first = read_plan(RunFolder(train(continual=True).folder)).config
    assert train(continual=True).summary["status"] == "skipped"
    longer = sums(100, 1000, lambda n: f"It makes\n{n}, no more and no less.")
    write_rows([*sums(400), *(row | {"category": "new"} for row in longer)])
    with caplog.at_level(logging.INFO, "verigrad"):
        second = read_plan(RunFolder(train(continual=True).folder)).config
    assert (first.sampler.stop, second.sampler.stop) == (["\n"], [])
    assert second.sampler.max_new_tokens > first.sampler.max_new_tokens
    assert (second.prompt, second.algorithm, second.training) == (first.prompt, first.algorithm, first.training)
    assert "A default has changed" not in caplog.text
    assert train(continual=True).summary["status"] == "skipped"


def test_only_a_stage_that_takes_long_says_how_far_it_is(runtime_with, use_verifier, caplog, monkeypatch):
    from tiny import has_an_e, one_batch

    use_verifier(has_an_e)
    runtime = runtime_with()
    for seconds, says in [(10**9, False), (-1, True)]:
        monkeypatch.setattr(terminal, "QUIET_SECONDS", seconds)
        with caplog.at_level(logging.INFO, "verigrad"):
            runtime.stages.train(runtime, 1, one_batch(runtime))
        assert ("Sampling: 16 of 16 answers" in caplog.text) == ("of this round's 2 updates" in caplog.text) == says


def test_init_writes_a_pipeline_of_a_model_and_a_file(cli, model_folder, monkeypatch):
    Path("2024: my file.csv").write_text("a,b\n" + "".join(f"ticket {n},team {n % 3}\n" for n in range(50)))
    command = "init", "new", "--from", "2024: my file.csv", "--model", model_folder
    assert_refused(cli(*command), "2024: my file.csv", "--column")
    assert not Path("new").exists()
    command += ("--column", "question=a", "--column", "answer=b")
    for _ in range(2):
        assert "verigrad run 2024-my-file" in cli(*command).stderr
    assert_refused(cli("init", "new", "--from", "tickets.csv"), "exists already", "tasks: data/inputs/tickets.csv")
    assert not Path("new/data/inputs/tickets.csv").exists()
    monkeypatch.chdir("new")
    assert len(examples_of(planned(name="2024-my-file"))) == 3


def test_init_and_run_leave_out_the_same_rows_without_answers(cli, model_folder, monkeypatch):
    write_rows(sums(answer=lambda n: str(n) if n % 10 else ""))
    assert (
        "rows.jsonl:10: the row has no answer"
        in cli("init", "new", "--from", "rows.jsonl", "--model", model_folder).stderr
    )
    monkeypatch.chdir("new")
    shown = map(json.loads, cli("tasks", "data/inputs/rows.jsonl").stdout.splitlines())
    assert [task["answer"] for task in shown if not task["split"]] == [""] * 20
    assert all(planned(name="rows").kind.draw_split("holdout")["answer"].to_pylist())


def test_init_takes_a_reward_function_for_a_file_without_answers(cli, model_folder, monkeypatch):
    write_rows({"prompt": f"Write {n} letters.", "letters": n} for n in range(50))
    command = "init", "new", "--from", "rows.jsonl", "--model", model_folder
    assert_refused(cli(*command), "no row has an answer", "(letters)", "--column answer=NAME", "--verifier FILE.py:")
    assert_refused(cli(*command, "--verifier", "own/length.py:reward"), "own/length.py")
    assert not Path("new").exists()
    Path("own").mkdir()
    Path("own/counting.py").write_text("count = len")
    Path("own/length.py").write_text(
        "from counting import count\ndef reward(completion, letters):\n    return count(completion) == letters"
    )
    assert_refused(cli(*command, "--verifier", "own/length.py:rewar"), "no function 'rewar'. Did you mean 'reward'?")
    assert cli(*command, "--verifier", "own/length.py:reward").returncode == 0
    shutil.rmtree("own")
    monkeypatch.chdir("new")
    overrides = {"rounds": 1, "sampler.max_new_tokens": 2, "training.prompts_per_round": 2}
    assert verigrad.run("rows", overrides, prefect=False).summary["final"]["verifier_errors"] == 0
