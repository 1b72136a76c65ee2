"""Train with TRL's GRPOTrainer for time_to_accuracy.py, which gives it a folder with `plan.json`.

After each step it saves its adapter there, prints a line, and waits for one.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
import trl
from datasets import Dataset
from peft import LoraConfig
from trl_step import QUICK_SETTINGS

from verigrad.model.quantization import import_bitsandbytes
from verigrad.problems import VERIFIERS


class Pause(transformers.TrainerCallback):
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def on_step_end(self, *_: Any, **given: Any) -> None:
        given["model"].save_pretrained(self._folder / "adapter")
        print("stepped", flush=True)
        if not sys.stdin.readline():
            sys.exit()


def reward(completions: list[str], question: list[str], source: list[str], **_: Any) -> list[float | None]:
    rows = zip(completions, question, source, strict=True)
    return [VERIFIERS[family]({"question": asked}, text).reward for text, asked, family in rows]


def main() -> None:
    folder = Path(sys.argv[1])
    plan = json.loads((folder / "plan.json").read_text())
    import_bitsandbytes()
    transformers.set_seed(plan["settings"]["seed"])
    model = transformers.AutoModelForCausalLM.from_pretrained(plan["model"], dtype=torch.float32)
    config = trl.GRPOConfig(output_dir=str(folder), pad_to_multiple_of=None, **QUICK_SETTINGS, **plan["settings"])
    trl.GRPOTrainer(
        model,
        reward,
        config,
        Dataset.from_list(plan["tasks"]),
        processing_class=transformers.AutoTokenizer.from_pretrained(plan["model"]),
        peft_config=LoraConfig(task_type="CAUSAL_LM", **plan["lora"]),
        callbacks=[Pause(folder)],
    ).train()


if __name__ == "__main__":
    main()
