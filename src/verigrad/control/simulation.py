"""Make the environment that a pipeline names, and find out whether it can be trained in."""

import math
import re
import time
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from verigrad.config.credentials import options_of
from verigrad.control.settings import ControlPipeline, Environment
from verigrad.types import MAX_REWARD, SPLITS, Finding, Split
from verigrad.util.errors import InputError, nearest
from verigrad.util.hashing import derive_seed
from verigrad.util.user_code import describe_failure, load_function, names_function

MAX_VALUES = 10_000
# How much `check_environment` plays.
_EPISODES, _MOST_STEPS = 20, 5000
_Step = tuple[bytes, float]


def episode_seed(split: Split, *parts: object) -> int:
    """Its last bits name the split, so no two splits share one. Some environments take no more than 32 bits."""
    return derive_seed(split, *parts) % 2**30 * 4 + SPLITS.index(split)


class Actions:
    """Turns a policy's actions, which are flat vectors of floats, into the environment's."""

    def __init__(self, space: Any) -> None:
        self._space, self.size = space, int(np.prod(space.shape))
        # For each part of a discrete action, how many choices it has.
        self.choices: list[int] | None = None
        if isinstance(space, spaces.Discrete):
            self.choices = [int(space.n)]
        elif isinstance(space, spaces.MultiDiscrete):
            self.choices = space.nvec.flatten().tolist()
        elif isinstance(space, spaces.MultiBinary):
            self.choices = [2] * self.size

    def __call__(self, action: np.ndarray) -> Any:
        space, shaped = self._space, action.reshape(self._space.shape)
        if self.choices is None:
            return np.minimum(np.maximum(shaped, space.low), space.high).astype(space.dtype)
        chosen = (shaped.astype(np.int64) + getattr(space, "start", 0)).astype(space.dtype)
        return int(chosen) if isinstance(space, spaces.Discrete) else chosen


class Simulation:
    """One copy of the environment, and the episode that it is in."""

    def __init__(self, settings: Environment) -> None:
        self._name, self._env = settings.name, _make(settings)
        self.actions = Actions(self._env.action_space)
        self.observation_size = int(np.prod(self._env.observation_space.shape))
        self.time_limit: int = settings.max_episode_steps or self._env.spec.max_episode_steps
        # The return at which its authors count an episode as solved, if they give one.
        self.threshold: float | None = getattr(self._env.spec, "reward_threshold", None)
        self.observation = np.zeros(self.observation_size, np.float32)
        self.length, self.total_reward = 0, 0.0

    def reset(self, seed: int) -> None:
        with _blaming(self._name):
            self._observe(self._env.reset(seed=seed)[0])
        self.length, self.total_reward = 0, 0.0

    def step(self, action: np.ndarray) -> tuple[float, bool, bool]:
        """The reward, whether the episode truly ended, and whether it was cut short."""
        try:
            observation, reward, terminated, truncated, _ = self._env.step(self.actions(action))
            self._observe(observation)
            reward = float(reward)
        except Exception as error:
            raise InputError(f"environment: {describe_failure(self._name, error)}") from error
        self.length, self.total_reward = self.length + 1, self.total_reward + reward
        if not (np.isfinite(self.observation).all() and math.isfinite(reward)):
            raise InputError(f"environment: {self._name} gave a value that is not finite, at step {self.length}.")
        if abs(reward) > MAX_REWARD:
            limit = f"A reward may be at most {MAX_REWARD:g} from zero."
            raise InputError(f"environment: {self._name} gave the reward {reward:g}, at step {self.length}. {limit}")
        return reward, bool(terminated), bool(truncated) or self.length >= self.time_limit

    def close(self) -> None:
        self._env.close()

    def _observe(self, observation: Any) -> None:
        # A copy, since an environment may write its next observation into the same array.
        self.observation = np.array(observation, np.float32).reshape(self.observation_size)


def _make(settings: Environment) -> Any:
    name, options = settings.name, options_of(settings)
    if names_function(name):
        function = load_function(name)
        with _blaming(name):
            env = function(**options)
        if not isinstance(env, gymnasium.Env):
            raise InputError(f"environment: {name} returned {type(env).__name__}, and not a gymnasium.Env.")
    else:
        env = _from_registry(settings)
    observations, actions = (getattr(env, f"{part}_space", None) for part in ("observation", "action"))
    if observations is None or actions is None:
        raise InputError(f"environment: {name} should set both observation_space and action_space.")
    if not isinstance(observations, spaces.Box) or not 0 < np.prod(observations.shape) <= MAX_VALUES:
        wanted = f"a Box of up to {MAX_VALUES:,} numbers"
        raise InputError(f"environment: {name} observes {_shown(observations)}, and verigrad needs {wanted}.")
    is_continuous = isinstance(actions, spaces.Box) and np.issubdtype(actions.dtype, np.floating)
    if not (is_continuous or isinstance(actions, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)):
        wanted = "a Box of floats, Discrete, MultiDiscrete or MultiBinary"
        raise InputError(f"environment: {name} acts in {_shown(actions)}, and verigrad needs {wanted}.")
    if not (settings.max_episode_steps or getattr(env.spec, "max_episode_steps", None)):
        raise InputError(f"environment: {name} has no time limit. Give it one with environment.max_episode_steps.")
    return env


def _from_registry(settings: Environment) -> Any:
    name = settings.name
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            limit = settings.max_episode_steps
            return gymnasium.make(name, max_episode_steps=limit, disable_env_checker=True, **options_of(settings))
    except gymnasium.error.DependencyNotInstalled as error:
        advice = "Install it with: pip install 'verigrad[mujoco]'" if "mujoco" in str(error).lower() else str(error)
        raise InputError(f"environment: {name} needs a package that is missing. {advice}") from error
    except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv) as error:
        known = nearest(name, gymnasium.registry)
        raise InputError(f"environment: Gymnasium has no '{name}'. Did you mean '{known}'?") from error
    except Exception as error:
        cause = re.sub(r" was raised from the environment creator.*", "", str(error), flags=re.DOTALL)
        raise InputError(f"environment: {name} cannot be made: {cause}.") from error


def _shown(space: Any) -> str:
    return f"Box{space.shape} of {space.dtype}" if isinstance(space, spaces.Box) else type(space).__name__


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(f"environment: {describe_failure(name, error)}") from error


def check_environment(config: ControlPipeline) -> Iterator[Finding]:
    """Play the environment at random, to find what would waste a run."""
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
