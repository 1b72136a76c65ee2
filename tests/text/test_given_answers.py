"""DPO's pairs and supervised answers: where they come from, and what is done with those that do not fit."""

import json
import math
from pathlib import Path

import pytest
from tiny import EOS, assert_refused, has_an_e, one_batch, tiny_settings, write_pipelines

from verigrad.algorithms.dpo import match_by_reward
from verigrad.envs.sources.given import read_pairs
from verigrad.model.renderer import encode_answer
from verigrad.store.parquet import read_whole_table
from verigrad.text.splits import draw_split
from verigrad.text.stages import TEXT_STAGES
from verigrad.util.errors import InputError

STAGES = TEXT_STAGES


def pairs_file(path, *rows):
    path.write_text(
        "\n".join(json.dumps(dict(zip(("prompt", "chosen", "rejected"), row, strict=True))) for row in rows)
    )
    return {"algorithm": {"name": "dpo", "pairs": str(path)}}


def test_pairs_match_better_with_worse_and_leave_out_ties_and_missing_rewards():
    assert match_by_reward([0, 1, None, 0.5, 0, 1, 0]) == [(1, 6), (5, 4), (3, 0)]
    assert match_by_reward([1, 1, None]) == []


@pytest.mark.parametrize("name", ["grpo", "dpo"])
def test_a_run_from_an_adapter_has_that_adapter_as_its_reference(run, runtime_with, name):
    start = run(rounds=1).folder.adapters["final"]
    runtime = runtime_with(lora={"start": str(start)}, algorithm={"name": name}, training={"minibatches": 1})
    assert any(value.any() for key, value in runtime.learner.reference.items() if "lora_B" in key)
    first, second = (STAGES.train(runtime, 1, batch).to_pylist()[0] for batch in [one_batch(runtime)] * 2)
    column, expected = ("kl", 0) if name == "grpo" else ("loss", math.log(2))
    assert first[column] == pytest.approx(expected, abs=1e-7)
    assert second[column] != pytest.approx(expected, abs=1e-5)


def test_each_side_is_cut_by_itself_and_a_pair_with_an_empty_side_is_dropped_and_counted(run, tmp_path, caplog):
    rows = [("One?", "ab", "long " * 500), ("Two?", "ab", ""), ("Three?", " ", "x"), ("Four?", "same", "same")]
    job = run(rounds=1, **pairs_file(tmp_path / "pairs.jsonl", *rows))
    chosen, rejected = (row for row in read_whole_table(job.folder, "batch").to_pylist() if row["in_loss"])
    assert (chosen["advantage"], len(chosen["completion_ids"]), chosen["completion_ids"][-1]) == (1, 2, EOS)
    assert (rejected["advantage"], len(rejected["completion_ids"]), rejected["stop_reason"]) == (-1, 6, "length")
    (metrics,) = read_whole_table(job.folder, "metrics").to_pylist()
    assert (metrics["pairs"], metrics["dropped_pairs"], metrics["loss"]) == (1, 3, pytest.approx(math.log(2)))
    assert "pairs.jsonl:2: a side is empty" in caplog.text
    assert "3 of 4" in caplog.text
    assert "of the given answers were cut off" in caplog.text
    assert "3 pairs had an empty side" in caplog.text


def said(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


@pytest.mark.parametrize(
    ("row", "outcome"),
    [
        ({"rejected": []}, (["q"], ["a", ""])),
        ({"chosen": said("q", "a")[1]}, (["q"], ["a", "b"])),
        ({"system": "s"}, (["s", "q"], ["a", "b"])),
        ({"chosen": said("q", "x", "r", "a"), "rejected": said("q", "x", "r", "b")}, (["q", "x", "r"], ["a", "b"])),
        ({"chosen": said("q", "a"), "rejected": said("r", "b")}, "do not answer one prompt"),
        ({"chosen": said("q")}, "does not end with the assistant's message"),
        ({"chosen": [{"from": "gpt", "value": "a"}]}, (["q"], ["a", "b"])),
        ({"chosen": [{"speaker": "gpt", "says": "a"}]}, "should be text, or messages"),
        ({"prompt": said("q", "x")}, "does not end with a user's message"),
    ],
)
def test_a_pair_of_any_shape_is_understood_or_refused(tmp_path, row, outcome):
    plain, path = {"prompt": "q", "chosen": "a", "rejected": "b"}, tmp_path / "pairs.jsonl"
    path.write_text(f"{json.dumps(plain)}\n{json.dumps(plain | row)}")
    if isinstance(outcome, str):
        with pytest.raises(InputError, match=f"pairs.jsonl:2: .*{outcome}"):
            read_pairs(str(path))
    else:
        task = read_pairs(str(path))[1]
        assert ([turn["content"] for turn in json.loads(task["messages"])], task["given"]) == outcome


def test_check_tries_each_phase_that_has_something_of_its_own_to_get_wrong(cli, tmp_path, monkeypatch, model_folder):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("verigrad.text.checks.answers._MOST_GROUPS", 4)
    phases = {"cold": {"algorithm": {"name": "sft"}}, "rl": {}, "late": {"algorithm": {"name": "sdpo"}}}
    write_pipelines(tmp_path, tiny=tiny_settings(model_folder, phases=phases, sampler={"max_new_tokens": 40}))
    result = cli("check", "tiny")
    assert "PROBLEM cold: The model could never finish the given answers" in result.stdout
    assert "late: A reprompt with feedback does not make this model more accurate" in result.stdout
    assert "as in the phase rl" in result.stdout


def test_pairs_read_alike_as_a_table_and_as_conversations(tmp_path):
    def turn(role, content):
        return {"role": role, "content": content}

    asked, answers = (
        [turn("user", "Sum?")],
        {"chosen": [turn("assistant", "007")], "rejected": [turn("assistant", "8")]},
    )
    files = {
        "a.csv": "\ufeffPrompt;Chosen;Rejected\r\nSum?;007;8\r\n;;\r\n",
        "b.jsonl": json.dumps({"prompt": asked, **answers}),
        "c.json": json.dumps([{side: asked + said for side, said in answers.items()}]),
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content)
        assert [(task["question"], task["given"]) for task in read_pairs(str(tmp_path / name))] == [
            ("Sum?", ["007", "8"])
        ]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("prompt,chosen\na,b\n", "pairs.csv:2: there is no column 'rejected'"),
        ("prompt,chosen,rejected\na,b,c\n,d,e\n", "pairs.csv:3: the prompt is empty"),
        ("prompt,chosen,rejected\na,b,\n", "has no pair of two different answers"),
        (None, "there is no such file"),
    ],
)
def test_a_faulty_file_of_pairs_is_refused_before_anything_is_written(
    cli, tmp_path, monkeypatch, model_folder, content, words
):
    monkeypatch.chdir(tmp_path)
    if content:
        Path("pairs.csv").write_text(content)
    write_pipelines(tmp_path, tiny=tiny_settings(model_folder, algorithm={"name": "dpo", "pairs": "pairs.csv"}))
    assert_refused(cli("run", "tiny", "--no-prefect"), "pipelines.yaml:", words)
    assert not Path("data").exists()


def test_given_pairs_come_once_an_epoch_and_never_from_the_held_back_tasks(runtime_with, tmp_path, caplog):
    config = runtime_with().config
    held = [draw_split(config, split)["question"][0].as_py().upper() for split in ("holdout", "validation")]
    own = [f"Question {number}?" for number in range(10)]
    runtime = runtime_with(**pairs_file(tmp_path / "pairs.jsonl", *((question, "a", "b") for question in held + own)))
    drawn = [
        text for number in range(1, 6) for text in STAGES.generate_tasks(runtime, number, 0)["question"].to_pylist()
    ]
    assert sorted(drawn[:10]) == sorted(drawn[10:]) == own
    assert drawn[:10] != drawn[10:]
    assert "2 of its questions" in caplog.text


def test_supervised_answers_have_the_reasoning_steps_where_the_template_puts_them(runtime_with, tmp_path):
    path = tmp_path / "tasks.csv"
    path.write_text(
        "question,reasoning_steps,answer\n" + "".join(f"{n}+1?,Add one to {n}.,{n + 1}\n" for n in range(60))
    )
    runtime = runtime_with(
        tasks={"sources": [str(path)]},
        prompt={"answer": "{reasoning_steps} So {answer}"},
        sampler={"max_new_tokens": 30},
        algorithm={"name": "sft"},
    )
    for task, row in zip(STAGES.generate_tasks(runtime, 1, 0).to_pylist(), one_batch(runtime).to_pylist(), strict=True):
        assert (
            runtime.learner.policy.tokenizer.decode(row["completion_ids"])
            == f"{task['reasoning_steps']} So {task['answer']}</s>"
        )
        assert row["prompt_ids"] == list(runtime.renderer.prompt_ids(task))


def test_an_answer_ends_as_its_template_ends_a_turn_and_its_text_stays_text(runtime_with):
    policy = runtime_with().learner.policy
    assert encode_answer(policy.tokenizer, policy.end_token_ids, "a</s>b", chat=True).count(EOS) == 1
    assert policy.tokenizer.decode(encode_answer(policy.tokenizer, policy.end_token_ids, "ab", chat=False)) == " ab</s>"
    policy.tokenizer.chat_template = policy.tokenizer.chat_template.replace("eos_token", "'<unk>'")
    policy.tokenizer.add_special_tokens({"unk_token": "<unk>"})
    policy.model.generation_config.eos_token_id = [EOS, 0]
    assert encode_answer(policy.tokenizer, policy.end_token_ids, "ab", chat=True)[-1] == 0


def test_another_runs_accepted_rollouts_are_its_right_and_finished_ones(run):
    first = run("first", sampler={"stop": ["e", "a"]})
    rollouts, verdicts = (read_whole_table(first.folder, name).to_pylist() for name in ("rollouts", "verdicts"))
    accepted = {
        (row["task_id"], row["completion"].strip()) for row, v in zip(rollouts, verdicts, strict=True) if v["correct"]
    }
    learning = {"algorithm": {"name": "sft", "data": "rollouts", "run": str(first.folder.path)}}
    tasks = read_whole_table(run(**learning).folder, "tasks").to_pylist()
    assert {(task["id"], answer) for task in tasks for answer in task["given"]} == accepted
    assert 0 < len(accepted) < len(rollouts)
    assert all(has_an_e(None, answer).correct for _, answer in accepted)

    run("first", rounds=4, sampler={"stop": ["e", "a"]})
    with pytest.raises(InputError, match="other settings"):
        run(**learning)


def test_a_given_answer_follows_a_prefill_after_a_space_as_in_solved_examples(runtime_with, tmp_path):
    turns = [[{"role": "user", "content": f"Q{n}"}, {"role": "assistant", "content": "I say:"}] for n in range(30)]
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"prompt": each, "answer": "no"}) for each in turns))
    settings = {"tasks": {"sources": str(tmp_path / "rows.jsonl")}, "sampler": {"stop": []}}
    runtime = runtime_with(algorithm={"name": "sft", "group_size": 1}, **settings)
    rollouts = TEXT_STAGES.roll_out(runtime, TEXT_STAGES.generate_tasks(runtime, 1, 0))
    assert set(rollouts["completion"].to_pylist()) == {" no"}
