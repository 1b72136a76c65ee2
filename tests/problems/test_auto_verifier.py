"""Which verifier `auto` stands for."""

import subprocess
import sys

import pytest

from verigrad.problems.verifiers.auto import Auto

OPTIONS = "Which is a fish?\nA. 12\nB. trout"
ALGEBRA = "Find $x$."


def chosen(*answers, question="What is it?"):
    tasks = [{"question": question, "answer": answer} for answer in answers]
    return list(map(Auto(tasks), tasks))


@pytest.mark.parametrize(
    ("name", "answers"),
    [
        ("math", ["26.0", "-3", "1,000", "$4.50", "42%", "7.2e6", "3/4", "\\frac{1}{2}", "x^2 + 1", "(3, 4)", "2pi"]),
        ("json", ['{"a": 1}', '["a", "b"]', "[1, 2]", "[]"]),
        ("choice", ["(B)"]),
        ("exact", ["Paris", "Yes", "007", "2025-10-04", "04/10/2025", "4:20", "1.2.3", "555-1234", "H2O", "C++"]),
        ("exact", ["C:\\Users", "12 Angry Men", "{not json}", '{"a": NaN}', "] ) >", "4K", ""]),
    ],
)
def test_a_reference_alone_names_its_verifier(name, answers):
    assert {answer: chosen(answer) for answer in answers} == {answer: [name] for answer in answers}


def test_an_answer_that_is_an_option_is_a_choice():
    found = chosen("B", "(B)", "trout", "12", "pike", "13", "F", question=OPTIONS)
    assert found == ["choice"] * 4 + ["exact", "math", "exact"]


def test_letters_are_options_only_where_most_answers_are():
    assert chosen("A", "C", "B") == ["choice"] * 3
    assert chosen("C", "Na", "Fe") == ["exact"] * 3


def test_a_file_may_mix_kinds():
    assert chosen("12", "Paris", '{"a": 1}', "(C)") == ["math", "exact", "json", "choice"]


def test_digits_among_codes_and_versions_are_compared_as_text():
    assert chosen("00501", "90210", "12") == ["exact", "exact", "math"]
    assert chosen("3.10", "3.9.1") == ["exact", "exact"]
    assert chosen("3.10", question="Which version added match?") == ["exact"]


def test_among_maths_problems_what_could_be_maths_is():
    assert chosen("025", "[0, 1]", "2x", "52_8", "1,-2", "5 cm", "east", question=ALGEBRA) == ["math"] * 6 + ["exact"]


def test_prices_in_a_question_are_not_latex():
    assert chosen("007", question="It costs $5 or $6. What is its code?") == ["exact"]


def test_choosing_does_not_import_the_maths_library():
    code = "import sys, verigrad.problems.verifiers.auto; sys.exit('math_verify' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
