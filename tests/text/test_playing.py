"""Episodes of several turns, through the stages, with tools and environments in their real processes."""

import itertools
import json
from pathlib import Path
from random import Random

import pytest
import torch
from scripted import follow, one_draw, write_worlds
from templates import tokenizer_for
from tiny import EOS, make_model

from verigrad.model.plain_calls import whole_text
from verigrad.store.schemas import check_table
from verigrad.text.checks.answers import probe
from verigrad.text.checks.tool_use import check_episodes
from verigrad.text.stages import TEXT_STAGES, sampling_metrics
from verigrad.util.errors import RunError

SMALL = {"training": {"prompts_per_round": 2, "minibatches": 1}, "sampler": {"max_new_tokens": 40, "stop": []}}
ADDING = SMALL | {"tasks": {"sources": ["worlds.py:sums"]}, "episodes": {"tools": ["worlds.py:add"], "max_turns": 3}}
DESK = SMALL | {"tasks": {"sources": ["worlds.py:sums"]}, "episodes": {"environment": "worlds.py:Desk", "max_turns": 2}}
WALK = SMALL | {"tasks": {"sources": ["worlds.py:Walk"]}}


@pytest.fixture
def start(runtime_with, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_worlds()
    started = []

    def start(settings, **changes):
        merged = {key: settings.get(key, {}) | value for key, value in changes.items()}
        started.append(runtime_with(**settings | merged))
        return started[-1]

    yield start
    for runtime in started:
        runtime.close()


def runs_of(episode):
    pairs = itertools.groupby(zip(episode.completion_ids, episode.sampled, strict=True), lambda pair: pair[1])
    return [[token for token, _ in run] for _, run in pairs]


def test_a_single_answer_is_an_episode_of_one_turn(runtime_with):
    (_, rollouts, _), groups = one_draw(runtime_with())
    assert set(rollouts["turns"].to_pylist()) == {1}
    assert all(each.sampled == [True] * len(each.completion_ids) and not each.transcript for each in groups[0])


def test_a_call_is_answered_and_only_the_models_tokens_count(start):
    runtime = start(ADDING, algorithm={"overlong_punishment": True, "overlong_cache": 120})
    follow(runtime, ["Call: add(2, 3)", "5"])
    tables, groups = one_draw(runtime)
    check_table("rollouts", tables[1], "here")
    episode, decode = groups[0][0], runtime.renderer.tokenizer.decode
    call, told, answer = runs_of(episode)
    assert (decode(call), decode(answer), episode.turns, episode.ending) == (
        "Call: add(2, 3)</s>",
        "5</s>",
        2,
        "finished",
    )
    assert "5</s>assistant:" in decode(told)
    assert json.loads(episode.transcript)[1] == {"role": "tool", "name": "add", "content": "5", "is_error": False}

    own = len(call) + len(answer)
    batch = TEXT_STAGES.filter_groups(runtime, *tables)
    metrics = sampling_metrics(runtime.config, *tables, batch)
    assert (metrics["mean_length"], metrics["entropy"], metrics["mean_turns"], metrics["tool_calls"]) == (own, 1, 2, 8)
    assert batch["shaped_reward"][0].as_py() == pytest.approx(episode.judged.reward - own / 120)


def test_a_reward_for_length_is_given_the_models_own_ids(start):
    Path("length.py").write_text("def length(completions, completion_ids, **_): return list(map(len, completion_ids))")
    runtime = start(ADDING, reward={"verifiers": ["exact", "length.py:length"]})
    follow(runtime, ["Call: add(2, 3)", "?"])
    episode = one_draw(runtime)[1][0][0]
    assert episode.judged.reward + 1 == sum(episode.sampled) < len(episode.completion_ids)


def test_the_next_turn_sees_the_sampled_ids_and_an_added_end_token_is_not_trained(start, tokenizer):
    runtime = start(WALK)
    apart = tokenizer.convert_tokens_to_ids(["a", "b"])
    assert tokenizer("ab", add_special_tokens=False)["input_ids"] != apart
    script = follow(runtime, [apart], ends=False)
    _, groups = one_draw(runtime)
    episode = groups[0][0]
    first, told, *_ = runs_of(episode)
    assert (first, told[0]) == (apart, EOS)
    assert (*episode.prompt_ids, *apart, *told) in [request.prompt_ids for request in script.asked]


def test_a_turn_stays_as_it_was_sampled_where_the_template_would_write_it_otherwise(start):
    tokenizer = tokenizer_for("qwen3")
    tokenizer.eos_token = tokenizer.pad_token = "<|im_end|>"
    end = tokenizer.eos_token_id
    for part in (tokenizer, make_model(eos_token_id=end, pad_token_id=end, max_position_embeddings=4096)):
        part.save_pretrained("qwen")
    runtime = start(
        WALK, model={"name": "qwen"}, episodes={"tools": ["worlds.py:later"]}, sampler={"max_new_tokens": 200}
    )
    called = '<think>\nAsk.\n</think>\n\n<tool_call>{"name":"later","arguments":{"flag":false}}</tool_call>'
    turns = [called, "<think>\nStep.\n</think>\n\ne", "<think>\nAgain.\n</think>\n\ne"]
    script = follow(runtime, turns)
    episode = one_draw(runtime)[1][0][0]
    runs = runs_of(episode)
    assert [tokenizer.decode(run) for run in runs[::2]] == [f"{turn}<|im_end|>" for turn in turns]
    assert (*episode.prompt_ids, *itertools.chain(*runs[:-1])) in [request.prompt_ids for request in script.asked]

    transcript = json.loads(episode.transcript)
    assert transcript[0]["tool_calls"][0]["function"]["arguments"]["flag"] is False
    again = tokenizer.apply_chat_template([{"role": "user", "content": "Go."}, *transcript], tokenize=False)
    assert ("Ask." in again, '"flag":false' in again) == (False, False)


def test_one_turns_async_and_plain_calls_are_each_made_once_and_in_order(start):
    runtime = start(ADDING, episodes={"tools": ["worlds.py:add", "worlds.py:later"]}, reward={"concurrency": 1})
    follow(runtime, ["Call: later(true)\nCall: add(2, 3)", "5"])
    episode = one_draw(runtime)[1][0][0]
    assert [each["content"] for each in json.loads(episode.transcript) if each["role"] == "tool"] == ["Waited.", "5"]
    assert Path("calls.log").read_text().split() == ["later", "add"] * 8


def test_a_group_is_asked_the_task_that_reset_drew_and_plays_from_one_seed(start):
    runtime = start(WALK)
    follow(runtime, ["x"])
    groups = one_draw(runtime)[1]
    for group in groups:
        opening = f"Walk {Random(group[0].task['environment_seed']).randrange(10**6)}</s>"
        assert [opening in runtime.renderer.tokenizer.decode(each.prompt_ids) for each in group] == [True] * 4
    assert len({each.transcript for group in groups for each in group}) == len(groups) == 2


def test_a_result_that_does_not_fit_the_budget_ends_the_row_at_the_models_last_token(start, tokenizer):
    call = [*tokenizer("Call: add(2, 3)", add_special_tokens=False)["input_ids"], EOS]
    runtime = start(ADDING, episodes={"max_tokens": len(call) + 3})
    follow(runtime, [call[:-1], "5"])
    episode = one_draw(runtime)[1][0][0]
    assert (episode.completion_ids, episode.stop_reason, episode.ending) == (call, "length", "out_of_tokens")
    assert episode.judged.feedback.startswith("The episode ran out of tokens.")


def test_a_call_in_the_last_turn_is_made_and_counts(start):
    runtime = start(DESK)
    follow(runtime, ['Call: submit("no")', 'Call: submit("yes")'], ['Call: submit("no")'])
    won, lost, *_ = one_draw(runtime)[1][0]
    assert (won.ending, won.judged.reward, won.judged.correct, won.sampled[-1]) == ("out_of_turns", 1, True, True)
    assert (lost.judged.reward, lost.judged.correct) == (0, False)


def test_an_environment_of_tools_that_is_the_source_ends_at_a_turn_with_no_call(start):
    runtime = start(DESK, tasks={"sources": None, "levels": [1]}, episodes={"environment": "worlds.py:Riddle"})
    follow(runtime, ['Call: submit("yes")', "Done."])
    episode = one_draw(runtime)[1][0][0]
    assert (episode.task["question"][:6], episode.ending, episode.judged.correct) == ("Riddle", "finished", True)


def test_an_answer_inside_a_last_call_is_no_final_answer(start):
    runtime = start(
        ADDING,
        episodes={"max_turns": 1},
        reward={"verifiers": [{"name": "regex", "options": {"pattern": "(?s).*2.*"}}]},
    )
    follow(runtime, ["Call: add(2, 3)"], ["2"])
    called, answered, *_ = one_draw(runtime)[1][0]
    assert (called.judged.correct, answered.judged.correct) == (False, True)


def test_bad_calls_are_told_and_counted(start):
    runtime = start(ADDING, episodes={"max_turns": 5})
    follow(runtime, ["Call: subtract(1, 2)", "Call: add(1)", "Call: add(1, ", "Call: add(1, 1)", "2"])
    tables, groups = one_draw(runtime)
    assert whole_text(None, groups[0][0].transcript).split("\n")[:6] == [
        "Call: subtract(1, 2)",
        "Result: {'error': 'Tool subtract not found.'}",
        "Call: add(a=1)",
        """Result: {'error': "add() missing 1 required positional argument: 'b'"}""",
        "Call: add(1,",
        "Result: {'error': 'The call was not finished.'}",
    ]
    results = [each for each in json.loads(groups[0][0].transcript) if each["role"] == "tool"]
    assert [each["is_error"] for each in results] == [True, True, True, False]
    assert sampling_metrics(runtime.config, *tables, TEXT_STAGES.filter_groups(runtime, *tables))["bad_calls"] == 3 * 8


def test_an_environments_reward_is_the_sum_and_a_crash_is_the_worst_of_its_group(start):
    runtime = start(WALK)
    follow(runtime, ["e"], ["x", "e", "x"], ["e", "crash"], ["x"])
    group = one_draw(runtime)[1][0]
    assert [(each.turns, each.ending, each.judged.correct) for each in group] == [
        (2, "finished", True),
        (3, "finished", False),
        (2, "crashed", False),
        (3, "finished", False),
    ]
    won, half, crashed, none = (each.judged for each in group)
    assert (won.reward, half.reward, none.reward, half.feedback) == (1, 0.5, 0, "Use an e.")
    assert crashed.reward <= 0
    assert "no such move" in crashed.feedback


def test_an_environment_that_cannot_start_is_not_blamed_on_the_model_and_stops_the_run_if_it_persists(
    start, monkeypatch
):
    runtime = start(DESK, algorithm={"group_size": 2}, training={"prompts_per_round": 1})
    follow(runtime, ["no"])
    tasks = TEXT_STAGES.generate_tasks(runtime, 1, 0)
    Path("down").touch()
    with pytest.raises(RunError, match=r"could not start 2 of 2 episodes: .*the desk is closed"):
        TEXT_STAGES.roll_out(runtime, tasks)

    monkeypatch.setattr("verigrad.text.stages._MOST_FAILED_IN_TRAINING", 1)
    rollouts = TEXT_STAGES.roll_out(runtime, tasks)
    tables = tasks, rollouts, TEXT_STAGES.verify(runtime, tasks, rollouts)
    batch = TEXT_STAGES.filter_groups(runtime, *tables)
    metrics = sampling_metrics(runtime.config, *tables, batch)
    assert not any(batch["in_loss"].to_pylist())
    assert (metrics["environment_failures"], metrics["verifier_errors"], metrics["accuracy"]) == (2, 0, None)


def test_episodes_depend_neither_on_concurrency_nor_on_how_many_fit_the_cache(start):
    settings = WALK | {"sampler": {"max_new_tokens": 6}, "training": {"prompts_per_round": 3}}
    (_, usual, _), groups = one_draw(start(settings))
    (_, cramped, _), _ = one_draw(start(settings, reward={"concurrency": 1}, sampler={"batch_tokens": 60}))
    assert usual.drop_columns("sampler_logprobs") == cramped.drop_columns("sampler_logprobs")
    assert len({each.transcript for group in groups for each in group}) == 12


@pytest.mark.parametrize("fast", [True, False])
def test_the_trainer_predicts_each_turn_as_it_was_sampled(start, fast):
    runtime = start(WALK, sampler={"max_new_tokens": 4}, model={"fast_path": fast})
    episodes = [each for group in one_draw(runtime)[1] for each in group]
    with torch.no_grad():
        found = runtime.learner.policy.score([each.exchange for each in episodes], 1.0).logprobs
    assert found.shape[1] == max(sum(each.sampled) for each in episodes) < len(episodes[0].completion_ids)
    for row, episode in zip(found.tolist(), episodes, strict=True):
        assert row[: sum(episode.sampled)] == pytest.approx(episode.sampler_logprobs, abs=1e-4)


def findings_of(runtime, monkeypatch):
    monkeypatch.setattr("verigrad.text.checks.answers._MOST_GROUPS", 4)
    return {each.headline: each for each in check_episodes(runtime, probe(runtime))}


def test_check_finds_an_environment_that_pays_for_doing_nothing(start, monkeypatch):
    runtime = start(WALK, tasks={"sources": ["worlds.py:Farm"]}, sampler={"max_new_tokens": 2})
    found = findings_of(runtime, monkeypatch)
    assert found["Doing nothing passes."].alarm
    assert found["Repeating one action passes."].alarm


def test_check_finds_a_call_that_pays_when_repeated_and_passes_sound_tools(start, monkeypatch):
    desk, adding, silent = start(DESK), start(ADDING), start(ADDING)
    follow(desk, ['Call: submit("yes")', "Done."])
    assert "Repeating one call of submit passes." in findings_of(desk, monkeypatch)
    follow(adding, ["Call: add(1, 2)", "3"])
    found = findings_of(adding, monkeypatch)
    assert "repeating one call of add 0%" in found["Episodes that take no skill fail."].evidence
    assert not any(each.alarm for each in found.values())
    follow(silent, ["3"])
    assert findings_of(silent, monkeypatch)["The model never calls a tool."].alarm
