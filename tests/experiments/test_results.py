"""`evaluate`, `inspect`, `replay`, `export` and the Python interface, on one stored run."""

import contextlib
import json
import re
import shutil
from typing import get_args

import pandas as pd
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from tiny import LEARNING, assert_refused, files_of, has_an_e, make_model, tiny_settings, write_pipelines
from transformers import AutoModelForCausalLM

import verigrad
from verigrad.cli.main import StageName
from verigrad.model.renderer import Renderer
from verigrad.problems import FAMILIES, VERIFIERS
from verigrad.problems.verifiers.verdict import wrong
from verigrad.report.view import escape, fenced

RUN = "data/runs/tiny"


@pytest.fixture(scope="module")
def stored(tmp_path_factory, model_folder):
    root = tmp_path_factory.mktemp("results")
    shutil.copytree(model_folder, root / "model")
    changes = {
        "rounds": 4,
        # Small groups, so that dynamic sampling has to draw again.
        "algorithm": {"name": "dapo", "group_size": 3},
        "prompt": {"examples": 1},
        "ema": {"enabled": True},
        "evaluation": {"every": 2, "size": 16},
    }
    write_pipelines(root, tiny=tiny_settings("model", **LEARNING | changes))
    with pytest.MonkeyPatch.context() as patch:
        for name in FAMILIES:
            patch.setitem(VERIFIERS, name, has_an_e)
        verigrad.run("tiny", workspace=root, prefect=False)
    return root


@pytest.fixture(autouse=True)
def root(stored, tmp_path, use_verifier, monkeypatch):
    use_verifier(has_an_e)
    monkeypatch.chdir(copy := shutil.copytree(stored, tmp_path / "workspace"))
    return copy


def scores_of(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def assert_same_scores(scores, policy):
    expected = {key: value for key, value in verigrad.Run(RUN).summary[policy].items() if key != "round"}
    assert {key: scores[key] for key in expected} == expected


def test_evaluate_gives_the_runs_own_scores(cli):
    summary = verigrad.Run(RUN).summary
    assert len({summary[policy]["avg_at_k"] for policy in ("baseline", "final")}) == 2
    assert_same_scores(scores_of(cli("evaluate", RUN)), "final")
    assert_same_scores(scores_of(cli("evaluate", RUN, "--adapter", "ema")), "ema")
    assert_same_scores(scores_of(cli("evaluate", f"{RUN}/best", "--pipeline", "tiny")), "best")
    assert_same_scores(scores_of(cli("evaluate", "model")), "baseline")


def test_evaluate_takes_overrides_and_works_from_anywhere(cli, root, tmp_path):
    with contextlib.chdir(tmp_path):
        scores = scores_of(cli("evaluate", root / RUN, "--split", "validation", "--set", "tasks.levels=2"))
    assert (scores["n"], list(scores["by_family"]["movement"]["by_level"])) == (8, ["2"])
    assert_refused(cli("evaluate", RUN, "--set", "evaluation.sise=2"), "Did you mean 'size'?")
    assert_refused(cli("evaluate", "data"), "has no config.json")


def test_a_model_that_has_changed_under_a_run_is_refused(cli):
    make_model(initializer_range=0.3).save_pretrained("model")
    assert_refused(cli("evaluate", RUN), "was trained on model at sha256")
    assert_refused(cli("export", RUN, "merged"), "was trained on model at sha256")
    assert_refused(cli("replay", RUN, "--round", 1, "--stage", "train"), "what is in model has changed")


def test_inspect_filters_by_round_family_and_verdict(cli):
    result = cli("inspect", RUN, "--round", 2, "--round", 3, "--family", "movement", "--verdict", "right", "--json")
    rows = pd.DataFrame(map(json.loads, result.stdout.splitlines()))
    tables = [pd.read_parquet(f"{RUN}/rounds/{name}") for name in ("rollouts", "verdicts", "tasks")]
    wanted = tables[0].merge(tables[1]).merge(tables[2]).query("round in (2, 3) and category == 'movement' and correct")
    columns = ["round", "group", "sample", "question", "completion"]
    assert rows[columns].to_numpy().tolist() == wanted[columns].to_numpy().tolist() != []
    assert len(cli("inspect", RUN, "--json", "--limit", 5).stdout.splitlines()) == 5


def test_inspect_prints_nothing_that_a_terminal_would_obey(cli, run, monkeypatch):
    monkeypatch.setattr(Renderer, "text_of", lambda self, completion, **_: "\x1b[2J\r\n[bold]é")
    shown = cli("inspect", run(rounds=1).folder.path).stdout
    assert f"\\x1b[2J\\r\n{' ' * 23}[bold]é" in shown
    assert "\x1b" not in shown


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["inspect", RUN, "--round", 5], "has rounds 1 to 4"),
        (["inspect", RUN, "--family", "movment"], "Did you mean 'movement'?"),
        (["inspect", "model"], "is not a run folder"),
        (["inspect", "nowhere"], "does not exist"),
        (["replay", RUN, "--round", 0, "--stage", "train"], "has rounds 1 to 4"),
        (["replay", RUN, "--round", 1, "--stage", "evaluate"], "did not validate"),
        (["evaluate", RUN, "--benchmark", "gsm8k=copy.csv", "--split", "validation"], "has no splits"),
        (["export", RUN, "model"], "is not an empty folder"),
        (["export", RUN, f"{RUN}/merged"], "inside the run folder"),
    ],
)
def test_bad_arguments_are_refused(cli, arguments, words):
    assert_refused(cli(*arguments), words)


@pytest.mark.parametrize("stage", get_args(StageName))
@pytest.mark.parametrize("number", [2, 4], ids=["rebuilt", "from a checkpoint"])
def test_replay_gives_what_was_stored_and_writes_nothing(cli, root, stage, number):
    assert pd.read_parquet(f"{RUN}/rounds/metrics").groups[number - 1] > 8, "the round drew only once"
    before = files_of(root / RUN)
    result = cli("replay", RUN, "--round", number, "--stage", stage)
    assert (result.returncode, "gives exactly what was stored" in result.stdout) == (0, True), result
    assert files_of(root / RUN) == before


def test_replay_shows_what_an_edited_verifier_changes(cli, use_verifier):
    use_verifier(lambda task, completion: wrong("", completion))
    result = cli("replay", RUN, "--round", 2, "--stage", "verify")
    right = pd.read_parquet(f"{RUN}/rounds/verdicts").query("round == 2").correct.sum()
    assert result.returncode == 1
    assert "reward was 1.0, is -1.0" in result.stdout
    assert f"reward in {right}, correct in {right}" in result.stderr


def test_an_exported_model_loads_alone_and_equals_the_adapter(cli):
    assert cli("export", RUN, "merged model").returncode == 0
    ids = torch.arange(3, 40)[None]
    logits = AutoModelForCausalLM.from_pretrained("merged model")(ids).logits
    # Merging rounds each weight once more, which moves a logit by about 1e-5.
    expected = AutoPeftModelForCausalLM.from_pretrained(f"{RUN}/adapter")(ids).logits
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    assert not torch.allclose(logits, AutoModelForCausalLM.from_pretrained("model")(ids).logits, atol=0.1)
    assert_same_scores(scores_of(cli("evaluate", "merged model")), "final")


@pytest.mark.parametrize("chat", [True, False])
def test_the_model_cards_figures_are_the_runs_and_its_code_gives_the_scored_answer(cli, root, capsys, chat):
    overrides = {"rounds": 2, "prompt.chat": chat, "prompt.system": 'Be "brief".'}
    run = verigrad.run("tiny", overrides, out="other", prefect=False)
    assert cli("export", "other", "merged").returncode == 0
    card = (root / "merged/README.md").read_text()
    assert f"| All | {run.summary['baseline']['accuracy']:.1%} (" in card
    with contextlib.chdir("merged"):
        exec(re.search("```python\n(.*)```", card, re.DOTALL)[1], {})
    assert capsys.readouterr().out == run.table("evaluation").to_pandas().query("round == 2").completion.iloc[0] + "\n"


def test_text_stays_text_in_markdown():
    from markdown_it import MarkdownIt

    text = "<b>a</b> *b* _c_ [d](e) ![f](g) `h` ~~i~~ | &amp; \\ https://j ```"
    for markdown, tag in [(escape(text), "p"), (fenced(text), "pre")]:
        html = MarkdownIt().enable("strikethrough").render(markdown)
        assert set(re.findall(r"</?(\w+)", html)) - {"code"} == {tag}
        assert text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;") in html


def test_the_python_interface_does_what_run_does(cli, root, tmp_path):
    assert cli("run", "tiny", "--no-prefect", "--set", "rounds=1", "--set", "seed=1", "--out", "by cli").returncode == 0
    with contextlib.chdir(tmp_path):
        run = verigrad.run("tiny", {"rounds": 1, "seed": 1}, out="by api", workspace=root, prefect=False)
    assert run.folder == tmp_path / "by api"
    assert files_of(run.folder) == files_of(root / "by cli")
    assert (run.summary["status"], run.report.is_file(), run.adapter.is_dir()) == ("completed", True, True)
    assert (len(run.table("metrics")), len(run.table("timings")), len(run.table("evaluation"))) == (1, 1, 16)
    with pytest.raises(verigrad.InputError, match="Did you mean 'rollouts'"):
        run.table("rollout")
    with pytest.raises(verigrad.InputError, match="Did you mean 'seed'"):
        verigrad.run("tiny", {"sed": 1})
