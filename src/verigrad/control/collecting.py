"""Stages 1 to 4 of a control pipeline: from seeds to a batch of steps with their advantages."""

import copy

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from verigrad.algorithms.gae import step_gae
from verigrad.control.arrays import as_array, from_arrays
from verigrad.control.lanes import Outcome
from verigrad.control.networks import LIMIT, one_thread
from verigrad.control.runtime import ControlRuntime
from verigrad.store.tables import make_table
from verigrad.util.errors import DivergedError
from verigrad.util.hashing import derive_seed


def generate_tasks(runtime: ControlRuntime, round_number: int, draw: int) -> pa.Table:
    """For each copy of the environment, the seed that its actions are drawn with."""
    config = runtime.config
    rows = (
        {"round": round_number, "group": group, "seed": derive_seed(config.seed, "actions", round_number, group)}
        for group in range(config.sampler.n_envs)
    )
    return make_table("tasks", rows, "control")


@one_thread()
@torch.no_grad()
def roll_out(runtime: ControlRuntime, tasks: pa.Table) -> pa.Table:
    """A row for each step, by copy and then by time. Only the actor runs inside the loop: the rest is one batch."""
    policy, steps, number = runtime.policy, runtime.config.sampler.n_steps, tasks["round"][0].as_py()
    lanes, act = runtime.lanes_for(number), policy.as_numpy()
    seen, taken, stepped = [], [], []
    for noise in torch.stack([policy.draw_noise(steps, seed) for seed in tasks["seed"].to_pylist()], dim=1).numpy():
        seen.append(np.array([lane.simulation.observation for lane in lanes]))
        taken.append(act(seen[-1], noise))
        if not np.isfinite(taken[-1]).all():
            raise DivergedError("an action")
        stepped.append([lane.step(action) for lane, action in zip(lanes, taken[-1], strict=True)])

    observations, actions = (np.stack(each, axis=1).reshape(len(lanes) * steps, -1) for each in (seen, taken))
    outcomes, following = zip(*(step for lane in zip(*stepped, strict=True) for step in lane), strict=True)
    states = policy.normalise(observations)
    columns = {
        "round": np.full(len(states), number),
        "group": np.repeat(np.arange(len(lanes)), steps),
        "sample": np.tile(np.arange(steps), len(lanes)),
        "observation": observations,
        "action": actions,
        "sampler_logprob": policy.distribution(states).log_prob(torch.from_numpy(actions)).numpy(),
        "value": policy.value(states).numpy(),
        "next_value": policy.value(policy.normalise(np.array(following))).numpy(),
    }
    return from_arrays("rollouts", columns | dict(zip(Outcome._fields, zip(*outcomes, strict=True), strict=True)))


def verify(runtime: ControlRuntime, tasks: pa.Table, rollouts: pa.Table) -> pa.Table:
    """A row for each episode that ended in this round."""
    ends = rollouts.filter(pc.field("terminated") | pc.field("truncated")).drop_columns(["observation", "action"])
    rows = (
        row | {"reward": row["episode_return"], "correct": is_solved(runtime, row["episode_return"])}
        for row in ends.to_pylist()
    )
    return make_table("verdicts", rows, "control")


def is_solved(runtime: ControlRuntime, episode_return: float) -> bool | None:
    return None if runtime.threshold is None else episode_return >= runtime.threshold


@one_thread()
def filter_groups(runtime: ControlRuntime, tasks: pa.Table, rollouts: pa.Table, verdicts: pa.Table) -> pa.Table:
    """Keeps every step."""
    config = runtime.config
    rewards, values, next_values, terminated, truncated = (
        torch.from_numpy(as_array(rollouts, name)).view(len(tasks), -1)
        for name in ("reward", "value", "next_value", "terminated", "truncated")
    )
    if config.environment.normalize_rewards:
        # With this round's too, so that the first round has a scale. The train stage adds them for good.
        returns = copy.deepcopy(runtime.policy.model.returns)
        returns.add(torch.from_numpy(as_array(rollouts, "discounted_return")))
        rewards = (rewards / returns.deviation).clamp(-LIMIT, LIMIT)
    advantages, targets = step_gae(
        rewards,
        values.double(),
        terminated | truncated,
        torch.where(truncated & ~terminated, next_values, 0).double(),
        next_values[:, -1].double(),
        config.algorithm.gamma,
        config.algorithm.gae_lambda,
    )
    credit = {"advantage": advantages.flatten().float().numpy(), "target": targets.flatten().float().numpy()}
    return from_arrays("batch", dict(zip(rollouts.column_names, rollouts.columns, strict=True)) | credit)
