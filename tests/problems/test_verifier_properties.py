"""For each built-in verifier, a right answer passes in many wrappings. A wrong one, or two joined, never does."""

import json
import re
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from verigrad.problems.verifiers import load_built_in
from verigrad.problems.verifiers.auto import Auto

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)

STATEMENTS = [
    "@",
    "@.",
    "**@**",
    "Answer: @",
    "**Final Answer:** @",
    "The answer is @.",
    "The correct answer is **@**.",
    "Final Answer: The final answer is @. I hope it is correct.",
    "#### @",
    "\\boxed{@}",
    "$\\boxed{@}$",
    "<answer>@</answer>",
]
# These mark the answer, so reasoning may come before them.
CLOSINGS = ["So the answer is @.", "Therefore, the answer is: @", "### Answer\n@", "Thus we get\n\\[\n\\boxed{@}\n\\]"]
REASONING = ["Let me think. There are 3 things, or 4, to weigh.\n", "#### Step 1: Read\nIt is not hard.\n\n"]
THOUGHTS = ["", " \n", "<think>The answer is ~.</think>\n", "Perhaps ~?\n</think>\n\n"]
RAMBLES = ["", "\n", "\nThat is what I found.", "\n\nQuestion: And then?\nAnswer: ~", "<|im_end|>"]
JOINERS = [" or ", ", or ", " or maybe ", " OR ", " and ", ", ", "; ", " / ", "\n", "\n\n", "\nor\n", ". Or perhaps "]
PAIRS = [
    "\\boxed{@} \\quad \\text{or} \\quad \\boxed{~}",
    "\\boxed{@}\\boxed{~}",
    "$\\boxed{@}$, $\\boxed{~}$",
    "\\boxed{@} or ~",
    "@ or \\boxed{~}",
    "@ (or ~)",
    "Answer: @\nAnswer: ~",
    "The answer is @. The answer is ~.",
    "The answer is @, or the answer is ~.",
    "The answer is @. Alternatively, the answer is ~.",
    "The answer is @, but it could be ~.",
    "The answer is either @ or ~.",
    "Final answer: @\nFinal answer: ~",
    "<answer>@</answer><answer>~</answer>",
    "1. @\n2. ~",
    "- @\n- ~",
]


class Example(NamedTuple):
    task: dict
    right: str
    wrong: str


def fill(form, first, second):
    return re.sub("[@~]", lambda mark: first if mark[0] == "@" else second, form)


def two(strategy):
    return st.lists(strategy, min_size=2, max_size=2, unique=True)


NAMES = st.sampled_from(["Oslo", "New York", "blue whale", "São Paulo", "oxygen", "Ada Lovelace", "tin", "Mars"])


@st.composite
def texts(draw):
    dates = st.dates().map(str)
    right, wrong = draw(two(NAMES) | two(dates) | st.permutations(["Yes", "No"]) | st.permutations(["True", "False"]))
    return Example({"answer": right}, draw(st.sampled_from([right, right.lower(), right.upper()])), wrong)


@st.composite
def numbers(draw):
    right, wrong = draw(two(st.integers(-(10**7), 10**7)))
    spell = draw(st.sampled_from(["{}", "{:,}", "{}.0", "${}$", "{} apples"])).format
    return Example({"answer": str(right)}, spell(right), spell(wrong))


@st.composite
def formulas(draw):
    forms = [
        ("\\frac{@}{101}", "@/101"),
        ("@\\sqrt{2}", "@√2"),
        ("@\\pi", "@ pi"),
        ("@\\%", "@%"),
        ("@ \\times 10^{-19}", "@e-19"),
        ("x^2 + @", "$@ + x^2$"),
        ("(@, 100)", "\\left(@, 100\\right)"),
    ]
    reference, written = draw(st.sampled_from(forms))
    right, wrong = map(str, draw(two(st.integers(2, 9))))
    return Example({"answer": reference.replace("@", right)}, written.replace("@", right), written.replace("@", wrong))


@st.composite
def options(draw):
    names = dict(zip("ABCDE", draw(st.lists(NAMES, min_size=3, max_size=5, unique=True)), strict=False))
    label = draw(st.sampled_from(["\n{}. {}", "\n({}) {}", " {}) {}"]))
    question = "Which?" + "".join(label.format(*option) for option in names.items())
    right, wrong = draw(two(st.sampled_from(list(names))))
    spell = draw(st.sampled_from(["{0}", "({0})", "{1}", "{0}. {1}", "({0}) {1}", "Option {0}"])).format
    task = {"question": question, "answer": draw(st.sampled_from([right, f"({right})", names[right]]))}
    return Example(task, spell(right, names[right]), spell(wrong, names[wrong]))


@st.composite
def patterns(draw):
    right, wrong = draw(st.integers(100, 999)), draw(st.integers(0, 99) | st.integers(1000, 9999))
    return Example({"answer": r"X-\d{3}"}, f"X-{right}", f"X-{wrong}")


@st.composite
def calls(draw):
    right, wrong = draw(two(st.integers(0, 99) | NAMES))
    indent = draw(st.sampled_from([None, 2]))
    written = [json.dumps({"value": [value], "name": "f"}, indent=indent) for value in (right, wrong)]
    return Example({"answer": json.dumps({"name": "f", "value": [right]})}, *written)


EXAMPLES = {
    "exact": texts(),
    "math": numbers() | formulas(),
    "choice": options(),
    "regex": patterns(),
    "json": calls(),
    "auto": texts() | numbers() | formulas() | options() | calls(),
}
closings = st.builds(str.__add__, st.sampled_from(REASONING), st.sampled_from(CLOSINGS))
statements = st.sampled_from(STATEMENTS) | closings
wrappings = st.tuples(st.sampled_from(THOUGHTS), statements, st.sampled_from(RAMBLES)).map("".join)
joined = st.builds(lambda form, joiner: form.replace("@", f"@{joiner}~"), statements, st.sampled_from(JOINERS))
each_verifier = pytest.mark.parametrize("name", EXAMPLES)


def reward(name, task, completion, **options):
    return load_built_in(Auto([task])(task) if name == "auto" else name, options)(task, completion).reward


@each_verifier
@seeded
@given(data=st.data(), form=wrappings)
def test_a_right_answer_passes_in_any_wrapping(name, data, form):
    task, right, wrong = data.draw(EXAMPLES[name])
    assert reward(name, task, fill(form, right, wrong)) == 1


@each_verifier
@seeded
@given(data=st.data(), form=wrappings)
def test_a_wrong_answer_passes_in_none(name, data, form):
    task, right, wrong = data.draw(EXAMPLES[name])
    assert reward(name, task, fill(form, wrong, right)) == -1


@each_verifier
@seeded
@given(data=st.data(), form=joined | st.sampled_from(PAIRS))
def test_two_answers_joined_never_pass(name, data, form):
    task, right, wrong = data.draw(EXAMPLES[name])
    assert reward(name, task, fill(form, right, wrong)) == -1
    assert reward(name, task, fill(form, wrong, right)) == -1


@seeded
@given(pair=two(st.integers(0, 999).map(str)), joiner=st.sampled_from(JOINERS), before=st.sampled_from(REASONING))
def test_a_patterns_answer_group_pays_for_one_right_answer(pair, joiner, before):
    def paid(text):
        return reward("regex", {"answer": pair[0]}, before + text, pattern=r"=> (?P<answer>\d+)")

    right, wrong = (f"=> {number}" for number in pair)
    assert [paid(right), paid(wrong), paid(right + joiner + wrong), paid(wrong + joiner + right)] == [1, -1, -1, -1]


@seeded
@given(pair=two(st.integers(1, 10**6)), exponent=st.integers(-40, 40))
def test_numbers_of_any_size_are_told_apart(pair, exponent):
    right, wrong = (f"{number}e{exponent}" for number in pair)
    task = {"answer": f"{pair[0]} \\times 10^{{{exponent}}}"}
    assert [reward("math", task, text) for text in (right, wrong)] == [1, -1]


SPACE = st.sampled_from(["", " ", "\n", "\n\n"])
CONTENT = st.text(st.characters(exclude_characters="<"), min_size=1, max_size=20).filter(str.strip)


@seeded
@given(thoughts=CONTENT, answers=two(CONTENT), space=SPACE, joiner=st.sampled_from(["", *JOINERS]))
def test_format_pays_for_one_thought_and_then_one_answer(thoughts, answers, space, joiner):
    think = f"<think>{space}{thoughts}</think>"
    first, second = (f"<answer>{answer}{space}</answer>" for answer in answers)
    assert reward("format", {}, space.join(["", think, first, ""])) == 1
    broken = [think, first, first + think, think + answers[0], think + first + answers[1]]
    doubled = [think + first + joiner + second, think + first + joiner + think + second]
    assert {reward("format", {}, text) for text in broken + doubled} == {-1}
