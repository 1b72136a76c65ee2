"""Our own notation for tool calls."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from verigrad.model.plain_calls import describe_tools, find_calls, transcript_text, write_call
from verigrad.types import ToolCall

PROPERTIES = {"name": {"type": "string", "description": "Whose\n  city."}, "other": {}}
TOOLS = {"city": {"description": "Find a city.", "parameters": {"properties": PROPERTIES, "required": ["name"]}}}


def calls_in(text):
    return [found.call for found in find_calls(text, TOOLS)]


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ('Call: city("Ann")', {"name": "Ann"}),
        ("I will ask.\n Call:city(name='Ann').\n", {"name": "Ann"}),
        ("Call: city(Ann, true)", {"name": "Ann", "other": True}),
        ("Call: city(Ann Lee, other=3)", {"name": "Ann Lee", "other": 3}),
        ("Call: city(O'Brien)", {"name": "O'Brien"}),
        ("Call: city(Jean-Luc, notes.txt)", {"name": "Jean-Luc", "other": "notes.txt"}),
        ("Call: city(1.50, -1.50)", {"name": "1.50", "other": -1.5}),
        ("Call: city(007)", {"name": "007"}),
        ("Call: city(other={a: (None, null, False)})", {"other": {"a": [None, None, False]}}),
        ('Call: city(\n  "a)",\n)', {"name": "a)"}),
        ('Call: city("""x = "("\nCall: city(1)\n\\d""")', {"name": 'x = "("\nCall: city(1)\n\\d'}),
        ("Call: city()", {}),
    ],
)
def test_a_call_is_read(text, arguments):
    assert calls_in(text) == [ToolCall("city", arguments)]


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ('Call: city("Ann"', "not finished"),
        ('Call: city("""a)\n', "not finished"),
        ("Call: city", "a line of its own"),
        ("Call: city(a), city(b)", "a line of its own"),
        ("Call: city(1, 2, 3)", "takes 2 argument(s), and was given 3"),
        ("Call: city(a, name=b)", "twice"),
        ('Call: city(boss("Ann"))', "another call"),
        ('Call: city(__import__("os").getcwd())', "another call"),
        ("Call: city(a, {1, 2})", "could not be read"),
        ("Call: city(a, 1e999)", "JSON cannot hold"),
        ('Call: city("\\ud800")', "JSON cannot hold"),
        (f"Call: city(a, {'[' * 40}{']' * 40})", "nested"),
        (f"Call: city(a, {'[' * 4000}{']' * 4000})", "could not be read"),
        (f"Call: city('{'a' * 100_000}')", "longer than"),
    ],
    ids=range(14),
)
def test_a_call_that_cannot_be_read_says_why(text, fault):
    (call,) = calls_in(text)
    assert (call.name, call.arguments) == ("city", {})
    assert fault in call.fault


def test_a_broken_call_does_not_swallow_the_next():
    calls = calls_in('Call: city("Ann"\nCall: town(1, a=2)\nI will Call: city(Bob)')
    assert [(call.name, call.arguments, bool(call.fault)) for call in calls] == [
        ("city", {}, True),
        ("town", {"1": 1, "a": 2}, False),
    ]


TEXT = st.text(st.sampled_from("ab \n\r\t\"'\\()=,:\0é\u2028"))
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=5)


@settings(deadline=None)
@given(st.fixed_dictionaries({}, optional={"name": TEXT, "other": VALUES, "from": VALUES}))
def test_a_written_call_reads_back(arguments):
    call = ToolCall("city", arguments)
    assert calls_in(write_call(call, TOOLS)) == [call]


@settings(deadline=None)
@given(st.text(st.sampled_from("a1 \n\"'\\()[]{}=,:*-.#\0")))
def test_whatever_follows_the_start_of_a_call_is_a_call_or_a_fault(text):
    assert len(calls_in(f"Call: city({text})")) == 1


def test_tools_are_listed_a_line_each():
    assert describe_tools(TOOLS).endswith("\ncity(name: str, other = ...) Find a city. name: Whose city.")


def test_a_transcript_as_text():
    call = {"function": {"name": "city", "arguments": {"name": "Ann", "other": False}}}
    transcript = [
        {"role": "assistant", "content": "I will ask.", "tool_calls": [call]},
        {"role": "tool", "name": "city", "content": "Paris"},
        {"role": "assistant", "content": "Paris"},
        {"role": "user", "content": "Right."},
    ]
    expected = 'I will ask.\nCall: city(name="Ann", other=false)\nResult: Paris\nParis\nUser: Right.'
    assert transcript_text(transcript) == expected
    board = [{"role": "user", "content": "x|o\no|x\n"}, {"role": "assistant", "content": "2"}]
    assert transcript_text(board) == "User: x|o\n      o|x\n2"
