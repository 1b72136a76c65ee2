"""reasoning-gym's generators as sources. benchmarks/gym_generators.py goes through all of them."""

import json
import random
import sys
from pathlib import Path
from random import Random

import numpy as np
import pytest
from tiny import BY_LENGTH, assert_refused, files_of, tiny_settings, write_pipelines

from verigrad.config.text_settings import SourceEntry
from verigrad.envs.sources.gym_source import GymSource
from verigrad.problems.gym.arithmetic import reaches
from verigrad.problems.gym.generators import REFUSED, Generator, generator, registry
from verigrad.problems.task_source import OutOfTasksError, TaskSource
from verigrad.problems.verifiers.cells import with_columns
from verigrad.problems.verifiers.gym_answer import OUR_SCORER, OWN_SCORER, verify
from verigrad.types import SPLITS

pytest.importorskip("reasoning_gym")

SUMS = {"name": "reasoning-gym:chain_sum", "options": {"max_terms": 2, "max_digits": 2}}


def source(name, **options):
    return GymSource(SourceEntry(name=f"reasoning-gym:{name}", options=options))


def task_of(name, seed=0, **options):
    return with_columns(source(name, **options).make(Random(seed), 1)[1])


def questions(own, split, seed, count):
    return [task["question"] for task in TaskSource([own], [1]).take(split, seed, count)]


def test_no_question_is_in_two_splits():
    # It has 200 questions, so splits that went by the seed would share most.
    small = source("chain_sum", max_terms=2, max_digits=1)
    found = [{each for seed in range(5) for each in questions(small, split, seed, 12)} for split in SPLITS]
    assert len(set.union(*found)) == sum(map(len, found)) > 60
    with pytest.raises(OutOfTasksError, match="widen the source's options"):
        questions(small, "holdout", 0, 100)


def test_neighbouring_seeds_share_no_question():
    first, second = (questions(source("leg_counting"), "train", seed, 50) for seed in (0, 1))
    assert not {*first} & {*second}


@pytest.mark.parametrize("name", ["bf", "pool_matrix", "gsm_symbolic", "decimal_arithmetic"])
def test_an_entry_depends_on_its_seed_alone_and_leaves_no_trace(name, capsys):
    before = random.getstate(), np.random.get_state()[1].tolist()
    used = Generator(name, {})
    entries = [used.entry(seed)["question"] for seed in (1, 2, 3)]
    assert entries == [Generator(name, {}).entry(seed)["question"] for seed in (1, 2, 3)]
    assert len(set(entries)) == 3
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before
    assert capsys.readouterr().out == ""


def test_every_listed_name_is_a_generator():
    assert {*REFUSED, *OWN_SCORER, *OUR_SCORER} < registry().keys()


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        ("12", ["12.", "12.0", "So the answer is **12**.", "<answer>12</answer>"], ["", "112", "12 or 13", "13\n12"]),
        ("1200", ["1,200", "\\boxed{1200}"], ["12", "1,200, 1,300", "<answer>1</answer><answer>1200</answer>"]),
        ("1 2\n3 4", ["```\n1  2 \n3 4\n```"], ["1 2", "1 2 3 4", "1 2\n3 4\n5 6"]),
        ("['1.5', '8.0']", ['["1.50","8"]'], ["['1.5', '8.4']", "['8.0', '1.5']"]),
        ("True", ["true", "True, because it halts."], ["False", "True or False"]),
    ],
)
def test_only_the_whole_of_one_answer_is_right(reference, right, wrong):
    assert [text for text in (*right, *wrong) if verify({"answer": reference}, text).correct] == right


def test_another_solution_is_right_and_a_near_miss_is_not():
    task = task_of("graph_color")
    colours = json.loads(task["answer"])
    assert verify(task, json.dumps({vertex: colour % 3 + 1 for vertex, colour in colours.items()})).correct
    assert verify(task, json.dumps(dict.fromkeys(colours, 1))).reward == -1
    with pytest.raises(ValueError, match="now gives another question"):
        verify(task | {"question": "Another."}, "{}")


@pytest.mark.parametrize(
    ("name", "cheat"),
    [
        ("game_of_life_halting", lambda answer: str(answer != "True")),
        ("gsm_symbolic", lambda answer: f"{answer} or 1{answer}"),
        ("puzzle24", lambda answer: "6*4*1*1"),
        ("coin_flip", lambda answer: "0"),
        ("quantum_lock", lambda answer: f"Not this: {answer}"),
    ],
)
def test_what_reasoning_gym_wrongly_pays_in_full_fails(name, cheat):
    task = task_of(name)
    text, own = cheat(task["answer"]), generator(name, {})
    assert own.score(text, own.entry(task["reasoning_gym"]["seed"])) == 1
    assert (verify(task, task["answer"]).correct, verify(task, text).correct) == (True, False)


@pytest.mark.parametrize(
    "name", ["binary_matrix", "countdown", "n_queens", "puzzle24", "spiral_matrix", "string_insertion"]
)
def test_an_answer_is_not_run_though_reasoning_gym_would_run_it(name, tmp_path):
    task, mark = task_of(name), tmp_path / "ran"
    assert not verify(task, f"open({str(mark)!r}, 'w').close()").correct
    assert not mark.exists()
    assert verify(task, task["answer"]).correct


def test_a_sum_must_reach_its_target_with_each_number_once():
    right = ["8/(3-8/3)", "8 \u00f7 (3 - 8 \u00f7 3) = 24", "-8/(8/3-3)"]
    wrong = ["8*3", "8*3+8-3", "8/(3-3)+8", "8**3**8**3", "8*3*(8//8)", "8(3)(8)(3)", "8*3 8 3", "(" * 400 + "8+3+8+3"]
    assert [text for text in (*right, *wrong) if reaches(text, [3, 3, 8, 8], 24)] == right


def test_printed_tasks_can_be_scored(cli, tmp_path):
    rows = [json.loads(line) for line in cli("tasks", "reasoning-gym:countdown", "--count", 2).stdout.splitlines()]
    answers = (f"({rows[0]['answer']})", rows[0]["answer"])
    lines = (json.dumps(row | {"completion": answer}) for row, answer in zip(rows, answers, strict=True))
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))
    result = cli("score", tmp_path / "rows.jsonl", "--verifier", "reasoning-gym")
    assert [json.loads(line)["correct"] for line in result.stdout.splitlines()] == [True, False]


@pytest.fixture
def declare(tmp_path, monkeypatch, model_folder):
    monkeypatch.chdir(tmp_path)
    return lambda *sources: write_pipelines(
        tmp_path, gym=tiny_settings(model_folder, tasks={"sources": sources}, **BY_LENGTH)
    )


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("reasoning-gym:chain_sums", "Did you mean 'reasoning-gym:chain_sum'?"),
        ("reasoning_gym:chain_sum", "as in reasoning-gym:basic_arithmetic"),
        ("reasoning-gym:simple_integration", "would run the model's answer"),
        (SUMS | {"options": {"max_term": 3}}, "Did you mean 'max_terms'?"),
        (SUMS | {"options": {"max_terms": "many"}}, "max_terms is 'many': it should be a valid integer"),
        (SUMS | {"options": {"min_terms": 9}}, "refuses its options: max_terms must be"),
        (SUMS | {"options": {"seed": 1}}, "the pipeline decides that"),
        (SUMS | {"name": "syllogism"}, "takes options"),
    ],
)
def test_a_faulty_source_is_refused_at_its_line(declare, cli, entry, words):
    declare(entry)
    assert_refused(cli("run", "gym", "--no-prefect"), "pipelines.yaml:", words)


def test_a_missing_extra_says_how_to_install_it(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "reasoning_gym.factory", None)
    assert_refused(cli("tasks", "reasoning-gym:maze"), "pip install 'verigrad[reasoning-gym]'")


def test_a_run_passes_our_checks_resumes_exactly_and_keeps_to_its_version(declare, cli, monkeypatch, without_plots):
    declare(SUMS)
    for out, rounds in [("whole", 2), ("resumed", 1), ("resumed", 2)]:
        result = cli("run", "gym", "--no-prefect", "--out", out, "--set", f"rounds={rounds}")
        assert result.returncode == 0, result.stderr
    whole, resumed = files_of(Path("whole")), files_of(Path("resumed"))
    for name in ("adapter/adapter_model.safetensors", "rounds/tasks/0000002.parquet", "holdout/trained.parquet"):
        assert whole[name] == resumed[name]
    checks = {each["kind"]: each["alarm"] for each in json.loads(whole["summary.json"])["checks"]}
    assert (checks["references"], checks["shortcuts"]) == (False, False)

    monkeypatch.setattr("verigrad.text.inputs.installed_version", lambda: "9.0")
    assert_refused(cli("run", "gym", "--no-prefect", "--out", "resumed"), "the version of reasoning-gym has changed")
