"""A comparison's runs: plan one for each arm and seed, run those that are not finished, and gather their results.

With a grid, a search first chooses one arm, which is then compared with the unchanged pipeline like any other.
"""

import contextlib
import contextvars
import logging
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Protocol

from verigrad.config.comparison import UNCHANGED
from verigrad.config.schema import Pipeline
from verigrad.config.text_settings import VerifierEntry
from verigrad.envs.rewards.judge import Judge
from verigrad.envs.rewards.listing import verifiers_of
from verigrad.envs.sources.mix import files_of
from verigrad.experiments.halving import Standings, halve, score_file, stops_of
from verigrad.experiments.plans import continuing, require_text, resolve_plan, variant_folder
from verigrad.experiments.workspace import Workspace
from verigrad.loop.plan import Plan, flatten
from verigrad.loop.resuming import split_for
from verigrad.loop.summary import read_curves
from verigrad.report.comparison_view import ComparisonView, FinishedRun
from verigrad.report.view import Results
from verigrad.store.files import DamagedError, read_json, replacing
from verigrad.store.integrity import is_whole
from verigrad.store.run_folder import RunFolder
from verigrad.store.side_inputs import changed_inputs
from verigrad.text.settings import TextPipeline
from verigrad.types import Row
from verigrad.util.errors import InputError, RunError
from verigrad.util.intervals import SIGNIFICANCE
from verigrad.util.paths import shown
from verigrad.util.processes import ChildProcess
from verigrad.util.redaction import hide

logger = logging.getLogger(__name__)

_BAD_INPUT = 2
# What decides the questions that the arms are scored on, and how.
_ALIKE = {
    "tasks": {"families", "sources", "levels", "steps"},
    # It adds to the tasks, and may say what is right.
    "episodes": {"environment"},
    "evaluation": {"seed", "size", "validation_size", "k", "temperature", "epsilon"},
}
_ALIKE_IN_CONTROL = {
    "environment": {"name", "options", "max_episode_steps", "normalize_observations"},
    "evaluation": {"seed", "size", "validation_size", "epsilon", "radii"},
}
_DRAWS = {
    "text": "training.prompts_per_round times algorithm.group_size",
    "control": "sampler.n_envs times sampler.n_steps",
}


@dataclass(frozen=True)
class ArmRun:
    arm: str
    seed: int
    # Its name is COMPARISON/ARM, which `verigrad run` takes too.
    plan: Plan
    folder: RunFolder
    # In a search, the samples after which it pauses and is scored on validation.
    stop: int | None = None

    def __str__(self) -> str:
        return f"{self.plan.name}, seed {self.seed}" + (f", to {self.stop:,} samples" if self.stop else "")

    @property
    def name(self) -> str:
        """What the train flow is given as its pipeline."""
        return f"{self.plan.name}@{self.stop}" if self.stop else self.plan.name

    @property
    def overrides(self) -> list[str]:
        return [f"seed={self.seed}"]

    @property
    def is_finished(self) -> bool:
        folder = self.folder
        if self.stop:
            # A damaged score is made again.
            with contextlib.suppress(DamagedError):
                return "score" in read_json(score_file(folder, self.stop)) and not changed_inputs(folder)
            return False
        if not folder.report.exists() or not is_whole(folder) or changed_inputs(folder):
            return False
        # One that other verifiers judged keeps its rounds, and is scored again.
        is_current = read_json(folder.config)["task_code"] == self.plan.code["task_code"]
        return is_current and read_json(folder.summary)["status"] == "completed"

    def split(self, name: str) -> list[Row]:
        """The tasks of a split that the run has, or will draw."""
        return list(split_for(self.plan, self.folder, name).to_pylist())


class Started(Protocol):
    """A run that is under way, in a process or on one of Prefect's workers."""

    def wait(self) -> int:
        """Wait until it ends, and return its exit status."""

    def terminate(self) -> None:
        """Stop it, unless it has ended."""


class Arms:
    def __init__(self, workspace: Workspace, name: str) -> None:
        """Plan every run, and refuse a comparison that would not be fair before any of it starts."""
        self.workspace, self.name = workspace, name
        self.declared = workspace.pipelines.comparison(name)
        self.reports = shown(workspace.root / "reports" / name)
        # Until a search has ended, the unchanged pipeline is the only arm that is known to be compared.
        arms = [UNCHANGED] if self.declared.grid else list(self.declared.arms)
        searched = list(self.declared.combinations) if self.declared.grid else []
        self.runs = [self._resolve(arm, seed) for seed in self.declared.seeds for arm in arms]
        self._trials = [self._resolve(arm, seed) for seed in self.declared.search_seeds for arm in searched]
        self._standings: Standings | None = None
        for run in (*self.runs, *self._trials):
            self._refuse_mixed_defaults(run)
        for run in (*self.runs[: len(arms)], *self._trials[: len(searched)]):
            self._refuse_unfair(run)

    @property
    def view(self) -> ComparisonView:
        return self.runs[0].plan.kind.comparison_view

    def _resolve(self, arm: str, seed: int) -> ArmRun:
        plan = resolve_plan(self.workspace.pipelines, f"{self.name}/{arm}", [f"seed={seed}"])
        # Other settings get another folder, so a changed arm is run again and the others are not.
        stem = self.workspace.root / "data" / "comparisons" / self.name / arm / f"seed-{seed}"
        folder = variant_folder(plan, shown(stem))
        return ArmRun(arm, seed, continuing(plan, folder), folder)

    def _refuse_mixed_defaults(self, older: ArmRun) -> None:
        """Raise if a stored run keeps an old default where another run takes today's."""
        for run in (*self.runs, *self._trials) if older.plan.newer_defaults else ():
            settings = flatten(run.plan.identity("holdout")) | flatten(run.plan.identity("train"))
            for key, default in older.plan.newer_defaults.items():
                if key in settings and settings[key] == default and key not in run.plan.stated:
                    old = flatten(older.plan.config.model_dump(mode="json")).get(key)
                    raise InputError(
                        f"{older.folder.path}: began when the default of {key} was {old}, and {run} would take "
                        f"{default}. State one of them in the comparison, so that all of its runs agree."
                    )

    def _refuse_unfair(self, run: ArmRun) -> None:
        config = run.plan.config
        first = self.runs[0]
        budget = self.declared.samples

        def refuse(path: tuple[str, ...], cause: str) -> None:
            raise InputError(f"{self.workspace.pipelines.place_of(run.plan.name, [], path)}: {cause}.")

        if config.kind != first.plan.config.kind:
            refuse(("environment",), f"only one of the arms {first.arm} and {run.arm} has an environment")
        own, expected = _scored_on(config), _scored_on(first.plan.config)
        path = next((path for path in own if own[path] != expected[path]), None)
        if path:
            refuse(path, f"{'.'.join(path)} differs between the arms {first.arm} and {run.arm}. Set it under 'shared'")
        if isinstance(config, TextPipeline) and not _judge_alike(config, require_text(first.plan.config, first.arm)):
            cause = f"reward.verifiers differs between the arms {first.arm} and {run.arm} in what says that an answer"
            refuse(("reward", "verifiers"), f"{cause} is right. Set it under 'shared'")
        if _unusable_rows(config) != _unusable_rows(first.plan.config):
            cause = f"only one of the arms {first.arm} and {run.arm} has a verifier that leaves out the rows without an"
            refuse(("reward", "verifiers"), f"{cause} answer, so their tasks differ. Fill in those rows or delete them")
        if self.declared.grid and config.score != first.plan.config.score:
            refuse(("algorithm",), f"a search needs one score, and only one of {first.arm} and {run.arm} is attacked")
        if config.evaluation.size < 2:
            refuse(("evaluation", "size"), "evaluation.size: an interval needs two tasks or more")
        if config.evaluation.seed is None:
            cause = "every seed must answer the same tasks, so it needs a number"
            refuse(("evaluation", "seed"), f"evaluation.seed: {cause}")
        # How many rounds the budget buys is not known beforehand.
        if config.phases and any(phase.algorithm.draws > 1 for phase in config.by_phase.values()):
            refuse(("phases",), f"dynamic sampling in {run.arm} could spend the samples of its later phases")
        if isinstance(config, TextPipeline) and config.tasks.seed is not None:
            refuse(("tasks", "seed"), "tasks.seed would give every seed the same training tasks and samples")
        planned = sum(each.rounds * each.samples_a_draw for each in config.by_phase.values())
        if config.phases and planned != budget:
            refuse(("phases",), f"the phases of {run.arm} take {planned:,} samples, and the budget is {budget:,}")
        if not config.phases and budget % config.samples_a_draw:
            cause = f"{budget:,} is no multiple of the {config.samples_a_draw:,} that {run.arm} draws at a time"
            refuse(("max_samples",), f"samples: {cause}, which is {_DRAWS[config.kind]}")

    def run(self, start: Callable[[ArmRun], Started], jobs: int) -> None:
        """Search if there is a grid, and then run the arms with every seed."""
        self.refuse_other_holdouts()
        if self.declared.grid:
            self._search(start, jobs)
        # A winner that is the unchanged pipeline shares its runs.
        self._run_all(list({run.folder.path: run for run in self.runs}.values()), start, jobs)

    def _search(self, start: Callable[[ArmRun], Started], jobs: int) -> None:
        """Choose the winner, and add its runs. Every decision follows from stored scores, so a resume repeats it."""

        def score(arms: Sequence[str], stop: int) -> dict[str, float | None]:
            logger.info("Searching among %d arms, up to %s samples.", len(arms), f"{stop:,}")
            trials = [replace(run, stop=stop) for run in self._trials if run.arm in arms]
            self._run_all(trials, start, jobs)
            means = {}
            for arm in arms:
                by_seed = [read_json(score_file(run.folder, stop))["score"] for run in trials if run.arm == arm]
                # Rounded, so that equal counts of right answers are a tie.
                means[arm] = None if None in by_seed else round(fmean(by_seed), 12)
                logger.info("%s: %s", arm, "diverged" if None in by_seed else self.view.score_cell(fmean(by_seed)))
            return means

        self._standings = halve(list(self.declared.combinations), self._stops, score)
        if not self._standings.ranked:
            raise RunError(f"{self.name}: every arm of the grid has diverged. Try lower learning rates.")
        winner = self._standings.ranked[0]
        logger.info("The search chose %s. It is now run beside the unchanged pipeline, on fresh seeds.", winner)
        references = [run for run in self.runs if run.arm == UNCHANGED]
        self.runs = []
        for unchanged in references:
            own = self._resolve(winner, unchanged.seed)
            is_same = own.plan.variant == unchanged.plan.variant
            self.runs += [unchanged, replace(unchanged, arm=winner) if is_same else own]

    @property
    def _stops(self) -> list[int]:
        draws = {run.arm: run.plan.config.samples_a_draw for run in self._trials}
        return stops_of(self.declared.samples, list(draws.values()), self.declared.halvings)

    def _run_all(self, runs: Sequence[ArmRun], start: Callable[[ArmRun], Started], jobs: int) -> None:
        """Run those that are not finished, `jobs` at a time. One that fails does not hold up the others."""
        waiting = [run for run in runs if not run.is_finished]
        logger.info("%d of %d runs are finished already.", len(runs) - len(waiting), len(runs))
        statuses: dict[str, Future[int]] = {}
        running: set[Future[int]] = set()
        # The threads only wait. Runs are started and stopped in this one, which is where Ctrl-C lands.
        with ThreadPoolExecutor(jobs) as pool, contextlib.ExitStack() as stopping:
            while waiting or running:
                if waiting and len(running) < jobs:
                    run = waiting.pop(0)
                    logger.info("Starting %s. After it, %d are waiting.", run, len(waiting))
                    self._share_baseline(run)
                    started = start(run)
                    stopping.callback(started.terminate)
                    statuses[str(run)] = pool.submit(contextvars.copy_context().run, started.wait)
                    running.add(statuses[str(run)])
                else:
                    ended = next(as_completed(running))
                    running.remove(ended)
                    # Raises if Prefect's server has been lost.
                    ended.result()
        failed = {name: status.result() for name, status in statuses.items() if status.result()}
        if failed:
            error = InputError if set(failed.values()) == {_BAD_INPUT} else RunError
            raise error(f"These runs failed, and the same command tries them again: {'; '.join(failed)}.")
        for run in runs:
            if not run.is_finished:
                raise RunError(
                    f"{run} ended, but {run.folder.path} does not hold it. Workers must share this workspace's folder, "
                    "and pipelines.yaml must not change during a comparison."
                )

    def results(self) -> Results:
        """Everything that the reports show. It is stored as full_results.json."""
        by_arm: dict[str, list[FinishedRun]] = {run.arm: [] for run in self.runs}
        for run in self.runs:
            by_arm[run.arm].append(FinishedRun(run.plan.config, run.folder, read_curves(run.folder, run.plan.kind)))
        found = self.view.gather(self.name, by_arm)
        first, *others = (run["code"]["packages"] for arm in found["arms"].values() for run in arm["runs"])
        return {
            "comparison": self.name,
            "kind": self.runs[0].plan.config.kind,
            "seeds": self.declared.seeds,
            "samples": self.declared.samples,
            "significance": SIGNIFICANCE,
            "packages": {
                name: used for name, used in first.items() if all(other.get(name) == used for other in others)
            },
            **found,
            **({"search": self._describe_search(self._standings, found)} if self._standings else {}),
        }

    def _describe_search(self, standings: Standings, found: Results) -> Results:
        stops, combinations = self._stops, self.declared.combinations
        arms = {}
        for arm in dict.fromkeys([*standings.ranked, *combinations]):
            arms[arm] = {
                "keys": hide(combinations[arm]),
                "scores": [standings.scores[arm].get(stop) for stop in stops],
                "last_stop": max(standings.scores[arm]),
                "diverged": arm not in standings.ranked,
                "folders": [run.folder.path.as_posix() for run in self._trials if run.arm == arm],
            }
        return {
            "seeds": self.declared.search_seeds,
            "stops": stops,
            "arms": arms,
            "winner": standings.ranked[0],
            "is_unchanged": self.runs[0].folder is self.runs[1].folder,
            "holdout": {name: arm["mean"][self.view.scores[1]] for name, arm in found["arms"].items()},
        }

    def refuse_other_holdouts(self) -> None:
        """Raise unless all runs have one hold-out. After a change of code, a new run may draw another."""
        planned = [*self.runs, *self._trials]
        runs = [run for run in planned if run.folder.finished_rounds()]
        if not runs:
            return
        runs += [run for run in planned if not run.folder.finished_rounds()][:1]
        holdouts = [[task["id"] for task in run.split("holdout")] for run in runs]
        run = next((run for run, own in zip(runs, holdouts, strict=True) if own != holdouts[-1]), None)
        if run:
            raise InputError(
                f"{run.folder.path}: has other hold-out tasks than {runs[-1]}, since the code that draws them has "
                "changed. Move the older runs away, or give the comparison a new name."
            )

    def _share_baseline(self, run: ArmRun) -> None:
        """Copy the baseline of another run that has scored the same untrained model on the same tasks."""
        wanted = run.plan.concern("holdout")
        for other in self.runs if not (run.stop or run.folder.baseline.exists()) else ():
            # The other run may be writing, or damaged. Scoring again is always safe.
            with contextlib.suppress(InputError, OSError):
                if read_json(other.folder.plan("holdout")) == wanted and other.folder.baseline.exists():
                    if any(other.split(name) != run.split(name) for name in ("examples", "holdout")):
                        continue
                    run.folder.work.mkdir(parents=True, exist_ok=True)
                    scored = other.folder.baseline
                    for path in (other.folder.timing_of(scored), scored, other.folder.benchmarks["baseline"]):
                        with replacing(run.folder.path / path.relative_to(other.folder.path)) as temporary:
                            shutil.copyfile(path, temporary)
                    return


def start_subprocess(run: ArmRun, jobs: int, environment: Mapping[str, str] | None) -> ChildProcess:
    """Start a run in a process of its own, so that its peak memory is its own.

    `environment` names a Prefect server. Without one, the stages are called directly.
    """
    command = ["verigrad.cli.search_run", "trial"] if run.stop else ["verigrad", "run"]
    arguments = [*command, run.name, "--set", *run.overrides, "--out", str(run.folder.path)]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = {"OMP_NUM_THREADS": str(max(1, cores // jobs))} if jobs > 1 else {}
    return ChildProcess(
        [sys.executable, "-P", "-m", *arguments, *([] if environment else ["--no-prefect"])],
        env={**threads, **os.environ, **(environment or {})},
        stdout=subprocess.DEVNULL,
    )


def _scored_on(config: Pipeline) -> dict[tuple[str, ...], Any]:
    sections = config.model_dump(include=_ALIKE if isinstance(config, TextPipeline) else _ALIKE_IN_CONTROL)
    if isinstance(config, TextPipeline):
        sections["evaluation"]["perturbations"] = config.perturbations
    return {(section, key): value for section, values in sections.items() for key, value in values.items()}


def _unusable_rows(config: Pipeline) -> list[int]:
    """How many rows of each task file are in no split for want of an answer."""
    files = files_of(config).values() if isinstance(config, TextPipeline) else ()
    return [int(file.rows.unusable.sum()) for file in files]


def _judge_alike(first: TextPipeline, second: TextPipeline) -> bool:
    """Whether the same verifiers say what is right in both. Their rewards may differ."""

    def unweighted(entries: Iterable[VerifierEntry]) -> set[str]:
        return {entry.model_dump_json(exclude={"weight", "decides"}) for entry in entries}

    def deciders(config: TextPipeline) -> list[set[str]]:
        return [unweighted(each.entry for each in rubric.deciders) for rubric in Judge.of(config).rubrics.values()]

    listed = [[verifiers_of(source, config) for source in config.tasks.entries] for config in (first, second)]
    return listed[0] == listed[1] or deciders(first) == deciders(second)
