"""`verigrad check` and `verigrad prompt`, which look at a pipeline or its next generation before it is run."""

import itertools
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from verigrad.config.schema import Pipeline
from verigrad.envs.sources.locate import read_keys
from verigrad.envs.sources.mix import files_of
from verigrad.experiments.continual.gate import TASKS_A_CATEGORY, fewest_wins
from verigrad.experiments.continual.generation import Generation, NothingToDoError
from verigrad.experiments.continual.line import History
from verigrad.experiments.continual.snapshotting import examples_of_line
from verigrad.experiments.plans import make_plan, require_text, resolve_plan, stored_plans, with_defaults_of
from verigrad.experiments.workspace import Workspace
from verigrad.loop.plan import Plan
from verigrad.loop.runtime import Stages
from verigrad.orchestration.workspace_stages import workspace_stages
from verigrad.report.view import name_of
from verigrad.store.run_folder import RunFolder
from verigrad.text.fitting import fit
from verigrad.text.inputs import pin_policy
from verigrad.text.splits import draw_split
from verigrad.types import Finding
from verigrad.util.errors import RunError, first_few
from verigrad.util.terminal import printable, printable_lines


def print_checks(name: str, overrides: list[str], *, continual: bool) -> None:
    """Writes nothing but its findings."""
    workspace = Workspace.enter()
    pipelines, alarms = workspace.pipelines, 0
    config = pipelines.resolve(name, overrides)
    is_line = continual or config.schedule.is_set
    with pipelines.placing(name, overrides):
        plan = make_plan(name, config) if is_line else resolve_plan(pipelines, name, overrides)
    plan.say_what_is_fitted()
    with workspace_stages(plan.kind) as stages:
        for finding in _of_line(workspace, plan, config, stages) if is_line else plan.kind.check(stages):
            alarms += finding.alarm
            print(f"{'PROBLEM' if finding.alarm else 'ok':<8}{printable(finding.headline)}")
            for line in filter(None, (finding.evidence, finding.advice)):
                print(f"{'':<8}{printable(line)}", flush=True)
    if alarms:
        raise RunError(f"{alarms} problem{'s' if alarms > 1 else ''} would waste this run.")
    print("\nNothing was found that would waste this run.")


def _of_line(workspace: Workspace, line: Plan, unpinned: Pipeline, stages: Stages) -> Iterator[Finding]:
    """Tries the generation that would begin now, with a snapshot in a temporary folder."""
    config = require_text(unpinned, f"--continual: {line.name}")
    with TemporaryDirectory() as scratch:
        generation = Generation(History(workspace.line_of(line.name)), config, line, RunFolder(Path(scratch, "next")))
        try:
            generation.begin()
        except NothingToDoError as reason:
            advice = "That is no failure. Check again once there are more rows."
            yield Finding("waiting", "The next run would wait, and train nothing.", str(reason), advice, alarm=False)
            return
        generation.plan.say_what_is_fitted()
        yield _training(generation)
        yield from _promotion_test(generation)
        yield from generation.plan.kind.check(stages)


def _promotion_test(generation: Generation) -> Iterator[Finding]:
    evidence = generation.evidence
    promotion = generation.config.promotion
    size = len(evidence.sample)
    wins = fewest_wins(promotion.significance)
    if size < wins:
        account = f"It has {size:,} tasks, and promotion.significance asks for {wins} more right answers at the least."
        yield Finding("promotion", "The promotion test cannot be passed.", account, "Raise promotion.size.")
        return
    account = (
        f"It has {size:,} tasks. A promotion takes at least {wins} more right answers than the incumbent has "
        f"({100 * wins / size:.0f} points), and more if the candidate also loses some."
    )
    advice = "A smaller gain waits for more rows, or for later gains to add to it." if size < promotion.size else ""
    yield Finding("promotion", "The promotion test can show a gain.", account, advice, alarm=False)

    counts = Counter(task["category"] for task in evidence.tasks)
    for file in files_of(generation.config).values():
        counts.update(dict.fromkeys(file.rows.category_numbers, 0))
    by_size = sorted((count, name) for name, count in counts.items())
    thin = [f"{name} ({count})" for count, name in by_size if count < TASKS_A_CATEGORY]
    if thin:
        yield Finding(
            "guard",
            "On some categories the gate sees only a large loss, or none.",
            f"These have under {TASKS_A_CATEGORY} test tasks: {first_few(thin)}.",
            "Add such rows to the validation split, or give them in retention.sources.",
            alarm=False,
        )


def _training(generation: Generation) -> Finding:
    config = generation.config
    accounts = []
    for name, file in files_of(config).items():
        keys = file.keys[file.rows_in("train")]
        new = int(np.isin(keys, read_keys(generation.snapshot.new)).sum())
        accounts.append(f"{name} has {new:,} new training rows, and {len(keys) - new:,} to rehearse.")
    draws = sum(phase.rounds * phase.training.prompts_per_round for phase in config.by_phase.values())
    headline = f"Generation {generation.number} would train from {name_of(generation.start)}."
    return Finding("generation", headline, " ".join([*accounts, f"Its rounds draw {draws:,} tasks."]), alarm=False)


def print_prompts(name: str, count: int, overrides: list[str], *, continual: bool) -> None:
    """Print the prompts of the first rounds, decoded from the ids that training would send."""
    workspace = Workspace.enter()
    pipelines = workspace.pipelines
    config = require_text(pipelines.resolve(name, overrides), name)
    with pipelines.placing(name, overrides):
        config, _ = fit(pin_policy(config)[0])
    if continual or config.schedule.is_set:
        runs = History(workspace.line_of(name)).earlier_runs()
        latest = next((plan for run in runs for plan in stored_plans(run)), None)
        examples = examples_of_line(config := with_defaults_of(latest, config) if latest else config, runs)
    else:
        examples = draw_split(config, "examples").to_pylist()

    from verigrad.envs.episodes.worlds import describe
    from verigrad.model.loading import outline_of
    from verigrad.model.renderer import Renderer
    from verigrad.text.task_stream import TaskStream

    model = outline_of(config.model)
    renderer = Renderer(config, examples, model.tokenizer, model.context, tools=describe(config).tools)
    stream = TaskStream(config, examples)
    tasks = (task for number in itertools.count(1) for task in stream.draw(number, 0, renderer))
    for task in itertools.islice(tasks, count):
        ids = renderer.prompt_ids(task)
        text = renderer.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        print(printable_lines(f"--- {task['source']}, task {task['id']}: {len(ids):,} tokens"), file=sys.stderr)
        # A terminal would act on a control character. A file gets the text as it is.
        print(printable_lines(text) if sys.stdout.isatty() else text, flush=True)
