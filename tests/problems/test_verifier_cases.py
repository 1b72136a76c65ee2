"""Answers as people and models write them. The cases in data/cases/verdicts.jsonl are model-labelled."""

import json
from pathlib import Path

import math_verify
import pytest

from verigrad.problems.verifiers import load_built_in
from verigrad.problems.verifiers.auto import Auto
from verigrad.problems.verifiers.stated import final_box

CASES = list(map(json.loads, (Path(__file__).parents[1] / "data/cases/verdicts.jsonl").read_text("utf-8").splitlines()))
FLOATS = "Which floats?\nA. granite\nB. lead\nC. cork\nD. steel"


def verdict(name, answer, completion, question="", **options):
    task = {"question": question, "answer": answer}
    return load_built_in(Auto([task])(task) if name == "auto" else name, options)(task, completion)


def passing(name, answer, completions, question="", **options):
    return [text for text in completions if verdict(name, answer, text, question, **options).correct]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["kind"])
def test_a_labelled_case_gets_its_label(case, cli, tmp_path):
    task = case
    if case.keys() & {"choices", "options"}:
        row = {key: case[key] for key in case.keys() & {"question", "answer", "choices", "options"}}
        (tmp_path / "tasks.jsonl").write_text(json.dumps(row))
        task = json.loads(cli("tasks", tmp_path / "tasks.jsonl").stdout)
    found = verdict(case["verifier"], task["answer"], case["completion"], task["question"])
    assert (found.correct, found.reward) == (case["expected"], 1 if case["expected"] else -1)


@pytest.mark.parametrize(
    ("answer", "completion"),
    [
        ("25\\%", "25"),
        ("42\\%", "42%"),
        ("0.25", "It is 25 percent."),
        ("12.5\\%", "\\boxed{\\frac{1}{8}}"),
        ("3100", "3.1e3"),
        ("6.02e23", "6.02 \u00d7 10²³"),
        ("8", "So the answer is\n$$\n8\n$$"),
        ("3, 4", "\\boxed{4} \\quad \\text{and} \\quad \\boxed{3}"),
        ("\\frac{1}{3}", "0.333333"),
        ("\\frac{1}{3}", "\\boxed{0.\\overline{3}}"),
        ("3.33", "It is 10/3 ≈ 3.33."),
        ("\\frac{3}{4}", "\\boxed{0.75}, or ¾"),
        ("\\frac{\\sqrt{2}}{2}", "The answer is sqrt(2)/2."),
        ("x^2 + 1", "The answer is 1 + x**2."),
        ("2500000", "She earns $2.5 million."),
        ("90^\\circ", "The angle is 90°."),
        ("5 cm", "It is 5 centimetres long."),
        ("4:20", "It ends at 4:20 p.m."),
        ("204_5", "\\boxed{204_{5}}"),
        ("y = 2x + 3", "So the line is $2x - y + 3 = 0$."),
        ("\\text{(C)}", "\\boxed{C}"),
        ("\\text{east}", "She faces $\\text{East}$."),
        ("12", "The answer is twelve."),
        ("12", "12. There are 3 boxes of 4."),
        ("12", "The answer is 12, not 13."),
        ("12", "That leaves 20 elves - 8 elves = 12 elves."),
        ("12", "It is a tenth of 120, or 120*.1=$12."),
        ("12", "When x = 3, y = 12."),
        ("12", "Answer: 3 boxes of 4 make 12. The answer is 12."),
        ("12", "Answer: She has 12 apples.\n\nExplanation: 3 boxes of 4."),
        ("12", "Step 1: \\boxed{3}\nStep 2: 3*4 = \\boxed{12}"),
        ("12", "It takes 0.2 hours, or \\boxed{12} minutes."),
        ("12", "So \\boxed{12}. We may check our answer: $12 \\cdot 2 = 24$."),
        ("12", "The answer is 12.\n\nProblem:\nWhat is 1 + 1?\nThe answer is 2."),
        ("12", "<think>\nQuestion: is it 3?</think>12"),
    ],
)
def test_math_reads_a_right_answer(answer, completion):
    assert verdict("math", answer, completion).correct


@pytest.mark.parametrize(
    ("answer", "completion"),
    [
        ("8", "\\boxed{3} \\quad \\text{or} \\quad \\boxed{8}"),
        ("4.8e-19", "9.1e-19"),
        ("(10^{-20}, 1)", "\\boxed{(10^{-21}, 1)}"),
        ("\\frac{x}{2^{70}}", "\\boxed{\\frac{x}{2^{71}}}"),
        ("5", "5 million"),
        ("5", "\\boxed{5 \\text{ million}}"),
        ("2", "#### Step 2"),
        ("2", "1e99999999 or 1e9999"),
        ("\\sin(1/0)", "2"),
        ("2", "\\boxed{2t}"),
        ("2ab", "\\boxed{2}"),
        ("5 cm", "5 m"),
        ("204_5", "\\boxed{204_8}"),
        ("4:20 pm", "4:20 am"),
        ("2025-10-04", "2011"),
        ("25\\%", "0.25%"),
        ("1, -2", "\\boxed{1, -2} or \\boxed{1}"),
        *(
            ("12", text)
            for text in (
                "12 or more",
                "more than 12",
                "\\boxed{12 \\text{ or 13}}",
                "\\boxed{11 = 12}",
                "11 to 12",
                "12 (13)",
                "12 squared",
                "negative 12",
                "12 and a half",
                "12 thirds",
                "half of 12",
                "square root of 12",
                "\\boxed{13} if n is odd, and \\boxed{12} if it is even",
                "The answer is 12. No wait, it's 13.",
            )
        ),
    ],
)
def test_math_does_not_pay(answer, completion):
    assert verdict("math", answer, completion).reward == -1


def test_a_multiplier_that_the_question_names_may_be_repeated():
    assert verdict("math", "5", "5 million", "How many million people live there?").correct


@pytest.mark.parametrize("name", ["auto", "choice", "exact"])
@pytest.mark.parametrize(
    ("question", "answer", "other"),
    [
        ("Q: Which?\nOptions:\n(A) up\n(B) down\nA: Let's think step by step.", "(B)", "(A)"),
        ("Does Ann lie?\nOptions:\n- Yes\n- No", "Yes", "No"),
        ("Is that plausible?", "no", "yes"),
        ("Is the argument valid?\nOptions:\n- valid \n- invalid", "valid", "invalid"),
    ],
)
def test_reasoning_is_judged_by_its_closing_statement(name, question, answer, other):
    reasoning = f"(1) Bo says {other}.\n(2) No one else does, or can. So the answer is"
    endings = [f"{reasoning} {given}." for given in (answer, other, f"{answer} or {other}")]
    assert passing(name, answer, endings, question) == endings[:1]


@pytest.mark.parametrize(
    ("answer", "completion"), [("26.0", "26"), ("(B)", "B"), ('{"a": 1, "b": [2]}', '{"b": [2], "a": 1}')]
)
def test_auto_compares_by_the_kind_of_the_reference(answer, completion):
    assert verdict("auto", answer, completion).correct


@pytest.mark.parametrize(
    "completion",
    [
        '{"name": "f"}\n{"name": "g"}',
        '{"name": "f"}{"name": "f"}',
        '{"name": "f"}\n{"name":',
        '<tool_call>{"name": "f"}</tool_call>\n<tool_call>{"name": "g"}</tool_call>',
        '{"name": "g", "name": "f"}',
        '{"call": {"name": "f"}',
        '{"name": "f"}, "more": 1}',
        '{"name": 1e999}',
    ],
)
def test_json_with_a_second_call_or_a_broken_one_is_malformed(completion):
    assert verdict("json", '{"name": "f"}', completion).status == "malformed"


def test_markers_and_tags_in_json_are_its_content():
    value = json.dumps({"answer": {"text": "<think> The answer is 5"}})
    nested = json.dumps({"answer": {"a": 1}}, indent=2)
    assert verdict("json", value, value).correct
    assert verdict("json", nested, f"Here it is:\n{nested}").correct


def test_exact_reads_an_answer_before_a_ramble():
    texts = [
        "Paris. Paris is the capital.",
        "Paris. Paris is",
        "Paris.\nThe capital",
        "Paris. However, Lyon is nice too.",
        "Paris, the capital of France.",
        "Paris. The answer is correct.",
        "Paris. Very nice city.",
        "Paris\nConfidence: high",
        "Paris\n\nQuestion: And of Italy?\nAnswer: Rome",
    ]
    assert passing("exact", "Paris", texts) == texts


def test_exact_reads_a_reference_that_holds_a_marker():
    code = "x = 1\nanswer = 5"
    assert passing("exact", code, [code, f"<answer>{code}</answer>", "5"]) == [code, f"<answer>{code}</answer>"]
    assert passing("exact", "Answer: Oslo", ["Oslo", "Answer: Oslo", "Rome"]) == ["Oslo", "Answer: Oslo"]


def test_a_patterns_answer_group_is_not_hedged_by_a_longer_number():
    assert passing("regex", "12", ["=> 12 or 123", "=> 12, or => 12"], pattern=r"=> (?P<answer>\d+)") == [
        "=> 12, or => 12"
    ]


def test_exact_compares_all_of_a_block_of_code():
    texts = ["```sql\nSELECT a FROM t\n```", "```sql\nSELECT a FROM t\nWHERE a > 1 AND b < 2\n```"]
    assert passing("exact", "SELECT a FROM t", texts) == texts[:1]


def test_exact_takes_no_part_of_a_longer_answer():
    assert passing("exact", "Paris", ["Parisian", "Paris Hilton", "Paris, Texas", "The answer is not Paris."]) == []
    assert passing("exact", "] )", ["So the answer is ] ).", "So the answer is ] ) }."]) == ["So the answer is ] )."]


@pytest.mark.parametrize("name", ["exact", "choice", "auto"])
def test_a_corrected_answer_counts_and_the_first_does_not(name):
    completion = "The answer is lead. No, wait, that sinks. The answer is cork."
    assert [verdict(name, answer, completion, FLOATS).correct for answer in ("cork", "lead")] == [True, False]


def test_choice_reads_an_answer_among_remarks_on_the_other_options():
    texts = [
        "C, not A.",
        "C\nGranite, lead and steel sink.",
        "A is wrong. B is wrong. So C.",
        "C\n\nA. granite is dense\nB. lead is dense",
        "C. Cork is lighter than lead, granite and steel.",
        "The answer is C. A stone would sink.",
        "Stone sinks.\n\n**C. cork**",
        "Answer: The one that floats is C.",
        "Stein sinkt.\nAntwort: C",
    ]
    assert passing("choice", "C", texts, FLOATS) == texts
    assert passing("choice", "C", ["C is wrong.", "not C", "Corkscrew", "I choose A. I choose C."], FLOATS) == []


@pytest.mark.parametrize(
    "question",
    [
        "Which?\nA)oak\nB)ash",
        "Which?\na) oak\nb) ash",
        "Which?\n**A.** oak\n**B.** ash",
        "Which? (A) oak (B) ash",
        "Which?\n\\textbf{(A)}\\ oak \\qquad \\textbf{(B)}\\ ash",
        "Which?\nA. elm\nB. fir\nC. yew\nAnswer: A\n\nWhich?\nA. oak\nB. ash",
    ],
)
def test_choice_reads_options_in_any_layout(question):
    assert passing("choice", "B", ["oak", "ash", "B", "C"], question) == ["ash", "B"]


def test_options_that_differ_only_in_case_or_name_other_options():
    assert passing("choice", "B", ["Co", "CO"], "Which?\nA. Co\nB. CO") == ["CO"]
    both = ["C. Both A and B", "Both A and B"]
    assert passing("choice", "C", [*both, "A and B"], "Which?\nA. oak\nB. ash\nC. Both A and B") == both


def test_a_reference_is_the_last_box_or_the_last_boxes_side_by_side():
    assert final_box("First $\\boxed{3}$, so in all $\\boxed{12}$.") == "12"
    assert final_box("The roots are $x = \\boxed{1}$ and $x = \\boxed{5}$.") == "1, 5"


@pytest.mark.parametrize("name", ["exact", "choice", "format"])
def test_a_long_repetitive_wrong_answer_gets_its_verdict(name):
    for piece in (" ", "*", "or ", ". ", "A, ", "Answer: A\n", "\\boxed{", "\\boxed{A} ", "1", "so ", "<answer>"):
        assert verdict(name, "C", "A\n" + piece * (40_000 // len(piece)), FLOATS).reward == -1


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("|x|", ["\\boxed{\\left| x \\right|}", "The answer is $|x|$."], ["\\boxed{x}"]),
        ("x", ["\\boxed{x}"], ["\\boxed{|x|}"]),
        ("|x-1|", ["\\boxed{|1-x|}"], ["\\boxed{x-1}"]),
        ("|PQ|=4", ["4"], ["5"]),
        ("12", ["| total | 12 |"], ["| total | 13 |"]),
        ("a:b=3:7", ["\\boxed{3:7}"], ["\\boxed{7:3}"]),
        ("[-1,6]", ["$-1 \\le x \\le 6$"], ["$-1 < x \\le 6$"]),
        ("3,45", ["3.45"], ["3.46"]),
        ("1,2", ["\\boxed{2, 1}"], ["1.2"]),
    ],
)
def test_bars_ratios_inequalities_and_decimal_commas_keep_their_meaning(answer, right, wrong):
    assert passing("math", answer, [*right, *wrong]) == right


def boxed(*formulas):
    return [f"So we get $\\boxed{{{formula}}}$." for formula in formulas]


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("2 R", ["2R"], ["2", "2 S"]),
        (r"2 \pi h", [r"2h\pi"], [r"2\pi"]),
        (r"\frac{1}{2} m v^2", [r"\frac{mv^2}{2}"], [r"\frac{1}{2}"]),
        ("m g h", ["mgh"], ["mg"]),
        ("1 - abc", ["-abc + 1"], ["1"]),
        ("ax + by", ["by + ax"], ["ax"]),
        (r"6+3\sqrt{2}", [r"3 (2 + \sqrt{2})"], [r"3 (1 + \sqrt{2})"]),
        ("3 - 4i", [r"3-4\mathrm{i}", "3 - 4 i"], ["3 - 4"]),
        ("2", ["2 kg", "2 m/s", "2 men", r"2 \text{ mn}"], ["2 mn", "2 R"]),
        ("12", ["12 in^2", "12 sq cm", "12 GB", "12 °C", "USD 12", "Rs. 12", "12 a day"], ["12 x"]),
        ("12 in", ["12"], ["12 ft"]),
        (r"4\pi", [r"4\pi m^2"], [r"4\pi r^2"]),
        (r"30^\circ + x", [r"x + 30^\circ"], ["30"]),
        (r"30^\circ 15'", [r"30^{\circ} 15'", r"30.25^\circ"], [r"15^\circ 30'"]),
        (r"\frac{1}{2} \text{ m}", ["0.5", r"\frac{1}{2} m"], [r"0.5 \text{ cm}"]),
    ],
)
def test_letters_in_a_typeset_formula_are_variables_unless_they_are_a_unit(answer, right, wrong):
    assert passing("math", answer, boxed(*right, *wrong)) == boxed(*right)


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (r"5 \text{ cm}^2", ["5"], [r"5 \text{ cm}^3"]),
        (r"5 \text{ m/s}", ["5"], [r"5 \text{ m/h}"]),
        (r"5 \text{ J}", [r"5 \text{ joules}"], [r"5 \text{ kJ}"]),
        (r"5 \text{ east}", ["5"], [r"5 \text{ west}"]),
        (r"5 \text{ pm}", [r"5 \text{ PM}"], [r"5 \text{ am}"]),
        (r"\text{June } 5", [r"\text{June 5}", "5"], [r"\text{July } 5"]),
        (r"\text{increase of } 5\%", [r"\text{an increase of } 5\%"], [r"\text{decrease of } 5\%"]),
        ("2", [r"\text{B) } 2", r"2^{\text{nd}}", r"\color{red}{2}"], [r"\text{all primes except } 2"]),
        ("5", ["x=5"], [r"x=4 \lor x=5", r"x=4 \quad x=5", r"x=4 \\ x=5", "5万", r"5 \text{ lakh}"]),
        ("50000", ["5万"], ["5亿"]),
        ("1:2:3", ["2 : 4 : 6"], ["1:3:2"]),
        ("9:16", ["9 : 16"], ["16 : 9"]),
        (r"\sin 30^\circ", [r"\frac{1}{2}"], [r"\sin 30"]),
        (r"30^\circ, 60^\circ", ["60, 30"], ["30"]),
        (r"\sqrt[3]{2}", ["∛2"], ["2"]),
        (r"\emptyset", [r"\varnothing"], ["0"]),
        (r"\ln 2", [r"\operatorname{ln} 2"], ["2"]),
    ],
)
def test_what_stands_beside_a_value_keeps_its_meaning(answer, right, wrong):
    assert passing("math", answer, boxed(*right, *wrong)) == boxed(*right)


@pytest.mark.parametrize("formula", ["∛12", "⌊12⌋+1", "12‰", "\u201112", "12 \u2217 2", "x ⩽ 12"])
def test_an_operator_outside_ascii_is_not_skipped_as_prose(formula):
    assert not verdict("math", "12", f"The answer is {formula}").correct


def test_the_question_tells_a_ratio_from_a_time_and_a_copy_from_a_result():
    assert verdict("math", "1:10", "\\boxed{\\frac{1}{10}}", "What is the ratio?").correct
    assert passing("math", "0", boxed("x = 0", "5x = 0"), "Solve $5x = 0$.") == boxed("x = 0")


def test_the_value_in_bold_type_is_a_closing_sentences_answer():
    texts = ["So there are **12** ways to pick 2 items.", "She earns **$12** every 2 weeks."]
    others = ["There are **12** or 13 ways.", "So **12** - 2 = 10 stay.", "With 12 boxes there are **2** ways."]
    assert passing("math", "12", texts + others) == texts


@pytest.mark.parametrize(("name", "answer"), [("math", "12"), ("choice", "C"), ("exact", "cork")])
def test_an_answer_that_is_doubted_is_not_given(name, answer):
    assert not verdict(name, answer, f"I don't think the answer is {answer}.", FLOATS).correct


@pytest.mark.parametrize("answer", ["2 + 2 = 4\n#### 4\nThe answer is: 4", "<think>2 + 2</think>4", "4 (cats)"])
def test_auto_finds_the_number_in_a_worked_reference(answer):
    assert passing("auto", answer, ["4.0", "The answer is 4.", "2"]) == ["4.0", "The answer is 4."]


def test_yes_is_true_where_the_question_asks_for_yes_or_no():
    texts = ["Yes.", "True", "Yes; spiders have eight long legs."]
    assert passing("auto", "true", [*texts, "No.", "Yes or no"], "do spiders have legs") == texts
    assert passing("auto", "true", texts, "Evaluate: not false") == ["True"]


@pytest.mark.parametrize("name", ["auto", "choice"])
def test_several_right_options_are_all_given_and_no_other(name):
    texts = ["A, C", "C and A", "AC", "\\boxed{A,C}", "Two sink. So the answer is (A), (C).", "答案\uff1aA\u3001C"]
    others = ["A", "A, B, C", "A or C", "A, C or B", "A, C. Or maybe B.", "Answer: A, C\nAnswer: B, D"]
    assert passing(name, "A, C", texts + others, FLOATS) == texts


def test_choice_reads_an_option_that_a_closing_sentence_singles_out():
    texts = [
        "Stone sinks. So does metal. C is the correct answer.",
        "Stone sinks. Therefore, option C is correct.",
        "The one that floats is **C. cork**.",
        "The answer here is C.",
        "The answer seems to be C.",
        "Answer - C",
        "Answer: \uff23",
        "石头会沉。故选C。",
    ]
    others = [
        "Hm. C is correct. D is correct.",
        "The answer is C. D is also correct.",
        "The answer is C as well as D.",
        "答案\uff1aC\u3001D",
        "The answer is C\uff0cD",
        "It is **D** or it is **C**.",
        "If the answer is C, then cork floats, and it does not.",
    ]
    assert passing("choice", "C", texts + others, FLOATS) == texts


@pytest.mark.parametrize(
    ("answer", "completion"),
    [
        ("12", "It is 11 or 12."),
        ("12", "It is not 12."),
        ("12", "The answer is 12. Or maybe 11."),
        ("12", "The answer is 12 million."),
        ("12", "\\boxed{6+6}"),
        ("2", "#### Step 2\nThere are eight."),
        ("0.0000003", "\\boxed{0.0000001}"),
        ("4:20", "\\boxed{2:10}"),
        ("5 \\text{ cm}", "\\boxed{5 \\text{ km}}"),
        ("204_5", "\\boxed{204_8}"),
        ("east", "\\boxed{seat}"),
    ],
)
def test_the_library_alone_would_pay_for_a_wrong_answer_of_each_kind_that_math_looks_for(answer, completion):
    """If one of these fails, the library has improved, and the rule behind it may go."""
    parsed = (math_verify.parse(text, parsing_timeout=None) for text in (f"${answer}$", completion))
    assert math_verify.verify(*parsed, timeout_seconds=None)
    assert not verdict("math", answer, completion).correct
