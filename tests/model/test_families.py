"""Mixtures of experts, multimodal models and hybrid attention: what is adapted, and that every algorithm trains it."""

import copy
import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from architectures import ARCHITECTURES, WRAPPERS, make_architecture, save_architecture
from gradients import gradient
from peft import AutoPeftModel, AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file
from samples import REQUESTS, assert_trainer_agrees, sample
from tiny import VOCABULARY, has_an_e, make_job, make_model, policy_for, relative_gap, take_gradient

from verigrad.config.text_settings import Lora
from verigrad.experiments.export import export_merged
from verigrad.experiments.plans import find_adapter
from verigrad.model.build import load_base, make_policy
from verigrad.model.loading import read_adapter
from verigrad.store.parquet import read_whole_table
from verigrad.text.stages import TEXT_STAGES
from verigrad.types import Episode, Exchange
from verigrad.util.errors import InputError

pytestmark = pytest.mark.usefixtures("without_plots")

ATTENTION = "q_proj k_proj v_proj o_proj"
MLP = "gate_proj up_proj down_proj"
DELTA_NET = f"{ATTENTION} in_proj_qkv in_proj_z in_proj_a in_proj_b out_proj"
TARGETS = {
    # PEFT takes the names of the MLP's layers to mean the experts too, and wraps those twice.
    "deepseek_v3": f"q_a_proj q_b_proj kv_a_proj_with_mqa kv_b_proj o_proj {MLP} experts base_layer",
    "qwen3_5": DELTA_NET,
    "qwen3_5_moe": DELTA_NET,
    "qwen3_next": f"{ATTENTION} in_proj_qkvz in_proj_ba out_proj",
    "lfm2": "q_proj k_proj v_proj in_proj out_proj w1 w2 w3",
    "granitemoehybrid": f"{ATTENTION} in_proj",
}
PLAIN = {"gpt_oss", "qwen3_5", "qwen3_5_moe", "qwen3_next", "lfm2", "granitemoehybrid"}
ROWS = [Exchange(range(5, 30), [9, 10, 11]), Exchange(range(5, 25), [13, 14])]
SMALL = {
    "rounds": 1,
    "sampler": {"max_new_tokens": 2},
    "training": {"minibatches": 1, "warmup_updates": 0},
    "evaluation": {"size": 2, "validation_size": 2, "k": 1, "every": 99},
}
ROBUST = {"robustness": {"pgd_steps": 1}}
ALGORITHMS = {name: {"name": name} for name in ("grpo", "dapo", "ppo", "dpo", "sdpo", "sft")}


def loaded(folder):
    return load_base(str(folder), None, "float32", "cpu")


@pytest.fixture
def train(tmp_path, use_verifier):
    """Train a model folder, and check that every round had a gradient."""
    use_verifier(has_an_e)

    def train(folder, **changes):
        job = make_job(folder, tmp_path / "run", **SMALL | changes)
        job.run()
        metrics = read_whole_table(job.folder, "metrics").to_pylist()
        assert [row["grad_norm"] > 0 for row in metrics] == [True] * job.plan.config.total_rounds
        return job

    return train


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_the_default_adapter_is_in_every_text_layer_and_all_of_it_learns(kind, tmp_path, tokenizer):
    policy = policy_for(*loaded(save_architecture(kind, tmp_path, tokenizer)))
    assert policy.fast == (kind not in PLAIN)
    assert policy.head_kind != "inseparable"
    assert {name.split(".")[-4] for name in policy.parameters} == set(TARGETS.get(kind, ATTENTION).split())
    # vLLM goes by these names.
    prefix = f"base_model.model.model.{'language_model.' * (kind in WRAPPERS)}layers."
    layers = range(policy.model.config.get_text_config().num_hidden_layers)
    assert {name.removeprefix(prefix).partition(".")[0] for name in policy.parameters} == set(map(str, layers))
    policy.score(ROWS, 1.0).logprobs.sum().backward()
    assert [name for name, value in policy.parameters.items() if value.grad is None or not value.grad.any()] == []


@pytest.mark.parametrize(
    ("kind", "targets"),
    [("llama", ATTENTION), ("phi3", "qkv_proj o_proj gate_up_proj down_proj"), ("mamba", "in_proj")],
)
def test_the_default_targets_of_a_dense_model(kind, targets, tokenizer):
    policy = policy_for(make_model(kind), tokenizer, fast=False)
    assert policy.model.peft_config["default"].target_modules == sorted(targets.split())


def test_named_targets_are_in_the_language_model_alone(tokenizer):
    policy = make_policy(make_architecture("gemma3"), tokenizer, Lora(targets=["q_proj"]), seed=0, fast=False)
    assert {name.split(".")[3] for name in policy.parameters} == {"language_model"}
    with pytest.raises(InputError, match="no linear layer named 'fc1'"):
        make_policy(make_architecture("gemma3"), tokenizer, Lora(targets=["fc1"]), seed=0, fast=False)


def test_targets_that_peft_cannot_adapt_are_refused(tokenizer):
    with pytest.raises(InputError, match=r"lora\.targets: .*MambaForCausalLM.*out_proj"):
        make_policy(make_model("mamba"), tokenizer, Lora(targets=["out_proj"]), seed=0, fast=False)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "adapter"), [("qwen3_5", True), ("qwen3_5", False), ("gemma3", True)])
def test_a_run_with_the_first_releases_layers_opens_and_extends(tmp_path, tokenizer, train, monkeypatch, kind, adapter):
    folder = save_architecture(kind, tmp_path / "model", tokenizer)
    settings = {"algorithm": ALGORITHMS["sft"], "lora": {"enabled": adapter}, "ema": {"enabled": True}}
    with monkeypatch.context() as patch:
        patch.setattr("verigrad.model.adapter._default_targets", lambda *given: ATTENTION.split())
        patch.setattr("verigrad.model.adapter._towers", lambda *given: None)
        for module in ("adapter", "build"):
            patch.setattr(f"verigrad.model.{module}.auto_class_for", lambda _: transformers.AutoModelForCausalLM)
        old = train(folder, **settings)
    before, today = old.runtime.learner.policy, make_job(folder, tmp_path / "run", **SMALL | settings).runtime
    assert before.parameters.keys() != today.learner.policy.parameters.keys()

    auto_class = transformers.AutoModelForImageTextToText
    export_merged(find_adapter(old.folder.path), tmp_path / "merged")
    merged = auto_class.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(logits_of(merged), logits_of(before.model), atol=1e-4, rtol=0)
    today.learner.restore(old.runtime.learner.checkpoint() | {"best": before.weights()})
    torch.testing.assert_close(logits_of(today.learner.policy.model), logits_of(before.model), atol=1e-5, rtol=0)

    # With no checkpoint, training on the stored batches again would start from other weights.
    shutil.rmtree(old.folder.work)
    starts = []

    def noting_the_start(runtime, number, batch):
        starts.append(logits_of(runtime.learner.policy.model))
        return TEXT_STAGES.train(runtime, number, batch)

    stages = replace(TEXT_STAGES, train=noting_the_start)
    make_job(folder, tmp_path / "run", stages, **SMALL | settings | {"rounds": 2}).run()
    assert len(starts) == 2
    torch.testing.assert_close(starts[-1], logits_of(before.model), atol=1e-4, rtol=0)


def test_the_layers_that_an_adapter_lacks_are_read_as_untrained(tmp_path, tokenizer):
    fewer = make_policy(make_model(), tokenizer, Lora(rank=4, alpha=8, targets=["q_proj"]), seed=0, fast=False)
    fewer.save(tmp_path)
    policy = policy_for(make_model(), tokenizer)
    policy.start_from(policy.weights())
    policy.load_weights(read_adapter(tmp_path, policy))
    torch.testing.assert_close(logits_of(policy.model), logits_of(make_model()))


@pytest.mark.parametrize("kind", ["t5", "paligemma"])
def test_a_model_that_is_not_causal_is_refused_by_name(kind, tmp_path, tokenizer):
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=rf"does not load as a causal language model: .*{kind}"):
        loaded(tmp_path)


def test_the_language_model_of_a_multimodal_one_loads_when_it_is_stored_alone(tmp_path, tokenizer):
    config = make_architecture("qwen3_5").config
    transformers.AutoModelForCausalLM.from_config(config.text_config).save_pretrained(tmp_path)
    config.architectures = ["Qwen3_5ForCausalLM"]
    config.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert type(loaded(tmp_path)[0]).__name__ == "Qwen3_5ForCausalLM"


@pytest.mark.slow
def test_experts_that_are_stored_in_mxfp4_pass_a_gradient_and_export(tmp_path, tokenizer, train):
    folder = save_architecture("gpt_oss", tmp_path / "model", tokenizer)
    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 122, dtype=torch.uint8)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    settings = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(settings))
    job = train(folder, algorithm=ALGORITHMS["sft"])
    assert_exports(job, tmp_path / "merged", transformers.AutoModelForCausalLM)


def test_supervised_training_trains_a_mixture_of_experts(tmp_path, tokenizer, train):
    job = train(save_architecture("qwen3_moe", tmp_path / "model", tokenizer), algorithm=ALGORITHMS["sft"])
    policy = job.runtime.learner.policy
    assert any(not torch.equal(value, policy.initial_weights[name]) for name, value in policy.weights().items())


def test_robustness_trains_and_scores_a_model_whose_tokenizer_is_longer_than_its_embeddings(tmp_path, tokenizer, train):
    longer = copy.deepcopy(tokenizer)
    longer.add_tokens(["<image_soft_token>"], special_tokens=True)
    assert len(longer) > VOCABULARY
    job = train(save_architecture("gemma3", tmp_path / "model", longer), algorithm=ROBUST)
    assert read_whole_table(job.folder, "metrics")["sa_ppo/kl_divergence"][0].as_py() > 0
    assert "embedding" in job.folder.summary.read_text()


@torch.no_grad()
def logits_of(model):
    return model(input_ids=torch.arange(5, 45)[None]).logits


def assert_exports(job, out, auto_class):
    export_merged(find_adapter(job.folder.path), out)
    merged = auto_class.from_pretrained(out)
    torch.testing.assert_close(logits_of(merged), logits_of(job.runtime.learner.policy.model), atol=1e-4, rtol=0)
    assert f"{auto_class.__name__}.from_pretrained" in (out / "README.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_the_sampler_and_the_gradient_agree_with_the_plain_pass(kind, tmp_path, tokenizer):
    folder = save_architecture(kind, tmp_path, tokenizer)
    policy, plain = policy_for(*loaded(folder)), policy_for(*loaded(folder), fast=False)
    assert_trainer_agrees(plain, REQUESTS, sample(policy))
    policy.score(ROWS, 1.0).logprobs.sum().backward()
    for row in ROWS:
        plain.score([row], 1.0).logprobs.sum().backward()
    assert relative_gap(take_gradient(policy), take_gradient(plain)) < 1e-4


@pytest.mark.parametrize("kind", sorted(ARCHITECTURES.keys() - PLAIN))
def test_a_prompt_is_run_once_for_a_group_of_several_micro_batches(kind, tokenizer):
    policy, passes = policy_for(make_architecture(kind), tokenizer), []
    step = [Episode(range(5, 30), range(first, first + 20)) for first in (40, 41, 42)]
    expected, _ = gradient(policy, step, ALGORITHMS["sft"], fast=False)
    policy.model.get_input_embeddings().register_forward_hook(lambda _, given, __: passes.append(given[0].numel()))
    assert relative_gap(gradient(policy, step, ALGORITHMS["sft"], budget=45)[0], expected) < 1e-4
    assert passes == [24, 20, 20, 20]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_every_algorithm_trains_it_and_the_adapter_loads_and_exports(kind, tmp_path, tokenizer, train):
    folder = save_architecture(kind, tmp_path / "model", tokenizer)
    (folder / "preprocessor_config.json").write_text("{}")
    phases = {name: {"algorithm": algorithm} for name, algorithm in (ALGORITHMS | {"robust": ROBUST}).items()}
    job = train(folder, phases=phases)

    needs_wrapper = kind in WRAPPERS and not kind.startswith("gemma")
    adapted = (AutoPeftModel if needs_wrapper else AutoPeftModelForCausalLM).from_pretrained(
        job.folder.adapters["final"]
    )
    torch.testing.assert_close(logits_of(adapted), logits_of(job.runtime.learner.policy.model), atol=1e-4, rtol=0)
    auto_class = transformers.AutoModelForImageTextToText if needs_wrapper else transformers.AutoModelForCausalLM
    assert_exports(job, tmp_path / "merged", auto_class)
    assert (tmp_path / "merged/preprocessor_config.json").exists() == (kind in WRAPPERS)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt_oss", "gemma4", "qwen3_5_moe"])
@pytest.mark.parametrize(
    "changes",
    [{"lora": {"enabled": False}}, {"model": {"dtype": "bfloat16", "activation_checkpointing": True}}],
    ids=["all weights", "bfloat16 with checkpointing"],
)
def test_it_trains_and_exports_in_other_ways_too(kind, changes, tmp_path, tokenizer, train):
    job = train(save_architecture(kind, tmp_path / "model", tokenizer), **changes)
    export_merged(find_adapter(job.folder.path), tmp_path / "merged")
    assert not torch.equal(logits_of(loaded(tmp_path / "merged")[0]), logits_of(loaded(tmp_path / "model")[0]))
