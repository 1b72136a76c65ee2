"""The sections that say where tasks come from."""

import re
from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from verigrad.config.prompt import Prompt
from verigrad.config.reward import Verifiers
from verigrad.config.values import Count, Integer, Listed, Number, OneOrMore, Section, Seed, Text, name_alone
from verigrad.problems import FAMILIES
from verigrad.problems.family import LEVELS
from verigrad.util.errors import suggest
from verigrad.util.user_code import names_function

Role = Literal[
    "id",
    "system",
    "context",
    "question",
    "choices",
    "prefill",
    "answer",
    "answer_from_0",
    "answer_from_1",
    "answer_text",
    "answer_any_of",
    "reasoning_steps",
    "difficulty",
    "category",
    "split",
    "unused",
]
Share = Annotated[Number, Field(gt=0, lt=1)]


def _known_family(name: str) -> str:
    if name not in FAMILIES:
        raise ValueError(f"there is no such task family. {suggest(name, FAMILIES)} A file goes in tasks.sources")
    return name


def _known_roles(columns: dict[str, str]) -> dict[str, str]:
    for role in columns.keys() - set(get_args(Role)):
        raise ValueError(f"'{role}' is no part of a task. {suggest(role, get_args(Role))}")
    if len(answers := [role for role in columns if role.startswith("answer")]) > 1:
        raise ValueError(f"give {answers[0]} or {answers[1]}, not both")
    return columns


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise ValueError("there is no such encoding. Give one of Python's, such as cp1251 or gbk") from None
    return name


class SourceEntry(Section):
    name: Text
    weight: Annotated[Number, Field(ge=0.001, le=1000)] = 1.0
    columns: Annotated[dict[str, Text], AfterValidator(_known_roles)] = {}
    holdout: Text | None = None
    holdout_share: Share = 0.125
    validation_share: Share = 0.125
    subset: Text | None = None
    encoding: Annotated[Text, AfterValidator(_known_encoding)] | None = None
    verifiers: Verifiers | None = None

    @property
    def label(self) -> str:
        """A task's `source`."""
        return f"{self.name} ({self.subset})" if self.subset else self.name

    @property
    def holdout_subset(self) -> str | None:
        """A plain file has none."""
        is_plain = re.search(r"\.(?:[ct]sv|jsonl?|parquet|gz|bz2|xz)$", self.holdout or "", re.IGNORECASE)
        return None if is_plain else self.subset

    @property
    def locations(self) -> list[tuple[str, str | None]]:
        """The name and the subset of its own file, and then of its hold-out's if it has one."""
        return [(self.name, self.subset), *([(self.holdout, self.holdout_subset)] if self.holdout else [])]

    @property
    def is_generated(self) -> bool:
        return self.name in FAMILIES or names_function(self.name)

    @model_validator(mode="after")
    def _file_keys_go_with_files(self) -> Self:
        for key in ("holdout", "subset", "encoding", "holdout_share", "validation_share"):
            if self.is_generated and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"'{self.name}' generates its tasks, so it takes no {key}")
        if self.holdout_share + self.validation_share >= 1:
            raise ValueError("holdout_share and validation_share leave nothing to train on")
        return self


Levels = Annotated[list[Annotated[Integer, Field(ge=1, le=max(LEVELS))]], Field(min_length=1), *Listed]
Names = Annotated[list[Text], Field(min_length=1), *Listed]
Sources = list[Annotated[SourceEntry, BeforeValidator(name_alone)]]


class Tasks(Section):
    families: Annotated[list[Annotated[str, AfterValidator(_known_family)]], Field(min_length=1), *Listed] | None = None
    sources: Annotated[Sources, *OneOrMore] | None = None
    levels: Levels = list(LEVELS)
    steps: bool = False
    seed: Seed | None = None
    rehearsal: Annotated[Number, Field(ge=0, lt=1)] = 0.5
    snapshot: Text | None = None

    @property
    def entries(self) -> list[SourceEntry]:
        return self.sources or [SourceEntry(name=name) for name in self.families or FAMILIES]

    @model_validator(mode="after")
    def _one_list(self) -> Self:
        if self.families and self.sources:
            raise ValueError("give families or sources, not both. A family's name is a source too")
        if len({entry.label for entry in self.entries}) < len(self.entries):
            raise ValueError("a source is listed twice")
        return self


class PhaseTasks(Section):
    """Which of the pipeline's tasks a phase trains on."""

    families: Names | None = None
    sources: Names | None = None
    levels: Levels | None = None

    def narrow(self, tasks: Tasks) -> Tasks:
        names = [*(self.families or ()), *(self.sources or ())]
        entries = [entry for entry in tasks.entries if not names or {entry.name, entry.label} & {*names}]
        return tasks.model_copy(update={"families": None, "sources": entries, "levels": self.levels or tasks.levels})

    def conflicts(self, tasks: Tasks, *, curriculum: bool) -> dict[tuple[str, ...], str]:
        known = {name for entry in tasks.entries for name in (entry.name, entry.label)}
        for key in ("families", "sources"):
            for name in set(getattr(self, key) or ()) - known:
                return {("tasks", key): f"'{name}' is not among the pipeline's tasks. {suggest(name, known)[:-1]}"}
        if not set(self.levels or ()) <= set(tasks.levels):
            return {("tasks", "levels"): f"a phase chooses among the pipeline's levels, which are {tasks.levels}"}
        return {("tasks", "levels"): "the curriculum chooses the levels"} if self.levels and curriculum else {}


class Retention(Section):
    sources: Annotated[Sources, BeforeValidator(lambda value: value if isinstance(value, list) else [value])] = []
    size: Count = 100
    prompt: Prompt | None = None
    max_new_tokens: Count | None = None
    stop: Annotated[list[Text], *Listed] | None = None

    @model_validator(mode="after")
    def _only_scored(self) -> Self:
        if len({entry.label for entry in self.sources}) < len(self.sources):
            raise ValueError("a source is listed twice")
        for entry in self.sources:
            for key in ("weight", "holdout", "holdout_share", "validation_share"):
                if getattr(entry, key) != SourceEntry.model_fields[key].default:
                    raise ValueError(f"'{entry.name}' is only scored, so it takes no {key}")
        return self


class Curriculum(Section):
    enabled: bool = False
    mastery: Annotated[Number, Field(gt=0, le=1)] = 0.7
    easier_share: Annotated[Number, Field(ge=0, lt=1)] = 0.25


BenchmarkName = Literal["gsm8k", "math500", "aime2024"]


class BenchmarkEntry(Section):
    name: BenchmarkName
    path: Text | None = None


class Benchmarks(Section):
    sets: Annotated[list[Annotated[BenchmarkEntry, BeforeValidator(name_alone)]], *Listed] = []
    size: Count | None = None
    max_new_tokens: Count = 512

    @model_validator(mode="after")
    def _each_once(self) -> Self:
        if len({entry.name for entry in self.sets}) < len(self.sets):
            raise ValueError("a set is listed twice")
        return self
