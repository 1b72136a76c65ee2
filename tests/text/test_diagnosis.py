"""Each diagnosis, from a run that is made to go that way. scripts/diagnoses.py does the same on the real model."""

import itertools
import json
from dataclasses import replace

import pytest
from reporting import print_closing_table, write_report
from tiny import LEARNING, has_an_e

from verigrad.problems.verifiers.verdict import malformed, right, wrong
from verigrad.store.files import read_json
from verigrad.store.parquet import read_whole_table
from verigrad.text.evaluation import diagnosis
from verigrad.util.hashing import derive_seed

pytestmark = pytest.mark.usefixtures("without_plots")


def coin(task):
    return derive_seed(task["id"]) % 2 == 0


@pytest.fixture
def diagnose(run, use_verifier, capsys):
    def diagnose(verifier, **changes):
        use_verifier(verifier)
        sizes = {"evaluation": {"every": 4, "size": 60, "validation_size": 40}, "plateau": {"enabled": False}}
        folder = diagnose.folder = run(**LEARNING | sizes | changes).folder
        write_report(folder)
        print_closing_table(folder)
        findings, texts = read_json(folder.summary)["diagnosis"], [folder.report.read_text(), capsys.readouterr().out]
        assert all(finding["headline"] in text for finding in findings for text in texts)
        assert all(finding["advice"] for finding in findings if finding["alarm"])
        diagnose.words = texts[0]
        return {finding["kind"]: finding["alarm"] for finding in findings}

    return diagnose


def test_a_healthy_run_has_no_loss_but_a_gradient_and_raises_no_alarm(diagnose):
    training = LEARNING["training"] | {"minibatches": 1, "learning_rate": 0.1}
    assert diagnose(has_an_e, rounds=6, training=training, algorithm={"group_size": 16, "beta": 0}) == {
        "learning": False,
        "gradient": False,
    }
    assert max(map(abs, read_whole_table(diagnose.folder, "metrics")["loss"].drop_null().to_pylist())) < 1e-4
    assert "The rewards gave a real gradient" in diagnose.words


def test_groups_that_are_all_right_or_all_wrong_give_no_gradient(diagnose):
    found = diagnose(lambda task, text: (right if coin(task) else wrong)("", text))
    assert (found["no_signal"], "gradient" in found) == (True, False)
    assert "gives no gradient" in diagnose.words


def test_too_hard_and_cut_off(diagnose):
    assert diagnose(lambda task, text: wrong("", text)) == {"too_hard": True, "cut_off": True}


def test_failed_calls_are_counted_over_the_greedy_episodes_as_in_the_reports_table():
    def episode(*, greedy, is_error):
        transcript = json.dumps([{"role": "tool", "name": "add", "content": "", "is_error": is_error}])
        return {"greedy": greedy, "transcript": transcript, "turns": 2, "ending": "finished"}

    rows = [episode(greedy=True, is_error=n == 0) for n in range(4)] + [episode(greedy=False, is_error=True)] * 4
    (finding,) = diagnosis._episodes(diagnosis.Evidence([], {}, rows, rows, [], "rounds", 1))
    assert finding.evidence.startswith("25% of the trained model's calls")


@pytest.mark.parametrize(("right_after", "kind"), [(43, "guessing"), (70, "learning")])
def test_a_gain_that_the_commonest_label_would_match_is_not_called_learning(right_after, kind):
    def answers(count):
        row = {"greedy": True, "status": "ok", "stop_reason": "end_token", "category": "general", "sample": 0}
        return [row | {"task_id": str(n), "correct": n < count} for n in range(100)]

    before, after, labels = answers(10), answers(right_after), ["yes"] * 42 + ["no"] * 33 + ["maybe"] * 25
    run = diagnosis.Evidence([], {0: before, 5: after}, before, after, [], "rounds", 3, references=labels)
    assert [finding.kind for finding in diagnosis.diagnose(run)] == [kind]


def test_too_easy(diagnose):
    assert diagnose(lambda task, text: right("", text)) == {"too_easy": True}


def test_only_the_format_improved(diagnose):
    def verifier(task, text):
        if "e" not in text:
            return malformed("")
        return right("", text) if coin(task) else replace(wrong("", text), reward=0)

    found = diagnose(verifier)
    assert (found["format_only"], "learning" in found) == (True, False)


@pytest.mark.parametrize(("first_marks", "kind"), [([True, False], "format_only"), ([True, *[False] * 9], "learning")])
def test_where_nothing_was_well_formed_before_the_first_training_answers_show_what_was_known(first_marks, kind):
    def answers(status, is_right):
        fixed = {"greedy": True, "reward": 0, "stop_reason": "end_token", "status": status, "category": "one"}
        return [{"task_id": number, "correct": is_right(number), **fixed} for number in range(100)]

    before, after = answers("malformed", lambda number: False), answers("ok", lambda number: number < 50)
    metrics = dict.fromkeys(["signal_share", "accuracy", "entropy", "grad_norm", "mean_reward"], 0.5)
    metrics |= {"samples": 100, "verifier_errors": 0, "verifier_timeouts": 0}
    evidence = diagnosis.Evidence([metrics], {0: before, 1: after}, before, after, first_marks * 25, "rounds", 3)
    assert diagnosis.diagnose(evidence)[0].kind == kind


def test_entropy_collapsed(diagnose):
    def verifier(task, text):
        # Every partial character reads the same, so those would tie for the best reward.
        return replace(wrong("", text), reward=float(text.isascii() and sum(text.encode())), correct=coin(task))

    sampler = {"max_new_tokens": 1, "temperature": 0.1}
    training = LEARNING["training"] | {"max_rounds_without_signal": 1}
    assert diagnose(verifier, rounds=16, sampler=sampler, training=training)["entropy_collapsed"]


def test_the_reward_rose_while_validation_fell(diagnose):
    found = diagnose(lambda task, text: replace(has_an_e(task, text), correct="e" not in text), rounds=6)
    assert (found["reward_up_validation_down"], "peaked" in found) == (True, False)


def test_peaked_and_then_fell(diagnose):
    """Through a reward that turns against the right answers after about four rounds."""
    calls = itertools.count()

    def verifier(task, text):
        verdict = has_an_e(task, text)
        return replace(verdict, reward=-verdict.reward) if next(calls) > 750 else verdict

    training = LEARNING["training"] | {"max_rounds_without_signal": 99}
    assert diagnose(verifier, rounds=12, training=training, algorithm={"group_size": 16, "beta": 0})["peaked"]


def test_a_verifier_that_often_raises_is_noted_and_is_no_alarm(diagnose):
    found = diagnose(lambda task, text: has_an_e(task, text) if coin(task) else 1 / 0)
    assert found["verifier_errors"] is False
