"""`verigrad prompt`."""

import itertools
import sys

from verigrad.continual.history import History
from verigrad.continual.snapshotting import examples_of_line
from verigrad.loop.inputs import pin_policy, placing
from verigrad.loop.plan import require_text
from verigrad.loop.splits import draw_split
from verigrad.terminal import printable_lines
from verigrad.workspace import Workspace


def print_prompts(name: str, count: int, overrides: list[str], *, continual: bool) -> None:
    """Print the prompts of the first rounds, decoded from the ids that training would send."""
    workspace = Workspace.enter()
    pipelines = workspace.pipelines
    config = require_text(pipelines.resolve(name, overrides), name)
    with placing(pipelines, name, overrides):
        config, _ = pin_policy(config)
    if continual or config.schedule.is_set:
        examples = examples_of_line(config, History(workspace.line_of(name)).earlier_runs())
    else:
        examples = draw_split(config, "examples").to_pylist()

    from verigrad.stages.generation import generate_tasks
    from verigrad.stages.loading import load_tokenizer
    from verigrad.stages.prompter import Prompter

    prompter = Prompter(config, examples, *load_tokenizer(config.model))
    tasks = (task for number in itertools.count(1) for task in generate_tasks(prompter, number, 0).to_pylist())
    for task in itertools.islice(tasks, count):
        ids = prompter.prompt_ids(task)
        text = prompter.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        print(printable_lines(f"--- {task['source']}, task {task['id']}: {len(ids):,} tokens"), file=sys.stderr)
        # A terminal would act on a control character. A file gets the text as it is.
        print(printable_lines(text) if sys.stdout.isatty() else text, flush=True)
