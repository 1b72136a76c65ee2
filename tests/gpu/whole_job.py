"""A small model built on the spot, and the two runs that teach it to name the last letter of a row.

The warm-up's answers are right only four times in ten, and otherwise name the first letter. So supervised training
leaves a model that prefers the wrong rule, and only rewards can bring it to the right one.
"""

import json
import random
from contextlib import closing
from dataclasses import replace

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from verigrad.experiments.plans import make_plan
from verigrad.loop.job import Job
from verigrad.store.run_folder import RunFolder
from verigrad.text.settings import TextPipeline
from verigrad.text.stages import TEXT_STAGES

LETTERS = "abcdefghij"
ROUNDS = 24


class KilledError(Exception):
    pass


def save_model(folder):
    vocabulary = {text: number for number, text in enumerate(["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 16}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model("qwen3", vocab_size=len(vocabulary), eos_token_id=0, **sizes, **heads)
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def write_tasks(path, share_right):
    rng = random.Random(0)
    rows = sorted({"".join(rng.sample(LETTERS, 4)) for _ in range(6000)})
    tasks = ({"question": f"{row}?", "answer": row[-1 if rng.random() < share_right else 0]} for row in rows)
    path.write_text("\n".join(map(json.dumps, tasks)))
    return str(path)


def pipeline(model, device, tasks, seed, **sections):
    return {
        "seed": seed,
        "model": {"name": str(model), "device": device, "dtype": "bfloat16"},
        "tasks": {"sources": [tasks]},
        "reward": {"verifiers": ["exact"]},
        "prompt": {"examples": 0},
        "sampler": {"name": "local", "max_new_tokens": 3, "stop": []},
        "evaluation": {"size": 200, "validation_size": 50, "every": 1000, "k": 2},
        **sections,
    }


def warm_up(root, device, seed):
    """Every weight is trained, in mixed precision."""
    return pipeline(
        save_model(root / "model"),
        device,
        write_tasks(root / "warm-up.jsonl", share_right=0.4),
        seed,
        rounds=24,
        lora={"enabled": False},
        algorithm={"name": "sft", "group_size": 1},
        training={"prompts_per_round": 1024, "minibatches": 16, "learning_rate": 2e-3, "decay_fraction": 0.5},
    )


def grpo(model, root, device, seed):
    return pipeline(
        model,
        device,
        write_tasks(root / "tasks.jsonl", share_right=1),
        seed,
        rounds=ROUNDS,
        algorithm={"name": "grpo", "group_size": 8},
        training={
            "prompts_per_round": 16,
            "minibatches": 1,
            "learning_rate": 3e-3,
            "max_rounds_without_signal": ROUNDS,
        },
    )


def run(settings, folder, killed_after=None):
    """Returns the folder, and the rounds that were trained this time."""
    trained = []

    def train(runtime, number, batch):
        if killed_after is not None and number > killed_after:
            raise KilledError
        trained.append(number)
        return TEXT_STAGES.train(runtime, number, batch)

    plan, folder = make_plan("letters", TextPipeline.model_validate(settings)), RunFolder(folder)
    with folder.locked(), closing(Job(plan, folder, replace(TEXT_STAGES, train=train))) as job:
        job.run()
    return folder, trained
