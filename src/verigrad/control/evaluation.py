"""Stage 7 of a control pipeline: play whole episodes from seeds that training never has, clean and under attack."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import torch

from verigrad.control.attacks import ATTACKS
from verigrad.control.collecting import is_solved
from verigrad.control.networks import one_thread
from verigrad.control.runtime import ControlRuntime
from verigrad.control.simulation import Simulation
from verigrad.store.tables import make_table
from verigrad.types import Row
from verigrad.util.hashing import derive_seed

_SIDE_BY_SIDE = 64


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
    policy, simulations = runtime.policy, runtime.simulations(len(episodes))
    generator = torch.Generator().manual_seed(derive_seed(episodes[0]["seed"], attack))
    for simulation, episode in zip(simulations, episodes, strict=True):
        simulation.reset(episode["seed"])
    # For each that has ended, whether it truly did.
    terminated: dict[Simulation, bool] = {}
    while playing := [simulation for simulation in simulations if simulation not in terminated]:
        states = policy.normalise(np.array([simulation.observation for simulation in playing]))
        if radius:
            states = states + ATTACKS[attack](policy, states, radius, generator)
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
