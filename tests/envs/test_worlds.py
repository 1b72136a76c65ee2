"""Tools and environments, each episode's in a process of its own."""

import json
import os
import random
import re
import signal
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from verigrad.envs.episodes import host
from verigrad.envs.episodes.worlds import Crashed, NotStarted, Worlds, describe
from verigrad.envs.rewards.listing import verifiers_of
from verigrad.envs.sources.mix import files_of, retention_sets, task_source
from verigrad.text.inputs import pin_inputs
from verigrad.text.settings import TextPipeline
from verigrad.types import Outcome, ToolCall
from verigrad.util.errors import InputError, RunError
from verigrad.util.user_code import file_use, load_class, load_function

EXAMPLES = Path(__file__).resolve().parents[2] / "examples" / "environments"
TASK = {"id": "one", "question": "Go.", "source": "syllogism"}
FILE = '''
import asyncio, os, random, signal, subprocess, sys, time
from pathlib import Path
import numpy as np

NOTES = []
SHARED = random.Random(42)


async def note(text: str) -> int:
    """Keep a note.

    Args:
        text: What to keep.
    """
    await asyncio.sleep(0.6 if text == "slow" else 0.001)
    NOTES.append(text)
    return len(NOTES)


def notes() -> list[str]:
    """List the notes."""
    return NOTES


def do(code: str):
    """Evaluate an expression.

    Args:
        code: The expression.
    """
    return eval(code)


def stubborn():
    """Catch everything, for ever."""
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    subprocess.run(["sh", "-c", "echo $$ > .pid; exec sleep 600"])


class Guess:
    """Always opens alike, and seeds Python's global generator."""

    def reset(self, seed=None, options=None):
        assert options is None
        if Path(".down").exists():
            with open(".tries", "a") as tries:
                tries.write("x")
            raise ConnectionError("no server")
        random.seed(seed)
        return "Guess." + os.environ.get("OPENING", "") + "".join(p.read_text() for p in Path().glob("rules.txt")), {}

    def step(self, text):
        if text == "roll":
            return f"{random.random()} {np.random.rand()}", 0.25, False, False, {"feedback": "Rolled."}
        return eval(text)

    def close(self):
        Path(".closed").touch()


class Counter:
    """TRL's kind of environment."""

    limit = 3

    def __init__(self):
        self.own = random.Random()
        self.words = ["word"] * 100_000

    def reset(self, **kwargs):
        self.count = 0
        self.target = random.randrange(10**6)
        self._given = kwargs
        self.hidden = [self.own.random(), np.random.default_rng().random(), SHARED.random()]
        return f"Count to {self.target}."

    def increment(self, step: int) -> int:
        """Add to the count.

        Args:
            step: How much.
        """
        self.count += step
        return self.count

    def given(self) -> str:
        """Show what reset was given."""
        return self._given

    @property
    def left(self):
        return self.target - self.count

    async def get_reward(self):
        return 1 / (self.count + 1)

    def close(self):
        Path(".closed").touch()


class Secret:
    def reset(self, prompt, secret):
        self.secret = secret

    def get_reward(self):
        return 1


class Sums:
    def reset(self, seed=None, options=None):
        level = (options or {}).get("level", 1)
        return f"Double {random.Random(seed).randrange(400) + 1000 * level}.", {}

    def step(self, text):
        return None, 1, True, False, None


class Rooms:
    """As GEM's, it takes no options and keeps a part of the observation in its info."""

    def reset(self, seed=None):
        return "A room.", {"id": seed % 200, "suffix": "Go on."}

    def step(self, text):
        return "A wall.", 0, False, False, {"suffix": "Go on."}
'''


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("worlds")
    (path / "own.py").write_text(FILE)
    return path


@pytest.fixture(autouse=True)
def _in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)
    yield
    for name in (".down", ".tries", ".closed", "rules.txt"):
        Path(name).unlink(missing_ok=True)


def pipeline(sources=None, *, more=None, **episodes):
    values = {"model": {"name": "unused"}, "episodes": episodes, "tasks": {"sources": sources}, **(more or {})}
    return TextPipeline.model_validate(values)


def with_tools(**episodes):
    return pipeline(tools=[f"own.py:{name}" for name in ("note", "notes", "do", "stubborn")], **episodes)


def first_world(config):
    return Worlds(config).open(task_source(config).take("train", 0, 1)[0])


def call(world, name, **arguments):
    return world.call(ToolCall(name, arguments))


def is_gone(pid):
    for _ in range(200):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


def test_a_pipeline_without_turns_starts_nothing():
    before = psutil.Process().children()
    worlds = Worlds(pipeline())
    assert describe(pipeline()) == ([], False)
    assert (worlds.takes_steps(TASK), worlds.open(TASK).outcome()) == (False, Outcome())
    assert psutil.Process().children() == before


def test_tools_are_described_as_trl_describes_them():
    from transformers.utils import get_json_schema

    counter = load_class("own.py:Counter")()
    expected = [load_function("own.py:note"), counter.given, counter.increment]
    described = describe(pipeline(tools=["own.py:note"], environment="own.py:Counter"))
    assert json.dumps(described.tools) == json.dumps(list(map(get_json_schema, expected)))
    assert described.gives_reward


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "episodes", "message"),
    [
        ('def f(x): "Do."', {"tools": ["bad.py:f"]}, "bad.py:f: the tool 'f' .*x is missing a type hint"),
        ("class E:\n def reset(s): ...\n def go(self): ...", {"environment": "bad.py:E"}, "'go' .*no docstring"),
        ("def note(): ...", {"tools": ["own.py:note", "bad.py:note"]}, "already a tool named 'note', from own.py"),
        ("class E: ...", {"environment": "bad.py:E"}, "bad.py:E: has no method `reset`"),
        ("class E: ...", {"tools": ["bad.py:E"]}, "a tool must be a function"),
        ("class E:\n def reset(s): ...", {"sources": ["bad.py:E"]}, "has no method `step`"),
        ("class E:\n def __init__(s, n): ...\n def reset(s): ...", {"environment": "bad.py:E"}, "argument: 'n'"),
        ("\n1 / 0", {"tools": ["bad.py:f"]}, "bad.py:2: ZeroDivisionError"),
        ("import os; os._exit(3)", {"tools": ["bad.py:f"]}, "bad.py:f: does not load"),
    ],
)
def test_an_unfit_tool_or_class_is_refused(code, episodes, message):
    Path("bad.py").write_text(code)
    with pytest.raises(InputError, match=message):
        describe(pipeline(**episodes))


def test_an_async_tool_and_then_a_plain_one_each_give_their_result_once():
    worlds = Worlds(with_tools())
    first, second = worlds.open(TASK), worlds.open(TASK)
    assert [call(first, "note", text="a"), call(first, "notes")] == [("1", False), ("['a']", False)]
    assert call(second, "notes").content == "[]"


@pytest.mark.parametrize(
    ("made", "error"),
    [
        (ToolCall("do", {"code": "1 / 0"}), "division by zero"),
        (ToolCall("do", {"code": "time.sleep(600)"}), "It was stopped after 0.5 seconds."),
        (ToolCall("note", {"text": "slow"}), "It was stopped after 0.5 seconds."),
        (ToolCall("do", {"code": "sys.exit(2)"}), "It exited with 2."),
        (ToolCall("do", {"code": "os._exit(0)"}), "Its process ended."),
        (ToolCall("note", {"txt": "a"}), "note() got an unexpected keyword argument 'txt'"),
        (ToolCall("reset", {}), "Tool reset not found."),
        (ToolCall("note", {"text": "a"}, "It is not JSON."), "It is not JSON."),
    ],
)
def test_the_model_is_told_of_a_call_that_fails_and_the_episode_keeps_its_state(made, error):
    world = Worlds(with_tools(timeout=0.5 if "stopped" in error else 30)).open(TASK)
    call(world, "note", text="before")
    assert world.call(made) == (str({"error": error}), True)
    call(world, "note", text="after")
    assert call(world, "notes") == ("['before', 'after']", False)


def test_a_tool_that_cannot_be_interrupted_is_killed_with_what_it_started(monkeypatch):
    monkeypatch.setattr(host, "GRACE_SECONDS", 0.5)
    world = Worlds(with_tools(timeout=0.5)).open(TASK)
    call(world, "note", text="before")
    assert call(world, "stubborn") == (str({"error": "It was stopped after 0.5 seconds."}), True)
    assert call(world, "notes").content == "['before']"
    assert is_gone(int(Path(".pid").read_text()))


def test_what_a_late_calls_shell_started_ends_with_the_episode():
    world = Worlds(with_tools(timeout=1)).open(TASK)
    assert call(world, "do", code="subprocess.run('sleep 600 & echo $! > .pid; wait', shell=True)").is_error
    world.close()
    assert is_gone(int(Path(".pid").read_text()))


def test_an_episode_that_cannot_be_restored_does_not_go_on_in_another_state():
    world = Worlds(with_tools()).open(TASK)
    call(world, "do", code="os.getpid()")
    call(world, "do", code="os._exit(0)")
    assert call(world, "notes") == (str({"error": "The tools have stopped working."}), True)
    assert "gave other results" in world.outcome().feedback


def test_a_megabyte_is_cut_to_the_limit_and_the_model_is_told():
    note = "\n[Cut to 100 of its 1,000,000 characters.]"
    world = Worlds(with_tools(max_result_characters=100)).open(TASK)
    assert call(world, "do", code="'x' * 10**6") == ("x" * (100 - len(note)) + note, False)
    world = first_world(pipeline(["own.py:Guess"], max_result_characters=100))
    assert world.step("'x' * 10**6, 0, False, False, {}").observation == "x" * (100 - len(note)) + note


def test_a_key_is_in_no_result_and_in_nothing_that_is_printed(monkeypatch, capfd):
    monkeypatch.setenv("SEARCH_API_KEY", "q7Zp2mX9aK4vB8nR1c")
    worlds = Worlds(pipeline(tools=["own.py:do"]))
    world = worlds.open(TASK)
    assert call(world, "do", code="os.environ['SEARCH_API_KEY'] + '\\ud800'").content == "REDACTED?"
    assert "REDACTED" in call(world, "do", code="int(os.environ['SEARCH_API_KEY'])").content
    call(world, "do", code="os.system('echo shown $SEARCH_API_KEY')")
    worlds.close()
    assert "shown REDACTED" in capfd.readouterr().err


def test_episodes_that_take_turns_each_give_what_they_would_alone():
    config = pipeline(["own.py:Guess"])
    tasks, worlds = task_source(config).take("train", 0, 2), Worlds(config)
    opened = [worlds.open(task) for task in tasks]
    in_turn = [[world.step("roll").observation for world in opened] for _ in range(2)]
    for task, found in zip(tasks, zip(*in_turn, strict=True), strict=True):
        own, numpys = random.Random(task["environment_seed"]), np.random.RandomState(task["environment_seed"])
        assert list(found) == [f"{own.random()} {numpys.rand()}" for _ in range(2)]


def test_the_outcome_is_the_sum_of_the_rewards_with_the_last_word_on_the_answer():
    world = first_world(pipeline(["own.py:Guess"]))
    world.step("roll")
    assert world.step("'Yes.', np.float32(1), np.True_, False, {'correct': 1}") == ("Yes.", 1.0, True, False)
    assert world.outcome() == Outcome(1.25, True, "Rolled.")
    Path(".closed").unlink()
    world.close()
    assert Path(".closed").exists()


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        ("1 / 0", r"own.py:\d+: ZeroDivisionError"),
        ("time.sleep(600)", "stopped after 0.5 seconds"),
        ("os._exit(1)", "process ended"),
        ("'a', 1, True, {}", r"not \(text, reward"),
        ("'a', float('nan'), True, False, {}", "the reward nan"),
        ("[1], 0, False, False, {}", "not a text"),
        ("'a', 1, True, False, {'correct': 'false'}", "not True or False"),
    ],
)
def test_a_step_that_fails_crashes_the_episode_and_leaves_no_reward(action, cause):
    world = first_world(pipeline(["own.py:Guess"], timeout=0.5 if "stopped" in cause else 30))
    world.step("roll")
    with pytest.raises(Crashed, match=cause) as crash:
        world.step(action)
    assert world.outcome() == Outcome(feedback=str(crash.value))


def test_an_environment_that_cannot_start_is_tried_again_and_is_not_the_models_fault():
    config = pipeline(["own.py:Guess"], more={"reward": {"retry_seconds": 0}})
    source = task_source(config)
    (task,) = source.take("train", 0, 1)
    Path(".down").touch()
    with pytest.raises(NotStarted, match=r"own.py:Guess could not start: own.py:\d+: ConnectionError: no server"):
        Worlds(config).open(task)
    assert Path(".tries").read_text() == "xxx"
    with pytest.raises(RunError, match="to draw a task"):
        source.take("train", 1, 1)
    with pytest.raises(InputError, match="no server"):
        task_source(config).take("train", 1, 1)


def test_an_opening_that_is_not_the_tasks_is_refused_but_a_perturbed_question_is_not():
    config = pipeline(["own.py:Guess"])
    (task,) = task_source(config).take("train", 0, 1)
    Worlds(config).open(task | {"question": "Gusse."}).close()
    Path("rules.txt").write_text(" Now.")
    read = []
    with file_use.listening(lambda use: read.extend(use["read"])), pytest.raises(InputError, match="not what it gave"):
        Worlds(config).open(task)
    assert "rules.txt" in read


def test_a_group_gets_one_seed_and_the_task_that_reset_returns():
    config = pipeline(environment="own.py:Counter")
    task, other = task_source(config).take("train", 0, 2)
    target = random.Random(task["environment_seed"]).randrange(10**6)
    assert (task["question"], task["source"]) == (f"Count to {target}.", "own.py:Counter")
    worlds = Worlds(config)
    with ThreadPoolExecutor(4) as pool:
        group = list(pool.map(worlds.open, [task] * 4))
    states = [world.outcome().state for world in group]
    assert states == [{"count": 0, "hidden": states[0]["hidden"], "left": target, "limit": 3, "target": target}] * 4
    # Generators that have no seed, or that belong to the module, follow the episode's too.
    assert not {*states[0]["hidden"]} & {*worlds.open(other).outcome().state["hidden"]}
    assert not worlds.takes_steps(task)
    assert call(group[0], "increment", step=3).content == "3"
    assert [world.outcome().reward for world in group] == [0.25, 1, 1, 1]
    call(group[1], "increment", step=-1)
    assert group[1].outcome().reward is None
    assert "ZeroDivisionError" in group[1].outcome().feedback
    assert call(group[0], "close").is_error


def test_reset_gets_a_rows_columns_and_its_text_ends_the_question():
    chats = [[{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"Job {n}. "}] for n in range(12)]
    Path("jobs.jsonl").write_text("\n".join(json.dumps({"prompt": chat, "size": 2}) for chat in chats))
    config = pipeline(["jobs.jsonl"], environment="own.py:Counter")
    tasks = task_source(config).take("train", 0, 24)
    task = tasks[0]
    number = int(task["question"].split()[1].strip("."))
    assert task["question"] == f"Job {number}. Count to {random.Random(task['environment_seed']).randrange(10**6)}."
    assert json.loads(task["messages"])[-1]["content"] == task["question"]
    assert call(Worlds(config).open(task), "given").content == str({"prompt": chats[number], "size": 2})
    assert len({task["id"] for task in tasks}) < len({task["environment_seed"] for task in tasks}) == 24
    assert task_source(config).take("train", 0, 4, start=20) == tasks[20:]


def test_rows_that_ask_one_thing_are_told_apart_by_what_reset_reads():
    secrets = [f"The password, which nobody may see, is number {n}." for n in range(60)]
    Path("secrets.jsonl").write_text("\n".join(json.dumps({"question": "Find it.", "secret": s}) for s in secrets * 2))
    config = pipeline(["secrets.jsonl"], environment="own.py:Secret")
    source = task_source(config)
    splits = [source.take(split, 0, 60) for split in ("train", "validation", "holdout")]
    found = [{json.loads(task["row"])["secret"] for task in tasks} for tasks in splits]
    assert all(found)
    assert sorted(secret for each in found for secret in each) == sorted(secrets)
    assert len({task["id"] for tasks in splits for task in tasks}) == 60
    assert Worlds(config).open(splits[2][0]).outcome().state["secret"] in found[2]


def test_a_column_counts_as_read_by_a_base_class_and_is_otherwise_not_to_be_shown():
    Path("heirs.py").write_text(
        "class Base:\n    def reset(self, word, **row): ...\n    def get_reward(self): return 1\n"
        "class Heir(Base):\n    def reset(self, **row): super().reset(**row)\n"
        "class Keeper:\n    def reset(self, **row): self.row = row\n    def get_reward(self): return 1\n"
    )
    Path("words.jsonl").write_text("\n".join(json.dumps({"question": "Play.", "word": f"w{n}"}) for n in range(60)))
    assert sum(files_of(pipeline(["words.jsonl"], environment="heirs.py:Heir"))["words.jsonl"].sizes().values()) == 60
    with pytest.raises(InputError, match="make it a parameter of `reset`"):
        task_source(pipeline(["words.jsonl"], environment="heirs.py:Keeper"))


def test_a_file_that_repeats_one_row_is_refused_with_what_to_do():
    Path("alike.jsonl").write_text('{"prompt": "Play."}\n' * 50)
    with pytest.raises(InputError, match=r"all of its rows are one task.*name no source"):
        task_source(pipeline(["alike.jsonl"], environment="own.py:Counter"))


def test_an_environments_tasks_need_a_reward_that_takes_no_reference():
    Path("unpaid.py").write_text("class Unpaid:\n    def reset(self): return 'Go.'")
    exact = {"reward": {"verifiers": "exact"}}
    for config in (pipeline(environment="unpaid.py:Unpaid"), pipeline(["own.py:Guess"], more=exact)):
        with pytest.raises(InputError, match="have no reference answer"):
            verifiers_of(config.tasks.entries[0], config)


def test_a_function_is_no_environment():
    with pytest.raises(InputError, match="has no class 'notes'"):
        task_source(pipeline(environment="own.py:notes")).take("train", 0, 1)


def test_an_environment_that_asks_nothing_needs_a_prompt():
    Path("mute.py").write_text("class Mute:\n    def reset(self): ...")
    with pytest.raises(InputError, match="would be asked nothing"):
        task_source(pipeline(environment="mute.py:Mute")).take("train", 0, 1)
    config = pipeline(environment="mute.py:Mute", more={"prompt": {"question": "Play.{question}"}})
    assert len({task["id"] for task in task_source(config).take("holdout", 0, 5)}) == 5


def test_an_environment_that_ignores_the_seed_is_refused():
    Path("clock.py").write_text("import time\nclass Clock:\n    def reset(self): return str(time.time())")
    with pytest.raises(InputError, match="different tasks for one seed"):
        task_source(pipeline(environment="clock.py:Clock")).take("train", 0, 1)


@pytest.mark.parametrize(
    ("name", "identity"),
    [
        ("Sums", lambda task: task["question"]),
        ("Rooms", lambda task: task["environment_seed"] % 200),
        ("Guess", lambda task: task["environment_seed"]),
    ],
)
def test_no_seed_of_a_run_trains_on_a_held_out_task(name, identity):
    source = task_source(pipeline([f"own.py:{name}"]))
    held_out = source.take("holdout", 0, 15)
    trained = [task for seed in range(3) for task in source.take("train", seed, 100)]
    assert len(set(map(identity, held_out))) == 15
    assert not set(map(identity, held_out)) & set(map(identity, trained))
    assert all(0 <= task["environment_seed"] < 2**31 for task in trained)


def test_an_environment_with_too_few_openings_is_told_to_give_ids():
    Path("doors.py").write_text(
        "class Doors:\n    def reset(self, seed): return f'Door {seed % 20}.', {}\n    def step(self, text): ..."
    )
    with pytest.raises(InputError, match=r'Doors ran out of distinct holdout tasks.*info\["id"\]'):
        task_source(pipeline(["doors.py:Doors"])).take("holdout", 0, 20)


def test_the_level_is_given_to_an_environment_that_names_it():
    config = pipeline(["own.py:Sums"])
    tasks = task_source(config).take("train", 0, 5)
    assert [(task["difficulty"], task["question"][7]) for task in tasks] == [(n, str(n)) for n in range(1, 6)]
    assert Worlds(config).open(tasks[3]).step("") == ("", 1, True, False)


def test_tools_and_both_kinds_of_environment_work_together():
    config = pipeline(["own.py:Rooms"], tools=["own.py:notes"], environment="own.py:Counter")
    (task,) = task_source(config).take("train", 0, 1)
    assert task["question"].startswith("A room.\nGo on.Count to ")
    world = Worlds(config).open(task)
    assert [call(world, "notes").content, call(world, "increment", step=1).content] == ["[]", "1"]
    assert world.step("Left.").observation == "A wall.\nGo on."
    assert world.outcome().reward == 0.5


def test_retention_sets_are_asked_without_tools_or_an_environment():
    more = {"retention": {"sources": ["syllogism"], "size": 2}}
    sets = retention_sets(pipeline(tools=["own.py:notes"], environment="own.py:Counter", more=more))
    assert not sets.config.has_turns
    assert not any("Count to" in question for question in sets.tasks["question"].to_pylist())


def test_the_files_are_pinned_and_an_edit_during_a_run_is_refused():
    Path("edited.py").write_text("def one():\n    return 1")
    Path("solved.jsonl").write_text('{"question": "a", "answer": "b"}')
    config = pipeline(tools=["edited.py:one"], environment="own.py:Counter", examples="solved.jsonl")
    pins = pin_inputs(config)
    assert (set(pins["tasks"]), set(pins["reward"])) == ({"own.py", "solved.jsonl"}, {"edited.py"})
    worlds = Worlds(config)
    Path("edited.py").write_text("def one():\n    return 2")
    assert pin_inputs(config)["reward"] != pins["reward"]
    with pytest.raises(RunError, match="has changed during the run"):
        worlds.open(TASK)


@pytest.mark.slow
def test_nothing_is_left_running_when_the_trainer_is_killed():
    script = """
        import os, signal, threading, time
        from verigrad.text.settings import TextPipeline
        from verigrad.envs.episodes.worlds import Worlds
        from verigrad.types import ToolCall
        config = TextPipeline(model={"name": "unused"}, episodes={"tools": ["own.py:do", "own.py:stubborn"]})
        world = Worlds(config).open({"id": "one"})
        print(world.call(ToolCall("do", {"code": "[os.getpid(), os.getppid()]"})).content, flush=True)
        threading.Thread(target=world.call, args=[ToolCall("stubborn", {})]).start()
        while not (os.path.exists(".pid") and os.path.getsize(".pid")):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    Path(".pid").unlink(missing_ok=True)
    ended = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, timeout=60)
    assert ended.returncode == -signal.SIGKILL, ended.stderr
    assert all(map(is_gone, [*json.loads(ended.stdout), int(Path(".pid").read_text())]))


def test_closing_frees_a_thread_that_waits_for_a_tool():
    worlds = Worlds(with_tools(timeout=3600))
    Path(".pid").unlink(missing_ok=True)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(call, worlds.open(TASK), "stubborn")
        while not (Path(".pid").exists() and Path(".pid").read_text()):
            time.sleep(0.01)
        worlds.close()
        assert waiting.result().is_error
    assert is_gone(int(Path(".pid").read_text()))


def test_episodes_go_on_after_the_host_was_killed():
    world = Worlds(pipeline(tools=["own.py:note", "own.py:do"])).open(TASK)
    call(world, "note", text="before")
    call(world, "do", code="Path('.pids').write_text(str([os.getpid(), os.getppid()])) and None")
    own, parent = json.loads(Path(".pids").read_text())
    os.kill(parent, signal.SIGKILL)
    assert is_gone(own)
    assert call(world, "note", text="after") == ("2", False)


def test_the_logic_environment_is_a_source_through_one_line():
    config = pipeline([f"{EXAMPLES}/logic.py:LogicEnv"])
    tasks = task_source(config).take("holdout", 0, 5)
    assert [task["difficulty"] for task in tasks] == [1, 2, 3, 4, 5]
    alone = load_class(f"{EXAMPLES}/logic.py:LogicEnv")()
    assert alone.reset(seed=tasks[1]["environment_seed"], options={"level": 2})[0] == tasks[1]["question"]
    wrong = alone.step("?")[4]
    worlds = Worlds(config)
    right, other = worlds.open(tasks[1]), worlds.open(tasks[1])
    assert right.step(wrong["answer"]).terminated
    other.step("?")
    assert right.outcome()[:2] == (1, True)
    assert other.outcome() == Outcome(-1, False, wrong["explanation"])


KEEPER = """
import builtins, decimal, itertools, os
TURNS = itertools.count()

def look():
    seen = next(TURNS), decimal.getcontext().prec, hasattr(builtins, "left"), "LEFT" in os.environ
    decimal.getcontext().prec += 1
    builtins.left = os.environ["LEFT"] = "1"
    return seen
"""


def test_what_an_episode_leaves_in_its_modules_or_in_libraries_reaches_no_other():
    Path("keeper.py").write_text(KEEPER)
    worlds = Worlds(pipeline(tools=["keeper.py:look"]))
    for _ in range(2):
        world = worlds.open(TASK)
        assert [call(world, "look").content for _ in range(2)] == ["(0, 28, False, False)", "(1, 29, True, True)"]
        world.close()


@pytest.mark.slow
def test_a_textarena_game_is_played_through_its_shim():
    config = pipeline([f"{EXAMPLES}/guess_the_number.py:GuessTheNumber"])
    task = task_source(config).take("holdout", 0, 20)[0]
    assert "between 1 and 20" in task["question"]
    secret = random.Random(task["environment_seed"]).randint(1, 20)
    other = secret % 20 + 1
    worlds = Worlds(config)
    won, lost = worlds.open(task), worlds.open(task)
    hint = f"The target number is {'lower' if other > secret else 'higher'}."
    assert won.step(f"[{other}]") == (hint, 0, False, False)
    assert won.step(f"It is [{secret}].").terminated
    assert won.outcome() == Outcome(1, True, "Congratulations! You guessed the correct number.")
    assert [lost.step("Pass.").terminated for _ in range(2)] == [False, True]
    assert lost.outcome()[:2] == (0, False)


def test_the_examples_of_the_docs_work():
    page = (EXAMPLES.parents[1] / "docs" / "environments.md").read_text()
    for name, code in re.findall(r"```python\n# data/inputs/(\S+)\n(.*?)```", page, re.DOTALL):
        Path(name).write_text(code)
    config = pipeline(["guess.py:Guess"], tools=["tools.py:price"], environment="counter.py:Counter")
    (task,) = task_source(config).take("holdout", 0, 1)
    world = Worlds(config).open(task)
    assert call(world, "price", item="tea") == ("3", False)
    call(world, "add", step=int(task["question"].split()[-1].strip(".")))
    assert world.step(str(random.Random(task["environment_seed"]).randint(1, 20))) == ("Right.", 1, True, False)
    assert world.outcome()[:2] == (2, True)


@pytest.mark.slow
def test_the_python_tool_runs_in_the_sandbox():
    config = pipeline(tools=["python"])
    assert [tool["function"]["name"] for tool in describe(config).tools] == ["python"]
    world = Worlds(config).open(TASK)
    assert call(world, "python", code="print(6 * 7)") == ("42", False)
    assert "FileNotFoundError" in call(world, "python", code=f"open({str(Path('own.py').resolve())!r})").content
