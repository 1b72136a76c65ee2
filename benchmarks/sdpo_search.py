"""Train the `sdpo` pipeline's tasks with several settings, and print each one's validation accuracy as a JSON line.

The hold-out is never scored, and the seed is none of the comparison's, so choosing by these figures leaves both fair.
"""

import argparse
import json
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from verigrad.algorithms.sdpo import Hints, Sdpo, teacher_prompt
from verigrad.config.overrides import as_overrides
from verigrad.config.pipelines_file import PipelinesFile
from verigrad.experiments.plans import require_text, resolve_plan, settings_class
from verigrad.loop.job import Job
from verigrad.loop.plan import Plan
from verigrad.loop.resuming import write_splits
from verigrad.loop.summary import read_curves
from verigrad.model.loading import write_adapter
from verigrad.model.renderer import encode_answer
from verigrad.problems import VERIFIERS
from verigrad.problems.verifiers.verdict import Verifier
from verigrad.store.run_folder import RunFolder
from verigrad.store.tables import make_table
from verigrad.text.runtime import TextRuntime
from verigrad.text.splits import draw_split
from verigrad.text.stages import TEXT_STAGES, judged_groups
from verigrad.types import Verdict

PIPELINES = Path(__file__).resolve().parents[1] / "pipelines.yaml"
COMMON = {
    "seed": 100,
    "rounds": 6,
    "algorithm": {"name": "sdpo", "group_size": 8},
    "training.prompts_per_round": 16,
    "evaluation": {"validation_size": 144, "every": 6},
}
SHORT = {"template": "{question}{solution}{feedback}", "solution_template": "\nThe answer is: {text}"}
SOLUTIONS = {**SHORT, "use_feedback": False}
FEEDBACK = {**SHORT, "use_solution": False, "feedback_template": "\nHint: {text}"}
IN_EXAMPLES = {"algorithm.reprompt": {**SOLUTIONS, "in_examples": True}}
FASTER = {"training.learning_rate": 1e-3}
SETTINGS: dict[str, dict[str, Any]] = {
    "published": {},
    "solutions": {"algorithm.reprompt": SOLUTIONS},
    "feedback": {"algorithm.reprompt": FEEDBACK},
    "feedback-reworded": {"algorithm.reprompt": FEEDBACK},
    "feedback-cold-start": {"algorithm.reprompt": FEEDBACK, "algorithm.teacher": "frozen"},
    "solutions-360m": {"algorithm.reprompt": SOLUTIONS, "model.name": "HuggingFaceTB/SmolLM2-360M-Instruct"},
    "in-examples": IN_EXAMPLES,
    "in-examples-faster": IN_EXAMPLES | FASTER,
    "in-examples-faster-forward-kl": IN_EXAMPLES | FASTER | {"algorithm.alpha": 0},
}
COLD_START_ROUNDS = 3


def plan_for(*settings: dict[str, Any]) -> Plan:
    overrides = [override for each in (COMMON, *settings) for override in as_overrides(each)]
    return resolve_plan(PipelinesFile(PIPELINES, settings_class), "quickstart", overrides)


def teach_to_use_feedback(plan: Plan, folder: Path) -> None:
    """Supervised training in which the feedback on a wrong answer is followed by the right one."""
    examples, stages, rule = (
        draw_split(require_text(plan.config, plan.name), "examples").to_pylist(),
        TEXT_STAGES,
        plan.config.algorithm,
    )
    assert isinstance(rule, Sdpo)
    sampling = TextRuntime(require_text(plan_for({"tasks.seed": 1}).config, plan.name), TEXT_STAGES, examples)
    learning = TextRuntime(require_text(plan_for({"algorithm.name": "sft"}).config, plan.name), TEXT_STAGES, examples)
    for number in range(1, COLD_START_ROUNDS + 1):
        tasks = stages.generate_tasks(sampling, number, 0)
        rollouts = stages.roll_out(sampling, tasks)
        groups, rows = judged_groups(tasks, rollouts, stages.verify(sampling, tasks, rollouts)), []
        for task, group in zip(tasks.to_pylist(), groups, strict=True):
            for episode in [each for each in group if not each.judged.correct][:2]:
                hints = Hints(None, episode.judged.feedback, episode.completion or "")
                prompt = teacher_prompt(sampling.renderer, task, hints, rule.reprompt)
                policy = learning.learner.policy
                answer = encode_answer(policy.tokenizer, policy.end_token_ids, task["answer"], chat=True)
                rows.append(vars(episode) | {"prompt_ids": prompt, "completion_ids": answer})
        stages.train(learning, number, make_table("batch", rows))
    write_adapter(
        folder, learning.learner.policy, learning.learner.policy.weights(), {"config": plan.kind.settings("train")}
    )


def with_short_hint(verify: Verifier) -> Verifier:
    """In place of an explanation, a wrong answer is told how the right one begins."""

    def reworded(task: Mapping[str, Any], completion: str) -> Verdict:
        verdict, start = verify(task, completion), " ".join(task["answer"].split()[:3])
        return replace(verdict, feedback="" if verdict.correct else f'The answer begins with "{start}".')

    return reworded


def try_out(name: str, settings: dict[str, Any]) -> dict[str, Any]:
    reworded = {key: with_short_hint(each) for key, each in VERIFIERS.items()} if name.endswith("reworded") else {}
    with tempfile.TemporaryDirectory() as directory, patch.dict(VERIFIERS, reworded):
        plan, folder = plan_for(settings), RunFolder(Path(directory, "run"))
        if name.endswith("cold-start"):
            teach_to_use_feedback(plan, start := Path(directory, "start"))
            plan = plan_for(settings, {"lora.start": str(start)})
        plan.write(folder)
        write_splits(plan, folder)
        Job(plan, folder, TEXT_STAGES).train()
        curves = read_curves(folder, plan.kind)
    figures = {"before": curves[0]["validation_accuracy"], "after": curves[-1]["validation_accuracy"]}
    last = {column: curves[-1][column] for column in ("budget_used", "accuracy", "entropy", "teacher_coverage")}
    return {"name": name, **figures, "last_round": last, "settings": settings}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SETTINGS, nargs="+", default=SETTINGS)
    for name in parser.parse_args().only:
        print(json.dumps(try_out(name, SETTINGS[name])), flush=True)


if __name__ == "__main__":
    main()
