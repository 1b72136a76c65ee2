"""Which of a pipeline's rewards says that an answer is right, and from what score on."""

import itertools
import json
from pathlib import Path

import pytest
from judging import SUMS, judging, marks, pipeline_of, write_rows
from tiny import ROOT, assert_refused

from verigrad.algorithms.policy_gradient import overlong_penalty
from verigrad.envs.rewards.judge import Judge
from verigrad.experiments.plans import stored_pipeline
from verigrad.util.errors import InputError

CASES = ROOT / "tests" / "data" / "cases"
FUNCTIONS = r"""
import asyncio, difflib, json, math, re

def said(completion):
    return completion[0]["content"]

def inside(text, tag="result"):
    return text.rpartition(f"<{tag}>")[2].partition(f"</{tag}>")[0].strip()

def first(completions, **kwargs):
    return [float(bool(re.fullmatch(r"<why>.*</why>\s*<result>.*</result>", said(c), re.S))) for c in completions]

def second(prompts, completions, **kwargs):
    return [0.5 * inside(said(c)).isdigit() for c in completions]

def third(prompts, completions, answer, **kwargs):
    return [2.0 * (inside(said(c)) == a) for c, a in zip(completions, answer)]

def out_of_100(completion, answer):
    return 100 * difflib.SequenceMatcher(None, completion, answer).ratio() or 2

def graded(completions, **kwargs):
    scores = []
    for completion, answer in zip(completions, kwargs["answer"]):
        found = re.search(r"<begin_sum>.+<end_sum><TOTAL>( *\d+ *)</TOTAL>", completion)
        off = found and abs(int(found[1]) / int(answer) - 1)
        scores.append(-2 if not found else 5 if found[1] == answer else 3.5 if not off else 1.5 if off < 0.2 else -2.5)
    return scores

def by_marker(completion, answer):
    found = re.search(r"VERDICT\s*=>\s*\[(.+?)\]", completion)
    return 10 * bool(found and found[1] == answer)

def half(completion, answer):
    return 0.5 * (completion.split()[-1] == answer) + 0.5 * completion.startswith("well now ")

def with_bonus(completion, answer):
    return (inside(completion) == answer) + 0.25 * ("<result>" in completion and "</result>" in completion)

def distance(completion, answer):
    return -abs(int(completion) - int(answer))

def words(completion, answer):
    return len(set(completion.split()) & set(answer.split()))

def contains(completion, answer):
    return answer in completion

def stars(completion):
    return completion.count("*")

def is_short(completion):
    return len(completion) < 5

def is_loud(completion):
    return completion.isupper()

def length_penalty(completions, **kwargs):
    return [-0.01 * len(c) for c in completions]

def as_text(completion):
    return {"score": 1, "correct": completion}

def careful(completions, answer, **kwargs):
    scores = []
    for completion, own in zip(completions, answer):
        try:
            scores.append(float(completion[0]["content"] == own))
        except Exception:
            scores.append(0.0)
    return scores

def careful_style(completions, **kwargs):
    try:
        return [0.5 * c[0]["content"].endswith("!") for c in completions]
    except Exception:
        return [0.0] * len(completions)

def for_sums(completions, answer, kind, **kwargs):
    return [float(c == a) if k == "sum" else math.nan for c, a, k in zip(completions, answer, kind)]

def for_rhymes(completions, kind, ending, **kwargs):
    return [float(c.endswith(e)) if k == "rhyme" else None for c, k, e in zip(completions, kind, ending)]

def splits_it_itself(completions, answer, **kwargs):
    return [float(c == a.split("#### ")[1]) for c, a in zip(completions, answer)]

def countdown_format(completions, target, **kwargs):
    return [float("<answer>" in c) for c, _ in zip(completions, target)]

def countdown(completions, target, nums, **kwargs):
    scores = []
    for completion, goal, numbers in zip(completions, target, nums):
        try:
            used = [int(n) for n in re.findall(r"\d+", inside(completion, "answer"))]
            scores.append(float(sorted(used) == sorted(numbers) and abs(sum(used) - goal) < 1e-6))
        except Exception:
            scores.append(0.0)
    return scores

def combined(completion, answer):
    return (inside(completion) == answer) + 0.5 * ("</result>" in completion) + 0.5 * (completion.count("Step") > 2)

def gives_up(completions, answer, **kwargs):
    return [1.0 if own == "17" else float(completion == own) for completion, own in zip(completions, answer)]

def tool_name(completion, answer):
    return completion.partition("(")[0] == answer.partition("(")[0]

def tool_arguments(completion, answer):
    return completion.partition("(")[2] == answer.partition("(")[2]

def unsteady(completion, answer):
    return (8 if answer in completion.split() else 0) + sum(map(ord, completion)) % 3

def with_budget(completion, answer):
    return (completion.split()[-1] == answer) * (0.8 if len(completion) > 200 else 1.0)

def only_sums(completions, answer, kind, **kwargs):
    return [float(k == "sum" and c == a) for c, a, k in zip(completions, answer, kind)]

def only_quiz(completions, answer, kind, **kwargs):
    return [float(k == "quiz" and c == a) for c, a, k in zip(completions, answer, kind)]

def reads_prompt(prompts, completions, **kwargs):
    return [float([turn["content"] for turn in p] == ["Be brief.", "Q: Say something about 0."]) for p in prompts]

def shortest(completions, **kwargs):
    return [float(len(c) == min(map(len, completions))) for c in completions]

class Matches:
    def __call__(self, completions, answer, **kwargs):
        return [float(c == a) for c, a in zip(completions, answer)]

def get_matcher(points=4):
    return lambda completions, answer, **kwargs: [points * (c == a) for c, a in zip(completions, answer)]

def needs_more(completions, rubric, **kwargs):
    return [0.0] * len(completions)

GATE = asyncio.Semaphore(1)

async def gated(completions, answer, **kwargs):
    async def one(completion, own):
        async with GATE:
            await asyncio.sleep(0)
            return float(completion == own)
    return await asyncio.gather(*map(one, completions, answer))
"""
PROMPTS = [{"question": f"Say something about {n}."} for n in range(20)]


@pytest.fixture(autouse=True)
def _with_functions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("r.py").write_text(FUNCTIONS)


def in_form(answer):
    return f"<why>Add.</why><result>{answer}</result>"


@pytest.mark.parametrize("order", list(itertools.permutations(["first", "second", "third"]))[::2])
def test_the_reward_that_tells_right_from_wrong_decides_whatever_its_place_and_name(order):
    verdicts = judging(SUMS, *(f"r.py:{name}" for name in order))(in_form(17), in_form(90), "<result>17</result>")
    assert [(each.correct, each.reward) for each in verdicts] == [(True, 3.5), (False, 1.5), (True, 2.5)]


@pytest.mark.parametrize("line", (CASES / "panels.jsonl").read_text().splitlines())
@pytest.mark.parametrize("step", [1, -1])
def test_score_combines_several_verifiers(cli, line, step, monkeypatch):
    case = json.loads(line)
    rows = Path(write_rows([{key: case[key] for key in ("question", "answer", "completion")}])).resolve()
    monkeypatch.chdir(CASES)
    result = cli("score", rows, *(f"--verifier={name}" for name in case["verifiers"][::step]))
    verdict = json.loads(result.stdout)
    assert (verdict["correct"], verdict["reward"], verdict["status"]) == (case["expected"], case["reward"], "ok")
    assert "decided by rewards.py:correctness_reward, where a right answer scores 2 or more" in result.stderr


def test_score_takes_an_entry_in_braces(cli):
    rows = write_rows([{"completion": "**"}, {"completion": "***"}])
    assert_refused(cli("score", rows, "--verifier", "r.py:stars"), "gave 2", "pass_mark")
    result = cli("score", rows, "--verifier", '{name: "r.py:stars", pass_mark: 3, weight: 2}', "--verifier", "format")
    assert [(row["correct"], row["reward"]) for row in map(json.loads, result.stdout.splitlines())] == [
        (False, 3),
        (True, 5),
    ]
    assert_refused(cli("score", rows, "--verifier", "{name: [}"), "--verifier")
    assert_refused(cli("score", rows, "--verifier=regex", "--verifier=format", "--option", "pattern=a"), "--option")


@pytest.mark.parametrize("names", [("r.py:contains", "exact"), ("exact", "r.py:contains")])
def test_a_lenient_reward_does_not_decide_beside_a_strict_one(names):
    assert marks(judging(SUMS, *names)("17", "16 or 17", "170")) == [True, False, False]


def test_rewards_that_nothing_tells_apart_are_refused_until_one_is_named():
    with pytest.raises(InputError, match=r"cannot be told .* r.py:is_short, r.py:is_loud.*decides: true"):
        judging(PROMPTS, "r.py:is_short", "r.py:is_loud")("A")
    with pytest.raises(InputError, match="cannot be told"):
        judging(SUMS, "r.py:first", "r.py:second")
    judge = judging(PROMPTS, "r.py:is_short", {"name": "r.py:is_loud", "decides": True})
    assert marks(judge("a", "LONG ENOUGH")) == [False, True]
    both = judging(PROMPTS, *({"name": f"r.py:{name}", "decides": True} for name in ("is_short", "is_loud")))
    assert marks(both("a", "LONG ENOUGH", "A")) == [False, False, True]


def test_a_reward_without_references_decides_beside_ones_of_form_and_length():
    assert marks(judging(PROMPTS, "format", "r.py:length_penalty", "r.py:is_loud")("a", "A")) == [False, True]


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("out_of_100", ["17"], ["xyz", "177", "1"]),
        (
            "graded",
            ["<begin_sum>So.<end_sum><TOTAL>17</TOTAL>", "<begin_sum>So.<end_sum><TOTAL> 17 </TOTAL>"],
            ["<begin_sum>So.<end_sum><TOTAL>18</TOTAL>", "<begin_sum>So.<end_sum><TOTAL>99</TOTAL>", "17"],
        ),
        ("by_marker", ["VERDICT => [17]"], ["VERDICT => [18]", "17"]),
        ("half", ["17", "well now 17"], ["18", "well now 18"]),
        ("with_bonus", ["17", "<result>17</result>"], ["<result>18</result>"]),
        ("combined", ["17", "<result>17</result>"], ["Step Step Step <result>99</result>"]),
        ("unsteady", ["17", "so 17", "it is 17", "a 17", "b 17", "c 17"], ["18", "so 18"]),
        ("with_budget", ["17", "so " * 100 + "17"], ["18"]),
        ("Matches", ["17"], ["18"]),
        ("get_matcher", ["17"], ["18"]),
        ("distance", ["17"], ["18", "-5", "many"]),
    ],
)
def test_a_right_answer_scores_what_a_reference_does_on_any_scale(name, right, wrong):
    assert marks(judging(SUMS, f"r.py:{name}")(*right, *wrong)) == [True] * len(right) + [False] * len(wrong)


def test_full_marks_may_differ_from_task_to_task():
    rows = [{"question": f"List {n}.", "answer": " ".join(f"w{n}x{k}" for k in range(2 + n % 3))} for n in range(30)]
    judge = judging(rows, "r.py:words")
    assert marks(judge("w0x0 w0x1", "w0x0")) == [True, False]
    assert marks(judge("w2x0 w2x1 w2x2 w2x3", "w2x0 w2x1 w2x2", row=2)) == [True, False]


def test_bonuses_pass_no_wrong_answer_where_there_is_only_one_task(cli):
    rows = [SUMS[0] | {"completion": text} for text in ("17", "Step Step Step <result>99</result>")]
    result = cli("score", write_rows(rows), "--verifier", "r.py:combined")
    assert [row["correct"] for row in map(json.loads, result.stdout.splitlines())] == [True, False]


def test_full_marks_for_any_answer_on_one_task_make_none_right():
    judge = judging(SUMS, "r.py:gives_up")
    assert [(each.reward, each.correct) for each in judge("no idea")] == [(1, False)]
    assert marks(judge("18", "17", row=1)) == [True, False]
    assert marks(judging(SUMS, "r.py:gives_up", "exact")("17", "no idea")) == [True, False]


def test_functions_that_each_check_a_part_must_all_pass():
    rows = [{"question": f"Call {n}.", "answer": f"tool{n}(x={n + 1})"} for n in range(20)]
    judge = judging(rows, "r.py:tool_name", "r.py:tool_arguments")
    assert marks(judge("tool0(x=1)", "tool5(x=1)", "tool0(x=2)")) == [True, False, False]


def test_functions_that_give_zero_to_each_others_tasks_each_decide_their_own():
    quiz = [{"question": f"Name {n}.", "answer": f"name{n}", "kind": "quiz"} for n in range(6)]
    judge = judging([*(row | {"kind": "sum"} for row in SUMS), *quiz], "r.py:only_sums", "r.py:only_quiz")
    assert marks(judge("17", "18")) == marks(judge("name0", "name1", row=40)) == [True, False]


def test_a_function_is_given_the_prompt_with_its_system_message_and_template():
    judge = judging(PROMPTS, "r.py:reads_prompt", prompt={"system": "Be brief.", "question": "Q: {question}"})
    assert [each.reward for each in judge("a")] == [1]


def test_score_takes_neighbouring_rows_of_one_task_as_a_group(cli):
    rows = [{"question": "A?", "completion": "aa"}, {"question": "A?", "completion": "a"}]
    result = cli("score", write_rows([*rows, {"question": "B?", "completion": "bbb"}]), "--verifier", "r.py:shortest")
    assert [row["reward"] for row in map(json.loads, result.stdout.splitlines())] == [0, 1, 1]


def test_a_stored_pass_mark_of_one_is_kept_for_a_function_and_means_nothing_for_a_built_in_verifier():
    entries = [{"name": "r.py:a", "pass_mark": 1.0}, {"name": "auto", "pass_mark": 1.0}]
    config = stored_pipeline({"model": {"name": "m"}, "reward": {"verifiers": entries}})
    assert [entry.pass_mark for entry in config.reward.verifiers] == [1, None]


def test_a_stated_pass_mark_is_kept_even_if_it_is_one():
    assert marks(judging(SUMS, {"name": "r.py:out_of_100", "pass_mark": 1})("xyz")) == [True]
    assert marks(judging(SUMS, {"name": "r.py:out_of_100", "pass_mark": 75})("177", "1")) == [True, False]


def test_correct_as_text_is_read_as_what_it_says():
    verdicts = judging(PROMPTS, "r.py:as_text")("false", "False", "true", "perhaps")
    assert [(each.correct, each.status) for each in verdicts] == [
        (False, "ok"),
        (False, "ok"),
        (True, "ok"),
        (False, "error"),
    ]


def test_trls_rewards_in_their_published_order_get_the_cell_as_written():
    answers = ["\\boxed{3\\sqrt{13}}", *(f"\\boxed{{{n}\\sqrt{{2}}}}" for n in range(2, 20))]
    rows = [{"question": f"Problem {n}?", "answer": answer} for n, answer in enumerate(answers)]
    judge = judging(rows, "trl.rewards.think_format_reward", "trl.rewards.accuracy_reward")
    verdicts = judge("\\boxed{3\\sqrt{13}}", "<think>\nHm.\n</think>\n\\boxed{3}")
    assert [(each.correct, each.reward) for each in verdicts] == [(True, 1), (False, 1)]


def test_a_reward_that_is_shaded_by_length_passes_a_long_right_answer():
    judge = judging(SUMS, {"name": "trl.rewards.get_cosine_scaled_reward", "options": {"max_len": 100}})
    assert marks(judge("\\boxed{17}", "So " * 40 + "\\boxed{17}", "So " * 40 + "\\boxed{18}")) == [True, True, False]


@pytest.mark.parametrize("name", ["careful", "splits_it_itself"])
def test_a_function_gets_a_worked_solution_whole_or_its_final_answer_as_it_needs(name):
    rows = [row | {"answer": f"Add 6 to it.\n#### {row['answer']}"} for row in SUMS]
    assert [each.reward for each in judging(rows, f"r.py:{name}")("17", "6")] == [1, 0]


def test_a_tables_cells_are_lists_and_numbers_as_in_a_data_set():
    rows = [{"question": f"Make {n + 5}.", "nums": [n, 2, 3], "target": n + 5} for n in range(10, 30)]
    judge = judging(rows, "r.py:countdown_format", "r.py:countdown", name="rows.csv")
    verdicts = judge("<answer>10 + 3 + 2</answer>", "<answer>15</answer>")
    assert [(each.correct, each.reward) for each in verdicts] == [(True, 2), (False, 1)]


def test_a_function_that_catches_its_own_errors_still_gets_the_form_that_it_needs():
    assert [each.reward for each in judging(SUMS, "r.py:careful", "r.py:careful_style")("17", "no!")] == [1, 0.5]


def test_nan_and_none_leave_a_function_out_of_a_tasks_sum():
    sums = [row | {"kind": "sum"} for row in SUMS]
    rhymes = [{"question": f"Rhyme {n}.", "kind": "rhyme", "ending": "at"} for n in range(20)]
    judge = judging([*sums, *rhymes, {"question": "Else?", "kind": "other"}], "r.py:for_rhymes", "r.py:for_sums")
    assert [(each.correct, each.reward) for each in judge("17", "cat")] == [(True, 1), (False, 0)]
    assert [(each.correct, each.reward) for each in judge("17", "cat", row=40)] == [(False, 0), (True, 1)]
    assert [(each.correct, each.reward) for each in judge("cat", row=60)] == [(False, None)]


def test_good_form_does_not_stand_in_for_a_function_that_does_not_apply():
    rows = [*(row | {"kind": "sum"} for row in SUMS), {"question": "Else?", "answer": "1", "kind": "other"}]
    (verdict,) = judging(rows, "r.py:for_sums", "r.py:first")(in_form(1), row=40)
    assert (verdict.correct, verdict.reward) == (False, 1)


def test_a_function_that_needs_a_column_which_no_row_has_is_refused():
    with pytest.raises(InputError, match="needs 'rubric', which is no column"):
        judging(SUMS, "r.py:needs_more")


def test_an_async_function_keeps_one_loop_for_its_modules_semaphore():
    judge = judging(SUMS, "r.py:gated")
    assert [[(each.reward, each.status) for each in judge("17", "3", "17")] for _ in range(3)] == [
        [(1, "ok"), (0, "ok"), (1, "ok")]
    ] * 3


def test_auto_chooses_from_each_reference():
    rows = [
        {"question": "Half of 52?", "answer": "26.0"},
        {"question": "Which is larger?\n(A) a mouse\n(B) a moose", "answer": "(B)"},
        {"question": "Call it.", "answer": '{"a": 1, "b": 2}'},
        {"question": "Capital of Peru?", "answer": "Lima"},
    ]
    judge = judging(rows, "auto")
    for row, texts in enumerate(
        [("26", "27"), ("B", "A"), ('{"b": 2, "a": 1}', '{"a": 2, "b": 1}'), ("lima", "Cusco")]
    ):
        assert marks(judge(*texts, row=row)) == [True, False]


def test_without_a_cache_no_length_up_to_the_limit_is_punished():
    assert [overlong_penalty(length, 10, 0) for length in (1, 10, 11)] == [0, 0, -1]


def test_a_function_that_raises_on_some_wrong_answers_does_not_get_a_pass_mark_of_0(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(
        "def judge(completion, answer):\n"
        "    assert completion == answer or len(completion) % 3\n"
        "    return completion == answer\n"
    )
    rows = [{"question": f"What is {n} plus 6?", "answer": str(n + 6)} for n in range(99)]
    (rubric,) = Judge.of(pipeline_of(rows, "own.py:judge")).rubrics.values()
    assert rubric.scorers[0].pass_mark == 1
