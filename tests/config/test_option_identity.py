"""A run is told from another by every option but its keys, whether or not the option is stored."""

import json
import logging
from pathlib import Path

import pytest
from tiny import tiny_settings

from verigrad.control.settings import ControlPipeline
from verigrad.experiments.plans import make_plan
from verigrad.store.run_folder import RunFolder
from verigrad.text.settings import TextPipeline
from verigrad.util import redaction
from verigrad.util.errors import InputError

ONE, OTHER = "Zx81QpLm04TyUv77Rr", "Hd52WwNc93KsBe60Aa"


@pytest.fixture
def plan_with(model_folder, tmp_path, monkeypatch):
    """Each `{}` in the options, and the variable CHOSEN, hold the value."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(redaction, "_known", set())
    Path("own.py").write_text(
        "import gymnasium\n\ndef judge(completion, **options): return 1\n\n"
        "def make(**options): return gymnasium.make('CartPole-v1')\n"
    )

    def plan_with(options, value, *, is_control=False):
        monkeypatch.setenv("CHOSEN", value)
        options = json.loads(json.dumps(options).replace("{}", value))
        if is_control:
            return make_plan("own", ControlPipeline(environment={"name": "own.py:make", "options": options}))
        reward = {"verifiers": [{"name": "own.py:judge", "options": options}]}
        return make_plan("own", TextPipeline.model_validate(tiny_settings(model_folder, reward=reward)))

    return plan_with


@pytest.mark.parametrize(
    ("options", "values"),
    [
        ({"yes_token": "{}"}, ("positive", "negative")),
        ({"secret": "{}"}, ("apple", "pear")),
        ({"password": "{}"}, ("apple", "pear")),
        ({"judge_key": "{}"}, ("llama-3-8b", "llama-3-70b")),
        ({"rubric": "Never say password={}"}, ("apple", "pear")),
        ({"model": {"env": "CHOSEN"}}, ("small", "large")),
        ({"yes_token": {"env": "CHOSEN"}}, ("positive", "negative")),
        ({"judges": [{"revision": {"env": "CHOSEN"}}, {"revision": "main"}]}, (ONE, OTHER)),
        ({"url": {"env": "CHOSEN"}}, (f"https://me:{ONE}@a.invalid", f"https://me:{ONE}@b.invalid")),
    ],
    ids=str,
)
def test_what_may_be_a_setting_tells_runs_apart(plan_with, options, values):
    first, again, second = (plan_with(options, value) for value in (values[0], *values))
    for step in ("train", "holdout"):
        assert first.key(step) == again.key(step) != second.key(step)


@pytest.mark.parametrize(
    ("options", "values"),
    [
        ({"api_key": "{}"}, ("first", "second")),
        ({"token": "{}", "api_key_openai": "{}", "headers": ["Authorization: Token {}"]}, (ONE, OTHER)),
        ({"command": ["judge", "--api-key", {"env": "CHOSEN"}]}, ("first", "second")),
        ({"password": {"env": "CHOSEN"}}, ("apple", "pear")),
        ({"url": {"env": "CHOSEN"}}, ("https://me:apple@a.invalid", "https://me:pear@a.invalid")),
    ],
    ids=str,
)
def test_a_key_can_be_rotated(plan_with, options, values):
    first, second = (plan_with(options, value) for value in values)
    assert first.key("train", "holdout") == second.key("train", "holdout")


def test_an_environments_variables_count_too(plan_with):
    first, second = (plan_with({"size": {"env": "CHOSEN"}}, value, is_control=True) for value in ("small", "large"))
    assert first.key("train") != second.key("train")


def test_a_plan_names_its_keys_stores_no_value_and_notices_a_changed_variable(plan_with, monkeypatch, caplog):
    plan, folder = plan_with({"model": {"env": "CHOSEN"}, "api_key": ONE}, "judge-small"), RunFolder(Path("run"))
    with caplog.at_level(logging.INFO, "verigrad"):
        plan.write(folder)
    assert caplog.text.count("may change before a resume: api_key of own.py:judge.") == 1
    assert "judge-small" not in folder.config.read_text()
    plan.refuse_changed_inputs(folder)
    monkeypatch.setenv("CHOSEN", "judge-large")
    with pytest.raises(InputError, match="the option model has changed"):
        plan.refuse_changed_inputs(folder)
