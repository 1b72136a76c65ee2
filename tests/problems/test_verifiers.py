"""The verifiers that belong to no family."""

import json
from dataclasses import asdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from public_data import data_file
from tiny import command

from verigrad.problems.verifiers import BUILT_IN, load_built_in
from verigrad.problems.verifiers.verdict import judge
from verigrad.text.transcripts import verdict_word
from verigrad.util.errors import InputError

RAMBLE = " Six and six make twelve, as anyone can see." * 10
CAPITAL = "The capital of France?\nA. Rome\nB. Paris\nC. A city"
PERSON = {"type": "object", "required": ["age"], "properties": {"age": {"type": "integer"}}}


def word(name, answer, completion, task=(), **options):
    verdict = judge(load_built_in(name, options), {"answer": answer, **dict(task)}, completion)
    assert verdict.feedback
    return verdict_word(asdict(verdict))


@pytest.mark.parametrize("name", ["exact", "math", "regex", "json"])
@pytest.mark.parametrize("completion", ["", "1", "312", "11 or 12", "12 or 11", "10, 11, 12", "-12", "1.2"])
def test_near_misses_and_hedges_are_not_right(name, completion):
    assert word(name, "12", completion) in ("wrong", "malformed")


@pytest.mark.parametrize("name", ["exact", "math", "regex", "json"])
@pytest.mark.parametrize(
    "completion",
    [
        "12",
        f"12\n{RAMBLE}",
        "<think>11?</think> <answer>12</answer>",
        "6 and 6.\nAnswer: 12",
        "12\nQuestion: 1\n#### 7",
    ],
)
def test_a_right_answer_in_another_form_or_with_more_text_passes(name, completion):
    assert word(name, "12", completion) == "right"


@pytest.mark.parametrize("name", ["exact", "math"])
@pytest.mark.parametrize("others", ["0", 0, "7|0", ["7", "0"], '["7", "0"]', " [7, 0]", "['7', '0']"], ids=repr)
def test_either_of_two_valid_answers_is_right(name, others):
    assert [word(name, "2", given, {"also_accepted": others}) for given in ("2", "0", "4")] == ["right"] * 2 + ["wrong"]


@pytest.mark.parametrize(
    ("answer", "completion", "expected"),
    [
        ("12", "The answer is 12 apples, since 3 boxes hold 4.", "right"),
        ("12", "\\boxed{11}, no, wait: \\boxed{12} after 5 tries", "right"),
        ("12", "6 + 6 = 12.", "right"),
        ("60", "It is 60%.", "right"),
        ("1,000", "She pays $1000.00.", "right"),
        ("1000", "\\boxed{1 000}", "right"),
        ("\\frac{1}{2}", "0.5", "right"),
        ("1.5", "1 1/2", "right"),
        ("2\\sqrt{3}", "So it is \\(\\sqrt{12}\\).", "right"),
        ("1,-2", "\\boxed{-2}, \\boxed{1}", "right"),
        ("\\text{Evelyn}", "Answer: Evelyn", "right"),
        ("(1,2)", "\\boxed{(2,1)}", "wrong"),
        ("12", "\\boxed{11} or \\boxed{12}", "wrong"),
        ("12", "Either 13 apples or 12", "wrong"),
        ("12", "\\boxed{6+6}", "wrong"),
        ("12", "\\boxed{5 7}", "wrong"),
        ("-5", "The result is \u22125.", "right"),
        ("12", "Answer: 12\nThe answer is correct.", "right"),
        ("\\frac{\\sqrt{3}}{2}", "So the value is \\frac{\\sqrt{3}}{2}.", "right"),
        ("1000000", "The answer is 1 000 000.", "right"),
        ("1024", "\\boxed{2^{10}}", "right"),
        *(("12", f"\\boxed{{{copied}}}", "wrong") for copied in ("24\\div 2", "(6)+(6)", "24/2", "\\frac{24}{2}")),
        ("12", "It is 12\\pi cm", "wrong"),
        ("12", "It is 12^2 apples", "wrong"),
        ("east", "\\boxed{seat}", "wrong"),
        ("0.0000001", "\\boxed{0.0000002}", "wrong"),
        ("12", "The answer is not 12.", "malformed"),
        ("12", "Hello", "malformed"),
        ("12", "<think>It is 12", "malformed"),
        ("", "12", "error"),
    ],
)
def test_math_compares_the_final_value(answer, completion, expected):
    assert word("math", answer, completion) == expected


def test_math_agrees_with_the_public_labels():
    data = data_file("gsm8k/model_solutions.jsonl").parents[1]
    result = json.loads(command("benchmarks/math_labels.py", data, program="python").stdout)
    assert (result["gsm8k"]["answers"], result["gsm8k"]["differing"]) == (1600, [])
    assert (result["math500"]["answers"], result["math500"]["rejected"]) == (500, [])


def test_math_does_not_pay_for_a_copy_of_the_question():
    assert word("math", "1024", "\\boxed{2^{10}}", {"question": "What is $2^{10}$?"}) == "wrong"


@pytest.mark.parametrize(
    ("answer", "completion", "expected"),
    [
        ("12", "**Answer: 12**", "right"),
        ("caf\u00e9", "cafe\u0301", "right"),
        ("1", "1. Add them.\n2. That gives 7.", "wrong"),
        ("12", "It comes to 12", "malformed"),
    ],
)
def test_exact_compares_the_whole_stated_answer(answer, completion, expected):
    assert word("exact", answer, completion) == expected


def test_exact_keeps_zeros_and_may_keep_case():
    assert [word("exact", "007", given) for given in ("007", "7")] == ["right", "wrong"]
    assert [word("exact", "NA", "Na", match_case=strict) for strict in (False, True)] == ["right", "wrong"]


@pytest.mark.parametrize("answer", ["B", "b", "Paris"])
@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        *(
            (given, "right")
            for given in ("B", "(b)", "**B.** Paris", "paris.", "Hm.\nThe answer is B because A is not.")
        ),
        *((given, "wrong") for given in ("A", "A city", "\\boxed{C}", "Rome")),
        *(
            (given, "malformed")
            for given in (
                "",
                "B or A",
                "B, C",
                "B, a, c",
                "B) or c)",
                "B. Rome",
                "B. Paris, C. A city",
                "D",
                "Because",
                CAPITAL,
            )
        ),
    ],
)
def test_choice_takes_one_option_by_its_letter_or_text(answer, completion, expected):
    assert word("choice", answer, completion, {"question": CAPITAL}) == expected


def test_an_option_may_hold_initials():
    task = {"question": "Who?\nA. John B. Smith\nB. Susan A. Jones"}
    found = [word("choice", "Susan A. Jones", given, task) for given in ("B. Susan A. Jones", "John B. Smith")]
    assert found == ["right", "wrong"]


def test_a_choice_whose_answer_is_no_option_is_an_error():
    assert word("choice", "1", "B", {"question": CAPITAL}) == "error"


def test_regex_matches_the_whole_answer_or_compares_its_group():
    assert [word("regex", r"colou?r", given) for given in ("color", "colors")] == ["right", "wrong"]
    assert [word("regex", "", given, pattern=r"\d{3}") for given in ("123", "1234")] == ["right", "wrong"]
    found = [
        word("regex", "12", given, pattern=r"=> (?P<answer>\d+)")
        for given in ("<think>=> 11</think> => 12", "=> 123", "12")
    ]
    assert found == ["right", "wrong", "malformed"]


@pytest.mark.parametrize(
    ("answer", "completion", "expected"),
    [
        ("", '{"age": 3}', "right"),
        ("", 'Here:\n```json\n{"age": 3}\n```', "right"),
        ('{"b": 1, "age": 3}', '{"age": 3.0, "b": 1}', "right"),
        ('{"b": 1, "age": 3}', '{"age": 3, "b": true}', "wrong"),
        ("", '{"age": "3"}', "wrong"),
        ("", '{"age": 3', "malformed"),
        ("", '{"age": NaN}', "malformed"),
        ("", "[" * 100_000, "malformed"),
    ],
    ids=lambda text: text[:20],
)
def test_json_holds_one_value_to_the_schema_and_the_answer(answer, completion, expected):
    assert word("json", answer, completion, schema=PERSON) == expected


def test_json_names_the_place_and_reads_a_schema_from_a_file_or_the_row(tmp_path):
    (path := tmp_path / "schema.json").write_text(json.dumps(PERSON))
    assert "$.age: '3' is not of type" in load_built_in("json", {"schema": str(path)})({}, '{"age": "3"}').feedback
    assert word("json", "", "{}", {"schema": json.dumps(PERSON)}) == "wrong"


@pytest.mark.parametrize(
    ("completion", "feedback"),
    [
        (" <think>a\nb</think>\n<answer>c</answer>\n", "in place"),
        ("<think>a</think>c", "<answer> appears 0 times"),
        ("<think>a</think><answer>c</answer><answer>d</answer>", "<answer> appears 2 times"),
        ("<answer>c</answer><think>a</think>", "in order"),
        ("<think>a</think>so<answer>c</answer>", "nothing outside"),
        ("<think> </think><answer>c</answer>", "think tags are empty"),
    ],
)
def test_format_asks_for_think_and_answer_tags_alone(completion, feedback):
    verdict = load_built_in("format", {})({}, completion)
    assert (verdict.correct, feedback in verdict.feedback) == (feedback == "in place", True)


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("regex", {"pattern": "("}, "is not valid"),
        ("regex", {"patern": "a"}, "Did you mean 'pattern'"),
        ("json", {"schema": {"type": "text"}}, "not a valid JSON Schema"),
        ("json", {"schema": 3}, "not a valid JSON Schema"),
    ],
)
def test_a_bad_option_is_refused(name, options, words):
    with pytest.raises(InputError, match=words):
        load_built_in(name, options)


PIECES = [
    "\\boxed{",
    "}",
    "{",
    "$",
    "<answer>",
    "</think>",
    "Answer:",
    "####",
    "\n",
    " ",
    "1",
    ",",
    "A",
    ".",
    "or",
    "\\",
]


# `code` needs tests, and test_code_verifier.py gives it odd replies.
@pytest.mark.parametrize("name", [name for name in BUILT_IN if name != "code"])
@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(completion=st.lists(st.sampled_from(PIECES), max_size=8).map("".join) | st.text(max_size=20))
def test_no_completion_makes_a_verifier_fail(name, completion):
    assert word(name, "B" if name == "choice" else "12", completion, {"question": CAPITAL}) != "error"
