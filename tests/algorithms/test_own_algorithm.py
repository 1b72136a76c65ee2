"""A user's class trains as a built-in one does, and its faults are refused by file and line."""

import json
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
from gradients import gradient, make_step
from tiny import (
    ROOT,
    Killed,
    counting_rollouts,
    files_of,
    make_model,
    policy_for,
    relative_gap,
    take_gradient,
    tiny_settings,
    write_pipelines,
)

from verigrad.algorithms.registry import BUILT_IN, find_algorithm
from verigrad.config.overrides import with_overrides
from verigrad.experiments.launch import write_reports
from verigrad.experiments.plans import read_plan, resume_plan, stored_pipeline
from verigrad.experiments.workspace import Workspace
from verigrad.store.parquet import read_whole_table
from verigrad.text.settings import TextPipeline
from verigrad.util.errors import InputError

EXAMPLE = ROOT / "examples" / "algorithms" / "reinforce.py"
FIRST, MEDIAN, MOVING = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "own-algorithm.md").read_text(), re.DOTALL)
HEAD = "import torch\nfrom verigrad.algorithms import Algorithm, Grpo, Metric\n\nclass Mine(Algorithm):\n"
LOSS = "    def loss(self, batch):\n        return batch.token_mean(-batch.advantages * batch.logprobs)\n"
SMALL = {"evaluation": {"size": 2, "validation_size": 2, "k": 1}}


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def resolve(model_folder):
    def resolve(source, *overrides, **algorithm):
        Path("mine.py").write_text(source)
        write_pipelines(Path(), tiny=tiny_settings(model_folder, algorithm=algorithm))
        return Workspace(Path()).pipelines.resolve("tiny", overrides)

    return resolve


def test_the_docs_show_the_example_as_it_is():
    assert EXAMPLE.read_text().endswith(FIRST)


@pytest.mark.parametrize(("fast", "budget"), [(True, 10_000), (True, 20), (False, 300)])
def test_the_examples_gradient_is_reinforces_by_any_path(tokenizer, fast, budget):
    policy = policy_for(make_model(), tokenizer)
    step = make_step(policy)
    for episode in step:
        (-episode.advantage * policy.score([episode.exchange], 0.7).logprobs.mean() / len(step)).backward()
    expected = take_gradient(policy)
    found, stats = gradient(policy, step, {"name": f"{EXAMPLE}:Reinforce"}, fast=fast, budget=budget)
    assert relative_gap(found, expected) < 1e-5
    logprobs = policy.score([episode.exchange for episode in step], 0.7).logprobs
    assert stats["surprise"] == pytest.approx(-logprobs.sum().item() / logprobs.count_nonzero().item(), rel=1e-5)


def test_the_reference_may_be_read_after_the_policy(tokenizer):
    lines = ["reference = batch.reference_logprobs", "own = batch.logprobs"]
    policy, found = policy_for(make_model(), tokenizer), []
    for name, order in [("before.py", lines), ("after.py", lines[::-1])]:
        body = "".join(f"        {line}\n" for line in [*order, "return batch.token_mean((own - reference) ** 2)"])
        Path(name).write_text(f"{HEAD}    def loss(self, batch):\n{body}")
        found.append(gradient(policy, make_step(policy), {"name": f"{name}:Mine"})[0])
    assert relative_gap(*found) == 0


def test_its_metric_is_a_column_and_a_curve_and_its_run_opens_without_its_file(run, cli, model_folder):
    shutil.copy(EXAMPLE, "mine.py")
    job = run(algorithm={"name": "mine.py:Reinforce"}, rounds=2, **SMALL)
    assert job.runtime.learner.policy.fast
    assert all(value > 0 for value in read_whole_table(job.folder, "metrics")["surprise"].to_pylist())
    write_pipelines(Path(), tiny=tiny_settings(model_folder))
    write_reports(Workspace(Path()), job.plan, job.folder)
    assert "Nats per token of the answers that were trained on." in job.folder.report.read_text()
    assert cli("replay", "run", "--round", 2, "--stage", "train").returncode == 0

    Path("mine.py").write_text("open('ran', 'w')")
    for command in (["inspect"], ["evaluate"], ["export", "model"]):
        result = cli(command[0], "run", *command[1:])
        assert result.returncode == 0, result.stderr
    assert not Path("ran").exists()


@pytest.mark.parametrize("has_checkpoint", [True, False], ids=["from a checkpoint", "from the batches"])
def test_its_state_resumes_exactly(run, tmp_path, has_checkpoint):
    Path("mine.py").write_text(MOVING)
    settings = {"algorithm": {"name": "mine.py:MovingBaseline", "decay": 0.5}, **SMALL}
    with pytest.raises(Killed):
        run(stages=counting_rollouts([], kill_after=2), **settings)
    if not has_checkpoint:
        shutil.rmtree(tmp_path / "run" / ".work" / "checkpoints")
    resumed = run(**settings)
    assert files_of(resumed.folder.path) == files_of(run("unbroken", **settings).folder.path)
    assert len(set(read_whole_table(resumed.folder, "metrics")["baseline"].to_pylist())) == 3


@pytest.mark.parametrize("phases", [{}, {"a": {"algorithm": {"name": "dapo"}, "rounds": 1}, "b": {}}])
def test_a_class_whose_kl_penalty_is_off_is_extended(run, phases):
    Path("mine.py").write_text(MEDIAN)
    job = run(algorithm={"name": "mine.py:Median", "beta": 0}, phases=phases, rounds=1, **SMALL)
    assert resume_plan(job.plan, job.folder).keys == job.plan.keys
    assert read_plan(job.folder).identities == job.plan.identities


def test_stored_phases_and_changes_to_them_are_read_without_its_file(model_folder):
    Path("mine.py").write_text(MOVING)
    phases = {"a": {"algorithm": {"name": "dapo"}}, "b": {}}
    settings = tiny_settings(model_folder, algorithm={"name": "mine.py:MovingBaseline", "decay": 0.5}, phases=phases)
    stored = TextPipeline(**settings).model_dump(mode="json")
    Path("mine.py").write_text("open('ran', 'w')")
    config = stored_pipeline(stored)
    assert config.model_dump(mode="json") == stored
    assert with_overrides(config, "run", ["seed=1"]).seed == 1
    for override in ("algorithm.name=grpo", "algorithm.group_size=many"):
        with pytest.raises(InputError, match="algorithm"):
            with_overrides(config, "run", [override])
    assert not Path("ran").exists()


def test_a_run_does_not_go_on_under_an_edited_file(run):
    Path("mine.py").write_text(MEDIAN)
    job = run(algorithm={"name": "mine.py:Median"}, rounds=1, **SMALL)
    assert list(json.loads(job.folder.config.read_text())["inputs"]["algorithm"]) == ["mine.py"]
    Path("mine.py").write_text(MEDIAN.replace("0.5", "0.25"))
    with pytest.raises(InputError, match=r"other settings \(mine.py has changed\)"):
        run(algorithm={"name": "mine.py:Median"}, rounds=2, **SMALL)


def test_changing_the_name_keeps_the_settings_that_the_class_reads(resolve):
    config = resolve(MEDIAN, "algorithm.name=mine.py:Median", beta=0.3, divide_by_std=False)
    assert (config.algorithm.beta, config.algorithm.group_size, config.method) == (0.3, 4, "Median")
    assert "divide_by_std" not in config.model_dump()["algorithm"]


@pytest.mark.parametrize(
    ("source", "settings", "words"),
    [
        (HEAD + LOSS, {"eps_low": 0.1}, "unknown key 'algorithm.eps_low'. It is a key of grpo, .* and not of Mine"),
        (HEAD.replace("(Algorithm)", "(Grpo)") + LOSS, {"eps_low": 0.2}, "unknown key 'algorithm.eps_low'"),
        (HEAD + "    scale: float = 1\n" + LOSS, {}, "declares the setting 'scale', and never reads it"),
        (HEAD + "    k: int = 1\n" + LOSS[:-1] + " * self.k", {"k": "x"}, "algorithm.k is 'x': .* valid integer"),
        (HEAD + "    pass", {}, "mine.py:Mine: has no method `loss`"),
        ("class Mine: ...", {}, "should extend verigrad.algorithms.Algorithm"),
        (HEAD.replace("Mine", "Mines") + LOSS, {}, "has no class 'Mine'. Did you mean 'Mines'"),
        (HEAD + "    x = 1 / 0", {}, "mine.py:5: ZeroDivisionError"),
        (HEAD + "    metrics = {'accuracy': Metric()}\n" + LOSS, {}, "every run has a metric 'accuracy'"),
        (HEAD + "    metrics = ['size']\n" + LOSS, {}, "`metrics` should be a dictionary"),
        (HEAD + "    metrics = {'size': Metric('size')}\n" + LOSS, {}, "declares the metric 'size', and never logs it"),
        (
            HEAD + LOSS + "    def advantage(self, rewards):\n        advantage = -rewards\n        return advantage",
            {},
            "nothing calls its method 'advantage'. Did you mean 'advantages'",
        ),
        (HEAD + LOSS + "    @property\n    def draw(self): ...", {}, "method 'draw'. Did you mean 'draws'"),
    ],
)
def test_a_faulty_class_or_setting_is_refused_with_its_line(resolve, source, settings, words):
    with pytest.raises(InputError, match=rf"^pipelines.yaml:\d+: .*{words}"):
        resolve(source, name="mine.py:Mine", **settings)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (
            "    def loss(self, batch):\n        batch.log('size', 1)",
            "mine.py:6: ValueError: 'size' is logged, but is not",
        ),
        ("    def loss(self, batch):\n        return batch.logprobs", "mine.py:Mine: .*one number that has a gradient"),
        (
            "    metrics = {'size': Metric()}\n    def loss(self, batch):\n        batch.log('size', batch.logprobs)",
            "mine.py:7: .*'size' should be logged as one number.*batch.token_mean",
        ),
        ("    def loss(self, batch):\n        self.steps = 1", "mine.py:6: .*steps would be lost on resume"),
        (LOSS + "    def make_state(self, policy):\n        return {'steps': 0}", "Only tensors and modules"),
        (
            LOSS + "    def advantages(self, rewards):\n        return rewards / 0",
            "advantages gave .*inf.* for the rewards",
        ),
    ],
)
def test_a_fault_while_it_trains_names_the_cause(run, body, words):
    Path("mine.py").write_text(HEAD + body)
    with pytest.raises(InputError, match=words):
        run(algorithm={"name": "mine.py:Mine"}, rounds=1, **SMALL)


@pytest.mark.parametrize(
    "body",
    [
        "    def helper(self): ...\n    def prepare(self, *_):\n        self.helper()",
        "    def _spare(self): ...",
        "    def ranks(self, rewards): ...\n    advantages = ranks",
        "    @pydantic.field_validator('group_size')\n    @classmethod\n    def even(cls, size):\n        return size",
        "    @pydantic.model_validator(mode='after')\n    def check(self):\n        return self",
        "    def model_post_init(self, context): ...",
        "    metrics = {'kl': Metric('Mine')}",
        "    metrics = {'a': Metric()}\n    def describe_batch(self, *_):\n        return dict(a=1)",
        "    metrics = {'top_1': Metric()}\n    def prepare(self, now, _):\n        now.log(f'top_{1}', 0)",
    ],
)
def test_methods_and_metrics_that_something_reaches_are_accepted(resolve, body):
    source = "import pydantic\n" + HEAD.replace("(Algorithm)", "(Grpo)") + body
    assert resolve(source, name="mine.py:Mine").method == "Mine"


def test_a_base_class_beside_it_is_checked_too(resolve):
    Path("own_base.py").write_text(HEAD + LOSS + "    def advantage(self, rewards): ...")
    with pytest.raises(InputError, match="nothing calls its method 'advantage'"):
        resolve("import own_base\nclass Child(own_base.Mine): ...", name="mine.py:Child")


@pytest.mark.parametrize("name", ["mine.py", "mine:Mine", "mine.py:"])
def test_half_a_reference_is_shown_the_whole_form(resolve, name):
    with pytest.raises(InputError, match=r"should have the form FILE\.py:Class"):
        resolve(HEAD + LOSS, name=name)


def test_a_later_phases_metric_is_in_the_folder_as_pandas_reads_it(run):
    Path("mine.py").write_text(FIRST)
    phases = {"a": {}, "b": {"algorithm": {"name": "mine.py:Reinforce"}}}
    job = run(phases=phases, rounds=1, **SMALL)
    assert pd.read_parquet(job.folder.table_folder("metrics"))["surprise"].notna().tolist() == [False, True]


@pytest.mark.parametrize("way", ["--set", "extends", "phase", "arm"])
def test_settings_that_a_change_of_name_drops_are_named_once(model_folder, warnings, way):
    Path("mine.py").write_text(HEAD + LOSS)
    change = {"algorithm": {"name": "mine.py:Mine"}}
    pipelines = {
        "base": tiny_settings(model_folder, algorithm={"beta": 0.5, "eps_high": 0.3}),
        "extends": {"extends": "base", **change},
        "phase": {"extends": "base", "phases": {"a": change, "b": {}, "c": change}},
    }
    comparisons = {"both": {"extends": "base", "samples": 64, "arms": {"same": None, "mine": change}}}
    Path("pipelines.yaml").write_text(json.dumps({"pipelines": pipelines, "comparisons": comparisons}))
    name = {"--set": "base", "arm": "both/mine"}.get(way, way)
    for _ in range(2):
        Workspace(Path()).pipelines.resolve(name, ["algorithm.name=mine.py:Mine"] if way == "--set" else [])
    expected = [f"algorithm.{key} is left out, since Mine has no such setting." for key in ("beta", "eps_high")]
    assert warnings.messages == expected


def test_the_shipped_pipelines_drop_nothing_worth_a_warning(warnings):
    shipped = Workspace(ROOT).pipelines
    for name in shipped.gather_all():
        shipped.resolve(name)
    assert warnings.messages == []
    shipped.resolve("grpo", ["algorithm.name=dpo"])
    shipped.resolve("sa-ppo", ["algorithm.name=ppo"])
    assert warnings.messages == [
        "algorithm.beta is left out, since DPO does not inherit it from another algorithm.",
        "algorithm.robustness is left out, since PPO has no such setting.",
    ]


def test_a_preset_lacks_only_the_settings_that_it_ignores():
    of_grpo = find_algorithm("grpo").model_fields.keys()
    lacking = {name: of_grpo - find_algorithm(name).model_fields.keys() for name in BUILT_IN[-5:]}
    assert lacking == {
        "gspo": set(),
        "cispo": {"eps_low", "eps_high", "dual_clip"},
        "rloo": {"divide_by_std", "aggregation", "entropy_coef"},
        "dr-grpo": set(),
        "maxrl": {"eps_low", "eps_high", "dual_clip", "divide_by_std"},
    }
