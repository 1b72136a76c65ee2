"""Play a control pipeline's environment at random, to find what would waste a run."""

import time
from collections.abc import Iterator
from contextlib import closing

import numpy as np

from verigrad.control.settings import ControlPipeline
from verigrad.control.simulation import Simulation, episode_seed
from verigrad.types import Finding

_EPISODES, _MOST_STEPS = 20, 5000
_Step = tuple[bytes, float]


def check_environment(config: ControlPipeline) -> Iterator[Finding]:
    with closing(Simulation(config.environment)) as one, closing(Simulation(config.environment)) as other:
        started, steps = time.perf_counter(), _play(one, config.seed)
        seconds, repeats = (time.perf_counter() - started) / len(steps), steps == _play(other, config.seed)
    choices = one.actions.choices
    actions = f"{one.actions.size} continuous" if choices is None else f"{' by '.join(map(str, choices))} discrete"
    total = min(config.rounds * config.samples_a_draw, config.max_samples or np.inf)
    yield Finding(
        "environment",
        f"{config.subject} has {one.observation_size} observed values, and {actions} actions.",
        f"An episode has up to {one.time_limit:,} steps. The run's {total:,} take it {seconds * total:,.0f} seconds, "
        "to which training and evaluation add.",
        alarm=False,
    )
    if repeats:
        yield Finding("repeats", "It repeats itself from a seed, so a resume will be exact.", "", alarm=False)
    else:
        evidence = "Two copies gave different observations or rewards for the same seeds and actions."
        advice = "Draw its random numbers from `self.np_random`, after `super().reset(seed=seed)`."
        yield Finding("repeats", "It does not repeat itself from a seed, so no run can be repeated.", evidence, advice)
    if not any(reward for _, reward in steps):
        advice = "PPO learns only from a reward that it stumbles on. Reward the steps towards the goal too."
        yield Finding("no_signal", "Random play earns no reward.", f"All {len(steps):,} steps gave zero.", advice)


def _play(simulation: Simulation, seed: int) -> list[_Step]:
    rng, actions, steps = np.random.default_rng(seed), simulation.actions, list[_Step]()
    for episode in range(_EPISODES):
        simulation.reset(episode_seed("train", seed, "check", episode))
        ends = [False]
        while not any(ends) and len(steps) < _MOST_STEPS:
            action = rng.normal(size=actions.size) if actions.choices is None else rng.integers(actions.choices)
            reward, *ends = simulation.step(action)
            steps.append((simulation.observation.tobytes(), reward))
    return steps
