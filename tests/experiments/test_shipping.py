"""`ask`, the prompt that an export carries, and `evaluate --url`, on tiny runs."""

import contextlib
import io
import json
import re
import socket
import sys
from pathlib import Path

import pyarrow as pa
import pytest
from judging import SUMS, write_rows
from pyarrow.parquet import read_table, write_table
from scripted import write_worlds
from shipping import chat_server, completion
from tiny import BY_LENGTH, assert_refused, tiny_settings, write_pipelines
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import verigrad
from verigrad.experiments.plans import find_adapter
from verigrad.model import chat_server as client
from verigrad.model.renderer import Renderer

HAS_AN_E = "def reward(completion):\n    return float('e' in completion)\n"
LIFT = """from worlds import Desk
class Lift(Desk):
    def reset(self, floor, **row):
        super().reset()
        return f" Go to {floor + 1}."
"""
SMALL = {
    **BY_LENGTH,
    "rounds": 1,
    "training": {"learning_rate": 0.03, "warmup_updates": 0},
    "reward": {"verifiers": "own.py:reward"},
    "evaluation": {"k": 1},
}
ROWS = [{"question": f"Is {number} odd, or {number % 7}?", "answer": "yes"} for number in range(100)]
WORDED = {"examples": 2, "system": "Be {{ brief }}.", "question": 'Say "it": {question}'}
EPISODES = {"sampler": {"max_new_tokens": 3, "stop": []}, "evaluation": {"size": 2, "validation_size": 2, "k": 1}}
PIPELINES = {
    "one": {"tasks": {"sources": ["rows.jsonl"]}, "prompt": WORDED, "sampler": {"stop": ["a", "e"]}},
    "several": {"tasks": {"sources": ["rows.jsonl", "sums.jsonl"]}, "prompt": WORDED, "sampler": {"stop": ["ZZZ"]}},
    "columns": {"tasks": {"sources": ["shops.jsonl"]}, "prompt": {"question": "In {shop}: {question}"}},
    "pairs": {"tasks": {"sources": [{"name": "pairs.jsonl", "columns": {"question": "If {first}, then {second}?"}}]}},
    "classes": {"tasks": {"sources": ["classes.parquet"]}, "prompt": WORDED},
    "mixed": {"tasks": {"sources": ["rows.jsonl", "classes.parquet"]}},
    "calls": {"tasks": {"sources": ["calls.jsonl"]}, "algorithm": {"name": "sft"}, "prompt": {"system": "Unused."}},
    "walk": {"tasks": {"sources": ["worlds.py:Walk"]}, "reward": {}, **EPISODES},
    "desk": {"tasks": {"sources": ["floors.jsonl"]}, "episodes": {"environment": "lift.py:Lift"}, **EPISODES},
}


def calling(number):
    """A row with a system message and a tool of its own."""
    tool = {"name": f"box_{number}", "description": "Open it.", "parameters": {"type": "object", "properties": {}}}
    messages = [
        {"role": "system", "content": f"Be number {number}."},
        {"role": "user", "content": f"What is in box {number}?"},
        {"role": "assistant", "tool_calls": [{"function": {"name": tool["name"], "arguments": {}}}]},
        {"role": "tool", "content": "Eggs."},
        {"role": "assistant", "content": "Eggs."},
    ]
    return {"messages": messages, "tools": [{"type": "function", "function": tool}]}


@pytest.fixture(scope="module")
def root(tmp_path_factory, model_folder, without_plots):
    root = tmp_path_factory.mktemp("shipping")
    with contextlib.chdir(root):
        write_rows(ROWS)
        write_rows(SUMS, "sums.jsonl")
        write_rows([row | {"shop": f"shop {n % 3}"} for n, row in enumerate(ROWS)], "shops.jsonl")
        pairs = ({"first": f"{n} is", "second": f"{n + 1} is", "choices": [f"{n}th", "no"]} for n in range(100))
        write_rows([row | {"answer": "B"} for row in pairs], "pairs.jsonl")
        write_rows([calling(n) for n in range(100)], "calls.jsonl")
        features = {"info": {"features": {"label": {"_type": "ClassLabel", "names": ["even", "odd"]}}}}
        classes = pa.Table.from_pylist([{"text": f"It is {n}.", "label": n % 2} for n in range(100)])
        write_table(classes.replace_schema_metadata({"huggingface": json.dumps(features)}), "classes.parquet")
        Path("own.py").write_text(HAS_AN_E)
        write_rows([row | {"floor": n} for n, row in enumerate(ROWS)], "floors.jsonl")
        Path("lift.py").write_text(LIFT)
        write_worlds()
    write_pipelines(root, **{name: tiny_settings(model_folder, **SMALL | own) for name, own in PIPELINES.items()})
    return root


@pytest.fixture
def trained(root, monkeypatch):
    """Each pipeline is run once, when a test first needs it."""
    monkeypatch.chdir(root)

    def trained(name):
        if not (root / name).exists():
            verigrad.run(name, out=name, prefect=False)
        return root / name

    return trained


def scored(run, table="trained", policy="final"):
    """Each hold-out task with the greedy answer that the run stored."""
    rows = read_table(run / f"holdout/{table}.parquet").to_pylist()
    answers = {row["task_id"]: row for row in rows if row["greedy"] and row["policy"] == policy}
    return [(task, answers[task["id"]]) for task in find_adapter(run).split("holdout").to_pylist()]


def json_lines(result):
    assert result.returncode == 0, result.stderr
    return list(map(json.loads, result.stdout.splitlines()))


def pipe_in(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def test_ask_gives_the_scored_answers_of_both_models_and_loads_once(cli, trained, monkeypatch):
    run = trained("one")
    after, before = scored(run), scored(run, "baseline", "baseline")
    pipe_in(monkeypatch, "\r\n\n".join(task["question"] for task, _ in after).encode())
    result = cli("ask", run, "--untrained", "--json")
    answers = [(row["answer"], row["untrained"]["answer"]) for row in json_lines(result)]
    assert answers == [
        (new["completion"].strip(), old["completion"].strip()) for (_, new), (_, old) in zip(after, before, strict=True)
    ]
    assert any(new != old for new, old in answers)
    assert result.stderr.count("Loading") == 1


def test_ask_prints_nothing_that_a_terminal_would_obey(cli, trained, monkeypatch):
    run = trained("one")
    monkeypatch.setattr(Renderer, "text_of", lambda self, completion, **_: "\x1b[2J\n[bold]")
    assert cli("ask", run, "Why?").stdout == "\\x1b[2J\n[bold]\n"
    assert cli("ask", run, "Why?", "--untrained").stdout.startswith(
        f"trained:   \\x1b[2J\n{' ' * 11}[bold]\nuntrained:"
    )


def test_ask_takes_a_source_and_columns(cli, trained):
    task, answer = next(pair for pair in scored(trained("several")) if pair[0]["source"] == "sums.jsonl")
    (row,) = json_lines(cli("ask", "several", task["question"], "--source", "sums.jsonl", "--json"))
    assert row["answer"] == answer["completion"].strip()
    task, answer = scored(trained("columns"))[0]
    cells = json.loads(task["row"])
    (row,) = json_lines(cli("ask", "columns", cells["question"], "--column", f"shop={cells['shop']}", "--json"))
    assert row["answer"] == answer["completion"].strip()


def test_ask_plays_the_episode_of_a_seed(cli, trained):
    task, answer = scored(trained("walk"))[0]
    (row,) = json_lines(cli("ask", "walk", task["environment_seed"], "--json"))
    assert (row["question"], row["transcript"]) == (task["question"], json.loads(answer["transcript"]))
    shown = cli("ask", "walk", task["environment_seed"]).stdout
    assert all(text in shown for text in (task["question"], row["transcript"][1]["content"], "(finished, reward"))
    assert_refused(cli("ask", "walk", "Where to?"), "give a seed")


def test_ask_lets_an_environment_add_to_the_question(cli, trained):
    (row,) = json_lines(cli("ask", trained("desk"), "Mine.", "--column", "floor=7", "--json"))
    assert (row["question"], row["outcome"]["reward"]) == ("Mine. Go to 8.", 0)
    assert_refused(cli("ask", "desk", "Mine."), "--column", "floor=")
    assert_refused(cli("ask", "desk", "Mine.", "--column", "floor=top"), "give JSON")


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("one", [" "], "The question is empty"),
        ("one", ["\udcff"], "is not UTF-8"),
        ("one", [], "Line 1 of standard input is not UTF-8"),
        ("one", ["Why? " * 2000], "do not fit"),
        ("one", ["Why?", "--adapter", "ema"], "has no ema adapter"),
        ("one", ["Why?", "--column", "shop=x"], "have no column 'shop'"),
        ("columns", ["Why?"], "Give --column 'shop=TEXT'"),
        ("several", ["Why?"], "name one of: rows.jsonl, sums.jsonl"),
        ("several", ["Why?", "--source", "sums.json"], "Did you mean 'sums.jsonl'?"),
    ],
)
def test_ask_refuses_bad_input(cli, trained, monkeypatch, name, arguments, words):
    pipe_in(monkeypatch, b"\xff\n")
    assert_refused(cli("ask", trained(name), *arguments), words)


def replies_of(folder, chats):
    """What transformers makes of these chats, with no setting of the caller's."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    for messages in chats:
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**inputs, tokenizer=tokenizer)
        yield tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def plain(task):
    return [{"role": "user", "content": task["question"]}]


def with_examples(folder, task):
    """As the model cards of release 0.1.0 build a prompt."""
    messages = [{"role": "system", "content": WORDED["system"]}]
    for row in json.loads((folder / "examples.json").read_text())["examples"]:
        if row["source"] == task["source"]:
            messages += [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
    return [*messages, {"role": "user", "content": WORDED["question"].format(**task)}]


def test_an_export_gives_plain_messages_and_whole_prompts_the_scored_answers(cli, trained, tmp_path):
    tasks, answers = zip(*scored(trained("one")), strict=True)
    assert "stop_text" in {row["stop_reason"] for row in answers}
    result = cli("export", "one", out := tmp_path / "model")
    assert "gives the prompt that was scored" in result.stderr
    assert 'needs `stop`: ["a", "e"]' in result.stderr
    expected = [row["completion"] for row in answers]
    assert list(replies_of(out, map(plain, tasks))) == expected
    assert list(replies_of(out, (with_examples(out, task) for task in tasks))) == expected

    template = re.search(r'TEMPLATE """(.*)\{\{ \.Response \}\}"""\n', (out / "Modelfile").read_text())[1]
    before, after = (json.loads(piece[3:-3]) for piece in template.split("{{ .Prompt }}"))
    tokenizer = AutoTokenizer.from_pretrained(out)
    ids = tokenizer.apply_chat_template(plain(tasks[0]), add_generation_prompt=True)["input_ids"]
    assert tokenizer.encode(before + tasks[0]["question"] + after) == ids


def test_an_export_that_cannot_carry_its_prompt_says_what_plain_messages_get(cli, trained, tmp_path):
    tasks, answers = zip(*scored(trained("several")), strict=True)
    result = cli("export", "several", out := tmp_path / "model")
    # No answer needed the stop text, so even a caller that gives `generate` no tokenizer is served.
    replies = [
        chat[0]["generated_text"][-1]["content"] for chat in pipeline("text-generation", str(out))([*map(plain, tasks)])
    ]
    assert replies != [row["completion"] for row in answers]
    right = f"{sum('e' in reply for reply in replies) / len(tasks):.1%} ("
    for text in (result.stderr, (out / "README.md").read_text()):
        assert "each source has its own solved examples" in text
        assert re.search(f"messages g[eo]t {re.escape(right)}", text)
    assert list(replies_of(out, (with_examples(out, task) for task in tasks))) == [row["completion"] for row in answers]
    assert not (out / "Modelfile").exists()


def test_an_export_is_written_even_if_plain_messages_cannot_be_judged(cli, trained, tmp_path):
    run = trained("columns")
    Path("own.py").unlink()
    try:
        result = cli("export", run, tmp_path / "model")
    finally:
        Path("own.py").write_text(HAS_AN_E)
    assert result.returncode == 0, result.stderr
    assert all(words in result.stderr for words in ("the question template has columns", "could not be measured"))
    assert "was not measured" in (tmp_path / "model/README.md").read_text()


def test_a_server_is_judged_and_paired_with_the_stored_answers(cli, trained, monkeypatch):
    monkeypatch.setenv("VERIGRAD_API_KEY", "sesame-0f3a9c")
    pairs = scored(trained("one"))
    replies = {task["question"]: answer["completion"] for task, answer in pairs}
    changed, was = pairs[2]
    replies[changed["question"]] = "x" if was["correct"] else "e"
    with chat_server(lambda body: completion(replies[body["messages"][0]["content"]])) as (url, requests):
        result = cli("evaluate", "one", "--url", f"{url}/v1/")
    scores, change = json.loads(result.stdout), (-1 if was["correct"] else 1) / len(pairs)
    assert scores["stored"]["accuracy"] == verigrad.Run("one").summary["final"]["accuracy"]
    assert scores["accuracy"] == pytest.approx(scores["stored"]["accuracy"] + change)
    assert (scores["difference"]["difference"], scores["different_answers"]) == (change, 1)
    sent = {"model": "served", "temperature": 0, "max_tokens": 6, "key": "Bearer sesame-0f3a9c"}
    assert (len(requests), requests[0]) == (len(pairs), sent | {"messages": plain(pairs[0][0])})
    assert "sesame" not in result.stdout + result.stderr


def test_a_server_that_lacks_the_prompt_or_the_stop_is_pointed_out(cli, trained):
    with chat_server(lambda body: completion("a, then e", prompt_tokens=3)) as (url, _):
        result = cli("evaluate", trained("one"), "--url", url, "--split", "validation")
    scores = json.loads(result.stdout)
    assert (scores["accuracy"], scores["with_stop"]["accuracy"], scores["other_prompts"]) == (1, 0, scores["n"])
    assert scores["difference"]["n"] == scores["n"]
    assert all(words in result.stderr for words in ("another length", "Send `stop`"))


def test_a_failed_request_is_tried_again_and_never_counted(cli, trained, monkeypatch):
    monkeypatch.setattr(client, "PAUSES", (0, 0))
    unlucky, failures = plain(scored(trained("one"))[3][0]), [503, 429]

    def reply(body):
        return (failures.pop(), {"error": "busy"}) if body["messages"] == unlucky and failures else completion("e")

    with chat_server(reply) as (url, _):
        assert json.loads(cli("evaluate", "one", "--url", url).stdout)["accuracy"] == 1
        failures += [500] * 3
        result = cli("evaluate", "one", "--url", url)
    assert (result.returncode, result.stdout) == (1, "")
    assert "nothing is scored: HTTP 500" in result.stderr
    with chat_server(lambda body: completion("", "abort")) as (url, _):
        assert "'abort', so it cannot be judged" in cli("evaluate", "one", "--url", url).stderr


@pytest.mark.parametrize(
    ("status", "body", "words"),
    [
        (401, {"error": "Bad key sesame-0f3a9c"}, "wants a key"),
        (404, {"error": "no such model"}, "no such model"),
        (200, {"choices": []}, "does not answer as OpenAI's"),
    ],
)
def test_a_refusal_is_bad_input_and_shows_no_key(cli, trained, monkeypatch, status, body, words):
    monkeypatch.setenv("VERIGRAD_API_KEY", "sesame-0f3a9c")
    with chat_server(lambda _: (status, body)) as (url, requests):
        result = cli("evaluate", trained("one"), "--url", url, "--model", "mine")
    assert_refused(result, words)
    assert ("sesame" in result.stderr, len(requests)) == (False, 1)


def test_bad_options_for_a_server_are_refused(cli, trained):
    run = trained("one")
    with chat_server(None, models=["a", "b"]) as (url, _):
        assert_refused(cli("evaluate", run, "--url", url), "--model", "It has: a, b.")
        assert_refused(cli("evaluate", run, "--url", f"{url}/other"), "HTTP 404")
        assert_refused(cli("evaluate", run, "--url", f"{url}?key=x"), "VERIGRAD_API_KEY")
        assert_refused(cli("evaluate", run, "--url", url, "--set", "seed=1"), "does not go with")
        assert_refused(cli("evaluate", trained("walk"), "--url", url), "plays episodes")
        assert_refused(cli("evaluate", "nowhere", "--url", url), "does not exist")
    for bad in ("", "127.0.0.1:80", "http://", "http://127.0.0.1:port", "http://127.0.0.1:99999", "http://127.0.0.1:0"):
        assert_refused(cli("evaluate", run, "--url", bad), "expected a URL")
    assert_refused(cli("evaluate", run, "--model", "a"), "--url")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert_refused(
            cli("evaluate", run, "--url", f"http://127.0.0.1:{closed.getsockname()[1]}"), "no server answers"
        )


@pytest.fixture
def prompts(monkeypatch):
    """The ids of each prompt that is made from now on."""
    made, original = [], Renderer.prompt_ids
    monkeypatch.setattr(Renderer, "prompt_ids", lambda self, task: made.append(original(self, task)) or made[-1])
    return made


def prompt_in_training(run, task):
    adapter = find_adapter(run)
    tokenizer = AutoTokenizer.from_pretrained(adapter.config.model.name)
    return Renderer(adapter.config, adapter.shown_examples, tokenizer, None).prompt_ids(task)


def test_ask_builds_a_question_from_its_columns_as_training_did(cli, trained, monkeypatch, prompts):
    run = trained("pairs")
    task, answer = scored(run)[0]
    row, wanted = json.loads(task["row"]), prompt_in_training(run, task)
    cells = [
        f"--column={name}={text}" for name, text in [("choices", "|".join(row["choices"])), ("first", row["first"])]
    ]
    pipe_in(monkeypatch, f"{json.dumps(row)}\n".encode())
    for arguments in ([*cells, f"--column=second={row['second']}"], [*cells, row["second"]], []):
        prompts.clear()
        (found,) = json_lines(cli("ask", run, *arguments, "--json"))
        assert (set(prompts), found["answer"]) == ({wanted}, answer["completion"].strip())
    assert_refused(cli("ask", run, "Why?", cells[1]), "--column 'second=TEXT' --column 'choices=ONE|TWO'")
    pipe_in(monkeypatch, json.dumps(row | {"choices": ["one"]}).encode())
    assert_refused(cli("ask", run), "Line 1 of standard input: the choices should be a list of 2")
    for cells, words in [
        ({"first": "Why? " * 2000}, "the prompt and an answer of"),
        ({"first": "cut \ud83d"}, "'first' holds half of a character"),
        ({"choices": ["whole", "cut \ud83d"]}, "'choices' holds half of a character"),
    ]:
        pipe_in(monkeypatch, f"\n{json.dumps(row | cells)}".encode())
        assert_refused(cli("ask", run), f"Line 2 of standard input: {words}")


def test_an_export_tells_the_form_of_a_question_from_several_columns(cli, trained, tmp_path):
    result = cli("export", trained("pairs"), tmp_path / "model")
    assert r"'If {first}, then {second}?\nA. {choice 1}\nB. {choice 2}'" in result.stderr
    assert "Send each whole" in (tmp_path / "model/README.md").read_text()


def test_the_bare_cell_gets_a_files_class_names_from_ask_and_from_the_export(cli, trained, tmp_path, prompts):
    run = trained("classes")
    tasks, answers = zip(*scored(run), strict=True)
    bare = [json.loads(task["row"])["text"] for task in tasks]
    assert tasks[0]["question"] == f"{bare[0]}\nAnswer with one of: even, odd."
    wanted = prompt_in_training(run, tasks[0])
    prompts.clear()
    assert cli("ask", run, bare[0]).returncode == 0
    assert set(prompts) == {wanted}

    result = cli("export", run, out := tmp_path / "model")
    assert "gives the prompt that was scored" in result.stderr
    assert "Send each whole" not in result.stderr
    for questions in ([{"question": text} for text in bare], tasks):
        assert list(replies_of(out, map(plain, questions))) == [row["completion"] for row in answers]
    with chat_server(lambda _: completion("e")) as (url, requests):
        cli("evaluate", run, "--url", url)
    assert sorted(body["messages"][0]["content"] for body in requests) == sorted(bare)


def test_ask_wants_a_source_where_their_questions_are_worded_differently(cli, trained):
    assert_refused(cli("ask", trained("mixed"), "Why?"), "name one of: rows.jsonl, classes.parquet")


def test_ask_takes_a_conversations_own_system_message_and_tools(cli, trained, monkeypatch, prompts):
    run = trained("calls")
    task, _ = scored(run)[0]
    wanted = prompt_in_training(run, task)
    prompts.clear()
    pipe_in(monkeypatch, task["row"].encode())
    assert cli("ask", run).returncode == 0
    assert set(prompts) == {wanted}
    assert_refused(cli("ask", run, "Why?"), "lists its own tools", "--column 'tools=JSON'")


def test_a_model_cards_code_sends_its_tasks_own_system_message(cli, trained, tmp_path):
    cli("export", trained("calls"), tmp_path / "model")
    assert re.search(r"messages = .*Be number \d+", (tmp_path / "model/README.md").read_text())
