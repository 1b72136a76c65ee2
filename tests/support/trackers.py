"""Read runs back from each tracker's own store, with its own library."""

import json
import os
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import pytest
from tiny import command

HOME = Path("data/tracking")


class Tracked(NamedTuple):
    name: str
    # By name, each step with its value, as often as it was logged.
    curves: dict
    settings: dict
    holdout: dict


def tracked(name, curves, settings):
    holdout = {key: curves.pop(key)[-1][1] for key in list(curves) if key.startswith("holdout/")}
    return Tracked(name, dict(curves), settings, holdout)


def from_mlflow(root, experiment="verigrad", uri=None):
    from mlflow import MlflowClient

    if not (uri or (root / HOME / "mlflow.db").exists()):
        return []
    client = MlflowClient(uri or f"sqlite:///{root / HOME}/mlflow.db")
    found = client.get_experiment_by_name(experiment)
    runs = []
    for run in client.search_runs([found.experiment_id]) if found else []:
        histories = {name: client.get_metric_history(run.info.run_id, name) for name in run.data.metrics}
        curves = {name: sorted((each.step, each.value) for each in history) for name, history in histories.items()}
        runs.append(tracked(run.info.run_name, curves, run.data.params | run.data.tags | {"status": run.info.status}))
    return runs


def from_tensorboard(root):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    runs = []
    for folder in sorted((root / HOME).glob("tensorboard/*")):
        # It would otherwise hide a step that was logged twice.
        events = EventAccumulator(str(folder), {"scalars": 0, "tensors": 0}, purge_orphaned_data=False).Reload()
        curves = {tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
        texts = [each.tensor_proto.string_val[0] for tag in events.Tags()["tensors"] for each in events.Tensors(tag)]
        runs.append(tracked(folder.name.rpartition("-")[0], curves, json.loads(texts[-1]) if texts else {}))
    return runs


def wandb_records(path):
    result = command("leet", "inspect", "--json", path, program="wandb", env=os.environ | {"WANDB_MODE": "offline"})
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def from_wandb(root):
    runs = []
    for path in sorted((root / HOME).glob("wandb/offline-run-*/*.wandb")):
        parts = defaultdict(list)
        for record in wandb_records(path):
            parts[record["type"]].append(record[record["type"]])
        curves = defaultdict(list)
        for row in (each["item"] for each in parts["history"]):
            for name, value in row.items():
                curves[name].append((row["_step"], value))
        settings, summary = (
            {key: value for each in parts[part] for key, value in each["update"].items()}
            for part in ("config", "summary")
        )
        runs.append(Tracked(parts["run"][0]["display_name"], dict(curves), settings, summary))
    return runs


READERS = {"mlflow": from_mlflow, "tensorboard": from_tensorboard, "wandb": from_wandb}


def assert_has_each_step_once(found, run, *columns):
    """The tracker has these columns as the run's metrics have them, and no step of any curve twice."""
    for name, points in found.curves.items():
        assert [step for step, _ in points] == sorted({step for step, _ in points}), name
    rows = run.table("metrics").to_pylist()
    for column in columns:
        stored = {row["round"]: row[column] for row in rows if row[column] is not None}
        assert stored
        assert {step: value for step, value in found.curves[column] if step} == pytest.approx(stored)
