"""Fit the keys that a pipeline does not state to its task files, its model and its device.

No rule reads a held-back row or a clock, so one machine always gives the same values.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from statistics import fmean
from typing import Any

from verigrad.algorithms.registry import find_algorithm
from verigrad.config.values import is_stated, with_default
from verigrad.envs.sources.covering import covering_examples, in_covering_order, is_solved, survey
from verigrad.envs.sources.examples import read_examples
from verigrad.envs.sources.mix import files_of, retention_sets, task_source
from verigrad.loop.kind import Fitted
from verigrad.model.vllm.discovery import has_gpu
from verigrad.problems.verifiers.auto import Auto
from verigrad.problems.verifiers.cells import with_columns
from verigrad.text.settings import TextPipeline
from verigrad.types import Task

# A value and the reason for it, or None to keep the plain default.
_Choice = tuple[Any, str] | None
_Rule = Callable[[TextPipeline], _Choice]

# Each pair is for a CPU and for a GPU.
_TOKENS_OF_EXAMPLES = 768, 2048
_FREE_ANSWER = 256, 1024
_THOUGHT = 1024, 4096

_USUAL_EXAMPLES, _MOST_EXAMPLES, _ROWS_AN_EXAMPLE = 3, 30, 4
# What a chat template puts around a question and its answer.
_TOKENS_A_TURN = 10
_ROOM_TO_SPARE, _SHARE_TO_FIT = 1.5, 0.98
# An answer is an outlier if it has so many times the tokens that nearly all fit in, and so many more.
_TIMES_THE_USUAL, _SPARE_TOKENS = 3, 64
_GROUP, _PROMPTS, _MINIBATCHES = 8, 16, 4
# Labels are cheap to sample. With small groups, a model soon stops trying some of them, and then never learns those.
_TOKENS_OF_A_LABEL, _GROUP_OF_LABELS = 6, 32
_FEWEST_ROUNDS, _MOST_ROUNDS, _MOST_TASKS_ON_A_CPU = 10, 200, 640
_FEWEST_SCORED = {"holdout": 100, "validation": 48}
# Tokens times weights. Two CPU cores get through these in a few minutes.
_WORK_OF_TRAINING, _WORK_OF_SCORING = 2.7e13, 0.7e13
# The settings that learned soonest have been tried on no larger model.
_MOST_WEIGHTS_TUNED_FOR = 4e8
_TUNED_ALGORITHM = "maxrl"
_TUNED = {"learning_rate": 1.5e-3, "warmup_updates": 1, "decay_fraction": 1.0, "adam_beta1": 0.8, "whitening": True}
_WHY_TUNED = "it learned soonest on a small model"


def fit(config: TextPipeline, fixed: Sequence[str] = ()) -> tuple[TextPipeline, Fitted]:
    """The pipeline with fitted values, which still count as not stated. No key in a `fixed` section is fitted."""
    if config.has_turns or any(entry.is_generated for entry in config.tasks.entries):
        return config, {}
    # A file that cannot be trained on is refused in its own words.
    task_source(config)
    rules, reasons = _Rules(config), {}
    steps: list[tuple[str | None, str, _Rule]] = [
        (None, "reward.verifiers", rules.verifiers),
        (None, "prompt.examples", rules.examples),
        (None, "sampler.max_new_tokens", rules.answer_length),
        (None, "sampler.stop", rules.stop),
        (None, "retention.max_new_tokens", rules.retention_length),
        (None, "retention.stop", rules.retention_stop),
        *((phase, key, rule) for phase in config.by_phase for key, rule in rules.of_training().items()),
        (None, "evaluation.k", rules.samples_of_holdout),
        (None, "evaluation.size", rules.holdout),
        (None, "evaluation.validation_size", rules.validation),
    ]
    for phase, key, rule in steps:
        path = (*(("phases", phase) if phase else ()), *key.split("."))
        is_given = is_stated(config, (*path, "name") if key == "algorithm" else path)
        if is_given or key.partition(".")[0] in fixed or not (choice := rule(config.in_phase(phase))):
            continue
        fitted = with_default(config, path, choice[0])
        # What the pipeline states comes first.
        if not fitted.conflicts() and _spends_budget(fitted) >= _spends_budget(config):
            config, reasons[".".join(path)] = fitted, choice[1]
    return config, reasons


def _spends_budget(config: TextPipeline) -> bool:
    return not config.max_samples or config.max_samples % config.samples_a_draw == 0


def _room_for(longest: int) -> int:
    """Tokens for any answer that is like references of up to this length, and its end."""
    return 4 * math.ceil(_ROOM_TO_SPARE * longest / 4) + 4


def _long_one(lengths: Iterable[int]) -> int:
    """Nearly all are no longer than this."""
    ordered = sorted(lengths) or [0]
    return ordered[int(_SHARE_TO_FIT * (len(ordered) - 1))]


def _minibatches_for(prompts: int) -> int:
    """None has fewer than four prompts."""
    return max(1, min(_MINIBATCHES, prompts // 4))


class _Rules:
    """Each rule is given the settings as the earlier ones left them. Files and tokenizers are read only if needed."""

    def __init__(self, config: TextPipeline) -> None:
        self._config = config
        # By the number of solved examples. Choosing those goes through the whole survey.
        self._prefixes: dict[int, int] = {}

    def of_training(self) -> dict[str, _Rule]:
        return {
            "algorithm": self.algorithm,
            "algorithm.group_size": self.group_size,
            "training.prompts_per_round": self.prompts_per_round,
            "training.minibatches": self.minibatches,
            **{f"training.{key}": self._tuned(value) for key, value in _TUNED.items()},
            "rounds": self.rounds,
        }

    def verifiers(self, config: TextPipeline) -> _Choice:
        chosen = Counter[str]()
        for entry in config.tasks.entries:
            tasks = [] if entry.verifiers else self._surveys[entry.label]
            chosen.update(map(Auto(tasks), map(with_columns, tasks)))
        names = ", and for fewer rows ".join(name for name, _ in chosen.most_common())
        return (config.reward.verifiers, f"it takes {names}") if chosen else None

    def examples(self, config: TextPipeline) -> _Choice:
        if config.episodes.examples:
            return None
        room = _TOKENS_OF_EXAMPLES[self._on_gpu]
        if context := self._model.context:
            room = min(room, (context - self._long_question) // 2)
        count, hidden = 0, 0
        for tasks in self._surveys.values():
            most = min(_MOST_EXAMPLES, max(1, len(tasks) // _ROWS_AN_EXAMPLE))
            tokens, taken, never_shown = 0, 0, 0
            for task, traits in itertools.islice(in_covering_order(tasks), most):
                tokens += self._tokens_of_example(task)
                # Without one, nothing would show the form of an answer.
                if taken and (tokens > room or (taken >= _USUAL_EXAMPLES and not never_shown)):
                    break
                taken, never_shown = taken + 1, len(traits)
            count, hidden = max(count, taken), hidden + never_shown
        if not count:
            return None
        if hidden:
            return (
                count,
                f"as many as fit: {hidden:,} categories, labels or recurring words are not shown",
            )
        return count, "they show each category and each common kind of answer"

    def answer_length(self, config: TextPipeline) -> _Choice:
        tokens, longest = self._enough, self._longest_answer
        reason = f"the longest answer has {longest:,} token{'s' * (longest != 1)}"
        if outliers := len(self._all_solved) - len(self._solved):
            reason += f", not counting {outliers:,} far longer than the others"
        if "{reasoning_steps}" not in config.prompt.answer and any(task["reasoning_steps"] for task in self._solved):
            reason += '. For the rows\' reasoning too, set prompt.answer: "{reasoning_steps}\\n#### {answer}"'
        if not self._shows_the_form(config):
            tokens = max(tokens, _FREE_ANSWER[self._on_gpu])
            reason = "no solved example shows how long an answer is"
        if self._thinks:
            tokens, reason = tokens + _THOUGHT[self._on_gpu], f"{reason}, and the model thinks first"
        if self._model.context:
            after_examples = self._model.context - self._prefix(config)
            # Where long questions and long answers cannot both fit, each has half.
            room = max(after_examples - self._long_question, min(self._enough, after_examples // 2), 1)
            if tokens > room:
                tokens, reason = room, "the model's context has no room for more"
        return max(tokens, config.sampler.min_new_tokens), reason

    def stop(self, config: TextPipeline) -> _Choice:
        if not self._shows_the_form(config):
            return None
        # A pipeline that gives this much room wants more than the references show, such as reasoning.
        if is_stated(config, ("sampler", "max_new_tokens")) and config.sampler.max_new_tokens > 3 * self._enough:
            return None
        if any("\n" in config.prompt.answered(task) for task in self._solved):
            return [], "some answers have several lines"
        return ["\n"], "every answer is one line"

    def retention_length(self, config: TextPipeline) -> _Choice:
        """The sampler's length, which it would take, suits other tasks."""
        if not config.retention.sources or is_stated(config, ("sampler", "max_new_tokens")):
            return None
        sets, prompt = retention_sets(config), config.retention_prompt
        longest = self._longest_usual(self._lengths(map(prompt.answered, sets.tasks.to_pylist())))
        tokens = _room_for(longest) if prompt.examples and longest else _FREE_ANSWER[self._on_gpu]
        tokens += _THOUGHT[self._on_gpu] * self._thinks
        return min(tokens, (self._model.context or 2 * tokens) // 2), "the retention sets have answers of their own"

    def retention_stop(self, config: TextPipeline) -> _Choice:
        if not config.retention.sources or is_stated(config, ("sampler", "stop")):
            return None
        return [], "the retention sets have answers of their own"

    def algorithm(self, config: TextPipeline) -> _Choice:
        """Any key but the group's size was written for GRPO."""
        stated, tuned = config.algorithm.model_dump(exclude_unset=True), find_algorithm(_TUNED_ALGORITHM)
        if tuned and stated.keys() <= {"group_size"} and self._is_tuned_for(config):
            return tuned(**stated), _WHY_TUNED
        return None

    def group_size(self, config: TextPipeline) -> _Choice:
        if config.algorithm.given:
            return None
        if self._has_short_answers(config):
            return _GROUP_OF_LABELS, "short answers are cheap, and a rare right one is then still found"
        return _GROUP, "longer answers cost more each"

    def prompts_per_round(self, config: TextPipeline) -> _Choice:
        if self._on_gpu:
            return 2 * _PROMPTS, "there is a GPU"
        for prompts in (2 * _PROMPTS, _PROMPTS) if self._has_short_answers(config) else (_PROMPTS,):
            if _FEWEST_ROUNDS * self._work_of_a_round(config, prompts) <= _WORK_OF_TRAINING:
                return prompts, "such a round is quick on a CPU"
        return _PROMPTS // 2, "a larger round would be slow on a CPU"

    def minibatches(self, config: TextPipeline) -> _Choice:
        count = _minibatches_for(config.training.prompts_per_round)
        return count, f"an update has {config.training.prompts_per_round // count} prompts"

    def _tuned(self, value: object) -> _Rule:
        def rule(config: TextPipeline) -> _Choice:
            is_tuned = config.algorithm.name == _TUNED_ALGORITHM and self._is_tuned_for(config)
            return (value, _WHY_TUNED) if is_tuned else None

        return rule

    def rounds(self, config: TextPipeline) -> _Choice:
        if config.max_samples:
            return None
        prompts = config.training.prompts_per_round
        if self._on_gpu:
            wanted = math.ceil(2 * self._rows("train") / prompts)
        else:
            affordable = int(_WORK_OF_TRAINING / self._work_of_a_round(config, prompts))
            wanted = min(affordable, _MOST_TASKS_ON_A_CPU // prompts)
        rounds = min(_MOST_ROUNDS, max(_FEWEST_ROUNDS, wanted))
        return rounds, f"they draw {rounds * prompts:,} tasks from {self._rows('train'):,} training rows"

    def samples_of_holdout(self, config: TextPipeline) -> _Choice:
        tasks = min(config.evaluation.size, self._rows("holdout"))
        if self._on_gpu or tasks <= self._scorable(config, 1 + config.evaluation.k):
            return None
        return 1, "more samples of each hold-out task would be slow on a CPU"

    def holdout(self, config: TextPipeline) -> _Choice:
        return self._split(config, "holdout", config.evaluation.size, 1 + config.evaluation.k)

    def validation(self, config: TextPipeline) -> _Choice:
        # It is scored several times as often as the hold-out.
        return self._split(config, "validation", config.evaluation.validation_size, 4)

    def _split(self, config: TextPipeline, split: str, usual: int, answers: int) -> _Choice:
        """A size is the most that is scored, so one over the rows of today's file leaves room for it to grow."""
        rows = self._rows(split)
        size = usual if self._on_gpu else max(_FEWEST_SCORED[split], self._scorable(config, answers))
        if size < min(rows, usual):
            return size, f"scoring more of the split's {rows:,} rows would be slow on a CPU"
        return usual, f"of the split's {rows:,} rows" if rows > usual else f"at most, and the split has {rows:,} rows"

    def _shows_the_form(self, config: TextPipeline) -> bool:
        """Whether the model's answers will be like the references. Pairs and another run's answers need not be."""
        given = (phase.algorithm.given for phase in self._config.by_phase.values())
        if any(each and each.source != "references" and each.path for each in given):
            return False
        has_examples = config.prompt.examples or config.episodes.examples
        return bool(has_examples and self._solved and not any(task.get("transcript") for task in self._solved))

    def _has_short_answers(self, config: TextPipeline) -> bool:
        return self._usual_answer(config) <= _TOKENS_OF_A_LABEL

    def _is_tuned_for(self, config: TextPipeline) -> bool:
        return config.lora.enabled and self._model.weights <= _MOST_WEIGHTS_TUNED_FOR

    def _work_of_a_round(self, config: TextPipeline, prompts: int) -> float:
        """The solved examples are computed once for each update, and a question once for its group."""
        a_group = fmean(self._questions) + config.algorithm.group_size * self._usual_answer(config)
        return self._model.weights * (prompts * a_group + _minibatches_for(prompts) * self._prefix(config))

    def _scorable(self, config: TextPipeline, answers: int) -> int:
        a_task = fmean(self._questions) + answers * self._usual_answer(config)
        return int(_WORK_OF_SCORING / self._model.weights / a_task)

    def _usual_answer(self, config: TextPipeline) -> float:
        longest = config.sampler.max_new_tokens
        is_like_references = self._shows_the_form(config) and not self._thinks
        return min(longest, 1 + fmean(self._answers)) if is_like_references else longest / 2

    def _prefix(self, config: TextPipeline) -> int:
        """The tokens of the system message and the solved examples."""
        count = config.prompt.examples
        if count not in self._prefixes:
            covering = (covering_examples(tasks, count) for tasks in self._surveys.values())
            examples = [read_examples(config)] if config.episodes.examples else covering
            system = self._lengths([config.prompt.system or ""])[0] + _TOKENS_A_TURN
            self._prefixes[count] = system + max(sum(map(self._tokens_of_example, each)) for each in examples)
        return self._prefixes[count]

    def _tokens_of_example(self, task: Task) -> int:
        prompt = self._config.prompt
        return _TOKENS_A_TURN + sum(self._lengths([prompt.asked(task), self._solution(task)]))

    def _solution(self, task: Task) -> str:
        return task.get("transcript") or self._config.prompt.answered(task)

    def _lengths(self, texts: Iterable[str]) -> list[int]:
        encode = self._model.tokenizer.encode
        return [len(encode(text, add_special_tokens=False, verbose=False)) for text in texts]

    def _within_context(self, lengths: list[int]) -> list[int]:
        """Those that the model could take at all. If there are none, a later check says so."""
        return [each for each in lengths if each < (self._model.context or math.inf)] or lengths

    def _longest_usual(self, answers: list[int]) -> int:
        """The longest but for outliers, room for which would slow every round and leave prompts none."""
        possible = self._within_context(answers)
        most = _TIMES_THE_USUAL * _long_one(possible) + _SPARE_TOKENS
        return max((each for each in possible if each <= most), default=0)

    def _rows(self, split: str) -> int:
        return sum(file.sizes()[split] for file in files_of(self._config).values())

    @cached_property
    def _surveys(self) -> dict[str, list[Task]]:
        return {label: survey(file, file.sizes()["train"]) for label, file in files_of(self._config).items()}

    @cached_property
    def _all_solved(self) -> list[tuple[Task, int]]:
        """Each with the tokens of its answer."""
        tasks = [*read_examples(self._config), *filter(is_solved, itertools.chain(*self._surveys.values()))]
        return list(zip(tasks, self._lengths(map(self._solution, tasks)), strict=True))

    @cached_property
    def _longest_answer(self) -> int:
        """Each source has its own outliers, so a small one with long answers still gets room for them."""
        by_source = defaultdict(list)
        for task, tokens in self._all_solved:
            by_source[task["source"]].append(tokens)
        return max(map(self._longest_usual, by_source.values()), default=0)

    @cached_property
    def _solved(self) -> list[Task]:
        return [task for task, tokens in self._all_solved if tokens <= self._longest_answer]

    @cached_property
    def _answers(self) -> list[int]:
        return [tokens for _, tokens in self._all_solved if tokens <= self._longest_answer]

    @property
    def _enough(self) -> int:
        return _room_for(self._longest_answer)

    @cached_property
    def _questions(self) -> list[int]:
        """With any conversation before them."""
        tasks = itertools.chain(*self._surveys.values())
        asked = self._lengths(task.get("messages") or self._config.prompt.asked(task) for task in tasks)
        return self._within_context([tokens + _TOKENS_A_TURN for tokens in asked])

    @property
    def _long_question(self) -> int:
        """Not the longest, since training skips a row that does not fit."""
        return _long_one(self._questions)

    @cached_property
    def _model(self) -> Any:
        from verigrad.model.loading import outline_of

        return outline_of(self._config.model)

    @cached_property
    def _thinks(self) -> bool:
        from verigrad.model.chat_template import template_of

        prompt, template = self._config.prompt, template_of(self._model.tokenizer)
        is_off = any("think" in name and value is False for name, value in prompt.template_options.items())
        return bool(prompt.chat and template.source and template.marks) and not is_off

    @cached_property
    def _on_gpu(self) -> bool:
        return self._config.model.device != "cpu" and has_gpu()
