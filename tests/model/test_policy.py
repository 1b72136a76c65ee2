import copy
import subprocess
import sys

import pytest
import torch
from gradients import GRPO, gradient
from tiny import BOS, EOS, make_model, policy_for

from verigrad.algorithms.learner import ema_update
from verigrad.config.text_settings import Lora
from verigrad.model.build import load_base, make_policy
from verigrad.model.logprobs import completion_mask
from verigrad.model.pinning import pin_model
from verigrad.model.renderer import encode_prompt
from verigrad.types import Episode, Exchange
from verigrad.util.errors import InputError


@pytest.mark.parametrize("fast", [True, False], ids=["fast", "plain"])
def test_the_mask_comes_from_lengths_when_pad_and_end_are_one_token(tokenizer, fast):
    assert tokenizer.pad_token_id == tokenizer.eos_token_id == 2
    assert completion_mask([2, 4])[0].tolist() == [True, True, False, False]

    policy = policy_for(make_model(), tokenizer, fast=fast)
    scores = policy.score([Exchange([5, 2, 6], [7, 2]), Exchange([5], [7, 8, 9, 2])], 1.0).logprobs[0]
    ids = torch.tensor([[5, 2, 6, 7]])
    attending_to_all = policy.model(ids, attention_mask=torch.ones_like(ids)).logits[0].log_softmax(-1)
    assert scores.tolist() == pytest.approx(
        [attending_to_all[2, 7].item(), attending_to_all[3, 2].item(), 0, 0], abs=1e-5
    )


def test_a_template_that_writes_bos_gives_one_bos(tokenizer):
    assert tokenizer("x")["input_ids"][0] == BOS
    ids = encode_prompt(tokenizer, "Why?", [("How?", "So.")], "Be brief.", chat=True)
    assert tokenizer.decode(ids) == "<s>system: Be brief.</s>user: How?</s>assistant: So.</s>user: Why?</s>assistant:"


def test_a_model_without_a_template_gets_plain_text(tokenizer):
    bare = copy.deepcopy(tokenizer)
    bare.chat_template = None
    ids = encode_prompt(bare, "Why?", [("How?", "So.")], None, chat=True)
    assert bare.decode(ids) == "<s>Question: How?\nAnswer: So.\n\nQuestion: Why?\nAnswer:"


def test_dropout_does_not_make_one_completion_score_two_ways(tokenizer):
    policy = policy_for(make_model("gpt2", resid_pdrop=0.1, attn_pdrop=0.1).train(), tokenizer, trained=False)
    exchange = Exchange([1, 5, 6], [7, 8, EOS])
    first, second = (policy.score([exchange], 1.0).logprobs for _ in range(2))
    assert torch.equal(first, second)
    step = [Episode(*exchange, sampler_logprobs=first[0].tolist(), advantage=1.0)]
    _, stats = gradient(policy, step, GRPO, fast=policy.fast, sampler={})
    assert (stats["kl"], stats["logprob_gap"]) == (0, 0)


def test_a_small_ema_rate_is_not_rounded_away(tokenizer):
    policy = policy_for(make_model().bfloat16(), tokenizer)
    average = {name: torch.ones_like(value) for name, value in policy.weights().items()}
    target = {name: torch.full_like(value, 2, dtype=torch.bfloat16) for name, value in average.items()}
    for _ in range(100):
        average = ema_update(average, target, tau=0.001)
    for value in average.values():
        torch.testing.assert_close(value, torch.full(value.shape, 2 - 0.999**100))


def test_other_weights_stand_in_and_leave_again(tokenizer):
    policy, rows = policy_for(make_model(), tokenizer), [Exchange([1, 5], [7, 8])]
    trained = policy.score(rows, 1.0).logprobs
    with policy.model.disable_adapter():
        base = policy.score(rows, 1.0).logprobs
    with policy.using(policy.initial_weights):
        assert torch.equal(policy.score(rows, 1.0).logprobs, base)
    assert torch.equal(policy.score(rows, 1.0).logprobs, trained)
    assert not torch.allclose(trained, base)


def test_an_unknown_lora_target_names_the_nearest_layer(tokenizer):
    with pytest.raises(InputError, match=r"no linear layer named 'q_prj'\. Did you mean 'q_proj'"):
        make_policy(make_model(), tokenizer, Lora(targets=["q_prj"]), seed=0, fast=True)


def test_pickled_weights_are_refused(tokenizer, tmp_path):
    model = make_model()
    model.config.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="safetensors"):
        load_base(str(tmp_path), None, "float32", "cpu")


def test_a_model_folders_version_follows_its_weights(tmp_path):
    versions = []
    for spread in (0.2, 0.2, 0.3):
        model = make_model()
        torch.nn.init.constant_(model.lm_head.weight, spread)
        model.save_pretrained(tmp_path)
        versions.append(pin_model(str(tmp_path), None))
    assert versions[0] == versions[1] != versions[2]


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        ("verigrad.cli.main", "torch transformers pydantic pyarrow"),
        (
            "verigrad.loop.job verigrad.api verigrad.cli.main",
            "prefect dvc trl matplotlib",
        ),
        ("verigrad.model.sampler verigrad.algorithms.learner", "pandera"),
        ("verigrad.experiments.launch verigrad.algorithms.dapo verigrad.algorithms.sdpo", "torch"),
        ("verigrad.cli.standalone verigrad.cli.stored verigrad.cli.check", "torch"),
    ],
)
def test_heavy_libraries_are_imported_only_where_they_are_used(modules, unwanted):
    script = f"import sys, {', '.join(modules.split())}; print(*(set({unwanted.split()}) & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "\n"


@pytest.mark.parametrize("adapter", [True, False])
def test_saved_weights_are_as_readable_as_any_other_file(tokenizer, tmp_path, adapter):
    make_policy(make_model(), tokenizer, Lora(enabled=adapter), seed=0, fast=False).save(tmp_path)
    (tmp_path / "other").touch()
    assert {path.stat().st_mode for path in tmp_path.iterdir()} == {(tmp_path / "other").stat().st_mode}


def test_loading_a_model_asks_the_hub_for_no_kernels(model_folder):
    assert not load_base(str(model_folder), None, "float32", "cpu")[0].use_kernels


def test_attention_stays_off_the_backend_that_plans_each_shape(tokenizer):
    torch.backends.cuda.enable_cudnn_sdp(True)
    policy_for(make_model(), tokenizer)
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_no_text_within_the_context_changes_the_scores_of_its_batch_under_longrope(tokenizer):
    factors = {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "factor": 4.0}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 16, **factors}
    policy = policy_for(make_model(rope_parameters=rope, max_position_embeddings=64), tokenizer, fast=False)
    short = Exchange((5, 6, 7), (8, 9))

    def score_beside(length):
        return policy.score([short, Exchange((5,) * (length - 1), (8,))], 1.0).logprobs[0]

    assert torch.allclose(score_beside(policy.context_length), score_beside(4), atol=1e-5)
    assert not torch.allclose(score_beside(40), score_beside(4), atol=1e-3)
