"""SA-PPO for a language model: the attack on embeddings, its penalty, and the reworded hold-out."""

import json
import shutil
from random import Random
from types import SimpleNamespace

import pandas
import pytest
import torch
from reporting import write_report
from tiny import (
    Killed,
    counting_rollouts,
    files_of,
    has_an_e,
    make_model,
    one_batch,
    policy_for,
    relative_gap,
    take_gradient,
    tiny_settings,
    write_pipelines,
)

from verigrad.algorithms.embedding_attack import EmbeddingAttack, Pgd, RobustPenalty
from verigrad.algorithms.robustness import Strength
from verigrad.model.head import CHUNK_VALUES
from verigrad.problems import FAMILIES, VERIFIERS
from verigrad.problems.task_source import TaskSource
from verigrad.store.files import read_json
from verigrad.text.perturbed import REWORDINGS, evaluate_perturbed
from verigrad.text.settings import TextPipeline
from verigrad.text.splits import draw_split
from verigrad.text.stages import TEXT_STAGES
from verigrad.types import Episode, Exchange

# The questions begin alike, so a prefix tree would merge them if it could.
STARTS = {(5, 6, 7, 8, 9): 2, (5, 6, 7, 10): 2}
ROWS = [Exchange(prompt, answer) for prompt in STARTS for answer in ([11, 12, 13], [11, 14], [15])]
RADIUS = 0.05


def attack_on(policy, radius=RADIUS, tokens=1000, seed=0):
    return EmbeddingAttack(
        policy, ROWS, STARTS, Pgd(radius, policy.model.config.hidden_size, 3, 0.4, 0.7, seed), tokens
    )


def plain_kl(policy, shift):
    """One row at a time, through `inputs_embeds`."""
    total, shifts = 0, dict(zip(STARTS, shift.split([3, 2]), strict=True))
    for prompt, answer, _ in ROWS:
        embedded = policy.model.get_input_embeddings()(torch.tensor([*prompt, *answer[:-1]]))
        added = torch.nn.functional.pad(shifts[prompt], (0, 0, 2, len(answer) - 1))
        clean, moved = (
            (policy.model(inputs_embeds=each[None]).logits[0, len(prompt) - 1 :] / 0.7).log_softmax(-1)
            for each in (embedded, embedded + added)
        )
        total += (clean.detach().exp() * (clean.detach() - moved)).sum()
    return total


@pytest.mark.parametrize(("fast", "tokens", "chunk"), [(True, 1000, 2**24), (True, 4, 800), (False, 1000, 800)])
def test_the_kl_and_its_gradient_equal_those_of_plain_transformers(tokenizer, monkeypatch, fast, tokens, chunk):
    monkeypatch.setitem(CHUNK_VALUES, "cpu", chunk)
    policy = policy_for(make_model(), tokenizer, fast=fast)
    attack = attack_on(policy, tokens=tokens)
    shift = attack.worst_shift()
    torch.testing.assert_close(shift, attack_on(policy).worst_shift())
    (found := sum(attack.divergences(shift))).backward()
    gradient = take_gradient(policy)
    (expected := plain_kl(policy, shift)).backward()
    assert found.item() == pytest.approx(expected.item(), rel=1e-4)
    assert relative_gap(gradient, take_gradient(policy)) < 1e-5


def test_the_attack_stays_within_its_radius_beats_noise_and_leaves_the_gradients_alone(tokenizer):
    policy = policy_for(make_model(), tokenizer)
    shift = attack_on(policy).worst_shift()
    assert all(parameter.grad is None for parameter in policy.model.parameters())
    assert shift.abs().max().item() == pytest.approx(RADIUS)
    noises = [RADIUS * attack_on(policy, seed=seed).random_shift().sign() for seed in range(10)]
    assert plain_kl(policy, shift) > 2 * max(plain_kl(policy, noise) for noise in noises)
    still = attack_on(policy, radius=0)
    assert sum(still.divergences(still.worst_shift())).item() == pytest.approx(0, abs=1e-5)


def test_only_the_question_and_what_follows_it_are_attacked(runtime_with):
    runtime = runtime_with(prompt={"examples": 1, "system": "Be brief."})
    for task in draw_split(runtime.config, "holdout").to_pylist():
        prompt = runtime.renderer.prompt_ids(task)
        attacked = runtime.learner.policy.tokenizer.decode(prompt[runtime.renderer.question_start(prompt) :])
        assert attacked.strip() == f"{task['question']}</s>assistant:"


@pytest.mark.parametrize(("ratio", "warnings"), [(0.1, 1), (0, 0), (1, 0)])
def test_a_round_that_is_too_small_to_attack_is_warned_of_once(run, caplog, ratio, warnings):
    rule = {"robustness": {"adversarial_ratio": ratio}, "group_size": 8}
    run(rounds=1, algorithm=rule, training={"epochs": 2}, evaluation={"perturbations": []})
    assert sum("adversarial_ratio" in record.message for record in caplog.records) == warnings


@pytest.mark.parametrize("name", ["grpo", "dapo", "ppo"])
def test_the_penalty_changes_the_update_only_when_it_has_a_weight_and_a_radius(runtime_with, use_verifier, name):
    use_verifier(has_an_e)

    def trained(robustness):
        runtime = runtime_with(algorithm={"name": name, "robustness": robustness, "group_size": 8})
        (update,) = TEXT_STAGES.train(runtime, 1, one_batch(runtime)).to_pylist()
        return torch.cat([value.flatten() for value in runtime.learner.policy.weights().values()]), update

    whole = {"adversarial_ratio": 1, "epsilon": 0.5}
    (plain, without), (robust, update) = trained(False), trained(whole | {"robust_kl_coef": 2})
    assert without["sa_ppo/kl_divergence"] is None
    assert not torch.equal(robust, plain)
    assert update["sa_ppo/robust_kl_penalty"] == pytest.approx(2 * update["sa_ppo/kl_divergence"])
    assert update["sa_ppo/adversarial_ratio"] == 1
    for idle in ({"robust_kl_coef": 0}, {"epsilon": 0}):
        assert torch.equal(trained(whole | idle)[0], plain)


def test_a_step_gains_the_gradient_of_the_weighted_mean_kl(runtime_with, monkeypatch):
    rule = {"epsilon": 0.5, "robust_kl_coef": 3, "adversarial_ratio": 1}
    runtime = runtime_with(algorithm={"robustness": rule}, sampler={"temperature": 0.7})
    runtime.learner.policy = policy = policy_for(make_model(), runtime.learner.policy.tokenizer)
    monkeypatch.setattr(EmbeddingAttack, "worst_shift", lambda attack: shift_for(attack._starts))
    step = [Episode(prompt, answer, group=hash(tuple(prompt))) for prompt, answer, _ in ROWS]

    def shift_for(prompts):
        return torch.cat(
            [torch.linspace(-0.1, 0.1, policy.model.config.hidden_size).repeat(len(p) - 2, 1) for p in prompts]
        )

    renderer = SimpleNamespace(question_start=lambda prompt: 2)
    RobustPenalty(policy, renderer, runtime.config.robustness, Strength(0.5, 3, 1), 0.7).backward(step, 0, 5)
    gradient = take_gradient(policy)
    (3 * plain_kl(policy, shift_for(STARTS)) / 12).backward()
    assert relative_gap(gradient, take_gradient(policy)) < 1e-5


def test_a_phase_that_turns_it_off_stays_so_when_its_settings_are_read_back(model_folder):
    phases = {"a": {"algorithm": {"robustness": False}}, "b": None}
    config = TextPipeline.model_validate(tiny_settings(model_folder, algorithm={"robustness": True}, phases=phases))
    again = TextPipeline.model_validate(config.model_dump(mode="json"))
    assert [bool(phase.robustness) for phase in again.by_phase.values()] == [False, True]


def test_check_and_evaluate_take_a_robust_pipeline(cli, model_folder, tmp_path, monkeypatch, use_verifier):
    use_verifier(has_an_e)
    monkeypatch.chdir(tmp_path)
    write_pipelines(tmp_path, tiny=tiny_settings(model_folder, algorithm={"robustness": {"adversarial_ratio": 1}}))
    assert "without the perturbations" in cli("check", "tiny").stdout
    scores = json.loads(cli("evaluate", model_folder, "--set", "evaluation.perturbations=reordered").stdout)
    assert {name: each["n"] for name, each in scores["perturbations"].items()} == {"reordered": 4}


def test_a_robust_run_resumes_exactly_and_reports_each_perturbation(run):
    robust = {"algorithm": {"robustness": {"epsilon": {"schedule": "cosine", "start": 0.5, "end": 0.1}}}}
    folder = run("unbroken", **robust).folder
    with pytest.raises(Killed):
        run("resumed", counting_rollouts([], kill_after=2), **robust)
    shutil.rmtree(folder.path.with_name("resumed") / ".work" / "checkpoints")
    assert files_of(run("resumed", **robust).folder.path) == files_of(folder.path)

    radii = pandas.read_parquet(folder.rounds / "metrics")["sa_ppo/current_epsilon"]
    assert radii.tolist() == pytest.approx([0.4, 0.2, 0.1])
    scores = read_json(folder.summary)["perturbations"]
    counts = {name: (each["final"]["n"], each["final_clean"]["n"]) for name, each in scores.items()}
    assert counts == {"reordered": (4, 4), **dict.fromkeys(("embedding", "typos", "case", "irrelevant"), (8, 8))}
    write_report(folder)
    assert "Premises reordered, 4 tasks" in folder.report.read_text()


def test_the_model_sees_the_change_and_the_verifier_the_task_as_it_was(runtime_with, use_verifier):
    judged = []
    use_verifier(lambda task, completion: judged.append(task["question"]) or has_an_e(task, completion))

    def answers(**evaluation):
        runtime = runtime_with(evaluation=evaluation, sampler={"stop": []})
        tasks = draw_split(runtime.config, "holdout")
        asked = runtime, 0, tasks, "final"
        table = evaluate_perturbed(*asked) if evaluation else TEXT_STAGES.evaluate(*asked, 0)
        assert set(judged) == set(tasks["question"].to_pylist())
        return table["completion"].to_pylist()

    clean = answers()
    assert answers(perturbations="embedding", epsilon=1e-7) == clean
    assert answers(perturbations="embedding", epsilon=0.5) != clean
    assert answers(perturbations="irrelevant") != clean


@pytest.mark.parametrize(
    ("name", "question", "expected"),
    [
        ("case", "If Anna is home, so is Ben. What follows?", "if anna is home, so is ben. what follows?"),
        (
            "reordered",
            "A is B. C is D.\nE is F. What follows? Say why.",
            "E is F. C is D.\nA is B. What follows? Say why.",
        ),
        ("reordered", "It costs 2.50 a day. How much?", "It costs 2.50 a day. How much?"),
        ("reordered", "Read this. Then write it out.", "Read this. Then write it out."),
        ("typos", r"Is \frac 12 a cat?", r"Is \frac 12 a cat?"),
    ],
)
def test_a_rewording(name, question, expected):
    assert REWORDINGS[name](question, "", Random(0)) == expected


@pytest.mark.parametrize("forms", ["walk walks", "carry carries", "washes wash", "have has", "moved move"])
def test_no_typing_error_falls_in_another_form_of_the_answer(forms):
    asked, answer = forms.split()
    assert REWORDINGS["typos"](f"He (to {asked}).", f"He {answer}.", Random(0)) == f"He (to {asked})."
    assert REWORDINGS["typos"](f"He (to {asked}).", "He sings.", Random(0)) != f"He (to {asked})."


@pytest.mark.parametrize("family", FAMILIES)
def test_rewordings_keep_what_the_answer_needs(family):
    for number, task in enumerate(TaskSource([FAMILIES[family]], [1, 2, 3, 4, 5]).take("train", 0, 40)):
        question, answer = task["question"], task["answer"]
        typed, reordered, padded = (
            REWORDINGS[name](question, answer, Random(number)) for name in ("typos", "reordered", "irrelevant")
        )
        slips = [old for old, new in zip(question.split(), typed.split(), strict=True) if old != new]
        assert slips
        assert not {word.strip(".,?:()[]").lower() for word in slips} & set(answer[:-1].lower().split())
        assert sorted(reordered.split()) == sorted(question.split())
        assert VERIFIERS[family](task | {"question": reordered}, answer).correct
        # A copy of lower-case words must not be marked wrong.
        assert VERIFIERS[family](task, answer.lower()).correct
        assert len(padded) > len(question)
        assert set(question.split()) < set(padded.split())
