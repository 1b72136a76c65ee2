"""`verigrad serve` with a real Prefect server, and its UI in a real browser."""

import json
import re
import shutil

import pytest
from served import ENDED, serving, wait_for
from tiny import LEARNING, command, tiny_settings, write_pipelines

from verigrad.experiments.continual.line import History

MARKUP = "<img src=x id=injected><b>bold</b> **strong** [link](x)"
# A reward that a random model can learn, which a file named `reversed` turns upside down.
REWARD = """
from pathlib import Path

def has_an_e(completion):
    right = "e" in completion.partition("\\n```")[0]
    return {"score": right != Path("reversed").exists(), "correct": right, "feedback": completion}
"""
# Added to the workspace's own tasks/, as a user might, so that every answer ends in markup.
EXTENSION = f"""
from verigrad.model.renderer import Renderer

text_of = Renderer.text_of
Renderer.text_of = lambda *given, **named: text_of(*given, **named) + "\\n```\\n" + {MARKUP!r}
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory, model_folder):
    root = tmp_path_factory.mktemp("served") / "my workspace"
    assert command("init", root).returncode == 0
    with (root / "tasks" / "__init__.py").open("a") as file:
        file.write(EXTENSION)
    (root / "data/inputs/reward.py").write_text(REWARD)
    write_pipelines(
        root,
        tiny=tiny_settings(model_folder, **LEARNING, reward={"verifiers": "data/inputs/reward.py:has_an_e"}),
        often={"extends": "tiny", "schedule": {"interval": "5s"}},
        nightly={"extends": "tiny", "schedule": {"cron": "30 2 29 2 *", "timezone": "Asia/Tokyo"}},
        variant={"extends": "often"},
    )
    with serving(root) as served:
        yield served


@pytest.fixture(scope="module")
def generations(served):
    """The first is started by the schedule, and the second, with reversed rewards, by `prefect deployment run`."""

    def started():
        return [run["id"] for run in served.runs_of("often") if run["state"]["type"] in ("RUNNING", "COMPLETED")]

    def dropped():
        return [run for run in served.runs_of("often") if run["state"]["type"] == "CANCELLED"]

    wait_for(dropped)
    often = served.call("GET", "/deployments/name/train/often")
    served.call("PATCH", f"/deployments/{often['id']}/schedules/{often['schedules'][0]['id']}", {"active": False})
    for run in served.runs_of("often"):
        if run["state"]["type"] == "SCHEDULED":
            served.call("DELETE", f"/flow_runs/{run['id']}")
    wait_for(lambda: all(run["state"]["type"] in ENDED for run in served.runs_of("often")))
    assert len(started()) == 1, served.log.read_text()
    (served.root / "reversed").touch()
    second = served.start("often", "--param", 'overrides=["rounds=3"]')
    assert served.end_of(second) == "COMPLETED", served.log.read_text()
    return started()


def test_a_schedule_fires_one_candidate_is_promoted_and_a_worse_one_refused(served, generations):
    scheduled, asked_for = (served.call("GET", f"/flow_runs/{run}") for run in generations)
    assert (scheduled["auto_scheduled"], asked_for["auto_scheduled"]) == (True, False)
    events = History(served.root / "data/continual/often").events()
    assert [(event.outcome, event.parent, event.incumbent_after) for event in events] == [
        ("promoted", 0, 1),
        ("refused", 1, 1),
    ]
    second = served.root / "data/continual/often/0002"
    assert json.loads((second / "promotion.json").read_text())["gain"]["interval"][1] < 0
    assert json.loads((second / "summary.json").read_text())["rounds"] == 3
    assert second.with_suffix(".dvc").exists()


def test_a_scheduled_run_that_would_overlap_is_dropped(served, generations):
    dropped = [run["state"] for run in served.runs_of("often") if run["id"] not in generations]
    assert {state["type"] for state in dropped} == {"CANCELLED"}
    assert all("concurrency limit" in state["message"] for state in dropped)


def test_each_pipeline_is_a_deployment_with_its_own_schedule_in_its_time_zone(served):
    deployments = {each["name"]: each for each in served.call("POST", "/deployments/filter")}
    scheduled = {name: (bool(each["schedules"]), each["parameters"]["continual"]) for name, each in deployments.items()}
    assert scheduled == {"tiny": (0, 0), "often": (1, 1), "nightly": (1, 1), "variant": (0, 0)}
    schedule = deployments["nightly"]["schedules"][0]["schedule"]
    assert (schedule["cron"], schedule["timezone"]) == ("30 2 29 2 *", "Asia/Tokyo")


def test_the_server_listens_on_this_machine_alone(served):
    family = [served.process, *served.process.children(recursive=True)]
    listening = {link.laddr.ip for each in family for link in each.net_connections() if link.status == "LISTEN"}
    assert listening == {"127.0.0.1"}


def test_every_run_reports_under_the_same_keys(served, generations):
    first, second = map(served.artifacts_of, generations)
    parts = ("progress", "curves", "evaluation", "samples", "summary", "history", "line", "promotion")
    assert first.keys() == second.keys() == {f"often-{part}" for part in parts}
    assert first["often-progress"]["data"] == 100
    assert "Generation 1 is promoted" in first["often-summary"]["data"]
    assert "worse than generation 1" in second["often-summary"]["data"]
    assert [row["Outcome"] for row in json.loads(second["often-history"]["data"])] == ["refused", "promoted"]
    logs = served.call("POST", "/logs/filter", {"logs": {"flow_run_id": {"any_": generations[:1]}}})
    assert any(log["message"].startswith("Round 4/4") for log in logs)


def open_artifact(page, served, run, key):
    """By the run's own page, as a user finds it."""
    page.goto(f"{served.api.removesuffix('/api')}/v2/runs/flow-run/{run}?tab=Artifacts")
    page.get_by_role("link").filter(has_text=key).click()


def assert_shows_markup_as_text(page):
    page.get_by_text(MARKUP).first.wait_for()
    assert page.locator("#injected, b:text-is('bold'), strong:text-is('strong'), a[href='x']").count() == 0


@pytest.mark.parametrize(("key", "title"), [("often-curves", "Reward"), ("often-line", "The line")])
def test_the_ui_shows_a_drawn_plot(page, served, generations, key, title):
    open_artifact(page, served, generations[-1], key)
    count_line_pixels = """async image => {
        await image.decode();
        const canvas = new OffscreenCanvas(image.naturalWidth, image.naturalHeight).getContext("2d");
        canvas.drawImage(image, 0, 0);
        const pixels = new Uint32Array(canvas.getImageData(0, 0, image.naturalWidth, image.naturalHeight).data.buffer);
        return pixels.filter(pixel => pixel === 0xffa86325).length;
    }"""
    plot = page.get_by_role("img", name=title, exact=True)
    assert plot.evaluate(count_line_pixels) > 200
    assert plot.bounding_box()["width"] > 300


def test_model_text_shows_as_text_in_the_ui_and_in_the_report(page, served, generations):
    open_artifact(page, served, generations[0], "often-samples")
    assert_shows_markup_as_text(page)
    page.goto((served.root / "data/continual/often/0001/report.html").as_uri())
    assert_shows_markup_as_text(page)


@pytest.mark.slow
def test_a_comparisons_arms_are_flow_runs_that_are_taken_from_the_server_and_its_report_is_drawn(
    page, tmp_path, model_folder
):
    root = tmp_path / "my workspace"
    assert command("init", root).returncode == 0
    comparison = {
        "extends": "tiny",
        "seeds": [0, 1],
        "samples": 16,
        "arms": {"a": None, "b": {"algorithm": {"name": "ppo"}}},
    }
    content = {"pipelines": {"tiny": tiny_settings(model_folder)}, "comparisons": {"two": comparison}}
    (root / "pipelines.yaml").write_text(json.dumps(content))
    with serving(root) as served:
        assert "no clear difference" in served.command("compare", "two", "--workers", "--jobs", 2, program="verigrad")
        names = sorted(run["name"] for run in served.runs_of("(arms)") if run["state"]["type"] == "COMPLETED")
        assert names == [f"two/{arm} seed={seed}" for arm in "ab" for seed in (0, 1)]

        # A run that is missing is started here, and still reports to the server.
        shutil.rmtree(next((root / "data/comparisons/two/a").glob("seed-1-????????")))
        served.command("compare", "two", program="verigrad")
        assert len(served.call("POST", "/flow_runs/filter", {"flow_runs": {"name": {"like_": "seed="}}})) == 5

        again = re.search(r"UUID: (\S+)", served.command("deployment", "run", "compare/two"))[1]
        assert (served.end_of(again), len(served.runs_of("(arms)"))) == ("COMPLETED", 4)
        open_artifact(page, served, again, "two-comparison-report")
        plot = page.get_by_role("img", name="Validation accuracy against time")
        assert plot.evaluate("async image => { await image.decode(); return image.naturalWidth; }") == 700
