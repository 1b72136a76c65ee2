"""Train the same pipelines under a commit and under this checkout, and compare their weights and tables.

A refactoring should change neither. Usage: python scripts/same_bytes.py COMMIT [--quickstart] [--only NAME ...]
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

ROOT = Path(__file__).resolve().parents[1]
MODEL = ROOT / "tests" / "data" / "stored" / "0.1.0" / "model"

# A random model earns this about half the time.
REWARD = """
def has_an_e(completion):
    return (1.0, "It has an e.") if "e" in completion else (0.0, "Use the letter e.")
"""
TRAIN = """
import sys, verigrad
for name in sys.argv[2:]:
    verigrad.run(name, {"rounds": 3} if name == "quickstart" else None, out=f"{sys.argv[1]}/{name}", prefect=False)
"""
TEXT = {
    "rounds": 3,
    "model": {"name": "model", "device": "cpu"},
    "tasks": {"families": ["syllogism", "agreement"], "levels": [1]},
    "reward": {"verifiers": [{"name": "reward.py:has_an_e", "pass_mark": 1, "decides": True}]},
    "prompt": {"examples": 1},
    "sampler": {"max_new_tokens": 6, "stop": ["t"]},
    "algorithm": {"group_size": 4},
    "training": {"prompts_per_round": 4, "minibatches": 2, "epochs": 2, "learning_rate": 0.01},
    "evaluation": {"size": 8, "validation_size": 8, "every": 2, "k": 2},
}
CONTROL = {
    "rounds": 3,
    "environment": {"name": "Pendulum-v1", "max_episode_steps": 20},
    "model": {"hidden": [8]},
    "sampler": {"n_envs": 2, "n_steps": 32},
    "training": {"epochs": 2, "minibatches": 2, "decay_fraction": 0.5},
    "evaluation": {"size": 2, "validation_size": 2, "every": 2},
}
SHAPED = {"entropy_coef": 0.01, "dual_clip": 1.5, "overlong_punishment": True, "aggregation": "constant_length"}
RISING = {"epsilon": {"start": 0.01, "end": 0.1}}
VARIANTS: dict[str, dict[str, Any]] = {
    "grpo-shaped": {"algorithm": SHAPED, "ema": {"enabled": True}, "training": {"decay_fraction": 0.5}},
    "grpo-plain": {"model": {"fast_path": False}, "training": {"micro_batch_tokens": 200}},
    "grpo-whole": {"lora": {"enabled": False}, "training": {"learning_rate": 1e-4}},
    "grpo-robust": {"algorithm": {"robustness": RISING}},
    "dapo": {"algorithm": {"name": "dapo", "overlong_filtering": True}},
    "ppo": {"algorithm": {"name": "ppo"}},
    "ppo-robust": {"algorithm": {"name": "ppo", "robustness": True, "gae_lambda": 0.9}},
    "dpo": {"algorithm": {"name": "dpo"}},
    "dpo-pairs": {"algorithm": {"name": "dpo", "pairs": "pairs.jsonl"}},
    "sdpo": {"algorithm": {"name": "sdpo"}},
    "sdpo-blend": {"algorithm": {"name": "sdpo", "weight": 0.5, "teacher": "trust_region", "entropy_coef": 0.01}},
    "sdpo-frozen": {"algorithm": {"name": "sdpo", "teacher": "frozen", "reprompt": {"in_examples": True}}},
    "sft": {"algorithm": {"name": "sft"}},
    "phases": {
        "rounds": 2,
        "phases": {
            "explore": {},
            "imitate": {"algorithm": {"name": "sft", "data": "rollouts"}},
            "distil": {"algorithm": {"name": "sdpo"}},
            "criticise": {"algorithm": {"name": "ppo"}},
        },
    },
}
PIPELINES = {
    "grpo": TEXT,
    **{name: {"extends": "grpo", **changes} for name, changes in VARIANTS.items()},
    "control": CONTROL,
    "sa-ppo": {"extends": "control", "algorithm": {"name": "sa-ppo", "robustness": RISING}},
}


def write_workspace(folder: Path, *, quickstart: bool) -> None:
    if quickstart:
        shutil.copy(ROOT / "pipelines.yaml", folder)
        return
    shutil.copytree(MODEL, folder / "model", dirs_exist_ok=True)
    (folder / "pipelines.yaml").write_text(json.dumps({"pipelines": PIPELINES}))
    (folder / "reward.py").write_text(REWARD)
    pairs = ({"prompt": f"Say {number}.", "chosen": str(number), "rejected": "No."} for number in range(12))
    (folder / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))


def train(source: Path, workspace: Path, out: str, names: list[str]) -> None:
    command, environment = [sys.executable, "-c", TRAIN, out, *names], os.environ | {"PYTHONPATH": str(source)}
    done = subprocess.run(command, cwd=workspace, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"Training under {source} failed:\n{done.stderr[-3000:]}")


def values_of(path: Path) -> object:
    """Of a table, only the cells that hold something, so that a new empty column is no difference."""
    if path.suffix == ".safetensors":
        return path.read_bytes()
    return [
        {name: value for name, value in row.items() if value is not None} for row in pq.read_table(path).to_pylist()
    ]


def differences(before: Path, after: Path) -> list[str]:
    patterns = ("*/*.safetensors", "rounds/*/*.parquet", "holdout/*.parquet", "benchmarks/*.parquet")
    names = sorted({path.relative_to(run) for run in (before, after) for each in patterns for path in run.glob(each)})
    in_both = [name for name in names if (before / name).exists() and (after / name).exists()]
    return [str(name) for name in names if name not in in_both or values_of(before / name) != values_of(after / name)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--quickstart", action="store_true", help="three rounds of it, in place of the tiny model")
    parser.add_argument("--only", nargs="+", choices=PIPELINES, default=list(PIPELINES))
    parser.add_argument("--folder", type=Path, help="keeps the commit's runs, for the next comparison to use again")
    options = parser.parse_args()
    names = ["quickstart"] if options.quickstart else options.only
    commit = subprocess.check_output(["git", "rev-parse", "--short", options.commit], cwd=ROOT, text=True).strip()
    with tempfile.TemporaryDirectory() as scratch:
        workspace = options.folder or Path(scratch, "workspace")
        workspace.mkdir(exist_ok=True)
        write_workspace(workspace, quickstart=options.quickstart)
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)
        if unfinished := [name for name in names if not (workspace / commit / name / "report.html").exists()]:
            train(Path(scratch, "src"), workspace, commit, unfinished)
        train(ROOT / "src", workspace, f"{scratch}/now", names)
        found = {name: differences(workspace / commit / name, Path(scratch, "now", name)) for name in names}
        for name, files in found.items():
            updates = sum(pq.read_table(Path(scratch, "now", name, "rounds", "metrics"))["updates"].to_pylist())
            print(f"{name:<12} {updates:>2} updates  {'differs: ' + ', '.join(files[:4]) if files else 'the same'}")
    sys.exit(any(found.values()))


if __name__ == "__main__":
    main()
