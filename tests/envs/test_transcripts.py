"""Conversations with tool calls, in the forms that people have them, as tasks and as pairs."""

import copy
import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from verigrad.config.text_settings import SourceEntry
from verigrad.envs.sources.given import read_pairs
from verigrad.envs.sources.mix import generated_source, task_files
from verigrad.envs.sources.row_reader import RowReader, for_table
from verigrad.envs.sources.unused_columns import refuse_lost_columns
from verigrad.problems.task_source import TaskSource
from verigrad.problems.verifiers.cells import RowError, with_columns
from verigrad.util.errors import InputError

WEATHER, ADD = {"city": "Oslo", "exact": False}, {"a": 1.5}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, arguments, **more):
    return {"type": "function", "function": {"name": name, "arguments": arguments}, **more}


def calling(*calls):
    return said("assistant", "", tool_calls=list(calls))


def result(name, content):
    return said("tool", content, name=name, is_error=False)


ASKED, REPLY = said("user", "How warm?"), said("assistant", "5.5")
TRANSCRIPT = [calling(call("weather", WEATHER), call("add", ADD)), result("weather", "4"), result("add", "5.5"), REPLY]
OPENAI = [
    said("user", [{"type": "text", "text": "How warm?"}]),
    said(
        "assistant", None, tool_calls=[call("weather", json.dumps(WEATHER), id="x"), call("add", '{"a":1.5}', id="y")]
    ),
    said("tool", "5.5", tool_call_id="y"),
    said("tool", "4", tool_call_id="x"),
    REPLY,
]
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Says how warm a city is, in degrees."}}]


def written(path, *rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def tasks_in(path):
    file = task_files([SourceEntry(name=str(path))], {str(path): ()})[str(path)]
    refuse_lost_columns(file.rows)
    return [file.task(index) for index in range(len(file.rows))]


def read(row, **options):
    return RowReader({}, "general", **options).read(row)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": OPENAI, "tools": TOOLS, "parallel_tool_calls": True},
        {"messages": [ASKED, *TRANSCRIPT]},
        {"messages": [json.dumps(message) for message in OPENAI]},
        {"prompt": [ASKED], "completion": TRANSCRIPT},
        {"prompt": [ASKED, *TRANSCRIPT[:3]], "completion": [REPLY]},
        {"prompt": [ASKED, *TRANSCRIPT[:3]], "completion": "5.5"},
        {"prompt": "How warm?", "completion": TRANSCRIPT, "answer": "5.5"},
        {"prompt": "How warm?", "completion": TRANSCRIPT, "label": True},
        {"prompt": "How warm?", "messages": OPENAI},
        {"question": "How warm?", "answer": "5.5", "transcript": OPENAI[1:]},
        {"question": "How warm?", "transcript": json.dumps(TRANSCRIPT)},
        {
            "conversations": [
                {"from": "human", "value": "How warm?"},
                {"from": "function_call", "value": json.dumps({"name": "weather", "arguments": WEATHER})},
                {"from": "function_call", "value": json.dumps({"name": "add", "arguments": ADD})},
                {"from": "observation", "value": "4"},
                {"from": "observation", "value": 5.5},
                {"from": "gpt", "value": "5.5"},
            ]
        },
    ],
)
def test_every_form_gives_the_same_question_transcript_and_answer(tmp_path, row):
    (task,) = tasks_in(written(tmp_path / "calls.jsonl", row))
    assert (task["question"], task["transcript"], task["answer"]) == ("How warm?", TRANSCRIPT, "5.5")
    assert task["messages"] in (None, [ASKED])
    assert task["row"] == row


def test_the_older_form_has_one_call_a_message():
    older = said("assistant", None, function_call={"name": "add", "arguments": '{"a": 1.5}'})
    task = read({"messages": [ASKED, older, said("function", "5.5", name="add"), REPLY]})
    assert task["transcript"] == [calling(call("add", ADD)), result("add", "5.5"), REPLY]


def test_tables_give_back_the_arguments_that_were_written(tmp_path):
    table = pa.Table.from_pylist([{"prompt": [ASKED], "completion": TRANSCRIPT}])
    pq.write_table(table, tmp_path / "calls.parquet")
    with (tmp_path / "calls.csv").open("w") as file:
        csv.writer(file).writerows([["messages"], [json.dumps([ASKED, *TRANSCRIPT])]])
    written(tmp_path / "exported.jsonl", *table.to_pylist())
    assert table.to_pylist()[0]["completion"][0]["tool_calls"][0]["function"]["arguments"]["a"] is None
    for name in ("calls.parquet", "calls.csv", "exported.jsonl"):
        assert tasks_in(tmp_path / name)[0]["transcript"] == TRANSCRIPT


def test_the_tools_of_a_row_are_its_own_schemas_in_any_format_or_are_refused(tmp_path):
    tools = [{"name": name, "parameters": {"properties": {name: {"type": "string"}}}} for name in ("a", "b")]
    pq.write_table(pa.Table.from_pylist([{"messages": [ASKED, *TRANSCRIPT], "tools": tools}]), tmp_path / "a.parquet")
    assert tasks_in(tmp_path / "a.parquet")[0]["row"]["tools"] == tools
    assert read({"messages": OPENAI, "functions": json.dumps(tools)})["row"]["tools"] == tools
    for faulty in ("weather, add", [{"function": {}}], [{"name": "a", "parameters": {"properties": {"a": "text"}}}]):
        with pytest.raises(InputError, match=r"calls.jsonl:1: .*JSON schema"):
            tasks_in(written(tmp_path / "calls.jsonl", {"messages": OPENAI, "tools": faulty}))


def test_a_null_that_was_meant_stays():
    for arguments in ({"unit": None}, '{"unit": null}'):
        task = read({"messages": [ASKED, calling(call("weather", arguments))]})
        assert (task["transcript"], task["answer"]) == ([calling(call("weather", {"unit": None}))], "")


def test_earlier_calls_stay_in_the_conversation():
    again = said("user", "And now?")
    task = read({"messages": [said("developer", "Be brief."), *OPENAI, again, said("assistant", "6")]})
    assert task["messages"] == [said("system", "Be brief."), ASKED, *TRANSCRIPT, again]
    assert (task["answer"], task.get("transcript")) == ("6", None)


def test_a_transcript_column_may_hold_an_environments_replies():
    game = [said("assistant", "5"), said("user", "Higher."), said("assistant", "7")]
    task = read({"question": "Guess.", "transcript": game})
    assert (task["question"], task["answer"]) == ("Guess.", "7")
    assert task["transcript"] == [game[0], said("user", "Higher.", reward=0.0), game[2]]


def test_a_transcript_that_was_cut_short_is_refused():
    with pytest.raises(RowError, match="the transcript should be messages"):
        read({"question": "How warm?", "answer": "5.5", "transcript": json.dumps(TRANSCRIPT)[:-9]})


def test_a_column_of_that_name_with_other_text_is_an_ordinary_column():
    task = read({"question": "Who spoke?", "answer": "Ann", "transcript": "Ann: hello"})
    assert "transcript" not in task
    assert with_columns(for_table(task) | {"transcript": None})["transcript"] == "Ann: hello"


@pytest.mark.parametrize(
    ("column", "row"),
    [
        ("messages", {"messages": OPENAI}),
        ("transcript", {"question": "How warm?", "transcript": TRANSCRIPT}),
        ("completion.0", {"prompt": "How warm?", "answer": "5.5", "completion": TRANSCRIPT}),
    ],
)
def test_a_prompt_may_not_name_the_column_with_the_transcript(column, row):
    with pytest.raises(RowError, match="would show the model how the task is solved"):
        read(row, shown=[column])


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([ASKED, calling(call("add", '{"a": '))], "message 2: the arguments of 'add' are not valid JSON"),
        ([ASKED, calling(call("add", '{"a": NaN}'))], "not valid JSON"),
        ([ASKED, calling(call("add", "[1]"))], "should be a JSON object"),
        ([ASKED, calling({"function": {"arguments": "{}"}})], "should have a function's name"),
        ([ASKED, calling("add")], "should have a function's name"),
        ([*OPENAI[:3], REPLY], "message 4: the call to 'weather' has no result"),
        ([*OPENAI[:3], OPENAI[2]], "message 4: a tool's result has the id 'y'"),
        ([*OPENAI, OPENAI[2]], "message 6: a tool's result has no call"),
        ([ASKED, TRANSCRIPT[0], result("other", "1")], "has the name 'other'"),
        ([ASKED | {"tool_calls": [call("add", ADD)]}], "only the assistant can call"),
        (TRANSCRIPT, "no user's message"),
        ([*OPENAI, REPLY], "two messages in a row"),
        ([*OPENAI, said("system", "Stop.")], "has the role 'system'"),
        ([*OPENAI[:4], REPLY | {"weight": 0}], "weight: 0"),
    ],
)
def test_a_faulty_conversation_is_refused_with_its_row_and_cause(tmp_path, messages, cause):
    path = written(tmp_path / "calls.jsonl", {"messages": OPENAI}, {"messages": messages})
    with pytest.raises(InputError, match=f"calls.jsonl:2: .*{cause}"):
        tasks_in(path)


def test_a_generator_gives_a_transcript(tmp_path):
    row = f"{{'question': f'How warm on day {{rng.random()}}?', 'answer': 5.5, 'transcript': {TRANSCRIPT!r}}}"
    (tmp_path / "days.py").write_text(f"def days(rng):\n    return {row}\n")
    source = generated_source(SourceEntry(name=f"{tmp_path}/days.py:days"), steps=False)
    (task,) = TaskSource([source], [1]).take("train", 0, 1)
    assert (json.loads(task["transcript"]), task["answer"], task["messages"]) == (TRANSCRIPT, "5.5", None)


def test_the_tasks_command_shows_a_transcript_once_and_as_messages(cli, tmp_path):
    path = written(tmp_path / "calls.jsonl", {"prompt": "How warm?", "answer": "5.5", "completion": OPENAI[1:]})
    shown = json.loads(cli("tasks", str(path)).stdout)
    assert shown["transcript"] == TRANSCRIPT
    assert "completion" not in shown


def test_the_sides_of_a_pair_with_calls_are_episodes_from_the_last_question_that_they_share(tmp_path):
    guess, other_call = said("assistant", "9"), calling(call("add", {"a": 2}))
    late = [*TRANSCRIPT[:3], guess]
    again = said("user", "Sure?")
    path = written(
        tmp_path / "pairs.jsonl",
        {"prompt": "How warm?", "chosen": OPENAI[1:], "rejected": "9"},
        {"chosen": OPENAI, "rejected": [ASKED, *late]},
        {"prompt": OPENAI[:4], "chosen": "5.5", "rejected": [guess]},
        {"prompt": [ASKED], "chosen": TRANSCRIPT[0], "rejected": other_call},
        {"prompt": [*OPENAI, again], "chosen": "yes", "rejected": "no"},
    )
    *episodes, plain = read_pairs(str(path))
    assert [[side["transcript"] for side in json.loads(task["given_episodes"])] for task in episodes] == [
        [TRANSCRIPT, [guess]],
        [TRANSCRIPT, late],
        [TRANSCRIPT, late],
        [TRANSCRIPT[:1], [other_call]],
    ]
    assert {task["messages"] for task in episodes} == {json.dumps([ASKED])}
    assert [task["given"] for task in episodes] == [["5.5", "9"]] * 3 + [["", ""]]
    assert (json.loads(plain["messages"]), plain.get("given_episodes")) == ([ASKED, *TRANSCRIPT, again], None)


def test_a_pair_that_first_differs_in_a_result_is_refused(tmp_path):
    other = copy.deepcopy(OPENAI)
    other[2]["content"] = "0"
    with pytest.raises(InputError, match=r"pairs.jsonl:1: the two sides first differ in a message that is not"):
        read_pairs(str(written(tmp_path / "pairs.jsonl", {"chosen": OPENAI, "rejected": other})))


def test_a_reply_with_no_call_is_an_episode_beside_tools_and_not_without():
    reader = RowReader({}, "general")
    task = reader.read({"messages": [ASKED, REPLY], "tools": TOOLS})
    assert (task["transcript"], task["row"]["tools"]) == ([REPLY], TOOLS)
    assert "transcript" not in reader.read({"messages": [ASKED, REPLY]})
    assert "transcript" not in RowReader({"unused": "tools"}, "").read({"messages": [ASKED, REPLY], "tools": "a saw"})
