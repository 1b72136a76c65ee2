"""Every section of a language model's pipeline but its algorithm. docs/configuration.md explains each key."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    ValidationInfo,
    field_serializer,
    model_validator,
)

from verigrad.config.credentials import FunctionEntry
from verigrad.config.schema import Optimiser, Pipeline, Plateau, Schedule, Validation
from verigrad.config.values import (
    Count,
    CountOrZero,
    Fraction,
    Integer,
    Listed,
    Number,
    OneOrMore,
    Positive,
    Section,
    Seed,
    Text,
    holding,
    name_alone,
)
from verigrad.problems import FAMILIES, gym
from verigrad.problems.family import LEVELS
from verigrad.problems.verifiers import BUILT_IN
from verigrad.problems.verifiers.cells import RowError, as_passage, follow, plain_name
from verigrad.util.errors import suggest
from verigrad.util.redaction import REDACTED, hide
from verigrad.util.urls import server_root
from verigrad.util.user_code import names_class, names_function

# Braces after a LaTeX command are its argument, as in \boxed{x}.
_SLOT = re.compile(r"\\[A-Za-z]+\{(?!question\})[^{}]*\}|\{(\w[\w .-]*)\}")


def _asks(template: str) -> str:
    """Beside {question}, a slot of a like name may be a column."""
    return template if "{question}" in template else holding("{question}")(template)


class Prompt(Section):
    examples: Annotated[Integer, Field(ge=0, le=100)] = 3
    system: Text | None = None
    chat: bool = True
    question: Annotated[str, AfterValidator(_asks)] = "{question}"
    answer: Annotated[str, AfterValidator(holding("{answer}", optional=["{reasoning_steps}"]))] = "{answer}"
    template_options: dict[str, JsonValue] = {}

    @model_validator(mode="after")
    def _options_need_a_template(self) -> Self:
        if self.template_options and not self.chat:
            raise ValueError("template_options are for the chat template, which `chat: false` leaves out")
        return self

    @property
    def columns(self) -> tuple[str, ...]:
        """What `question` names that may be a column. {answer} never is: it shows the model a form to reply in."""
        names = dict.fromkeys(_SLOT.findall(self.question))
        return tuple(name for name in names if plain_name(name) not in ("", "question", "answer"))

    def asked(self, task: Mapping[str, Any]) -> str:
        """The text that asks a task. It is filled in once, so braces in a cell stay as they are."""
        values = self._cells(task) | {"question": self.own_question(task)}
        return _SLOT.sub(lambda slot: values.get(slot[1], slot[0]), self.question)

    def own_question(self, task: Mapping[str, Any]) -> str:
        """What {question} stands for: the task's question, without the paragraphs that have a slot of their own."""
        question = f"\n\n{task['question']}\n\n"
        for text in filter(None, self._cells(task).values()):
            rest = question.replace(f"\n\n{text}\n\n", "\n\n", 1)
            question = rest if rest.strip() else question
        return question[2:-2]

    def answered(self, task: Mapping[str, Any]) -> str:
        """A task's own answer, as a solved example shows it."""
        return re.sub(r"\{(answer|reasoning_steps)\}", lambda slot: task.get(slot[1]) or "", self.answer).strip()

    def _cells(self, task: Mapping[str, Any]) -> dict[str, str]:
        """The text for each slot that names a column of the task's row."""
        if not (self.columns and task.get("row")):
            return {}
        row = {plain_name(column): value for column, value in json.loads(task["row"]).items()}
        cells = {}
        for name in self.columns:
            first, *inner = [name] if plain_name(name) in row else name.split(".")
            try:
                cells[name] = as_passage(follow(row, [plain_name(first), *inner]))
            except RowError:
                continue
        return cells


# The verifier that gives an environment's own reward.
ENVIRONMENT = "environment"
BUILT_IN_VERIFIERS = ("auto", *BUILT_IN, ENVIRONMENT, *FAMILIES)
TRL_REWARD = re.compile(r"trl\.rewards[.:](\w+)")


def _known_verifier(name: str) -> str:
    if not (name in BUILT_IN_VERIFIERS or names_function(name) or TRL_REWARD.fullmatch(name)):
        raise ValueError(f"there is no such verifier. {suggest(name, BUILT_IN_VERIFIERS)} Or give file.py:function")
    return name


def _takes_a_pass_mark(name: object) -> bool:
    return name == ENVIRONMENT or name not in BUILT_IN_VERIFIERS


def _one_is_no_mark_if_built_in(mark: float | None, info: ValidationInfo) -> float | None:
    return None if mark == 1 and not _takes_a_pass_mark(info.data.get("name")) else mark


class VerifierEntry(FunctionEntry):
    name: Annotated[Text, AfterValidator(_known_verifier)]
    weight: Annotated[Number, Field(ge=-1e6, le=1e6)] = 1.0
    pass_mark: Annotated[Number | None, AfterValidator(_one_is_no_mark_if_built_in)] = None
    decides: bool | None = None

    @property
    def is_built_in(self) -> bool:
        return self.name in BUILT_IN_VERIFIERS

    @model_validator(mode="after")
    def _takes_what_it_is_given(self) -> Self:
        if self.options and self.name == "auto":
            raise ValueError("'auto' takes no options. Name the verifier that they are for, such as exact")
        if self.options and self.name in (ENVIRONMENT, *FAMILIES):
            raise ValueError(f"the {self.name} verifier takes no options")
        if self.pass_mark is not None and not _takes_a_pass_mark(self.name):
            raise ValueError(f"pass_mark is for a reward function, and '{self.name}' says itself what is right")
        return self


Verifiers = Annotated[list[Annotated[VerifierEntry, BeforeValidator(name_alone)]], *OneOrMore]


class Reward(Section):
    verifiers: Verifiers = [VerifierEntry(name="auto")]
    timeout: Annotated[Number, Field(gt=0, le=3600)] = 10.0
    retry_seconds: Annotated[Number, Field(ge=0, le=86400)] = 60.0
    partial_credit: Fraction = 1.0
    concurrency: Annotated[Integer, Field(ge=1, le=256)] = 16


# The tool that ships with verigrad.
PYTHON_TOOL = "python"


def _known_tool(name: str) -> str:
    if name != PYTHON_TOOL and not names_function(name):
        raise ValueError(f"give a function as FILE.py:function, or `{PYTHON_TOOL}` for the one that runs code")
    return name


def _names_a_class(name: str) -> str:
    if not names_function(name):
        raise ValueError("give a class as FILE.py:Class")
    return name


class Episodes(Section):
    max_turns: Annotated[Integer, Field(ge=1, le=1000)] = 8
    max_tokens: Count | None = None
    tools: Annotated[list[Annotated[Text, AfterValidator(_known_tool)]], *Listed] = []
    environment: Annotated[Text, AfterValidator(_names_a_class)] | None = None
    examples: Text | None = None
    timeout: Annotated[Number, Field(gt=0, le=3600)] = 30.0
    max_result_characters: Annotated[Integer, Field(ge=100, le=1_000_000)] = 4000

    @property
    def has_tools(self) -> bool:
        return bool(self.tools or self.environment)


def _server_url(url: str) -> str:
    return server_root(url, "VLLM_API_KEY")


def _as_word(value: object) -> object:
    return str(value) if isinstance(value, int | float) and not isinstance(value, bool) else value


class Vllm(Section):
    """Where the servers are, which is no part of what a run is: it may change before a resume."""

    urls: Annotated[list[Annotated[Text, AfterValidator(_server_url)]], *Listed] = []
    folder: Text | None = None
    folder_on_server: Text | None = None
    servers: Annotated[Integer, Field(ge=1, le=64)] = 1
    gpus: Annotated[list[CountOrZero], *Listed] = []
    gpu_memory: Annotated[Number, Field(gt=0, le=1)] | None = None
    command: Text | None = None
    arguments: list[Annotated[Text, BeforeValidator(_as_word)]] = []
    timeout: Positive = 1800.0
    retries: Annotated[Integer, Field(ge=0, le=100)] = 3
    concurrency: Annotated[Integer, Field(ge=1, le=4096)] = 64
    max_logprob_gap: Positive = 0.1

    @property
    def is_memory_given(self) -> bool:
        """Whether the pipeline says how much of a GPU a server takes, here or in vLLM's own words."""
        flags = ("--gpu-memory-utilization", "--kv-cache-memory")
        return self.gpu_memory is not None or any(word.replace("_", "-").startswith(flags) for word in self.arguments)

    @field_serializer("arguments", when_used="json")
    def _without_keys(self, arguments: list[str]) -> list[str]:
        """Leaves out a flag such as `--hf-token` with its value. vLLM reads those from the environment too."""
        kept: list[str] = []
        for word in hide(arguments):
            if word == REDACTED:
                del kept[-1:]
            elif not word.endswith(f"={REDACTED}"):
                kept.append(word)
        return kept

    @model_validator(mode="after")
    def _go_together(self) -> Self:
        if len(self.gpus) % self.servers:
            raise ValueError(f"{len(self.gpus)} gpus cannot be shared evenly among {self.servers} servers")
        if self.folder_on_server and not (self.folder and self.urls):
            raise ValueError("folder_on_server needs folder and urls")
        return self


class Sampler(Section):
    name: Literal["auto", "local", "vllm"] = "auto"
    temperature: Annotated[Number, Field(ge=0.01, le=100)] = 1.0
    top_k: Count | None = None
    top_p: Annotated[Number, Field(gt=0, le=1)] = 1.0
    max_new_tokens: Count = 32
    min_new_tokens: CountOrZero = 0
    stop: Annotated[list[Text], *Listed] = []
    batch_tokens: Count | None = None
    tis_cap: Annotated[Number, Field(ge=1)] = 2.0
    overlap: bool = False
    vllm: Vllm = Vllm()

    @model_validator(mode="after")
    def _room_for_the_shortest(self) -> Self:
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError(f"min_new_tokens ({self.min_new_tokens}) is over max_new_tokens ({self.max_new_tokens})")
        return self


_ROLES = (
    "id system context question choices prefill answer answer_from_0 answer_from_1 answer_text answer_any_of "
    "reasoning_steps transcript difficulty category split unused"
).split()
Share = Annotated[Number, Field(gt=0, lt=1)]


def _known_family(name: str) -> str:
    if name not in FAMILIES:
        raise ValueError(f"there is no such task family. {suggest(name, FAMILIES)} A file goes in tasks.sources")
    return name


def _known_roles(columns: dict[str, str]) -> dict[str, str]:
    for role in columns.keys() - set(_ROLES):
        raise ValueError(f"'{role}' is no part of a task. {suggest(role, _ROLES)}")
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
    options: dict[str, JsonValue] = {}

    @property
    def label(self) -> str:
        """A task's `source`."""
        return f"{self.name} ({self.subset})" if self.subset else self.name

    @property
    def locations(self) -> list[tuple[str, str | None]]:
        """The name and the subset of its own file, and then of its hold-out's if it has one."""
        if not self.holdout:
            return [(self.name, self.subset)]
        # A plain file has no subset.
        is_plain = re.search(r"\.(?:[ct]sv|jsonl?|parquet|gz|bz2|xz)$", self.holdout, re.IGNORECASE)
        return [(self.name, self.subset), (self.holdout, None if is_plain else self.subset)]

    @property
    def is_generated(self) -> bool:
        return self.name in FAMILIES or self.is_reasoning_gym or names_function(self.name)

    @property
    def is_reasoning_gym(self) -> bool:
        return self.name.startswith(gym.PREFIX)

    @property
    def is_environment(self) -> bool:
        return names_class(self.name)

    @model_validator(mode="after")
    def _file_keys_go_with_files(self) -> Self:
        for key in ("holdout", "subset", "encoding", "holdout_share", "validation_share"):
            if self.is_generated and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"'{self.name}' generates its tasks, so it takes no {key}")
        if self.options and not self.is_reasoning_gym:
            raise ValueError(f"only a source that begins with '{gym.PREFIX}' takes options")
        if self.columns and self.is_reasoning_gym:
            raise ValueError(f"'{self.name}' takes no columns")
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

    def conflicts(self, tasks: Tasks) -> dict[tuple[str, ...], str]:
        known = {name for entry in tasks.entries for name in (entry.name, entry.label)}
        for key in ("families", "sources"):
            for name in set(getattr(self, key) or ()) - known:
                return {("tasks", key): f"'{name}' is not among the pipeline's tasks. {suggest(name, known)[:-1]}"}
        if not set(self.levels or ()) <= set(tasks.levels):
            return {("tasks", "levels"): f"a phase chooses among the pipeline's levels, which are {tasks.levels}"}
        return {}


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
    mastery: Annotated[Number, Field(gt=0, le=1)] = 0.95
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


MAX_TASKS_PER_FAMILY = 5000
Perturbation = Literal["embedding", "typos", "case", "reordered", "irrelevant"]


class Model(Section):
    name: Text
    revision: Text | None = None
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    fast_path: bool = True
    quantization: Literal["nf4"] | None = None
    activation_checkpointing: bool = False
    parallel: Literal["ddp", "fsdp"] = "ddp"


class Lora(Section):
    enabled: bool = True
    rank: Annotated[Integer, Field(ge=1, le=1024)] = 8
    alpha: Count = 16
    targets: Annotated[list[Text], Field(min_length=1), *Listed] | None = None
    start: Text | None = None


class Training(Optimiser):
    prompts_per_round: Count = 8
    micro_batch_tokens: Count | None = None
    max_rounds_without_signal: Count = 3
    whitening: bool = False

    @property
    def prompts_a_minibatch(self) -> int:
        return max(1, self.prompts_per_round // self.minibatches)


class Ema(Section):
    enabled: bool = False
    tau: Annotated[Number, Field(gt=0, le=1)] = 0.05


class Evaluation(Validation):
    size: Count = 300
    validation_size: Count = 96
    every: Count = 5
    k: Annotated[Integer, Field(ge=1, le=4096)] = 4
    temperature: Annotated[Number, Field(ge=0.01, le=100)] = 1.0
    perturbations: Annotated[list[Perturbation], *Listed] | None = None
    epsilon: Positive = 0.075


class Promotion(Section):
    size: Count = 300
    significance: Annotated[Number, Field(gt=0, le=1)] = 0.05


class TextSettings(Pipeline):
    """`TextPipeline` adds the algorithm and the phases."""

    model: Model
    lora: Lora = Lora()
    tasks: Tasks = Tasks()
    reward: Reward = Reward()
    episodes: Episodes = Episodes()
    curriculum: Curriculum = Curriculum()
    prompt: Prompt = Prompt()
    sampler: Sampler = Sampler()
    training: Training = Training()
    ema: Ema = Ema()
    evaluation: Evaluation = Evaluation()
    retention: Retention = Retention()
    benchmarks: Benchmarks = Benchmarks()
    plateau: Plateau = Plateau()
    schedule: Schedule = Schedule()
    promotion: Promotion = Promotion()

    @model_validator(mode="before")
    @classmethod
    def _examples_may_be_a_file(cls, values: Any) -> Any:
        """A file in `prompt.examples` is one of solved episodes, each of one turn or more."""
        prompt = values.get("prompt") if isinstance(values, dict) else None
        file = prompt.get("examples") if isinstance(prompt, dict) else None
        if not (isinstance(file, str) and re.search(r"\.[a-z]|/", file, re.IGNORECASE)):
            return values
        if not isinstance(episodes := values.get("episodes") or {}, dict):
            return values
        others = {key: value for key, value in values["prompt"].items() if key != "examples"}
        return values | {"prompt": others, "episodes": episodes | {"examples": file}}

    @model_validator(mode="before")
    @classmethod
    def _environment_is_the_source(cls, values: Any) -> Any:
        """As in TRL, `episodes.environment` makes the tasks where nothing else is named to."""
        if not isinstance(values, dict):
            return values
        episodes, tasks = values.get("episodes"), values.get("tasks") or {}
        environment = episodes.get("environment") if isinstance(episodes, dict) else None
        if not (isinstance(environment, str) and names_function(environment) and isinstance(tasks, dict)):
            return values
        has_tasks = tasks.get("sources") or tasks.get("families")
        return values if has_tasks else values | {"tasks": tasks | {"sources": [environment]}}

    @property
    def groups_a_round(self) -> int:
        return self.training.prompts_per_round

    @property
    def subject(self) -> str:
        return self.model.name

    @property
    def saved_policies(self) -> tuple[str, ...]:
        return ("final", "best", "ema") if self.ema.enabled else ("final", "best")

    @property
    def has_turns(self) -> bool:
        """Whether tools or an environment may answer the model, so that an episode can have several turns."""
        return self.episodes.has_tools or any(entry.is_environment for entry in self.tasks.entries)

    @property
    def text_environments(self) -> tuple[str, ...]:
        """The sources that take steps. `episodes.environment` may be a source too, and takes none."""
        names = (entry.name for entry in self.tasks.entries if entry.is_environment)
        return tuple(name for name in names if name != self.episodes.environment)

    @property
    def most_own_tokens(self) -> int:
        """The most tokens that the model may sample in one episode."""
        if not self.has_turns:
            return self.sampler.max_new_tokens
        in_all_turns = self.episodes.max_turns * self.sampler.max_new_tokens
        return min(in_all_turns, self.episodes.max_tokens or in_all_turns)

    @property
    def retention_prompt(self) -> Prompt:
        return self.retention.prompt or self.prompt

    @property
    def tis_cap(self) -> float | None:
        """None where the sampler is the trainer's own model, and needs no correction."""
        return self.sampler.tis_cap if self.sampler.name == "vllm" else None

    @property
    def training_seed(self) -> int:
        """For the training tasks and their samples."""
        return self.seed if self.tasks.seed is None else self.tasks.seed


# For a function that returns changed settings of the class that it was given.
AnyText = TypeVar("AnyText", bound=TextSettings)
