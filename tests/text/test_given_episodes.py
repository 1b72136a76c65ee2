"""Solved examples that are episodes, and the episodes that supervised training is given."""

import json
import os
from itertools import compress
from types import SimpleNamespace

import pytest
from tiny import tiny_settings

from verigrad.envs.rewards.judge import Judge
from verigrad.envs.sources.examples import MAX_EXAMPLES
from verigrad.envs.sources.given import accepted_rollouts
from verigrad.envs.sources.locate import Snapshot
from verigrad.experiments.continual.generation import draw_promotion_tasks
from verigrad.experiments.continual.snapshotting import reading, store_examples, take_snapshot
from verigrad.store.parquet import read_table, read_whole_table, write_table
from verigrad.store.tables import make_table
from verigrad.text.checks.reward_quality import check_verifiers
from verigrad.text.settings import TextPipeline
from verigrad.text.splits import draw_split
from verigrad.text.task_stream import TaskStream
from verigrad.util.errors import InputError

pytestmark = pytest.mark.usefixtures("without_plots")

# The stream asks a renderer only whether a prompt fits.
FITS = SimpleNamespace(prompt_ids=lambda task: ())
SFT = {"name": "sft"}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def solved(number):
    call = {"type": "function", "function": {"name": "double", "arguments": {"n": number}}}
    return [
        said("user", f"Double {number}."),
        said("assistant", "", tool_calls=[call]),
        said("tool", str(2 * number), name="double", is_error=False),
        said("assistant", str(2 * number)),
    ]


def written(path, conversations):
    path.write_text("".join(f"{json.dumps({'messages': messages})}\n" for messages in conversations))
    os.utime(path, (0, 0))
    return str(path)


@pytest.fixture
def pipeline(model_folder, tmp_path):
    def pipeline(conversations=None, **changes):
        tasks = {"sources": [written(tmp_path / "tasks.jsonl", conversations or map(solved, range(60)))]}
        return TextPipeline.model_validate(tiny_settings(model_folder, **{"tasks": tasks} | changes))

    return pipeline


def questions(config, name):
    return draw_split(config, name)["question"].to_pylist()


def drawn(config, rounds=1):
    stream = TaskStream(config, draw_split(config, "examples").to_pylist())
    return [task for number in range(1, rounds + 1) for task in stream.draw(number, 0, FITS)]


def test_a_file_of_examples_is_shown_whole_in_its_order_from_each_first_question(pipeline, tmp_path):
    game = [said("user", "Guess."), said("assistant", "5"), said("user", "Higher."), said("assistant", "7")]
    name = written(tmp_path / "examples.jsonl", [solved(100), game, game[:2]])
    examples = draw_split(pipeline(episodes={"examples": name}, prompt={"examples": 1}), "examples").to_pylist()
    assert [(row["source"], row["question"], row["answer"]) for row in examples] == [
        (name, "Double 100.", "200"),
        (name, "Guess.", "7"),
        (name, "Guess.", "5"),
    ]
    assert [json.loads(row["transcript"]) for row in examples] == [
        solved(100)[1:],
        [game[1], said("user", "Higher.", reward=0.0), game[3]],
        game[1:2],
    ]


@pytest.mark.parametrize(
    ("conversations", "cause"),
    [
        ([], "examples.jsonl: has no examples"),
        ([solved(1), solved(2)[:1]], "examples.jsonl:2: the example has no reply"),
        ([solved(1)] * (MAX_EXAMPLES + 1), "examples.jsonl: has over 100 examples"),
    ],
)
def test_a_faulty_file_of_examples_is_refused(pipeline, tmp_path, conversations, cause):
    with pytest.raises(InputError, match=cause):
        draw_split(pipeline(episodes={"examples": written(tmp_path / "examples.jsonl", conversations)}), "examples")


def test_a_question_that_an_example_solves_is_in_no_split(pipeline, tmp_path):
    plain = pipeline()
    asked = [questions(plain, "validation")[0], questions(plain, "holdout")[0], drawn(plain)[0]["question"]]
    first, second, third = (solved(int(question[7:-1])) for question in asked)
    config = pipeline(episodes={"examples": written(tmp_path / "examples.jsonl", [first, second + third])})
    tasks = [*drawn(config, rounds=20), *draw_promotion_tasks(config).tasks]
    found = {*questions(config, "validation"), *questions(config, "holdout"), *(task["question"] for task in tasks)}
    assert len(found) > 50
    assert found.isdisjoint(asked)


def test_an_environment_whose_tasks_all_open_alike_keeps_them_beside_its_example(pipeline, tmp_path):
    (tmp_path / "game.py").write_text(
        "class Game:\n"
        "    def reset(self, seed=None, options=None):\n"
        "        return 'Guess.', {}\n"
        "    def step(self, text):\n"
        "        return 'No.', 0.0, True, False, {}\n"
    )
    name = written(tmp_path / "examples.jsonl", [[said("user", "Guess."), said("assistant", "5")]])
    config = pipeline(tasks={"sources": [f"{tmp_path}/game.py:Game"]}, episodes={"examples": name})
    assert questions(config, "holdout") == ["Guess."] * 8
    assert [task["question"] for task in drawn(config)] == ["Guess."] * 4


def test_a_drawn_example_keeps_its_transcript_and_is_not_trained_on(pipeline):
    config = pipeline(prompt={"examples": 2})
    examples = draw_split(config, "examples").to_pylist()
    assert [json.loads(row["transcript"]) for row in examples] == [
        solved(int(row["answer"]) // 2)[1:] for row in examples
    ]
    assert {row["question"] for row in examples}.isdisjoint(task["question"] for task in drawn(config, rounds=20))


def test_a_prompt_shows_the_examples_and_nothing_of_its_own_transcript(runtime_with, tmp_path):
    tasks = {"sources": [written(tmp_path / "tasks.jsonl", map(solved, range(500, 560)))]}
    runtime = runtime_with(tasks=tasks, episodes={"examples": written(tmp_path / "examples.jsonl", [solved(444)])})
    for task in runtime.tasks.draw(1, 0, runtime.renderer):
        prompt = runtime.renderer.tokenizer.decode(runtime.renderer.prompt_ids(task))
        assert (prompt.count("888"), prompt.count(task["question"][7:-1]), prompt.count(task["answer"])) == (2, 1, 0)


def test_a_generation_keeps_its_own_copy_of_the_examples_and_the_next_reads_the_file_anew(pipeline, tmp_path):
    config = pipeline(episodes={"examples": written(tmp_path / "examples.jsonl", [solved(100)])})
    first, second = Snapshot(tmp_path / "first"), Snapshot(tmp_path / "second")
    take_snapshot(first, config, None, [])
    store_examples(first, config, [])
    written(tmp_path / "examples.jsonl", [solved(101), solved(100)])
    take_snapshot(second, config, None, [])
    store_examples(second, config, [])
    assert questions(reading(first, config), "examples") == ["Double 100."]
    assert questions(reading(second, config), "examples") == ["Double 101.", "Double 100."]


def test_a_reference_with_a_transcript_is_given_as_an_episode_and_any_other_as_text(pipeline):
    conversations = [solved(n) if n % 2 else solved(n)[::3] for n in range(60)]
    for task in drawn(pipeline(conversations, algorithm=SFT), rounds=3):
        number = int(task["answer"]) // 2
        assert task["given"] == [task["answer"]]
        expected = [{"transcript": solved(number)[1:]}] if number % 2 else None
        assert json.loads(task.get("given_episodes") or "null") == expected


def test_a_row_that_ends_in_a_call_is_taught_and_never_scored_against_no_answer(pipeline):
    conversations = [solved(n)[: 4 if n % 2 else 2] for n in range(60)]
    config = pipeline(conversations, algorithm=SFT)
    assert all(draw_split(config, name)["answer"].to_pylist().count("") == 0 for name in ("validation", "holdout"))
    assert "verifier_errors" not in {each.kind for each in check_verifiers(config, Judge.of(config), thorough=False)}
    unanswered = [task for task in drawn(config, rounds=3) if not task["answer"]]
    assert {len(json.loads(task["given_episodes"])[0]["transcript"]) for task in unanswered} == {1}
    with pytest.raises(InputError, match=r"tasks.jsonl:1: the row ends in a call, .* the auto verifier needs"):
        draw_split(pipeline(conversations), "holdout")
    with pytest.raises(InputError, match="every row of the holdout split ends in a call"):
        draw_split(pipeline([solved(n)[:2] for n in range(60)], algorithm=SFT), "holdout")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sft", "dpo"])
def test_training_on_calls_predicts_the_assistants_turns_alone(run, tmp_path, tokenizer, name):
    conversations = [solved(n)[: 4 if n % 2 else 2] for n in range(60)]
    for messages in conversations[1::2]:
        messages[2]["content"] = "QQQ"
    pairs = [{"chosen": messages, "rejected": [messages[0], said("assistant", "No.")]} for messages in conversations]
    (tmp_path / "pairs.json").write_text(json.dumps(pairs))
    job = run(
        rounds=2,
        tasks={"sources": [written(tmp_path / "tasks.jsonl", conversations)]},
        algorithm=SFT if name == "sft" else {"name": name, "pairs": str(tmp_path / "pairs.json")},
    )
    batch = [row for row in read_whole_table(job.folder, "batch").to_pylist() if row["advantage"] != -1]
    assert ({row["turns"] for row in batch}, [row["in_loss"] for row in batch]) == ({1, 2}, [True] * 8)
    for row in batch:
        own = tokenizer.decode(list(compress(row["completion_ids"], row["sampled"])))
        assert ("double" in own, "QQQ" in own) == (True, False)
        assert ("QQQ" in tokenizer.decode(row["completion_ids"])) == (row["turns"] == 2)
    assert read_whole_table(job.folder, "metrics")["verifier_errors"].to_pylist() == [0, 0]


def test_accepted_episodes_are_given_by_their_ids_where_those_mean_the_same(run, model_folder):
    job = run(rounds=1)
    folder, transcript = job.folder, solved(1)[1:]
    assert {task["given_episodes"] for task in accepted_rollouts(folder, 1)} == {None}

    # Of one task's four: two with the same ids, one with others for the same text, and one that was cut off.
    changes = [{"completion_ids": [5, 6, 7]}] * 2 + [{"completion_ids": [5, 8, 7]}, {"stop_reason": "length"}]
    played = {"transcript": json.dumps(transcript), "completion": "2", "stop_reason": "end_token", "turns": 2}
    played |= {"completion_ids": [9, 9, 9], "sampled": [True, False, True], "sampler_logprobs": [-1.0, -1.0]}
    rollouts, verdicts = (
        read_table(folder.round_table(name, 1), name).to_pylist() for name in ("rollouts", "verdicts")
    )
    rows = {
        "rollouts": [row | played | change for row, change in zip(rollouts, changes, strict=False)],
        "verdicts": [row | {"correct": True, "status": "ok"} for row in verdicts],
    }
    for name, own in rows.items():
        write_table(folder.round_table(name, 1), name, make_table(name, own), key="")

    def given(**changes):
        algorithm = {"name": "sft", "data": "rollouts", "run": str(folder.path), **changes.pop("algorithm", {})}
        model = job.plan.config.model.model_dump() | changes.pop("model", {})
        config = TextPipeline.model_validate(tiny_settings(model_folder, algorithm=algorithm, model=model, **changes))
        task = drawn(config)[0]
        return task["given"], json.loads(task["given_episodes"])

    episode = {"transcript": transcript, "sampled": [True, False, True]}
    both = [episode | {"completion_ids": ids} for ids in ([5, 6, 7], [5, 8, 7])]
    assert given() == (["2", "2"], both)
    assert given(algorithm={"group_size": 1}) == (["2"], both[:1])
    for other in ({"prompt": {"chat": False}}, {"model": {"name": "another"}}):
        assert given(**other) == (["2"], [{"transcript": transcript}])
