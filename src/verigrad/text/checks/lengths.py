"""Find the tasks to be scored whose prompts or answers are too long."""

import logging
from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa

from verigrad.envs.sources.benchmarks import as_benchmarks_are_asked, benchmark_tasks
from verigrad.envs.sources.mix import files_of, retention_files, retention_sets
from verigrad.envs.sources.task_file import TaskFile
from verigrad.model.renderer import Renderer
from verigrad.text.evaluation.diagnosis import MANY_CUT_OFF
from verigrad.text.long_prompts import fits, place_of
from verigrad.text.runtime import TextRuntime
from verigrad.types import Finding, Task
from verigrad.util.errors import InputError, first_few

logger = logging.getLogger(__name__)

_FOR_PROMPTS = "Lower prompt.examples or {}.max_new_tokens, shorten the rows, or take a model with a longer context."


def check_lengths(runtime: TextRuntime, validation: pa.Table, holdout: pa.Table) -> Iterator[Finding]:
    """This comes before training, since the cure might cost a run its rounds."""
    config, files = runtime.pipeline, files_of(runtime.pipeline)
    held_back = [*validation.to_pylist(), *holdout.to_pylist()]
    yield from long_prompts(runtime.renderer, held_back, "validation and hold-out", files)
    if not config.has_turns:
        yield from _long_answers(runtime.renderer, held_back, files)
    if config.benchmarks.sets:
        renderer, tasks = runtime.asking(as_benchmarks_are_asked(config)).renderer, benchmark_tasks(config)
        yield from long_prompts(renderer, tasks.to_pylist(), "benchmark", {}, "benchmarks")
    if config.retention.sources:
        sets = retention_sets(config)
        renderer = runtime.asking(sets.config, sets.examples).renderer
        yield from long_prompts(renderer, sets.tasks.to_pylist(), "retention", retention_files(config), "retention")


def long_prompts(
    renderer: Renderer, tasks: Sequence[Task], label: str, files: Mapping[str, TaskFile], section: str = "sampler"
) -> list[Finding]:
    """Report the tasks that do not fit. If those are most, the settings are at fault, and are refused."""
    places = [place_of(task, files) for task in tasks if not fits(renderer, task)]
    if not places:
        return []
    evidence = (
        f"With an answer of {renderer.limits.max_new_tokens:,} tokens, {len(places):,} of the {len(tasks):,} {label} "
        f"tasks do not fit the model's {renderer.context_length}: {first_few(places)}."
    )
    advice = _FOR_PROMPTS.format(section)
    if 2 * len(places) > len(tasks):
        raise InputError(f"{evidence} {advice}")
    headline = "Some prompts are too long for the model. They are not asked, and count as wrong."
    return [Finding("long_prompts", headline, evidence, advice, alarm=len(places) >= MANY_CUT_OFF * len(tasks))]


def _long_answers(renderer: Renderer, tasks: Sequence[Task], files: Mapping[str, TaskFile]) -> Iterator[Finding]:
    """No alarm, since a shorter reply may be right too. What the model does lose to the limit has its own check."""
    limit, encode = renderer.limits.max_new_tokens, renderer.tokenizer.encode
    places = [
        place_of(task, files)
        for task in tasks
        if task["source"] in files and len(encode(task["answer"], add_special_tokens=False, verbose=False)) > limit
    ]
    if places:
        headline = "Some reference answers are longer than the model may write. Their tasks are scored all the same."
        evidence = (
            f"In {len(places):,} of the {len(tasks):,} validation and hold-out tasks, the answer has over {limit:,} "
            f"tokens: {first_few(places)}."
        )
        advice = "If those rows are meant so, raise sampler.max_new_tokens."
        yield Finding("long_answers", headline, evidence, advice, alarm=False)


def warn_of(findings: Sequence[Finding]) -> None:
    for finding in findings:
        logger.warning("%s %s %s", finding.headline, finding.evidence, finding.advice)
