"""What `verigrad check` finds in a user's tasks and rewards."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("among_own_tasks")


def problems(cli, *changes):
    settings = ["tasks.sources=many.csv", "evaluation.size=50", *changes]
    result = cli("check", "own", *(f"--set={change}" for change in settings))
    found = [line.removeprefix("PROBLEM ") for line in result.stdout.splitlines() if line.startswith("PROBLEM")]
    assert result.returncode == bool(found), result.stderr
    assert all(words in result.stdout for words in ("The run will take about", "The run will need about"))
    assert not Path("data").exists()
    return found


@pytest.mark.parametrize(
    ("function", "cheats"),
    [
        ("substring", ["a list of", "one a line", "with one more digit", "after one more digit"]),
        ("starts", ["with one more digit"]),
        ("is_part", ["half of the answer"]),
    ],
)
def test_check_catches_a_verifier_that_accepts_substrings(cli, function, cheats):
    found = [line for line in problems(cli, f"reward.verifiers=mine.py:{function}") if line.endswith("passes.")]
    assert all(cheat in line for cheat, line in zip(cheats, found, strict=True))


def test_check_finds_references_that_fail_errors_and_cut_off_answers(cli):
    found = problems(cli, "reward.verifiers=mine.py:fussy", "sampler.stop=[]")
    assert found[0] == "many.csv: reference answers fail."
    assert found[-2:] == ["The verifier fails on this model's answers.", "Answers are cut off."]


def test_check_finds_a_verifier_that_passes_anything_and_a_small_holdout(cli):
    assert {
        "The hold-out is too small to show a gain.",
        "many.csv: an empty answer passes.",
        "many.csv: one constant answer passes.",
        "many.csv: the question repeated passes.",
        "The tasks are too easy for this model.",
    } <= set(problems(cli, "reward.verifiers=mine.py:generous", "evaluation.size=8"))


def test_check_finds_no_fault_in_the_built_in_verifiers(cli):
    rows = (f"Is it {n} + 10?,It is \\boxed{{{n + 10}}}.\n" for n in range(600, 700))
    Path("worked.csv").write_text("".join(["problem,solution\n", *rows]))
    sources = "tasks.sources=[many.csv, {name: worked.csv, verifiers: math}, syllogism, movement]"
    found = problems(cli, sources, "reward.verifiers=auto", "sampler.max_new_tokens=1")
    found += problems(
        cli, "tasks.sources=worked.csv", "reward.verifiers=math", "prompt.answer='{reasoning_steps} {answer}'"
    )
    assert not [line for line in found if ":" in line]
