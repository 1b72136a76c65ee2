"""A language model's pipeline: its algorithm, its phases, and which values conflict."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, get_args

from pydantic import AfterValidator, model_validator

from verigrad.algorithms.grpo import Grpo
from verigrad.algorithms.registry import AnyAlgorithm
from verigrad.algorithms.robustness import Robustness
from verigrad.config.overrides import merge
from verigrad.config.text_settings import (
    MAX_TASKS_PER_FAMILY,
    Perturbation,
    PhaseTasks,
    Prompt,
    Tasks,
    TextSettings,
    Training,
)
from verigrad.config.values import IS_STORED, Count, Integer, Section, check_name
from verigrad.types import KindName, Metric


def _is_zero(count: int) -> int:
    if count:
        raise ValueError("a phase shows the pipeline's solved examples, or with 0 none of them")
    return count


class PhasePrompt(Section):
    examples: Annotated[Integer, AfterValidator(_is_zero)] | None = None


class Phase(Section):
    rounds: Count = 20
    tasks: PhaseTasks = PhaseTasks()
    prompt: PhasePrompt = PhasePrompt()
    algorithm: AnyAlgorithm = Grpo()
    training: Training = Training()


class TextPipeline(TextSettings):
    algorithm: AnyAlgorithm = Grpo()
    phases: dict[Annotated[str, AfterValidator(check_name)], Phase] = {}

    kind: ClassVar[KindName] = "text"
    score: ClassVar[str] = "validation_accuracy"

    @model_validator(mode="before")
    @classmethod
    def _phases_inherit(cls, values: Any) -> Any:
        """From the values as they were written, so that one algorithm's defaults do not pass to another."""
        if IS_STORED.get() or not isinstance(values, dict) or not isinstance(phases := values.get("phases"), dict):
            return values
        shared = {key: values[key] for key in ("rounds", "algorithm", "training") if key in values}
        whole = {
            name: merge(shared, own or {}, cls) if isinstance(own or {}, dict) else own for name, own in phases.items()
        }
        return values | {"phases": whole}

    def in_phase(self, name: str | None) -> Self:
        """The settings that hold while that phase runs. None is the one phase of a pipeline that names none."""
        if name is None:
            return self
        phase = self.phases[name]
        prompt = self.prompt if self.shows_examples_in(name) else self.prompt.model_copy(update={"examples": 0})
        own = {**dict(phase), "tasks": phase.tasks.narrow(self.tasks), "prompt": prompt}
        return self.model_copy(update=own | {"phases": {}})

    def shows_examples_in(self, name: str | None) -> bool:
        return name is None or self.phases[name].prompt.examples is None

    @property
    def samples_a_draw(self) -> int:
        """What a draw takes from `max_samples`, whether its answers are sampled or given."""
        return self.training.prompts_per_round * self.algorithm.group_size

    @property
    def robustness(self) -> Robustness | None:
        return self.algorithm.attack

    @property
    def perturbations(self) -> list[str]:
        """What the hold-out is also scored under: unless stated, everything if any phase trains under attack."""
        if self.evaluation.perturbations is not None:
            return list(self.evaluation.perturbations)
        return list(get_args(Perturbation)) if any(each.robustness for each in self.by_phase.values()) else []

    @property
    def method(self) -> str:
        """Such as "SFT, then GRPO"."""
        return ", then ".join(phase.algorithm.title for phase in self.by_phase.values())

    @property
    def metrics(self) -> dict[str, Metric]:
        return {name: each for phase in self.by_phase.values() for name, each in phase.algorithm.all_metrics().items()}

    @property
    def needs_own_rollouts(self) -> bool:
        """Whether it trains on the accepted answers of the phases before it."""
        return self.algorithm.given == ("rollouts", None)

    @classmethod
    def home_of(cls, key: str, section: type[Section]) -> str | None:
        is_of_pipeline = section in (Phase, PhaseTasks) and key in (*cls.model_fields, *Tasks.model_fields)
        if is_of_pipeline or (section is PhasePrompt and key in Prompt.model_fields):
            return f"It holds for the whole pipeline. Here a phase may set {', '.join(section.model_fields)}."
        return None

    def overruled(self, written: dict[str, Any]) -> dict[tuple[str, ...], tuple[str, Any]]:
        places: dict[tuple[str, ...], tuple[Any, Any]] = {(): (self, written)}
        places |= {("phases", name): (phase, written["phases"][name] or {}) for name, phase in self.phases.items()}
        return {
            (*place, "algorithm", key): (cause, getattr(section.algorithm, key))
            for place, (section, values) in places.items()
            for key, cause in section.algorithm.overruled(values.get("algorithm") or {}).items()
        }

    def conflicts(self) -> dict[tuple[str, ...], str]:
        """Keys whose value is in range, but does not go with another section's."""
        found: dict[tuple[str, ...], str] = {}
        entries = self.tasks.entries
        most = MAX_TASKS_PER_FAMILY * len(entries)
        for section, key in [("evaluation", "size"), ("evaluation", "validation_size"), ("promotion", "size")]:
            if getattr(getattr(self, section), key) > most and any(entry.is_generated for entry in entries):
                found[section, key] = f"the limit is {MAX_TASKS_PER_FAMILY:,} tasks a family, so {most:,} here"
        found |= self._model_conflicts() | self._retention_conflicts()
        if self.tasks.steps and {".", ". "} & set(self.sampler.stop):
            found["tasks", "steps"] = "a full stop in sampler.stop would end every answer after its first step"
        if not self.shows_examples_in(first := next(iter(self.by_phase))):
            cause = "the first phase has the pipeline's own prompt. Set prompt.examples there"
            found["phases", str(first), "prompt", "examples"] = cause
        has_sampled = False
        for name, phase in self.by_phase.items():
            own = phase._algorithm_conflicts(has_sampled)
            if phase.robustness and phase.robustness.follows_run_length and self._may_end_at_any_round:
                cause = "max_samples may end the run before its schedules. Give algorithm.robustness.max_updates"
                own["algorithm", "robustness"] = cause
            if phase.training.decay_fraction and self._may_end_at_any_round:
                own["training", "decay_fraction"] = (
                    "with phases or dynamic sampling, max_samples may end the run before its learning rate has decayed"
                )
            if name:
                own |= self.phases[name].tasks.conflicts(self.tasks)
            chooses = (phase.tasks.entries, phase.tasks.levels) != (entries, self.tasks.levels)
            if phase.algorithm.given and phase.algorithm.given.source == "rollouts" and chooses:
                own["tasks",] = "a phase on accepted rollouts takes them all, so it cannot choose among the tasks"
            found |= {(*(("phases", name) if name else ()), *path): cause for path, cause in own.items()}
            has_sampled |= not phase.algorithm.given
        return found

    @property
    def _may_end_at_any_round(self) -> bool:
        """Whether the budget can run out, after a number of rounds that is not known beforehand."""
        most = sum(each.rounds * each.samples_a_draw * each.algorithm.draws for each in self.by_phase.values())
        return most > (self.max_samples or most) and (bool(self.phases) or self.algorithm.draws > 1)

    def _model_conflicts(self) -> dict[tuple[str, ...], str]:
        model = self.model
        if not self.lora.enabled and model.quantization:
            return {("model", "quantization"): "weights in 4 bits cannot be trained, so it needs lora.enabled"}
        if model.parallel == "fsdp" and (model.quantization or not self.lora.enabled):
            return {("model", "parallel"): "fsdp needs lora.enabled, and does not go with model.quantization"}
        if model.parallel == "fsdp" and (
            "embedding" in self.perturbations or any(phase.robustness for phase in self.by_phase.values())
        ):
            return {("model", "parallel"): "fsdp does not go with an attack on the embeddings"}
        if self.sampler.overlap and self.has_turns:
            return {
                ("sampler", "overlap"): "an episode's turns would come from different weights, so it cannot overlap"
            }
        if self.sampler.overlap and self.sampler.name == "local":
            return {("sampler", "overlap"): "the local sampler is the trainer's own model. It needs vLLM"}
        return {}

    def _retention_conflicts(self) -> dict[tuple[str, ...], str]:
        retention = self.retention
        trained = {(Path(entry.name), entry.subset) for entry in self.tasks.entries}
        for entry in retention.sources:
            if (Path(entry.name), entry.subset) in trained:
                return {("retention", "sources"): f"'{entry.label}' is among the tasks that the pipeline trains on"}
        if retention.size > MAX_TASKS_PER_FAMILY and any(entry.is_generated for entry in retention.sources):
            return {("retention", "size"): f"the limit is {MAX_TASKS_PER_FAMILY:,} tasks a family"}
        return {}

    def _algorithm_conflicts(self, has_sampled: bool) -> dict[tuple[str, ...], str]:
        draw = self.samples_a_draw
        if own := self.algorithm.conflicts(self):
            return {("algorithm", *key.split(".")): cause for key, cause in own.items()}
        if self.needs_own_rollouts and not has_sampled:
            return {("algorithm", "data"): "it needs algorithm.run, or an earlier phase that samples"}
        if self.max_samples is not None and self.max_samples < draw:
            return {("training", "prompts_per_round"): f"a round takes {draw:,} samples, which is over max_samples"}
        return self.robustness.conflicts(self.training.prompts_a_minibatch, "prompts") if self.robustness else {}
