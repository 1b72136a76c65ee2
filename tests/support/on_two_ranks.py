"""Run by torchrun for test_ranks.py: every case in one launch, since a launch takes longer than they do."""

import itertools
import json
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pyarrow.parquet as pq
import pytest
import torch
from gradients import gradient_of
from safetensors.torch import save_file
from tiny import Killed, counting_rollouts, has_an_e, make_job, one_batch, tiny_settings
from torch.distributed.fsdp import FSDPModule
from turns import play

from verigrad.experiments.torchrun import led_by_first_rank
from verigrad.model.micro_batches import ask_for_logprobs
from verigrad.problems import FAMILIES, VERIFIERS
from verigrad.text.runtime import TextRuntime
from verigrad.text.settings import TextPipeline
from verigrad.text.stages import TEXT_STAGES
from verigrad.types import Exchange
from verigrad.util import ranks

ALGORITHMS = {
    "grpo": {"beta": 0.1},
    "dapo": {"dynamic_sampling": False},
    "sdpo": {"weight": 0.5, "teacher": "trust_region"},
    "ppo": {"beta": 0.1},
    "dpo": {},
    "sft": {},
}
# With one group, the second rank has none.
CASES = [*itertools.product(["ddp", "fsdp"], ALGORITHMS, [5, 1]), ("ddp", "robust", 5), ("ddp", "robust", 1)]
CASES += [("fsdp", "rloo", 5), ("fsdp", "own", 5)]
OWN = {"name": f"{Path(__file__).with_name('stateful_algorithm.py')}:Stateful"}
ROBUST = {"name": "grpo", "robustness": {"epsilon": 0.3, "robust_kl_coef": 5, "adversarial_ratio": 1, "pgd_steps": 1}}
OTHERS = {"robust": ROBUST, "rloo": {"beta": 0.1}, "own": OWN}
RESUMED = {
    "ema": {"enabled": True},
    "training": {"whitening": True},
    "phases": {
        "first": {"rounds": 2, "algorithm": {"name": "ppo"}},
        "second": {"rounds": 2, "algorithm": {"name": "sdpo"}},
        "third": {"rounds": 2, "algorithm": OWN},
    },
}


def runtime_for(model_folder, parallel, algorithm, groups):
    changes = {
        "model": {"parallel": parallel, "activation_checkpointing": algorithm == "dapo"},
        "algorithm": {"name": algorithm, "group_size": 8, **(ALGORITHMS | OTHERS)[algorithm]},
        "sampler": {"max_new_tokens": 40 if algorithm == "sft" else 6},
        "training": {"prompts_per_round": groups, "minibatches": 1, "micro_batch_tokens": 100},
    }
    runtime = TextRuntime(TextPipeline.model_validate(tiny_settings(model_folder, **changes)), TEXT_STAGES)
    generator = torch.Generator().manual_seed(1)
    for parameter in runtime.learner.optimizer.parameters.values():
        parameter.data += 0.03 * torch.randn(parameter.shape, generator=generator)
    return runtime


def logprobs_asked_of(runtime, batch):
    """As the vLLM sampler asks for them, outside the train stage."""
    rows = [Exchange(row["prompt_ids"], row["completion_ids"]) for row in batch.to_pylist()]
    return torch.tensor(
        [*itertools.chain(*ask_for_logprobs(runtime.learner.policy, rows, 0.7, runtime.learner.budget))]
    )


@contextmanager
def noting_whether_passes_are_sharded():
    found = set()

    def note(module, _):
        if type(module).__name__.endswith("DecoderLayer"):
            found.add(isinstance(module, FSDPModule))

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield found


def play_turns(runtime):
    """Episodes after a hold that an error ended and a change of weights, with this rank's count of its work."""
    sampler, policy, tokens = runtime.sampler.engine, runtime.learner.policy, []

    def fail(_):
        raise Killed

    with pytest.raises(Killed):
        play(sampler, after_turn=fail)
    policy.load_weights({name: 2 * value for name, value in policy.weights().items()})
    with (
        policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: tokens.append(ids[0].numel())),
        mock.patch.object(ranks, "copy_leaders", wraps=ranks.copy_leaders) as copying,
    ):
        episodes = list(map(vars, play(sampler)))
    return {"episodes": episodes, "tokens": sum(tokens), "copies": copying.call_count, "capacity": sampler.capacity}


def lead(model_folder, out):
    for parallel in ("ddp", "fsdp"):
        played = play_turns(runtime_for(model_folder, parallel, "grpo", 1))
        (out / f"{parallel}-turns.json").write_text(json.dumps(played))
    for case in CASES:
        with noting_whether_passes_are_sharded() as were_sharded:
            runtime, name = runtime_for(model_folder, *case), "-".join(map(str, case))
        # The probes run on the device, and never on the whole model while it is still on the CPU.
        assert were_sharded == {case[0] == "fsdp"}
        assert runtime.learner.policy.fast
        pq.write_table(batch := one_batch(runtime), out / f"{name}.parquet")
        held = sum(
            getattr(each, "to_local", each.detach)().numel() for each in runtime.learner.policy.model.parameters()
        )
        others = {"held": torch.tensor(held), "logprobs": logprobs_asked_of(runtime, batch)}
        save_file(gradient_of(runtime, batch) | others, out / f"{name}.safetensors")
    for parallel in ("ddp", "fsdp"):
        settings = {"model": {"parallel": parallel}, **RESUMED}
        for done in (1, 3, 5):
            with pytest.raises(Killed):
                run(make_job(model_folder, out / f"{parallel}-resumed", counting_rollouts([], done), **settings))
        for name in ("resumed", "unbroken"):
            run(make_job(model_folder, out / f"{parallel}-{name}", **settings))
    return ""


def run(job):
    with job.folder.locked():
        job.run()


if __name__ == "__main__":
    VERIFIERS.update(dict.fromkeys(FAMILIES, has_an_e))
    led_by_first_rank(lambda: lead(*map(Path, sys.argv[1:])))
