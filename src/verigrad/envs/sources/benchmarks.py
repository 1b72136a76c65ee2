"""The external benchmarks: where each is published, and how it is asked."""

import logging
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from verigrad.config.text_settings import AnyText, BenchmarkEntry, Prompt, Reward, Sampler, Tasks, TextSettings
from verigrad.envs.sources.locate import DataFile, locate
from verigrad.envs.sources.mix import files_of
from verigrad.envs.sources.row_reader import RowReader
from verigrad.envs.sources.task_file import TaskFile
from verigrad.envs.sources.task_rows import TaskRows
from verigrad.store.tables import make_table
from verigrad.util.errors import InputError

logger = logging.getLogger(__name__)

_QUESTION = "{question}\n\nWork it out step by step, and put the final answer in \\boxed{}."


class Published(NamedTuple):
    title: str
    repository: str
    subset: str | None
    rows: int


BENCHMARKS = {
    "gsm8k": Published("GSM8K", "openai/gsm8k", "main", 1319),
    "math500": Published("MATH-500", "HuggingFaceH4/MATH-500", None, 500),
    "aime2024": Published("AIME 2024", "Maxwell-Jia/AIME_2024", None, 30),
}


def benchmark_files(entry: BenchmarkEntry) -> list[DataFile]:
    """Find a benchmark's files. Of a data set with several splits, they are those of `test`."""
    published = BENCHMARKS[entry.name]
    try:
        files = locate(entry.path, None) if entry.path else locate(published.repository, published.subset)
    except InputError as error:
        hint = f" A copy is named by --benchmark {entry.name}=PATH, or by `path:` in benchmarks.sets."
        raise InputError(f"{error}{'' if entry.path else hint}") from error
    return [file for file in files if file.split == "test"] or files


def benchmark_tasks(config: TextSettings) -> pa.Table:
    """Read the benchmarks' tasks. With `benchmarks.size`, every run gets the same sample."""
    tasks = []
    for entry in config.benchmarks.sets:
        published = BENCHMARKS[entry.name]
        rows = TaskRows(entry.name, benchmark_files(entry), RowReader({}, entry.name))
        if place := rows.without_answer() or rows.ending_in_a_call():
            raise InputError(f"{place}: the row has no answer.")
        if len(rows) != published.rows:
            counts = f"{len(rows):,} rows, and {published.title} has {published.rows:,}"
            logger.warning("%s: holds %s.", entry.path or published.repository, counts)
        file = TaskFile(entry.name, rows)
        keys, indices = np.unique(file.keys, return_index=True)
        for key, index in list(zip(keys, indices, strict=True))[: config.benchmarks.size]:
            task = file.task(index) | {"row": None, "messages": None}
            tasks.append(task | {"id": f"{entry.name}#{key:016x}", "source": entry.name})
    return make_table("split", tasks)


def as_benchmarks_are_asked(config: AnyText) -> AnyText:
    """The settings under which every pipeline is benchmarked: no examples, no stop texts, and the math verifier."""
    engine = config.sampler.model_dump(include={"name", "batch_tokens", "vllm"})
    sampler = Sampler(max_new_tokens=config.benchmarks.max_new_tokens, **engine)
    changes = {
        "tasks": Tasks.model_validate({"sources": [entry.name for entry in config.benchmarks.sets]}),
        "reward": Reward.model_validate({"verifiers": "math"}),
        "prompt": Prompt(
            examples=0, question=_QUESTION, **config.prompt.model_dump(include={"chat", "template_options"})
        ),
        "sampler": sampler,
        # An environment needs its own tasks' rows, while a tool such as Python serves any task.
        "episodes": config.episodes.model_copy(update={"environment": None, "examples": None}),
    }
    return config.model_copy(update=changes)


def count_trained_on(config: TextSettings, task_ids: Collection[str]) -> int:
    """How many of these benchmark questions are among the pipeline's training rows."""
    keys = np.array([int(identity.partition("#")[2], 16) for identity in task_ids], np.uint64)
    files = files_of(config).values()
    training = [file.question_keys[file.rows_in("train")] for file in files]
    return int(np.isin(keys, np.concatenate(training)).sum()) if training else 0
