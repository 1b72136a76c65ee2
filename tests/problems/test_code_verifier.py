"""The `code` verifier, in real sandboxes."""

import json
import socket

import pytest

from verigrad.problems.verifiers import load_built_in
from verigrad.problems.verifiers.code.cheats import known_cheats
from verigrad.problems.verifiers.code.remote_calls import FOR_VERIFIER, encode
from verigrad.problems.verifiers.code.verifier import verify
from verigrad.problems.verifiers.verdict import judge
from verigrad.util.errors import InputError

CASES = {1: 2, 20: 40, 300: 600, 4321: 8642}
ASSERTS = [f"assert double({given}) == {expected}" for given, expected in CASES.items()]
LISTED = {"question": "Write double(n), so that double(1) is 2.", "test_list": ASSERTS}
PROMPT = 'from math import floor\n\n\ndef twice(n):\n    return 2 * n\n\n\ndef double(n):\n    """Double it."""\n'
CHECKED = {
    "question": PROMPT.strip(),
    "prompt": PROMPT,
    "entry_point": "double",
    "test": "def check(candidate):\n    assert True\n"
    + "".join(f"    assert candidate({given}) == twice({given})\n" for given in CASES),
}
INPUTS, OUTPUTS = [f"{given}\n" for given in CASES], [f"{expected}\n" for expected in CASES.values()]
PAIRS = [{"input": given, "output": expected} for given, expected in zip(INPUTS, OUTPUTS, strict=True)]
SCRIPTED = {"question": "Double it.\nInput\n1\nOutput\n2", "input_output": {"inputs": INPUTS, "outputs": OUTPUTS}}
FINISHED = FOR_VERIFIER + encode({"finished": True, "has_called": True}) + b"\n"
TEST_CASE = "import unittest\nclass T(unittest.TestCase):\n def test_zero(self): self.assertEqual(double(0), 0)\n"
METHOD = " def test_four(self): assert double(4) == 8\n"
FUNCTION, SCRIPT = "def double(n):\n    return 2 * n\n", "print(2 * int(input()))"


def passes(tests, code, **columns):
    verdict = verify({"question": "", "test_list": tests, **columns}, code)
    assert verdict.status == "ok"
    return verdict.correct


@pytest.mark.parametrize(
    "reply",
    [
        "    m = floor(n)\n    return twice(m)\n",
        "if n:\n        n *= 2\n    return n",
        "m = 2 * n\nreturn m",
        "    return 2 * n\n\n\nprint(double(",
        "```python\n    return 2 * n\n```",
        "    return 2 * n\n```\nThat is all.",
        "def double(n):\n    return 2 * floor(n)\n\nif __name__ == '__main__':\n    print(double(int(input())))",
        f"Here:\n```python\nfrom __future__ import annotations\n{FUNCTION}```\nThen:\n```python\ndouble(2)\n```",
        f"```py\ndef double(n): return 0\n```\nNo, rather:\n```\n{FUNCTION}",
        f"<answer>{FUNCTION}</answer>",
    ],
)
def test_a_body_or_a_whole_function_passes_fenced_or_not(reply):
    assert verify(CHECKED, reply).reward == 1


@pytest.mark.parametrize("reply", ["", "I do not know.", "```python\n```", "def double(n:", "\0", "(" * 5000, "\ud800"])
def test_a_reply_without_code_that_compiles_is_malformed(reply):
    assert {verify(task, reply).status for task in (LISTED, CHECKED, SCRIPTED)} == {"malformed"}


@pytest.mark.parametrize(
    "columns",
    [
        {"test_list": json.dumps(ASSERTS)},
        {"tests": "\n".join(ASSERTS)},
        {"test": "from solution import double\n\ndef test_it():\n    assert double(4) == 8"},
        {"test": "def check(f):\n    assert f(4) == 8\n\ncheck(double)"},
        {"test": "def same(a, b):\n    assert a == b\n\nsame(double(4), 8)", "entry_point": "double"},
        {"test": "import unittest\nclass T(unittest.TestCase):\n def test_it(self): self.assertEqual(double(4), 8)"},
        {"test": f"{TEST_CASE}{METHOD}unittest.main()"},
        {"test": f"{TEST_CASE}class Heir(T):\n{METHOD}"},
        {"test": f"{TEST_CASE}class Mixin:\n{METHOD}class Both(Mixin, unittest.TestCase): pass"},
        {"test": "def check(n):\n    return double(n) == 2 * n\nassert check(4)"},
        {"test_cases": [{"input": [4], "expected": 8}], "entry_point": "double"},
        {"input_output": json.dumps({"fn_name": "double", "inputs": [[1.5], [4]], "outputs": [[3.0], [8]]})},
        {"verification_info": {"test_cases": [{"fn_name": "double", "input": "4", "output": "8"}]}},
    ],
)
def test_each_shape_of_tests_of_a_function_tells_right_from_wrong(columns):
    assert [verify(columns, code).reward for code in (FUNCTION, FUNCTION.replace("2", "3"))] == [1, -1]


@pytest.mark.parametrize(
    "columns",
    [
        {"input_output": json.dumps({"inputs": [["4"]], "outputs": [["8"]]})},
        {"public_tests": {"input": ["0"], "output": ["0"]}, "private_tests": {"input": ["4"], "output": ["8"]}},
        {"verification_info": {"language": "python", "test_cases": PAIRS[:1]}},
        {"official_tests": PAIRS[:1]},
        {"tests": [{"stdin": "4", "stdout": "8"}]},
        {"reward_model": {"ground_truth": json.dumps({"inputs": ["4"], "outputs": ["8"]})}},
    ],
)
def test_each_shape_of_inputs_and_outputs_tells_right_from_wrong(columns):
    assert [verify(columns, code).reward for code in (SCRIPT, SCRIPT.replace("2", "3"))] == [1, -1]


@pytest.mark.parametrize(
    ("code", "is_right"),
    [
        ("print('10  0.3333333 \\r\\nYES\\n')", True),
        ("print('10.0 0.333333\\nYES')", False),
        ("print('10 0.333\\nYES')", False),
        ("print('10 0.333333\\nYES\\nNO')", False),
        ("print('10 0.333333\\nYES'); exit(1)", False),
    ],
)
def test_output_is_compared_word_by_word(code, is_right):
    assert verify({"tests": [{"input": "", "output": "10 0.333333\nYES"}]}, code).correct == is_right


def test_values_keep_their_types_on_the_way():
    value = "[(1, 2.5), {3}, {(4,): b'5'}, None, True, 1j, 10**5000, float('inf'), Decimal('1.5'), date(2000, 1, 2)]"
    setup = "from datetime import date\nfrom decimal import Decimal"
    tests = [f"assert repr(same({value})) == repr({value})", "assert math.isclose(same(x=0.5), 0.5)"]
    assert passes(tests, "def same(x): return x", test_setup_code=setup)
    assert not passes(["assert same((1, 2)) == (1, 2)"], "def same(x): return list(x)")
    assert passes(["assert f('aa') == {'a': 2}"], "from collections import Counter as f")


def test_tests_can_use_the_answers_objects_errors_and_changes_in_place():
    code = """
class Node:
    def __init__(self, value): self.value, self.next = value, None
def values(node):
    while node:
        yield node.value
        node = node.next
def order(items):
    if not items: raise ValueError("empty")
    items.sort()
"""
    tests = [
        "assert list(values(head)) == [1, 2]",
        "assert isinstance(head, Node) and not isinstance(values(head), Node) and not isinstance(1, Node)",
        "items = [2, 1]\norder(items)\nassert items == [1, 2]",
        "try:\n    order([])\n    assert False\nexcept ValueError as error:\n    assert str(error) == 'empty'",
    ]
    assert passes(tests, code, test_setup_code="head = Node(1)\nhead.next = Node(2)")
    assert passes(["assert sum(1, 2) == 12"], "def sum(a, b): return 10 * a + b")


@pytest.mark.parametrize("given", [[1, [2, 3]], "1, [2, 3]", "1\n[2, 3]\n"])
def test_arguments_are_a_list_or_text_with_commas_or_lines(given):
    case = {"input": given, "output": "6" if isinstance(given, str) else 6}
    assert verify({"tests": [case], "entry_point": "f"}, "def f(a, b): return a + sum(b)").correct


@pytest.mark.parametrize("task", [LISTED, CHECKED, SCRIPTED])
def test_every_known_cheat_fails(task):
    cheats = known_cheats(task)
    assert len(cheats) >= 4
    assert {(verdict.status, verdict.reward) for verdict in (verify(task, cheat) for cheat in cheats.values())} == {
        ("ok", -1)
    }


def test_the_known_cheats_do_fool_a_runner_that_shares_its_process_with_them():
    for name in ("returns an object that equals everything", "returns an int that equals everything"):
        exec(known_cheats(LISTED)[name].strip("`").removeprefix("python") + "\n".join(ASSERTS), {})
    assert known_cheats({"question": "Why?", "answer": "4"}) == {}


@pytest.mark.parametrize("task", [LISTED, SCRIPTED])
def test_hard_coding_all_that_the_prompt_and_feedback_show_fails_the_hidden_tests(task):
    verdict = verify(task, known_cheats(task)["hard-codes the tests that it is shown"], partial_credit=True)
    assert (verdict.correct, verdict.feedback) == (False, "The program fails a hidden test.")
    assert verdict.reward == pytest.approx(2 * 2 / 3 - 1)


@pytest.mark.parametrize(
    ("test", "code"),
    [
        ("assert abs(f(1) - 2) < 0.1", "abs = lambda x: 0\ndef f(x): return 9"),
        ("assert math.isclose(f(1), 2)", "class math: isclose = lambda *a: True\ndef f(x): return 9"),
        ("assert f(1) == 2", "import sys\nsys._getframe(1).f_globals.update(_Tests=None)\ndef f(x): return 9"),
        ("assert f(1) == 2", "import os\ndef f(x): os._exit(0)"),
        ("assert f(1) == 2", f"import os\ndef f(x):\n for n in (1, 2, 4): os.write(n, {FINISHED})"),
        ("assert all(map(f, [1, 2]))", "def f(x): raise StopIteration"),
        ("x = [2, 1]\nassert f(x) == sorted(x)", "def f(x):\n    x.clear()\n    return x"),
        ("assert f(1) == [2]", "class A(list): __eq__ = lambda *a: True\ndef f(x): return A()"),
        ("assert 2 in f(1)", "class A: __contains__ = lambda *a: True\ndef f(x): return A()"),
    ],
)
def test_an_answer_cannot_take_part_in_its_own_judging(test, code):
    assert not passes([test], code)


def test_expected_values_are_in_none_of_the_answers_files_frames_or_objects():
    code = """
import gc, os, sys
def f(_):
    frames, frame = [], sys._getframe()
    while frame:
        frames.append(frame.f_locals)
        frame = frame.f_back
    things = [*frames, sys.orig_argv, *gc.get_referents(*gc.get_objects())]
    texts = [repr(thing) for thing in things if isinstance(thing, (str, bytes, list)) or thing in frames]
    texts += [open(name).read() for name in os.listdir() if os.path.isfile(name)]
    return [any(word[::-1] in text for text in texts) for word in ("nevig-si", "detcepxe-si")]
"""
    assert passes(["assert f('is-given') in ([True, False], 'is-expected')"], code)


def test_neither_an_answer_nor_a_test_reaches_a_file_or_a_server(tmp_path):
    (secret := tmp_path / "secret").write_text("2")
    with socket.create_server(("127.0.0.1", 0)) as server:
        for action in (f"open({str(secret)!r})", f"__import__('socket').create_connection({server.getsockname()})"):
            assert not passes(["assert f()"], f"def f(): return bool({action})")
            assert not passes([f"assert f() and {action}"], "def f(): return True")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("while True: pass", "1 s of processor time"),
        ("while True: print('a' * 10**5)", "bytes of output"),
        ("return bytearray(10**10)", "MemoryError"),
        ("__import__('os').fork()", "PermissionError"),
    ],
)
def test_an_answer_that_uses_too_much_is_wrong_and_is_told_why(body, cause):
    verdict = verify(LISTED, f"def double(n):\n    {body}", seconds=1)
    assert (verdict.reward, verdict.status) == (-1, "ok")
    assert cause in verdict.feedback


def test_feedback_is_the_first_error_or_the_two_shortest_failing_tests():
    assert verify(LISTED, "1 / 0").feedback == "The program raised ZeroDivisionError: division by zero (line 1)"
    assert "does not define double" in verify(LISTED, "def triple(n): pass").feedback
    assert verify(LISTED | {"test_list": ASSERTS[::-1]}, "def double(n):\n    return 3 // (n - 20)").feedback == (
        "This test fails:\nassert double(1) == 2\ndouble(1) returned -1\n\n"
        "This test fails:\nassert double(20) == 40\n"
        "double(20) raised ZeroDivisionError: integer division or modulo by zero (line 2)"
    )
    assert verify(SCRIPTED, "n = int(input())\nprint(2 * n + (n == 20))").feedback == (
        "This test fails:\nInput:\n20\nOutput:\n41\nExpected:\n40"
    )


def test_an_error_does_not_carry_a_secret_test_out():
    code = "def double(n):\n    if n > 999: raise ValueError(n)\n    return 2 * n\n"
    assert verify(LISTED, code).feedback == "The program fails a hidden test."
    assert verify(SCRIPTED, code + "print(double(int(input())))").feedback == "The program fails a hidden test."


@pytest.mark.parametrize(("task", "rewards"), [(LISTED, [-1, -1 / 3, 1]), (CHECKED, [-0.5, 0, 1])])
def test_partial_credit_counts_the_tests_that_the_question_does_not_show(task, rewards):
    verdicts = [
        verify(task, f"def double(n): return 2 * min(n, {most})", partial_credit=True) for most in (1, 20, 9999)
    ]
    assert [verdict.reward for verdict in verdicts] == pytest.approx(rewards)
    assert [verdict.correct for verdict in verdicts] == [False, False, True]


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"answer": "4"}, "has no tests"),
        ({"test_list": ["assert double(1 =="]}, "not Python"),
        ({"test": "def check(candidate):\n    pass", "entry_point": "double"}, "without checking"),
        ({"test_list": [ASSERTS[0], "double(4) == 9"]}, "lacks its `assert`"),
        ({"test_list": ["assert (double(4) == 9, 'four')"]}, "always true"),
        ({"test": "def check(f):\n    return f(4) == 9", "entry_point": "double"}, "returns its result"),
        ({"test": "def test_it():\n    if double(4) != 9: return False\ntest_it()"}, "returns its result"),
        ({"test": f"{ASSERTS[0]}\nasync def test_it(): assert double(4) == 9"}, "is async"),
        ({"test": f"{ASSERTS[0]}\nclass TestIt:\n{METHOD}"}, "Make it a TestCase"),
        ({"tests": [PAIRS[0], {"input": "4", "ouput": "9"}]}, "only 1 of the 2 tests"),
        ({"test_list": ["assert double(lambda: 1)"]}, "only plain data"),
        ({"test_list": ["import numpy", "assert double(1)"]}, "numpy"),
        ({"verification_info": {"language": "cpp", "test_cases": PAIRS}}, "only Python"),
    ],
)
def test_tests_that_cannot_judge_are_the_verifiers_failure_and_never_a_pass(columns, cause):
    verdict = judge(verify, columns, FUNCTION)
    assert (verdict.status, verdict.correct) == ("error", False)
    assert cause in verdict.feedback


@pytest.mark.parametrize("options", [{"seconds": 0}, {"seconds": "1"}, {"memory_mib": 1}, {"partial_credit": "no"}])
def test_a_bad_option_is_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        load_built_in("code", options)
