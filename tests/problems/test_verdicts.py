import math

import pytest

from verigrad.problems import FAMILIES, VERIFIERS
from verigrad.problems.family import first_sentence
from verigrad.problems.verifiers.exact import verify as exact
from verigrad.problems.verifiers.verdict import judge, malformed, right, wrong
from verigrad.types import Verdict


@pytest.mark.parametrize("completion", ["", "1", "312", "11 or 12", "12 or 11", "12.5", "-12", "11\n12"])
def test_a_part_or_a_superset_of_the_truth_is_wrong(completion):
    verdict = exact({"answer": "12"}, completion)
    assert (verdict.reward, verdict.correct) == (-1.0, False)
    assert verdict.status == ("ok" if completion else "malformed")


@pytest.mark.parametrize(
    ("answer", "completion"),
    [("12", " 12.\n"), ("12", "12\n" + "x" * 400), (0, "0"), ("New York", "new  york"), ("a\nb", "a\nb\nThat is all.")],
)
def test_exact_ignores_case_spacing_and_later_lines(answer, completion):
    assert exact({"answer": answer}, completion).correct


def test_only_a_full_stop_between_digits_is_a_decimal_point():
    assert first_sentence("It is 2.5. More.") == "it is 2.5"
    assert first_sentence("It is two.5 more.") == "it is two"


def test_a_name_that_starts_like_a_lead_in_is_kept():
    assert first_sentence("So, Sofia is calm.") == "sofia is calm"


def test_a_verifier_that_raises_gives_an_error_and_no_reward():
    verdict = judge(lambda task, completion: 1 / 0, {}, "12")
    assert (verdict.reward, verdict.correct, verdict.status) == (None, False, "error")
    assert "ZeroDivisionError" in verdict.feedback


@pytest.mark.parametrize(
    "returned", [*(Verdict(reward, True, "ok", "") for reward in (math.nan, math.inf, None, "1")), None, 1.0]
)
def test_a_verifier_that_returns_no_finite_reward_gives_an_error(returned):
    verdict = judge(lambda task, completion: returned, {}, "12")
    assert (verdict.reward, verdict.correct, verdict.status) == (None, False, "error")


@pytest.mark.parametrize(
    "verdict", [right("", "a"), wrong("", "a"), malformed(""), Verdict(None, False, "timeout", "Too slow.")]
)
def test_a_sound_verdict_is_passed_on_unchanged(verdict):
    assert judge(lambda task, completion: verdict, {}, "12") == verdict


@pytest.mark.parametrize("name", VERIFIERS)
def test_a_task_that_a_verifier_cannot_read_is_an_error_and_not_a_wrong_answer(name):
    verdict = judge(VERIFIERS[name], {"question": "What is six times two?"}, "12")
    assert verdict.status == "error"
    assert ("expected" if name in FAMILIES else "no 'answer'") in verdict.feedback


def test_an_exact_answer_may_be_followed_by_more_sentences():
    assert exact({"answer": "12"}, "12. " + "Six and six make twelve. " * 16).correct
    assert not exact({"answer": "12"}, "12.5. That is all.").correct
