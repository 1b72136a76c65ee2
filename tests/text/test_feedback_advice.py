"""`check` and the diagnosis recommend SDPO to a pipeline that ignores its feedback, if that measurably helps."""

import math
import runpy
from contextlib import closing
from random import Random

import pytest
from ruamel.yaml import YAML
from tiny import ROOT

from verigrad.algorithms.sdpo import Sdpo
from verigrad.config.pipelines_file import PipelinesFile
from verigrad.experiments.plans import settings_class
from verigrad.model.sampler import LocalSampler
from verigrad.problems.verifiers.verdict import right, wrong
from verigrad.store.files import read_json
from verigrad.text.checks.answers import probe
from verigrad.text.checks.teacher import check_feedback, check_teacher
from verigrad.text.runtime import TextRuntime
from verigrad.text.stages import TEXT_STAGES
from verigrad.types import Completion

SHIPPED = PipelinesFile(ROOT / "pipelines.yaml", settings_class)
FEEDBACK = "Say the password."


def has_examples(prompt):
    return prompt.count("user:") > 1


@pytest.fixture
def right_when(monkeypatch, tokenizer, use_verifier):
    """A random model cannot heed a hint, so a sampler stands in that is right after the prompts that pass a test."""

    def right_when(heeds, feedback=FEEDBACK):
        def sample(self, requests, limits):
            replies = ["open" if heeds(tokenizer.decode(each.prompt_ids)) else "shut" for each in requests]
            ids = tokenizer(replies, add_special_tokens=False)["input_ids"]
            pairs = zip(ids, requests, strict=True)
            return [[Completion(own, [-1.0] * len(own), "stop_text")] * each.count for own, each in pairs]

        monkeypatch.setattr(LocalSampler, "sample", sample)
        monkeypatch.setattr("verigrad.text.checks.answers._MOST_GROUPS", 12)
        use_verifier(lambda task, text: right("", text) if text == "open" else wrong(feedback, text))

    return right_when


def findings_of(runtime):
    return list(check_feedback(runtime, probe(runtime)))


@pytest.mark.parametrize("needs_examples", [False, True])
def test_check_gives_the_settings_with_which_feedback_helped(runtime_with, right_when, needs_examples):
    right_when(lambda prompt: FEEDBACK in prompt and has_examples(prompt) == needs_examples)
    (finding,) = findings_of(runtime_with())
    assert "100% of answers are right with it and 0% without" in finding.evidence
    advised = Sdpo(**YAML(typ="safe").load(finding.advice.split("`")[1])["algorithm"])
    assert (advised.name, bool(advised.reprompt.own_examples)) == ("sdpo", needs_examples)


@pytest.mark.parametrize("heeds", [lambda prompt: False, has_examples], ids=["nothing", "the examples alone"])
def test_check_does_not_advise_sdpo_when_what_helps_is(runtime_with, right_when, heeds):
    right_when(heeds)
    (finding,) = findings_of(runtime_with())
    assert (finding.advice, "does not" in finding.headline) == ("", True)


def test_check_tries_no_feedback_that_is_blank_or_in_use_or_not_needed(runtime_with, right_when):
    right_when(lambda prompt: FEEDBACK in prompt)
    assert findings_of(runtime_with(algorithm={"name": "sdpo"})) == []
    assert findings_of(runtime_with(algorithm={"name": "sdpo", "reprompt": {"use_feedback": False}}))
    right_when(lambda prompt: False, feedback=" ")
    assert findings_of(runtime_with()) == []
    right_when(lambda prompt: len(prompt) % 5)
    assert findings_of(runtime_with()) == []


@pytest.mark.parametrize("helps", [True, False])
def test_a_run_that_was_too_hard_advises_sdpo_only_if_feedback_helped(run, right_when, helps):
    right_when(lambda prompt: helps and FEEDBACK in prompt)
    job = run(rounds=9)
    (finding,) = (each for each in read_json(job.folder.summary)["diagnosis"] if each["kind"] == "too_hard")
    assert f"On 12 tasks, {helps:.0%} of answers are right with it" in finding["evidence"]
    assert ("SDPO" in finding["advice"]) == helps


def test_the_shipped_pipeline_tells_neither_teacher_nor_student_which_function_is_right():
    helpdesk = runpy.run_path(str(ROOT / "examples/tasks/helpdesk.py"))
    functions, verify = list(helpdesk["MESSAGES"]), helpdesk["names_the_function"]
    for task in (helpdesk["message"](Random(seed)) for seed in range(50)):
        assert not any(name in task["question"] for name in functions)
        assert verify(task["answer"], task["answer"], task["question"])[0] == 1
        # Whichever were right, the feedback would be the same.
        assert len({verify("help", name, task["question"]) for name in functions}) == 1

    config = SHIPPED.resolve("feedback")
    reprompt = config.in_phase("distil").algorithm.reprompt
    assert (config.prompt.examples, reprompt.own_examples, reprompt.use_solution) == (0, 0, False)
    assert not any(name in str(reprompt.examples) for name in functions)


@pytest.mark.slow
def test_the_real_model_is_never_right_on_the_shipped_tasks_until_it_is_the_teacher(monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("verigrad.text.checks.answers._MOST_GROUPS", 16)
    monkeypatch.setattr("verigrad.text.checks.teacher._SECONDS", math.inf)
    with closing(TextRuntime(SHIPPED.resolve("feedback"), TEXT_STAGES)) as runtime:
        found = probe(runtime)
        (finding,) = check_teacher(runtime, found)
    assert not any(row["correct"] for row in found.rows)
    assert not finding.alarm, finding.evidence
