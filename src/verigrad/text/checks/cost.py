"""The time and memory that a run will need, scaled up from the tokens that the probe computed."""

import itertools
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from statistics import fmean

from verigrad.algorithms.robustness import Robustness
from verigrad.model.budgets import batch_tokens, cache_bytes_a_token, total_memory
from verigrad.model.fast.prefix_tree import shared_length
from verigrad.store.tables import make_table
from verigrad.text.checks.answers import TOKENS_A_CALL, Probe
from verigrad.text.long_prompts import fits
from verigrad.text.runtime import TextRuntime
from verigrad.text.splits import draw_split
from verigrad.types import Episode, Finding, Row
from verigrad.util.memory import peak_memory

_NEARLY_FULL = 0.85
_A_DAY = 86400


def check_cost(runtime: TextRuntime, found: Probe) -> Iterator[Finding]:
    """Trains on a little, so the runtime is of no use after."""
    seconds, device = _Estimate(runtime, found), runtime.learner.device
    in_sampling = peak_memory(device) + unfilled_cache(runtime)
    config, a_round = runtime.pipeline, seconds.a_round()
    validations = 1 + -(-config.total_rounds // config.evaluation.every)
    scoring = validations * seconds.scoring("validation", 0)
    scoring += (2 + config.ema.enabled) * seconds.scoring("holdout", config.evaluation.k)
    total = config.total_rounds * a_round + scoring
    in_phase = f", as in the phase {runtime.phase.name}" if runtime.phase.name else ""
    evidence = (
        f"That is {config.total_rounds} rounds of {_duration(a_round)}{in_phase}, and {_duration(scoring)} of scoring"
    )
    extras = {"benchmarks": config.benchmarks.sets, "perturbations": config.perturbations}
    left_out = " and ".join(name for name, asked in extras.items() if asked)
    yield Finding(
        "time",
        f"The run will take about {_duration(total)}.",
        f"{evidence}, without the {left_out}." if left_out else f"{evidence}.",
        "To shorten it, lower rounds, sampler.max_new_tokens or evaluation.size." if total > _A_DAY else "",
        alarm=False,
    )
    peak, room = max(in_sampling, peak_memory(device)), total_memory(device)
    is_tight = peak > _NEARLY_FULL * room
    yield Finding(
        "memory",
        f"The run will need about {peak / 2**30:.1f} GiB.",
        f"That is for a full batch of answers or a training step, and the {device.type.upper()} has "
        f"{room / 2**30:.0f} GiB. Prefect adds about 0.3 GiB.",
        "Lower training.micro_batch_tokens and sampler.batch_tokens, or use a smaller model." if is_tight else "",
        alarm=is_tight,
    )


class _Estimate:
    def __init__(self, runtime: TextRuntime, found: Probe) -> None:
        self._runtime, self._groups = runtime, found.groups
        rows = found.rows
        self._sampling_a_token = found.sampling_seconds / sum(
            self._tokens_of(itertools.chain(*call)) for call in found.calls
        )
        self._verifying_an_answer = found.verifying_seconds / len(rows)
        self._answer_length = fmean(len(row["completion_ids"]) for row in rows)

    def a_round(self) -> float:
        config, training = self._runtime.config, self._runtime.config.training
        tasks = self._runtime.stages.generate_tasks(self._runtime, 1, 0).to_pylist()
        answers = fmean(self._tokens_of(group) - len(group[0].prompt_ids) for group in self._groups)
        tokens = self._tokens(map(self._runtime.renderer.prompt_ids, tasks)) + len(tasks) * answers
        drawing = tokens * self._sampling_a_token + len(tasks) * config.algorithm.group_size * self._verifying_an_answer
        signal = max(fmean(config.algorithm.has_signal(self._groups)), 1 / 10)
        draws = min(1 / signal, config.algorithm.draws)
        # Some algorithms do not compute a group that has no signal.
        without_signal = replace(self._groups[0][0], advantage=0.0, teacher_prompt_ids=[0])
        trained = 1 if config.algorithm.select([without_signal]) else draws * signal
        return draws * drawing + training.epochs * trained * tokens * self._training_a_token()

    def scoring(self, split: str, samples: int) -> float:
        drawn = draw_split(self._runtime.pipeline, split).to_pylist()
        tasks = [task for task in drawn if fits(self._runtime.renderer, task)]
        answers = len(tasks) * (1 + samples)
        tokens = self._tokens(map(self._runtime.renderer.prompt_ids, tasks)) + answers * self._answer_length
        return tokens * self._sampling_a_token + answers * self._verifying_an_answer

    def _training_a_token(self) -> float:
        """On as many rows as fill one micro-batch, which also brings memory to its peak."""
        runtime = self._runtime
        rows: list[Episode] = []
        for episode in sorted(itertools.chain(*self._groups), key=lambda each: list(each.prompt_ids)):
            if len(rows) > 1 and self._tokens_of([*rows, episode]) > runtime.learner.budget.tokens:
                break
            rows.append(episode)
        # Whatever their verdicts, every algorithm gets what it needs to compute all of them.
        batch = [
            vars(episode)
            | {"group": 0, "sample": index, "shaped_reward": index % 2, "advantage": (-1) ** index}
            | {"pair": index // 2 if index // 2 < len(rows) // 2 else None, "teacher_prompt_ids": episode.prompt_ids}
            for index, episode in enumerate(rows)
        ]
        # These rows are one group, so they are attacked all together or not at all.
        seconds = self._time_training(batch, None)
        if attack := runtime.config.robustness:
            attacked = self._time_training(batch, attack.model_copy(update={"adversarial_ratio": 1}))
            seconds += attack.adversarial_ratio * (attacked - seconds)
        return seconds / self._tokens_of(rows) / runtime.config.training.epochs

    def _time_training(self, batch: list[Row], robustness: Robustness | None) -> float:
        runtime = self._runtime
        if runtime.config.robustness:
            runtime.learner.algorithm = runtime.config.algorithm.model_copy(update={"robustness": robustness})
        started = time.perf_counter()
        runtime.stages.train(runtime, runtime.phase.rounds_before + 1, make_table("batch", batch))
        return time.perf_counter() - started

    def _tokens_of(self, episodes: Iterable[Episode]) -> int:
        return self._tokens((*each.prompt_ids, *each.completion_ids) for each in episodes)

    def _tokens(self, sequences: Iterable[tuple[int, ...]]) -> int:
        """The fast path computes a shared beginning once."""
        ordered = sorted(sequences)
        shared = (
            sum(itertools.starmap(shared_length, itertools.pairwise(ordered)))
            if self._runtime.learner.policy.fast
            else 0
        )
        return sum(map(len, ordered)) - shared


def unfilled_cache(runtime: TextRuntime) -> int:
    """Bytes of keys and values that a full batch of the local sampler holds, beyond those of the probe's calls."""
    config, policy = runtime.config, runtime.learner.policy
    if config.sampler.name != "local" or config.algorithm.given:
        return 0
    return max(0, batch_tokens(policy, config) - TOKENS_A_CALL) * cache_bytes_a_token(policy)


def _duration(seconds: float) -> str:
    for unit, length in (("days", _A_DAY), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} seconds"
