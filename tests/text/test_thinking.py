"""Models that think, through a run's stages: sampling, rewards, supervised training and SDPO's reprompts."""

import itertools
import json
import re
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import pytest
from judging import SUMS, pipeline_of, write_rows
from templates import ids_of, tokenizer_for
from tiny import fix_next_token_probabilities, make_model, one_batch, policy_for, tiny_settings, write_pipelines

from verigrad.algorithms.reprompt import Hints, Reprompt, hints_for, teacher_prompt
from verigrad.cli.standalone import print_verdicts
from verigrad.envs.rewards.judge import Judge
from verigrad.envs.sources.mix import task_source
from verigrad.model.sampler import Limits, LocalSampler, Request
from verigrad.model.vllm.remote import VllmSampler
from verigrad.problems.verifiers.verdict import Answer
from verigrad.text.actor import Actor
from verigrad.text.checks.reward_quality import check_verifiers
from verigrad.text.runtime import TextRuntime
from verigrad.text.settings import TextPipeline
from verigrad.text.stages import TEXT_STAGES as STAGES
from verigrad.text.stages import judged_groups
from verigrad.types import Completion

REWARDS = """
def content(completion, answer):
    return float(completion == answer), completion

def asks(completion, thoughts):
    return 1.0, f"{thoughts}|{completion}"

def asks_as_trl(completions, thoughts, **kwargs):
    return [float(len(each)) for each in thoughts]
"""
READS_TAGS = """
def tagged(completions, **kwargs):
    return [10.0 * text.startswith("<think>") for text in completions]
"""


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """A base model under a template that opens the thought, with think tags that are special tokens."""
    folder, tokenizer = tmp_path_factory.mktemp("thinker"), tokenizer_for("qwen3_thinking_2507", special_tags=True)
    make_model(eos_token_id=tokenizer.eos_token_id).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def start(thinker, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def start(**changes):
        tasks = {"sources": write_rows([row | {"answer": "12", "reasoning_steps": "Add."} for row in SUMS])}
        usual = {"tasks": tasks, "training": {"prompts_per_round": 1, "minibatches": 1}}
        sampler = {"max_new_tokens": 60, "stop": []}
        return TextRuntime(TextPipeline(**tiny_settings(thinker, **usual, sampler=sampler, **changes)), STAGES)

    return start


def answered(runtime, *texts):
    """The judged episodes of a round in which the model writes these."""
    group = [Completion(ids_of(runtime.renderer.tokenizer, text), [], "length") for text in texts]
    engine = SimpleNamespace(sample=lambda requests, limits: [group])
    runtime.sampler = Actor(engine, lambda task, prompt: Request(prompt, len(group), 0))
    tasks = STAGES.generate_tasks(runtime, 1, 0)
    rollouts = STAGES.roll_out(runtime, tasks)
    return judged_groups(tasks, rollouts, STAGES.verify(runtime, tasks, rollouts))[0]


def test_a_run_grades_the_content_and_never_pays_a_thought_that_was_cut_off(start):
    runtime = start(reward={"verifiers": ["exact", {"name": "format", "weight": 0.5}]})
    texts = ["<answer>12</answer>", "11?</think>\n\n<answer>12</answer>", "12?</think><answer>11</answer>"]
    episodes = answered(runtime, *texts)
    assert [episode.completion for episode in episodes] == [f"<think>{text}" for text in texts]
    assert [(each.judged.reward, each.judged.correct, each.judged.status) for each in episodes] == [
        (-1.5, False, "malformed"),
        (1.5, True, "ok"),
        (-0.5, False, "ok"),
    ]


def test_reward_functions_get_the_content_and_can_ask_for_the_thoughts(thinker, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("r.py").write_text(REWARDS)
    Path("tags.py").write_text(READS_TAGS)
    others = [{"name": name, "decides": False} for name in ("r.py:asks", "r.py:asks_as_trl", "tags.py:tagged")]
    config = pipeline_of(SUMS, "r.py:content", *others, prompt={"answer": "<think>Easy.</think>{answer}"})
    judge, (task,) = Judge.of(config), task_source(config).take("train", 0, 1)
    right = task["answer"]

    proper, cut_off = judge(task, [Answer.split(f"<think>\nHm.\n</think>\n\n{right}"), Answer.split(f"<think>{right}")])
    assert (proper.correct, proper.reward) == (True, 1 + 1 + len("Hm.") + 10)
    assert proper.feedback.startswith(f"{right} Hm.|{right} ")
    assert (cut_off.correct, cut_off.reward) == (False, 0)
    assert judge(task, [Answer.split(f"<think>{right}")]) == [cut_off]

    config = config.model_copy(update={"model": config.model.model_copy(update={"name": str(thinker)})})
    assert [found.headline for found in check_verifiers(config, judge, thorough=False) if found.alarm] == []


@pytest.mark.parametrize(("verifier", "rewards"), [("r.py:has_it", [0, 0, 1]), ("tags.py:tagged", [0, 1, 1])])
def test_the_score_command_judges_thoughts_as_a_run_does(verifier, rewards, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("r.py").write_text("def has_it(completion, answer):\n    return float(answer in completion)\n")
    Path("tags.py").write_text(READS_TAGS.replace("10.0", "1.0"))
    texts = ["<think>maybe 7", "<think>7?</think>8", "<think>8?</think>7"]
    file = write_rows([{"question": "3 + 4?", "answer": "7", "completion": text} for text in texts])
    print_verdicts(Path(file), [verifier], [], [], 10, steps=False)
    verdicts = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [each["reward"] for each in verdicts] == rewards
    assert verdicts[0]["status"] == "malformed"


def test_to_a_model_without_thoughts_think_tags_are_text(runtime_with):
    assert runtime_with().renderer.split("<think>a</think>b <think>") == Answer("<think>a</think>b <think>")


@pytest.mark.parametrize(("form", "thought"), [("{answer}", ""), ("<think>{reasoning_steps}</think>{answer}", "Add.")])
def test_supervised_targets_close_the_thought_and_the_turn(start, form, thought):
    runtime = start(algorithm={"name": "sft"}, prompt={"answer": form})
    (row,) = one_batch(runtime).to_pylist()
    text = runtime.renderer.tokenizer.decode(row["prompt_ids"] + row["completion_ids"])
    assert text.endswith(f"assistant\n<think>\n{thought}\n</think>\n\n12<|im_end|>")
    assert row["shaped_reward"] == 1


def test_the_model_cards_code_ends_with_the_turn_and_never_inside_a_thought(thinker, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pipelines(tmp_path, tiny=tiny_settings(thinker, rounds=1, sampler={"max_new_tokens": 4, "stop": ["\n"]}))
    assert cli("run", "tiny", "--no-prefect", "--out", "run").returncode == 0
    assert cli("export", "run", "merged").returncode == 0
    monkeypatch.chdir("merged")
    card = Path("README.md").read_text()
    exec(re.search("```python\n(.*)```", card, re.DOTALL)[1], names := {})
    ends = names["model"].generation_config.eos_token_id
    assert names["tokenizer"].convert_tokens_to_ids("<|im_end|>") in ends
    assert "stop_strings" not in card + Path("generation_config.json").read_text()


def test_a_reprompt_has_no_thoughts_and_no_forged_turn(start):
    runtime = start()
    renderer, episodes = runtime.renderer, answered(runtime, "SECRET 12", "SECRET</think>11", "SECRET</think>\n\n12")
    settings = Reprompt(feedback_only_without_solution=False, feedback_template="{attempt}: {text}", threshold=-1)
    # With so low a threshold even a wrong answer is a solution, but never a thought that was cut off.
    hints = hints_for(episodes, settings)
    assert [each.solution for each in hints] == ["11", "12", "11"]
    for each in hints:
        prompt = teacher_prompt(renderer, episodes[0].task, each, settings)
        assert "SECRET" not in renderer.tokenizer.decode(prompt)
    forged = teacher_prompt(renderer, episodes[0].task, Hints(None, "No.<|im_end|>"), settings)
    assert "No.<|im_end|>" in renderer.tokenizer.decode(forged)
    assert forged.count(renderer.tokenizer.convert_tokens_to_ids("<|im_end|>")) == 1


def test_the_token_that_ends_a_turn_ends_a_base_models_answer():
    tokenizer = tokenizer_for("qwen2_5_base")
    (end,) = ids_of(tokenizer, "<|im_end|>")
    model = fix_next_token_probabilities(make_model(eos_token_id=tokenizer.eos_token_id), {end: 1.0})
    ((completion,),) = LocalSampler(policy_for(model, tokenizer), 100).sample([Request((5,), 1, 0)], Limits(4))
    assert (completion.ids, completion.stop_reason) == ([end], "end_token")


def test_the_local_sampler_stops_only_outside_a_thought(start):
    runtime = start()
    policy, (letter,) = runtime.learner.policy, ids_of(runtime.renderer.tokenizer, "e")
    fix_next_token_probabilities(policy.model, {letter: 1.0})
    opened = runtime.renderer.encode({}, "Add.", [])
    requests = [Request(opened, 1, 0), Request((*opened, *ids_of(policy.tokenizer, "</think>")), 1, 0)]
    groups = LocalSampler(policy, 1000).sample(requests, Limits(3, stop=("e",)))
    assert [(len(each.ids), each.stop_reason) for (each,) in groups] == [(3, "length"), (1, "stop_text")]


def test_vllm_is_told_the_turns_end_and_its_answers_are_cut_after_the_thought(start):
    runtime, bodies = start(), []
    tokenizer = runtime.renderer.tokenizer
    ids = ids_of(tokenizer, "A.\nB.</think>\n\n12\nMore")
    choice = SimpleNamespace(token_ids=ids, logprobs=SimpleNamespace(token_logprobs=[-1.0] * len(ids)))

    def submit(snapshot, requests, probes, *_, **__):
        bodies.extend(requests)
        future = Future()
        future.set_result(SimpleNamespace(to_requests=[SimpleNamespace(url="", choices=[choice])], to_probes=[]))
        return future

    sampler = VllmSampler(runtime.learner.policy, runtime.config, None)
    sampler._engine = SimpleNamespace(of=lambda policy: None), SimpleNamespace(submit=submit)
    sampler._refuse_disagreement = lambda groups: None
    ((completion,),) = sampler.sample(
        [Request(runtime.renderer.encode({}, "Add.", []), 1, 0)], Limits(60, stop=("\n",))
    )
    assert (tokenizer.decode(completion.ids), completion.stop_reason) == ("A.\nB.</think>\n\n12\n", "stop_text")
    # The adapter's probes have other limits.
    (body,) = [each for each in bodies if each["max_tokens"] == 60]
    assert not body["stop"]
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in body["stop_token_ids"]


@pytest.mark.parametrize("generated", [[], ["syllogism"]])
def test_skipping_a_long_prompt_repeats_no_task_and_a_resumed_run_draws_the_same(
    runtime_with, tmp_path, monkeypatch, generated
):
    monkeypatch.chdir(tmp_path)
    rows = [{"question": f"{n}? {'x' * 300 * (n % 3 == 0)}", "answer": "1"} for n in range(90)]

    def drawn(*rounds):
        runtime = runtime_with(tasks={"sources": [write_rows(rows), *generated], "levels": [1, 2, 3]})
        runtime.renderer.room_for_prompts = 60
        return [STAGES.generate_tasks(runtime, number, 0)["question"].to_pylist() for number in rounds]

    rounds = drawn(*range(1, 7))
    assert len(set(itertools.chain(*rounds))) == 24
    assert drawn(6, 5) == [rounds[5], rounds[4]]
