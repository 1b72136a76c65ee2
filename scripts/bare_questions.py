"""Ask an export its run's hold-out as bare questions, through transformers alone, and compare with the report.

python scripts/bare_questions.py RUN EXPORT, in the run's workspace.
"""

import sys
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

from verigrad.envs.rewards.judge import Judge
from verigrad.experiments.plans import find_adapter
from verigrad.problems.verifiers.verdict import Answer


def main(run: str, export: str) -> None:
    adapter = find_adapter(Path(run))
    tasks = adapter.split("holdout").to_pylist()
    stored = {row["task_id"]: row for row in adapter.stored_answers("holdout")}
    judge = Judge.of(adapter.config, tasks)
    model = AutoModelForCausalLM.from_pretrained(export)
    tokenizer: Any = AutoTokenizer.from_pretrained(export)
    right = different = 0
    for task in tasks:
        messages = [{"role": "user", "content": task["question"]}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**inputs, tokenizer=tokenizer)[0, inputs["input_ids"].shape[1] :].tolist()
        reply = tokenizer.decode(ids, skip_special_tokens=True)
        right += judge(task, [Answer.split(reply, ids)])[0].correct
        different += reply != stored[task["id"]]["completion"]
    reported = sum(row["correct"] for row in stored.values())
    print(f"Of {len(tasks)} tasks: {right} right, {reported} in the report, and {different} answered differently.")


if __name__ == "__main__":
    main(*sys.argv[1:])
