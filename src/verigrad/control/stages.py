"""The stages of a control pipeline's round, from seeds to an update, and its evaluation under attack."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from verigrad.algorithms.adversary import pgd, robust_kl, uniform_noise
from verigrad.algorithms.gae import step_gae
from verigrad.config.overrides import with_overrides
from verigrad.control.networks import LIMIT, ControlPolicy, one_thread
from verigrad.control.runtime import ControlRuntime, Outcome
from verigrad.control.scores import ATTACKS, score_episodes
from verigrad.control.settings import ControlPipeline
from verigrad.control.simulation import Simulation, episode_seed
from verigrad.loop.runtime import Stages, check_plateau, update_ema
from verigrad.store.files import read_json
from verigrad.store.integrity import check_adapter
from verigrad.store.run_folder import LINEAGE
from verigrad.store.tables import as_array, from_arrays, make_table
from verigrad.types import Row
from verigrad.util.errors import DivergedError
from verigrad.util.hashing import derive_seed

_SIDE_BY_SIDE = 64
_ATTACK_STEPS = 10


def draw_episodes(config: ControlPipeline, name: Any) -> pa.Table:
    """The seeds of a split's episodes. `examples` is empty, and is there because DVC needs every output."""
    size = {"validation": config.evaluation.validation_size, "holdout": config.evaluation.size}.get(name, 0)
    rows = ({"id": f"{name}-{i}", "seed": episode_seed(name, config.evaluation_seed, i)} for i in range(size))
    return make_table("split", rows, "control")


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
    policy, steps, number = runtime.learner.policy, runtime.config.sampler.n_steps, tasks["round"][0].as_py()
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
        returns = copy.deepcopy(runtime.learner.policy.model.returns)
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


def train(runtime: ControlRuntime, round_number: int, batch: pa.Table) -> pa.Table:
    return make_table("update", [runtime.learner.train(round_number, batch)], "control")


@one_thread()
@torch.no_grad()
def evaluate(runtime: ControlRuntime, round_number: int, tasks: pa.Table, policy_name: str, sweep: int) -> pa.Table:
    """Each seed once clean and once under each attack, with the likeliest action. With `sweep`, at every radius."""
    settings, episodes = runtime.config.evaluation, tasks.to_pylist()
    radii = [settings.epsilon, *(settings.other_radii if sweep else ())]
    rows = (
        {"round": round_number, "policy": policy_name, "attack": attack, "radius": radius, **row}
        for attack, radius in [("clean", 0.0), *((attack, radius) for radius in radii if radius for attack in ATTACKS)]
        for first in range(0, len(episodes), _SIDE_BY_SIDE)
        for row in _play(runtime, episodes[first : first + _SIDE_BY_SIDE], attack, radius)
    )
    return make_table("evaluation", rows, "control")


def _play(runtime: ControlRuntime, episodes: Sequence[Row], attack: str, radius: float) -> Iterator[Row]:
    policy, simulations = runtime.learner.policy, runtime.simulations(len(episodes))
    generator = torch.Generator().manual_seed(derive_seed(episodes[0]["seed"], attack))
    for simulation, episode in zip(simulations, episodes, strict=True):
        simulation.reset(episode["seed"])
    # For each that has ended, whether it truly did.
    terminated: dict[Simulation, bool] = {}
    while playing := [simulation for simulation in simulations if simulation not in terminated]:
        states = policy.normalise(np.array([simulation.observation for simulation in playing]))
        if radius:
            states = states + shift_of(attack, policy, states, radius, generator)
        for simulation, action in zip(playing, policy.act(states).numpy(), strict=True):
            _, has_ended, is_cut_short = simulation.step(action)
            if has_ended or is_cut_short:
                terminated[simulation] = has_ended
    for simulation, episode in zip(simulations, episodes, strict=True):
        yield {
            "task_id": episode["id"],
            "reward": simulation.total_reward,
            "length": simulation.length,
            "terminated": terminated[simulation],
            "correct": is_solved(runtime, simulation.total_reward),
        }


def shift_of(
    attack: str, policy: ControlPolicy, states: torch.Tensor, radius: float, generator: torch.Generator
) -> torch.Tensor:
    """An attack's shift for every state, within the radius."""
    if attack == "random":
        return uniform_noise(states.shape, radius, generator)
    step = radius / _ATTACK_STEPS
    if attack == "critic":
        # Towards the state that the policy's own critic thinks worst.
        start = uniform_noise(states.shape, step, generator)
        return pgd(lambda shift: -policy.value(states + shift).sum(), start, radius, _ATTACK_STEPS, step)
    # Maximal action difference: towards the state in which the policy acts most differently.
    with torch.no_grad():
        clean = policy.distribution(states)

    def difference(shift: torch.Tensor) -> torch.Tensor:
        return robust_kl(clean, policy.distribution(states + shift)).per_row.sum()

    start = uniform_noise(states.shape, 1, generator).sign() * radius / _ATTACK_STEPS
    return pgd(difference, start, radius, _ATTACK_STEPS, step)


def score_policy(
    trained_under: ControlPipeline, stages: Stages, path: Path, split: str, overrides: Sequence[str]
) -> dict[str, Any]:
    """Score a stored policy again, perhaps at another radius or in a changed environment."""
    check_adapter(path)
    lineage = read_json(path / LINEAGE)
    config = with_overrides(trained_under, str(path / LINEAGE), overrides)
    with closing(ControlRuntime(config, stages)) as runtime:
        runtime.learner.policy.model.load_state_dict(runtime.learner.read_weights(path))
        episodes = stages.evaluate(runtime, lineage["round"], draw_episodes(config, split), "scored", True)
    about = {"environment": config.subject, "policy": str(path), "pipeline": lineage["pipeline"], "split": split}
    return about | score_episodes(episodes.to_pylist())


CONTROL_STAGES = Stages(generate_tasks, roll_out, verify, filter_groups, train, update_ema, evaluate, check_plateau)
