"""Steps a second of plain PPO, beside Stable-Baselines3's with the same settings. Prints JSON Lines.

Ours is the loop of `verigrad run`, with every table checked and written and a checkpoint each round. Neither side's
start-up or evaluation is timed. They take turns, and the peer has the better of one thread and all of them.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from verigrad.control.settings import ControlPipeline
from verigrad.control.stages import draw_episodes
from verigrad.experiments.plans import make_plan
from verigrad.loop.job import Job
from verigrad.loop.ledger import Ledger
from verigrad.loop.rounds import run_rounds
from verigrad.loop.summary import write_summary
from verigrad.store.run_folder import RunFolder

# Copies, steps of each in a round, and minibatches.
SETTINGS = {"sb3-defaults": (1, 2048, 32), "our-defaults": (8, 256, 8)}


def configure(environment: str, settings: str, rounds: int, seed: int) -> ControlPipeline:
    copies, steps, minibatches = SETTINGS[settings]
    return ControlPipeline.model_validate(
        {
            "seed": seed,
            # The last round would validate, so it is never reached.
            "rounds": rounds + 2,
            "environment": {"name": environment},
            "sampler": {"n_envs": copies, "n_steps": steps},
            "algorithm": {"entropy_coef": 0, "value_clip": None},
            "training": {"minibatches": minibatches},
            "evaluation": {"every": rounds + 2, "validation_size": 1, "epsilon": 0},
        }
    )


def ours(config: ControlPipeline, rounds: int) -> float:
    with tempfile.TemporaryDirectory() as temporary:
        job = Job(make_plan("benchmark", config), RunFolder(Path(temporary)))
        ledger = Ledger(job.plan.kind, job.runtime, job.folder, "key")
        loop = run_rounds(job.plan.kind, job.runtime, ledger, draw_episodes(config, "validation"))
        next(loop)
        started = time.perf_counter()
        for _ in range(rounds):
            next(loop)
            write_summary(job.plan, job.folder)
        return rounds * config.samples_a_draw / (time.perf_counter() - started)


def theirs(config: ControlPipeline, rounds: int, threads: int) -> float:
    torch.set_num_threads(threads)
    rule, training, steps = config.algorithm, config.training, config.samples_a_draw
    model = PPO(
        "MlpPolicy",
        VecNormalize(make_vec_env(config.subject, config.sampler.n_envs, config.seed), gamma=rule.gamma),
        learning_rate=training.learning_rate,
        n_steps=config.sampler.n_steps,
        batch_size=steps // training.minibatches,
        n_epochs=training.epochs,
        gamma=rule.gamma,
        gae_lambda=rule.gae_lambda,
        clip_range=rule.eps_low,
        ent_coef=rule.entropy_coef,
        # Our value loss has a factor of a half of its own.
        vf_coef=rule.value_coef / 2,
        max_grad_norm=training.max_grad_norm,
        policy_kwargs={"net_arch": config.model.hidden},
        seed=config.seed,
        device="cpu",
    )
    model.learn(steps)
    started = time.perf_counter()
    model.learn(rounds * steps, reset_num_timesteps=False)
    return rounds * steps / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--environments", nargs="+", default=["InvertedPendulum-v5", "Hopper-v5"])
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=5)
    args, thread_counts = parser.parse_args(), sorted({1, torch.get_num_threads()})
    for environment in args.environments:
        for settings in args.settings:
            configs = [configure(environment, settings, args.rounds, seed) for seed in range(args.repeats)]
            turns = [
                (ours(config, args.rounds), *(theirs(config, args.rounds, count) for count in thread_counts))
                for config in configs
            ]
            own, *peers = zip(*turns, strict=True)
            peer = max(peers, key=median)
            figures = {"ours": list(map(round, own)), "sb3": list(map(round, peer))}
            ratio = round(median(own) / median(peer), 2)
            print(json.dumps({"environment": environment, "settings": settings, **figures, "ratio": ratio}), flush=True)


if __name__ == "__main__":
    main()
