"""Tiny random models and pipelines, for quick tests of mechanics."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from verigrad.config.text_settings import Lora
from verigrad.experiments.plans import make_plan
from verigrad.loop.job import Job
from verigrad.model.build import make_policy
from verigrad.problems import FAMILIES
from verigrad.problems.task_source import TaskSource
from verigrad.problems.verifiers.verdict import right, wrong
from verigrad.store.run_folder import RunFolder
from verigrad.text.settings import TextPipeline
from verigrad.text.stages import TEXT_STAGES

ROOT = Path(__file__).resolve().parents[2]
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 400
BOS, EOS = 1, 2
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
WIDE = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05}


def make_tokenizer():
    """Adds BOS by itself, has a template that writes BOS too, and pads with its end token."""
    tasks = TaskSource(list(FAMILIES.values()), [1]).take("train", 0, 100)
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([task["question"] for task in tasks] + ["ab"] * 200, trainer)
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=CHAT_TEMPLATE
    )


def make_model(kind="llama", **settings):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    if kind not in ("gpt2", "bloom"):
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": EOS}
    config = transformers.AutoConfig.for_model(kind, **{**sizes, **tokens, "initializer_range": 0.2, **settings})
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config)


def with_uneven_norms_and_biases(model):
    """They start at one and at zero, which would hide their being left out."""
    for values in model.parameters():
        if values.ndim == 1:
            values.data += 0.3 * torch.arange(len(values)).sin()
    return model


def fix_next_token_probabilities(model, probabilities):
    """Make the model give these probabilities, by token, whatever it reads."""
    logits = torch.full((VOCABULARY,), -1e4)
    logits[list(probabilities)] = torch.tensor(list(probabilities.values())).log()
    model.get_output_embeddings().register_forward_hook(lambda module, inputs, output: output * 0 + logits)
    return model


def policy_for(model, tokenizer, *, fast=True, trained=True):
    """With `trained`, the adapter is not zero, so that both of its halves get a gradient."""
    policy = make_policy(model, tokenizer, Lora(rank=4, alpha=8), seed=0, fast=fast)
    if trained:
        generator = torch.Generator().manual_seed(1)
        weights = policy.weights()
        scale = 0.2 / model.config.get_text_config().hidden_size ** 0.5
        policy.load_weights({k: v + scale * torch.randn(v.shape, generator=generator) for k, v in weights.items()})
    return policy


def take_gradient(policy):
    gradient = torch.cat([parameter.grad.flatten() for parameter in policy.parameters.values()])
    policy.model.zero_grad()
    return gradient


def relative_gap(actual, expected):
    assert expected.norm() > 0
    return ((actual - expected).norm() / expected.norm()).item()


def tiny_settings(model_folder, **changes):
    settings = {
        "rounds": 3,
        "model": {"name": str(model_folder), "device": "cpu"},
        "tasks": {"levels": [1]},
        "prompt": {"examples": 0},
        "sampler": {"max_new_tokens": 6, "stop": ["e"]},
        "algorithm": {"name": "grpo", "group_size": 4},
        "training": {"prompts_per_round": 4, "minibatches": 2, "learning_rate": 0.01},
        "evaluation": {"size": 8, "validation_size": 8, "every": 2, "k": 2},
    }
    for key, value in changes.items():
        settings[key] = settings.get(key, {}) | value if isinstance(value, dict) else value
    return settings


# A random model never passes a verifier, so where none can be put in, the punishment for length gives the gradient.
BY_LENGTH = {
    "algorithm": {"overlong_punishment": True, "overlong_cache": 6},
    "training": {"max_rounds_without_signal": 999},
}
# Enough to learn `has_an_e` well, and not so well that no group has signal.
LEARNING = {
    "rounds": 4,
    "algorithm": {"group_size": 16},
    "sampler": {"max_new_tokens": 2},
    "training": {"learning_rate": 0.03, "prompts_per_round": 8, "minibatches": 4, "warmup_updates": 0},
    "evaluation": {"every": 4},
    "promotion": {"size": 40},
}


def has_an_e(task, completion):
    """A reward that a random model earns about half the time, and can learn to earn always."""
    return (right if "e" in completion else wrong)("", completion)


def make_job(model_folder, out, stages=None, **changes):
    plan = make_plan("tiny", TextPipeline.model_validate(tiny_settings(model_folder, **changes)))
    return Job(plan, RunFolder(Path(out)), stages, checks=False)


def one_batch(runtime):
    stages = TEXT_STAGES
    tasks = stages.generate_tasks(runtime, 1, 0)
    rollouts = stages.roll_out(runtime, tasks)
    return stages.filter_groups(runtime, tasks, rollouts, stages.verify(runtime, tasks, rollouts))


class Killed(BaseException):
    pass


def counting_rollouts(rounds, kill_after=None):
    def roll_out(runtime, tasks):
        if runtime.is_scoring:
            return TEXT_STAGES.roll_out(runtime, tasks)
        number = tasks["round"][0].as_py()
        if kill_after is not None and number > kill_after:
            raise Killed
        rounds.append(number)
        return TEXT_STAGES.roll_out(runtime, tasks)

    return replace(TEXT_STAGES, roll_out=roll_out)


def adapter_bytes(job, name="final"):
    return (job.folder.adapters[name] / "adapter_model.safetensors").read_bytes()


def files_of(folder):
    """Every file of a run but its working state, those that hold clock readings, and DVC's notes to git."""
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.name != ".gitignore")
    return {str(p): (folder / p).read_bytes() for p in paths if p.parts[0] not in (".work", "timings", "report.html")}


def write_pipelines(root, **pipelines):
    """The first is the experiment."""
    content = {"experiment": next(iter(pipelines)), "pipelines": pipelines}
    (root / "pipelines.yaml").write_text(json.dumps(content, indent=2))


def command(*arguments, cwd=ROOT, program="verigrad", **options):
    """Run an installed command as a user would, without activating its environment."""
    executable = Path(sys.executable).with_name(program)
    return subprocess.run([executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, **options)


def assert_refused(result, *fragments):
    assert result.returncode == 2, result.stderr
    assert "Traceback" not in result.stderr
    assert result.stdout == ""
    for fragment in fragments:
        assert fragment in result.stderr
