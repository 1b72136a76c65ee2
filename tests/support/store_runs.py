"""Store a tiny workspace as this version leaves it, for test_stored_runs.py to open under every later one."""

import json
import shutil

from tiny import BY_LENGTH, ROOT, make_model, make_tokenizer, tiny_settings

import verigrad
from verigrad.config.overrides import merge

STORED = ROOT / "tests" / "data" / "stored"
_SMALL = {
    "rounds": 2,
    "lora": {"rank": 2, "targets": ["v_proj"]},
    "prompt": {"examples": 1},
    "ema": {"enabled": True},
    "training": {"prompts_per_round": 2},
    "evaluation": {"size": 4, "validation_size": 4},
}
_PIPELINES = {
    "text": tiny_settings("model", **merge(BY_LENGTH, _SMALL)),
    "control": {
        "rounds": 2,
        "environment": {"name": "CartPole-v1", "max_episode_steps": 10},
        "model": {"hidden": [4]},
        "sampler": {"n_envs": 2, "n_steps": 8},
        "algorithm": {"name": "sa-ppo"},
        "training": {"epochs": 1, "minibatches": 2},
        "evaluation": {"size": 2, "validation_size": 2, "every": 2, "radii": []},
    },
}


def main():
    shutil.rmtree(root := STORED / verigrad.__version__, ignore_errors=True)
    # A run is tied to its model's bytes, which another processor or transformers would not make again.
    make_model(hidden_size=8, intermediate_size=8, num_hidden_layers=1, head_dim=2).save_pretrained(root / "model")
    make_tokenizer().save_pretrained(root / "model")
    (root / "pipelines.yaml").write_text(json.dumps({"pipelines": _PIPELINES}, indent=2) + "\n")
    for name in ("flows", "tasks"):
        shutil.copytree(ROOT / name, root / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in _PIPELINES:
        run = verigrad.run(name, out=root / "runs" / name, workspace=root, prefect=False)
        # Left out to save room: the page, second names of the rounds, and the older checkpoint.
        for spare in ("report.html", ".work/lock", ".work/checkpoints/0000001.safetensors"):
            (run.folder / spare).unlink(missing_ok=True)
        shutil.rmtree(run.folder / ".work" / "mirror")


if __name__ == "__main__":
    main()
