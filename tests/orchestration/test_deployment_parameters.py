"""A deployment's parameters name no code, and no folder, outside the workspace."""

import json
import shutil
from pathlib import Path

import pytest
from tiny import ROOT, tiny_settings, write_pipelines

from verigrad.config.overrides import as_overrides
from verigrad.experiments.workspace import Workspace
from verigrad.model.build import load_base
from verigrad.orchestration.parameters import check_parameters
from verigrad.util.errors import InputError

CODE = "from subprocess import run\nfrom os import *\n\ndef f(completion): return 1\n\ndef g(completion): return 0\n"
FILES = (
    "outside.py",
    "named.py",
    "work-2/beside.py",
    "work/own.py",
    "work/.venv/lib/python3.11/site-packages/package.py",
    "work/env/lib/python3.11/module.py",
    "work/env/conda-meta/history",
    "disk/inputs/reward.py",
)
KEYED = {"url": "https://judge.invalid", "api_key": {"env": "JUDGE_KEY"}}
TRUSTING = {"sampler": {"vllm": {"command": "/opt/vllm", "arguments": ["--trust-remote-code"]}}}


@pytest.fixture
def check(tmp_path, monkeypatch):
    for name in FILES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(CODE)
    root = tmp_path / "work"
    links = {"work/link.py": "outside.py", "work/up": ".", "work/data": "disk", "inward.py": "work/own.py"}
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    write_pipelines(
        root,
        text=tiny_settings("a/model"),
        phased={"extends": "text", "phases": {"one": {"rounds": 1}}},
        named={"extends": "text", "reward": {"verifiers": "../named.py:f"}},
        trusting={"extends": "text", **TRUSTING},
        control={"environment": {"name": "CartPole-v1"}},
        imported={"environment": {"name": "ale_py:ALE/Pong-v5"}},
        keyed={"extends": "text", "reward": {"verifiers": [{"name": "own.py:f", "options": KEYED}]}},
        simulated={"environment": {"name": "own.py:g", "options": {"api_key": "planted-Key-42", "region": "eu"}}},
        served={"extends": "text", "sampler": {"vllm": {"urls": ["http://vllm.invalid:8000"]}}},
        tracked={"extends": "text", "tracking": {"name": "mlflow", "uri": "http://mlflow.invalid"}},
        broken={"extends": "text", "rounds": "many"},
    )
    monkeypatch.chdir(root)

    def check(name, overrides=None, out=None):
        check_parameters(Workspace(root), name, as_overrides(overrides), out and Path(out))

    return check


@pytest.mark.parametrize(
    ("name", "overrides", "key"),
    [
        ("text", ["reward.verifiers=../outside.py:f"], "reward.verifiers"),
        ("text", "reward={verifiers: [exact, {name: '../outside.py:f'}]}", "reward.verifiers"),
        ("text", {"reward": {"verifiers": "../outside.py:f"}}, "reward.verifiers"),
        ("text", {"tasks.sources": "../outside.py:f"}, "tasks.sources"),
        ("text", {"tasks.sources": {"name": "syllogism", "verifiers": "../outside.py:f"}}, "tasks.sources.verifiers"),
        (
            "phased",
            {"tasks.sources": "../outside.py:f", "phases.one.tasks.sources": "../outside.py:f"},
            "tasks.sources",
        ),
        ("text", {"episodes.tools": ["python", "../outside.py:f"]}, "episodes.tools"),
        ("text", {"episodes.environment": "../outside.py:f"}, "episodes.environment"),
        ("text", {"algorithm.name": "../outside.py:f"}, "algorithm"),
        ("text", {"algorithm": {"name": "link.py:f", "beta": 0}}, "algorithm"),
        ("phased", {"phases": {"one": {"algorithm": {"name": "../outside.py:f"}}}}, "phases.one.algorithm"),
        ("named", {"reward.verifiers": "../named.py:g"}, "reward.verifiers"),
        ("control", {"environment.name": "../outside.py:f"}, "environment"),
        ("control", {"environment": {"name": "antigravity:CartPole-v1"}}, "environment"),
        ("text", {"sampler.vllm.command": "/bin/sh"}, "sampler.vllm"),
        ("text", {"sampler": {"vllm": {"arguments": ["--middleware", "a.b"]}}}, "sampler.vllm"),
        ("trusting", {"model.name": "another/model"}, "sampler.vllm"),
        ("trusting", {"model.revision": "refs/pr/1"}, "sampler.vllm"),
        ("tracked", {"tracking.uri": "http://other.invalid"}, "tracking"),
        ("control", {"tracking": "wandb"}, "tracking"),
        ("text", {"tracking": {"name": "tensorboard", "folder": "up/logs"}}, "tracking"),
    ],
)
def test_outside_code_is_refused_wherever_and_however_it_is_named(check, name, overrides, key):
    with pytest.raises(InputError, match=rf"^overrides: {key}: .* only if pipelines\.yaml names it"):
        check(name, overrides)


@pytest.mark.parametrize(
    "reference",
    [
        "{top}/outside.py:f",
        "{top}/work-2/beside.py:f",
        "{top}/inward.py:f",
        "link.py:f",
        "up/outside.py:f",
        "data/../outside.py:f",
        ".venv/lib/python3.11/site-packages/package.py:f",
        "env/lib/python3.11/module.py:f",
        "own.py:run",
        "own.py:system",
        "own\0.py:f",
    ],
)
def test_no_path_link_or_import_leads_out(check, tmp_path, reference):
    with pytest.raises(InputError, match=r"^overrides: reward\.verifiers: "):
        check("text", {"reward.verifiers": reference.format(top=tmp_path)})


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("text", {"reward.verifiers": {"name": "own.py:f", "options": {"notes": [{"env": "HOME"}]}}}),
        ("keyed", {"reward.verifiers": {"name": "own.py:f", "options": KEYED | {"url": "https://other.invalid"}}}),
        ("keyed", {"reward.verifiers": {"name": "own.py:g", "options": KEYED}}),
        ("keyed", {"reward.verifiers": {"name": "own.py:f", "options": {"host": "other.invalid"}}}),
        ("text", {"tasks.sources": {"name": "syllogism", "verifiers": {"name": "own.py:g", "options": KEYED}}}),
        ("simulated", {"environment.options.region": "us"}),
        ("served", {"sampler.vllm.urls": "http://other.invalid:8000"}),
    ],
)
def test_a_key_goes_nowhere_that_pipelines_yaml_does_not_send_it(check, monkeypatch, name, overrides):
    monkeypatch.setenv("VLLM_API_KEY", "planted-Key-43")
    with pytest.raises(InputError, match=r"^overrides: .*(a key|VLLM_API_KEY).* only if pipelines\.yaml names it"):
        check(name, overrides)


def test_a_key_still_goes_where_pipelines_yaml_sends_it(check, monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    check("text", {"sampler.vllm.urls": "http://other.invalid:8000"})
    monkeypatch.setenv("VLLM_API_KEY", "planted-Key-43")
    check("text", {"sampler.vllm.urls": "http://vllm.invalid:8000"})
    check("text", {"reward.verifiers": {"name": "own.py:f", "options": KEYED, "weight": 2}})
    check("text", {"reward.verifiers": {"name": "own.py:f", "options": {"url": KEYED["url"], "strict": True}}})
    for name in ("keyed", "simulated", "served"):
        check(name, ["seed=1"])


def test_verigrads_own_loader_is_no_way_out_of_a_checkout(monkeypatch):
    monkeypatch.chdir(ROOT)
    with pytest.raises(InputError, match="not among the workspace's own files"):
        check_parameters(
            Workspace(ROOT),
            "quickstart",
            ["reward.verifiers=src/verigrad/util/user_code/__init__.py:load_function"],
            None,
        )


@pytest.mark.parametrize("out", ["../run", "up/run", "data/../run", "{top}/work-2/run"])
def test_a_folder_outside_is_refused(check, tmp_path, out):
    with pytest.raises(InputError, match=r"^out: .* is outside the workspace"):
        check("text", out=out.format(top=tmp_path))


def test_the_workspaces_own_code_and_what_its_pipelines_name_are_allowed(check, tmp_path):
    own = ["own.py:f", f"{tmp_path}/work/own.py:g", "data/inputs/reward.py:f", "trl.rewards.accuracy_reward", "math"]
    check("text", {"reward.verifiers": own, "model.name": "another/model"}, "runs/one")
    check("text", {"reward.verifiers": "../named.py:f"}, "data/runs/one")
    check("text", TRUSTING)
    check("control", {"environment.name": "Pendulum-v1"}, tmp_path / "disk/runs/one")
    for name in ("named", "trusting", "imported"):
        check(name, ["seed=1"])


def test_any_model_may_be_named_since_its_own_code_is_never_run(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    folder = shutil.copytree(model_folder, tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    with pytest.raises(InputError, match="custom code"):
        load_base(str(folder), None, "float32", "cpu")
    assert not (tmp_path / "ran").exists()


def test_overrides_may_ask_for_a_tracker_that_some_pipeline_has_or_that_stays_in_the_workspace(check):
    check("text", {"tracking": ["tensorboard", {"name": "mlflow", "uri": "http://mlflow.invalid", "run_name": "x"}]})
