"""A phase that leaves out the solved examples, and which prompt each score then has."""

import json
from dataclasses import replace

import pytest
from tiny import Killed, counting_rollouts, files_of, has_an_e, tiny_settings, write_pipelines
from transformers import AutoTokenizer

import verigrad
from verigrad.config.overrides import validate
from verigrad.experiments.plans import find_adapter
from verigrad.store.parquet import read_whole_table
from verigrad.text.settings import TextPipeline
from verigrad.text.stages import TEXT_STAGES
from verigrad.util.errors import InputError

BARE = {"rounds": 1, "prompt": {"examples": 0}}
SETTINGS = {
    "prompt": {"examples": 1},
    "evaluation": {"size": 4, "validation_size": 4, "k": 1},
    "phases": {
        "shown": {"rounds": 1},
        "accepted": BARE | {"algorithm": {"name": "sft", "data": "rollouts"}},
        "bare": BARE,
    },
}


def noting(seen):
    """Stages that note, for each policy and round that is scored, whether its prompts have examples."""

    def evaluate(runtime, number, tasks, name, samples):
        prompt = runtime.renderer.tokenizer.decode(runtime.renderer.prompt_ids(tasks.to_pylist()[0]))
        seen[name, number] = prompt.count("user:") > 1
        return TEXT_STAGES.evaluate(runtime, number, tasks, name, samples)

    return replace(TEXT_STAGES, evaluate=evaluate)


def test_each_policy_is_scored_asked_and_exported_as_it_was_last_trained(run, cli, tokenizer, tmp_path):
    job = run(stages=noting(seen := {}), **SETTINGS)
    rollouts = read_whole_table(job.folder, "rollouts").to_pylist()
    assert {(row["round"], tokenizer.decode(row["prompt_ids"]).count("user:")) for row in rollouts} == {
        (1, 2),
        (2, 1),
        (3, 1),
    }
    assert {("baseline", 0), ("final", 3), ("current", 1), ("current", 2)} <= seen.keys()
    assert seen == {(name, number): number < 2 for name, number in seen}

    adapter = find_adapter(job.folder.path)
    task, stored = adapter.split("holdout").to_pylist()[0], adapter.stored_answers("holdout")[0]
    asked = json.loads(cli("ask", job.folder.path, task["question"], "--json").stdout)
    assert asked["answer"] == stored["completion"].strip()
    again = json.loads(cli("evaluate", job.folder.path).stdout)
    assert again["avg_at_k"] == json.loads(job.folder.summary.read_text())["final"]["avg_at_k"]
    assert "gives the prompt that was scored" in cli("export", job.folder.path, out := tmp_path / "model").stderr
    assert json.loads((out / "examples.json").read_text())["examples"] == []
    messages = [{"role": "user", "content": "Why?"}]
    assert AutoTokenizer.from_pretrained(out).apply_chat_template(messages) == tokenizer.apply_chat_template(messages)

    # A run that goes on from it is measured against it as it is used.
    later = SETTINGS | {"phases": {"shown": {"rounds": 1}, "bare": BARE}, "lora": {"start": str(adapter.path)}}
    run("later", noting(seen := {}), **later)
    assert (seen["baseline", 0], seen["current", 0], seen["current", 1]) == (False, False, True)


@pytest.mark.slow
def test_a_promotion_test_asks_each_policy_as_it_was_last_trained(model_folder, tmp_path, use_verifier, monkeypatch):
    use_verifier(has_an_e)
    monkeypatch.setattr("verigrad.text.stages.TEXT_STAGES", noting(seen := {}))
    changes = {"phases": {"shown": {"rounds": 1}, "bare": BARE}, "promotion": {"size": 4}}
    write_pipelines(tmp_path, tiny=tiny_settings(model_folder, **SETTINGS | changes))
    verigrad.run("tiny", workspace=tmp_path, prefect=False, continual=True)
    assert (seen["incumbent", 0], seen["candidate", 2]) == (True, False)


def test_it_resumes_exactly(run):
    unbroken = run("unbroken", **SETTINGS)
    for done in (1, 2):
        with pytest.raises(Killed):
            run(stages=counting_rollouts([], kill_after=done), **SETTINGS)
    assert files_of(run(**SETTINGS).folder.path) == files_of(unbroken.folder.path)
    # A new process scores the hold-out without having entered any phase.
    unbroken.folder.trained.unlink()
    assert files_of(run("unbroken", **SETTINGS).folder.path) == files_of(run(**SETTINGS).folder.path)


@pytest.mark.parametrize(
    ("phases", "words"),
    [
        ({"a": BARE}, "the first phase has the pipeline's own prompt"),
        ({"a": {}, "b": {"prompt": {"examples": 2}}}, "or with 0 none"),
        ({"a": {}, "b": {"prompt": {"system": "Hm."}}}, "It holds for the whole pipeline"),
    ],
)
def test_a_phase_changes_nothing_else_of_the_prompt(phases, words):
    with pytest.raises(InputError, match=words):
        validate(TextPipeline, tiny_settings("model", phases=phases), {(): "here"})
