"""Small environments, which pipelines name as `environments.py:function`, and pipelines that train in them."""

import random
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

FILE = Path(__file__).resolve()


class Target(gymnasium.Env):
    """Pays for an action that matches the sign of the first observed value. The second is noise."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, actions="box", ends=0.1, fault=None):
        self.action_space = {
            "box": spaces.Box(-1, 1, (1,)),
            "discrete": spaces.Discrete(3, start=-1),
            "multi": spaces.MultiDiscrete([3, 5], start=[-1, 2]),
            "binary": spaces.MultiBinary(2),
            "text": spaces.Text(3),
        }[actions]
        self.ends, self.fault, self.state = ends, fault, np.zeros(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def observe(self):
        # In place, as simulators do.
        self.state[:] = self.np_random.normal(size=2) * [1, 50] + [0, 100]
        self.state[1] += random.random() if self.fault == "unseeded" else 0
        return self.state

    def step(self, action):
        assert self.action_space.contains(action), action
        chosen = float(np.ravel(action)[0])
        reward = np.sign(self.state[0]) * (
            2 * chosen - 1 if isinstance(self.action_space, spaces.MultiBinary) else chosen
        )
        reward = {"nan": np.nan, "huge": 1e308, "no_reward": 0}.get(self.fault, reward)
        if self.fault == "raise":
            raise ValueError("the motor has stalled")
        return self.observe(), reward, self.np_random.random() < self.ends, False, {}


class Clock(gymnasium.Env):
    """Observes how many steps it has made, and pays 1 for each."""

    observation_space, action_space = spaces.Box(0, 100, (1,)), spaces.Discrete(2)

    def __init__(self, terminates):
        self.terminates = terminates

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.array([0.0]), {}

    def step(self, action):
        self.steps += 1
        return np.array([float(self.steps)]), 1, self.terminates, False, {}


class Spaceless(gymnasium.Env):
    pass


def control_settings(**changes):
    from verigrad.config.overrides import merge

    settings = {
        "rounds": 4,
        "environment": {"name": f"{FILE}:Target", "max_episode_steps": 20},
        "model": {"hidden": [8]},
        "sampler": {"n_envs": 3, "n_steps": 8},
        "algorithm": {"name": "sa-ppo"},
        "training": {"epochs": 2, "minibatches": 2, "learning_rate": 0.01},
        "evaluation": {"size": 3, "validation_size": 2, "every": 2, "radii": []},
    }
    return merge(settings, changes)


def control_config(**changes):
    from verigrad.control.settings import ControlPipeline

    return ControlPipeline.model_validate(control_settings(**changes))


def run_control(folder, stages=None, **changes):
    from verigrad.control.stages import CONTROL_STAGES
    from verigrad.experiments.plans import make_plan
    from verigrad.loop.job import Job
    from verigrad.store.run_folder import RunFolder

    job = Job(make_plan("tiny", control_config(**changes)), RunFolder(folder), stages or CONTROL_STAGES)
    with job.folder.locked():
        job.run()
    return job
