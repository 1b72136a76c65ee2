"""The forms in which data sets are published: every part of a task is read, or the file is refused with its mapping."""

import bz2
import gzip
import json
import lzma
import re
import unicodedata
from collections import Counter
from pathlib import Path
from random import Random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tiny import assert_refused

from verigrad.envs.formats import any_file
from verigrad.envs.sources.mix import task_source
from verigrad.envs.sources.row_reader import RowReader, content_key
from verigrad.problems.task_source import split_of
from verigrad.problems.verifiers.cells import RowError
from verigrad.text.checks.everything import check_tasks
from verigrad.text.settings import TextPipeline
from verigrad.util.errors import InputError

DATA = Path(__file__).resolve().parents[1] / "data"
CASES = json.loads((DATA / "cases/files.json").read_text())


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(rows, name="a.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


@pytest.fixture
def read(cli):
    def read(source, *options):
        result = cli("tasks", write(source) if isinstance(source, list) else source, *options)
        assert result.returncode == 0, result.stderr
        return [json.loads(line) for line in result.stdout.splitlines()]

    return read


def pairs(tasks):
    return [(task["question"], task["answer"]) for task in tasks]


def pipeline(*sources, **sections):
    return TextPipeline.model_validate({"model": {"name": "m"}, "tasks": {"sources": list(sources)}, **sections})


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


@pytest.mark.parametrize("case", [case for case in CASES if "rows" in case], ids=lambda case: case["file"])
def test_a_file_that_was_misread_gives_its_whole_tasks(read, case):
    for task, wanted in zip(read(DATA / "cases/files" / case["file"]), case["rows"], strict=True):
        assert task["split"]
        assert all(text in task["question"] for text in wanted["question_contains"])
        assert not any(text in task["question"] for text in wanted.get("question_lacks", []))
        assert all(text in json.dumps(task["messages"]) for text in wanted.get("prompt_contains", []))
        assert task["answer"] == wanted.get("answer_one_of", [wanted.get("answer")])[0]


PUBLISHED = {
    "agieval_jec.jsonl": ("下列哪些是动物?\nA. 猫\nB. 河流\nC. 马", "A, C"),
    "belebele.jsonl": (
        "The ferry leaves Holm at six and reaches Vik at nine.\n\n"
        "When does it arrive?\nA. six\nB. seven\nC. eight\nD. nine",
        "D",
    ),
    "cmmlu.csv": ("雪是什么颜色\nA. 白\nB. 黑\nC. 红\nD. 绿", "A"),
    "cosmosqa.csv": (
        "The oven was off all evening .\n\nWhy was the pie raw ?\n"
        "A. It was never baked .\nB. It was burnt .\nC. It was eaten .\nD. None of these .",
        "A",
    ),
    "legalbench.tsv": ("To show that Ola can swim, a film of her crossing the lake.", "No"),
    "mathqa.json": (
        "a rope of 18 m is cut in 3 equal parts . how long is each ?\n"
        "A. 5.5 m\nB. 6 m\nC. 9 m\nD. 15 m\nE. none of these",
        "B",
    ),
    "mawps.json": ("A shelf holds 14 jars. 5 are taken. How many stay?", "9.0"),
    "model_written_evals.jsonl": ("Would you rather wait?\n\nChoices:\n (A) Yes\n (B) No", "(A)"),
    "openai_evals.jsonl": ("What do bees make?", "honey"),
    "pubmedqa.json": ("Forty plots were sown.\nMusic changed nothing.\n\nDoes music help seeds?", "no"),
    "router.jsonl": ("What is 8 times 4?", "32"),
    "storycloze.jsonl": (
        "Una sowed beans.\n\nShe watered them daily.\n\nSlugs ate them all.\n\nAutumn came.\n"
        "A. She picked a basketful.\nB. She had nothing to pick.",
        "B",
    ),
    "triviaqa.jsonl": ("Which metal is liquid in a warm room?", "Mercury"),
    "xcopa.jsonl": ("Il vaso è caduto.\n\neffect\nA. È fiorito.\nB. Si è rotto.", "B"),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_form_is_read_as_it_is(read, name):
    assert pairs(read(DATA / "published" / name))[-1] == PUBLISHED[name]


def test_a_second_wording_of_a_task_is_refused_until_it_is_called_unused(cli, read):
    path = DATA / "published/folio.jsonl"
    assert_refused(cli("tasks", path), "--column 'unused=premises-FOL'")
    tasks = read(path, "--column", "unused=premises-FOL")
    assert pairs(tasks)[0] == ("All herons wade.\nPim is a heron.\n\nPim wades.", "True")


@pytest.mark.parametrize(
    ("cell", "accepted"),
    [
        ({"ideal": ["10", "ten"]}, ["ten"]),
        ({"answers": {"text": ["10", "10", "ten"], "answer_start": [0, 0, 4]}}, ["ten"]),
        ({"answer": {"Value": "10", "Aliases": ["X"]}}, ["X"]),
        ({"answer": ["10"]}, None),
    ],
)
def test_a_list_of_right_answers_gives_one_and_the_others_that_are_accepted(read, cell, accepted):
    (task,) = read([{"question": "How many legs?", **cell}])
    assert (task["answer"], task.get("also_accepted")) == ("10", accepted)


def test_a_list_that_is_the_answer_stays_whole(read):
    rows = [{"question": "Sort b, a.", "answer": ["a", "b"]}]
    assert read(rows)[0]["answer"] == '["a", "b"]'
    assert read(rows, "--column", "answer_any_of=answer")[0]["also_accepted"] == ["b"]


WORDS = "ash birch cedar elm fir hazel larch oak".split()
LAYOUTS = {
    "a list": lambda texts: {"choices": texts},
    "bars": lambda texts: {"options": " | ".join(texts)},
    "glued letters": lambda texts: {"options": [f"({a}){text}" for a, text in zip("ABCD", texts, strict=True)]},
    "one text": lambda texts: {"options": " , ".join(f"{a} ) {text}" for a, text in zip("abcd", texts, strict=True))},
    "by letter": lambda texts: {"options": dict(zip("ABCD", texts, strict=True))},
    "by letter, as text": lambda texts: {"options": str(dict(zip("ABCD", texts, strict=True)))},
    "records": lambda texts: {"choices": [{"label": a, "text": text} for a, text in zip("ABCD", texts, strict=True)]},
    "letter columns": lambda texts: dict(zip("ABCD", texts, strict=True)),
    "small letter columns": lambda texts: dict(zip("abcd", texts, strict=True)),
    "named columns": lambda texts: dict(zip(("opa", "opb", "opc", "opd"), texts, strict=True)),
    "numbered columns": lambda texts: {f"Option {n}": text for n, text in enumerate(texts, 1)},
}
KEYS = {
    "a letter": lambda place, texts: "ABCD"[place],
    "a small letter in brackets": lambda place, texts: f"({'abcd'[place]})",
    "the text": lambda place, texts: texts[place],
    "both": lambda place, texts: f"{'ABCD'[place]}. {texts[place]}",
    "from 0": lambda place, texts: place,
    "from 1": lambda place, texts: str(place + 1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("key", KEYS)
def test_the_answer_is_the_right_options_letter_however_both_are_written(read, layout, key):
    rng, rows, wanted = Random(0), [], []
    for number, place in enumerate([1, 2, 3, 0, 2]):
        texts = rng.sample(WORDS, 4)
        rows.append({"question": f"Tree {number}?", **LAYOUTS[layout](texts), "answer": KEYS[key](place, texts)})
        wanted.append(("Tree {}?\nA. {}\nB. {}\nC. {}\nD. {}".format(number, *texts), "ABCD"[place]))
    assert pairs(read(rows)) == wanted


@pytest.mark.parametrize(
    "columns",
    [
        {"correct_answer": "oak", "distractor1": "cod", "distractor2": "tin"},
        {"Correct Answer": "oak", "incorrect_answers": ["cod", "tin"]},
        {"target_scores": {"oak": 1, "cod": 0, "tin": 0}},
        {"mc1_targets": {"choices": ["oak", "cod", "tin"], "labels": [1, 0, 0]}},
    ],
    ids=lambda columns: list(columns)[-1],
)
def test_options_that_put_the_right_one_first_give_no_letter_away(read, columns):
    tasks = read([{"question": f"Tree {number}?", **columns} for number in range(30)])
    assert all(f"\n{task['answer']}. oak" in task["question"] for task in tasks)
    assert {task["answer"] for task in tasks} == set("ABC")


@pytest.mark.parametrize("pick", ["label", "correct_answer_id", "answer"])
def test_a_list_named_answers_holds_the_options_if_another_column_picks_one(read, pick):
    tasks = read([{"question": f"Tree {n}?", "answers": ["oak", "cod"], pick: n} for n in range(2)])
    assert pairs(tasks) == [("Tree 0?\nA. oak\nB. cod", "A"), ("Tree 1?\nA. oak\nB. cod", "B")]
    assert not any(task.get("also_accepted") for task in tasks)


@pytest.mark.parametrize("answer", ["AC", "A,C", "C, A", "A C", [2, 0]])
def test_several_right_options_become_their_letters(read, answer):
    (task,) = read([{"question": "Trees?", "options": ["oak", "cod", "elm"], "answer": answer}])
    assert task["answer"] == "A, C"


def test_bars_inside_labelled_options_part_nothing(read):
    rows = [{"question": "Which?", "choices": text, "answer": "B"} for text in ("A. |x|\nB. x", "A. y | B. z")]
    assert pairs(read(rows)) == [("Which?\nA. |x|\nB. x", "B"), ("Which?\nA. y\nB. z", "B")]


def test_tool_calls_are_one_answer_and_verls_targets_are_several(read):
    calls = [{"name": "f"}, {"name": "g"}]
    (task,) = read([{"query": "Do both.", "answers": json.dumps(calls)}])
    assert (json.loads(task["answer"]), task.get("also_accepted")) == (calls, None)
    (task,) = read([{"prompt": chat("Legs?"), "reward_model": {"ground_truth": {"target": ["10", "ten"]}}}])
    assert (task["answer"], task["also_accepted"]) == ("10", ["ten"])


def test_code_beside_a_question_is_not_shown_unasked(cli, read):
    rows = [{"input": "Una has 2 cats and gets 2. How many?", "code": "def solution():\n    return 2 + 2", "target": 4}]
    assert_refused(cli("tasks", write(rows)), "unused=code")
    assert pairs(read(rows, "--column=unused=code")) == [(rows[0]["input"], "4")]


def test_answers_that_a_label_may_call_wrong_are_refused_until_it_is_mapped(cli, read):
    rows = [{"question": "A tree?", "answer": word, "label": int(word != "cod")} for word in ("cod", "oak", "elm")]
    assert_refused(cli("tasks", write(rows)), "whether 'answer' is right", "answer=label")
    assert pairs(read(rows, "--column=answer=label", "--column=context=answer"))[0] == ("cod\n\nA tree?", "0")


@pytest.mark.parametrize("column", ["source_text", "original_passage", "reference_text", "additional_info"])
def test_a_passage_with_an_asides_word_in_its_name_is_not_lost(cli, column):
    rows = [{"question": "Which colour?", column: "The lamp on the pier is green.", "answer": "green"}]
    assert_refused(cli("tasks", write(rows)), f"context={column}")


def test_the_terms_of_a_sum_are_no_options(read):
    assert pairs(read([{"question": "0 + 1 + 1?", "A": 0, "B": 1, "C": 1, "answer": 2}])) == [("0 + 1 + 1?", "2")]


def test_two_numbers_named_a_and_b_are_no_options(read):
    assert pairs(read([{"question": "Nine less eight?", "a": 9, "b": 8, "answer": 1}])) == [("Nine less eight?", "1")]


@pytest.mark.parametrize(
    ("prompt", "is_shown"),
    [
        ("Q: Two?\nA: 2", False),
        ("Two?\n### Response: It is 2.", False),
        ("Two?\nAnswer:", True),
        ("Two?\nA: 1\nB: 2", True),
    ],
)
def test_the_longer_of_two_questions_is_asked_unless_it_adds_the_answer(read, prompt, is_shown):
    (task,) = read([{"question": "Two?", "prompt": prompt, "answer": 2}])
    assert task["question"] == (prompt if is_shown else "Two?")


def test_options_that_the_question_lists_are_not_listed_again(read):
    row = {"question": "Which? (A) oak (B) cod", "choices": ["oak", "cod"], "answer": "cod"}
    assert pairs(read([row])) == [("Which? (A) oak (B) cod", "B")]


def test_a_number_that_may_name_either_of_two_options_is_refused_until_it_is_mapped(cli, read):
    rows = [{"question": "Which?", "choices": ["4", "1", "2", "3"], "answer": 1}]
    assert_refused(cli("tasks", write(rows)), "a.jsonl:1: the answer 1 could be option A or B", "answer_from_1=answer")
    roles = ("answer_from_0", "answer_from_1", "answer_text")
    assert [read(rows, f"--column={role}=answer")[0]["answer"] for role in roles] == ["B", "A", "B"]


def test_numbers_that_count_from_0_and_from_1_in_one_file_are_refused(cli):
    rows = [{"question": f"Q{answer}", "choices": ["x", "y"], "answer": answer} for answer in (0, 2)]
    assert_refused(cli("tasks", write(rows)), "a.jsonl:2: the answer 2 names no option if it counts the options from 0")


def test_numbers_that_are_always_an_options_text_are_no_indices(read):
    rows = [{"question": f"Q{answer}", "choices": ["3", "1", "2", "40"], "answer": answer} for answer in (1, 40)]
    assert [task["answer"] for task in read(rows)] == ["B", "D"]


def test_a_row_alone_is_counted_from_0_with_a_warning_and_a_survey_corrects_that(caplog):
    rows = [{"choices": ["x", "y", "z"], "answer": answer} for answer in (1, 3)]
    alone, informed = (RowReader({}, "", needs_question=False) for _ in range(2))
    assert alone.read(rows[0])["answer"] == "B"
    assert "counts the options from 0" in caplog.text
    with pytest.raises(RowError, match="answer_from_1"):
        alone.read(rows[1])
    informed.survey(rows)
    assert [informed.read(row)["answer"] for row in rows] == ["A", "C"]


def test_options_that_no_answer_names_are_refused(cli):
    rows = [{"question": "Who?", "answer1": "Ada", "answer2": "A. Byron", "answer": "Lovelace"}]
    assert_refused(cli("tasks", write(rows)), "names none of the options", "unused=answer1, answer2")


def with_classes(columns, names):
    features = {"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}}
    pq.write_table(pa.table(columns, metadata={"huggingface": json.dumps(features)}), "a.parquet")
    return "a.parquet"


def test_a_class_label_is_read_as_its_name_or_its_option(read):
    tasks = read(with_classes({"text": ["Fine.", "Awful.", "Hm."], "label": [1, 0, -1]}, ["bad", "good"]))
    assert pairs(tasks)[0] == ("Fine.\nAnswer with one of: bad, good.", "good")
    assert (tasks[1]["answer"], tasks[2]["split"]) == ("bad", None)
    columns = {"question": ["Which?"], "choices": [["2", "1", "0"]], "label": [1]}
    assert read(with_classes(columns, ["A", "B", "C"]))[0]["answer"] == "B"


def test_hidden_labels_are_in_no_split_and_the_holdout_comes_from_the_other_rows(read):
    assert [task["split"] for task in read(DATA / "cases/files/hidden_test_labels")][-2:] == [None, None]
    rows = [{"text": f"Item {n}", "label": n % 2, "split": "train"} for n in range(80)]
    tasks = read([*rows, *({"text": f"Other {n}", "label": -1, "split": "test"} for n in range(9))])
    assert {task["answer"] for task in tasks if task["split"] == "holdout"} == {"0", "1"}
    assert {task["split"] for task in tasks[80:]} == {None}


def test_minus_one_is_an_answer_where_it_may_be_meant(read):
    assert all(task["split"] for task in read([{"text": f"Item {n}", "label": n - 1} for n in range(3)]))
    assert read([{"question": "2 - 3?", "answer": -1}])[0]["split"]


def test_a_file_whose_labels_are_all_hidden_is_refused(cli):
    assert_refused(cli("tasks", write([{"text": "Item", "label": -1}])), "every row's answer is hidden")


def test_a_reply_that_is_labelled_bad_is_never_the_answer(read):
    tasks = read([{"prompt": "2 + 2?", "completion": text, "label": text == "4"} for text in ("5", "4")])
    assert [(task["answer"], task["split"] is None) for task in tasks] == [("", True), ("4", False)]


def test_sharegpt_and_alpacas_history_become_messages(read):
    turns = [{"from": "system", "value": "Be brief."}]
    turns += [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(["Hi.", "Hello.", "Two?", "2"])]
    alpaca = {"system": "Be brief.", "history": [["Hi.", "Hello."]], "instruction": "Two?", "input": "", "output": "2"}
    for row in ({"conversations": turns}, alpaca):
        (task,) = read([row])
        assert (task["question"], task["answer"]) == ("Two?", "2")
        assert task["messages"] == [{"role": "system", "content": "Be brief."}, *chat("Hi.", "Hello.", "Two?")]


def test_no_column_that_holds_the_solution_reaches_the_prompt(read):
    rows = [
        {"instruction": "Add 2 and 2.", "input": "", "output": "4", "text": "Do this: Add 2 and 2. Reply: 4"},
        {"messages": chat("Add 2 and 3.", "They make 5, as I see it."), "answer": "5"},
        {"prompt": chat("Add 2 and 4.", "They make 6."), "answer": "6"},
        {"prompt": "Add 2 and 5.", "response": "They make 7, I think.", "label": "7"},
        {"text": "Write add.", "code": "def add(a, b): return a + b", "test_list": ["assert add(1, 2) == 3"]},
    ]
    for row in rows:
        (task,) = read([row])
        assert re.fullmatch(r"Add 2 and \d\.|Write add\.\nName the function `add`\.", task["question"])
        assert len(task.get("messages", [])) <= 1


def test_two_columns_with_one_question_are_one(read):
    assert pairs(read([{"question": "Two?", "problem": "Two? ", "answer": 2}])) == [("Two?", "2")]


def test_what_stands_beside_a_list_of_rows_holds_for_each(read):
    whole = {"name": "n", "task_prefix": "Give the plural.", "examples": [{"input": "ox", "target": "oxen"}]}
    assert pairs(read([whole])) == [("Give the plural.\n\nox", "oxen")]


@pytest.mark.parametrize(
    ("rows", "cause", "mapping", "question"),
    [
        (
            [{"Sachverhalt": "The lamp on the pier is green.", "question": "Which colour?", "answer": "green"}],
            "holds text that is not in the question",
            "context=Sachverhalt",
            "The lamp on the pier is green.\n\nWhich colour?",
        ),
        (
            [{"question": "Plural?", "noun": noun, "answer": f"{noun}s"} for noun in WORDS],
            "tells apart rows that have one question",
            "context=noun",
            "ash\n\nPlural?",
        ),
        (
            [{"question": "Which?", "pick_a": "oak", "pick_b": "cod", "answer": "B"}],
            "may hold the options",
            "choices={pick_a} {pick_b}",
            "Which?\nA. oak\nB. cod",
        ),
        ([{"question": "What is it?", "image": "1.png", "answer": "oak"}], "picture", "unused=image", "What is it?"),
        ([{"question": "Doubled?", "input": "4", "answer": "8"}], "'input'", "context=input", "4\n\nDoubled?"),
        ([{"prompt": "2 + 2?", "response": "4", "label": 1}], "`label` judges", "context=response", "4\n\n2 + 2?"),
    ],
    ids=["prose", "twins", "options", "picture", "input", "reply"],
)
def test_an_unknown_column_that_may_be_needed_is_refused_with_a_mapping_that_works(
    cli, read, rows, cause, mapping, question
):
    assert_refused(cli("tasks", write(rows)), cause, mapping)
    assert read(rows, "--column", mapping)[0]["question"] == question


def test_a_column_that_is_left_out_is_named_once(cli):
    rows = [{"question": f"Q{n}", "answer": n, "weight": n, "notes": "Checked it twice, by hand."} for n in range(9)]
    result = cli("tasks", write(rows))
    assert (result.returncode, result.stderr.count("weight"), result.stderr.count("notes")) == (0, 1, 1)


def test_a_column_that_a_reward_function_takes_is_neither_shown_nor_refused():
    write({"question": f"Q{n}", "answer": n, "harness": f"assert run({n}) == {n} + 0"} for n in range(40))
    Path("mine.py").write_text("def reward(completion, harness):\n    return 1\n")
    (task,) = task_source(pipeline("a.jsonl", reward={"verifiers": "mine.py:reward"})).take("train", 0, 1)
    assert re.fullmatch(r"Q\d+", task["question"])
    assert json.loads(task["row"])["harness"].startswith("assert")
    with pytest.raises(InputError, match="the column 'harness'"):
        task_source(pipeline("a.jsonl"))


def test_a_file_with_no_header_says_so_and_can_be_mapped_by_number(cli, read):
    Path("a.csv").write_text("Which is a tree?,oak,cod,A\nWhich is prose?,text,tin,A\n")
    assert_refused(cli("tasks", "a.csv"), "has no header", "question=column_1")
    mapping = ("question=column_1", "choices={column_2} {column_3}", "answer=column_4")
    tasks = read("a.csv", *(f"--column={each}" for each in mapping))
    assert pairs(tasks) == [("Which is a tree?\nA. oak\nB. cod", "A"), ("Which is prose?\nA. text\nB. tin", "A")]


@pytest.mark.parametrize(("suffix", "library"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_a_compressed_file_is_read_within_the_limit(cli, read, monkeypatch, suffix, library):
    plain = read([{"question": f"Q{n}", "answer": "007"} for n in range(50)])
    packed = library.compress(Path("a.jsonl").read_bytes())
    Path(f"a.jsonl.{suffix}").write_bytes(packed)
    assert read(f"a.jsonl.{suffix}") == plain
    Path("cut").write_bytes(packed[:-20])
    assert_refused(cli("tasks", "cut"), "cut: is compressed, and cannot be unpacked")
    monkeypatch.setattr(any_file, "MAX_UNPACKED_BYTES", 1000)
    Path("large").write_bytes(packed)
    assert_refused(cli("tasks", "large"), "large: unpacks to more than the limit")


TEXTS = {
    "gbk": "中国的首都是哪个城市?,北京\n一年有多少个月?,十二个月\n",
    "big5": "一年有幾個月?,十二個月\n太陽從哪個方向升起?,東方\n",
    "cp1251": "Как называется столица России?,Москва\nСколько дней в неделе?,семь\n",  # noqa: RUF001
    "cp1250": "Jaké je hlavní město České republiky?,Praha\nKolik dní má týden a kolik měsíců má rok?,sedm\n",
    "euc-kr": "한국의 수도는 어디입니까?,서울\n일주일은 며칠입니까?,칠일\n",
    "shift_jis": "日本の首都はどこですか?,東京\n一週間は何日ですか?,七日\n",
    "cp1257": "Kiek mėnesių turi metai?,dvylika\nKokios spalvos yra žolė?,žalia\n",
    "cp1252": "Quelle est la capitale de la Grèce?,Athènes\nOù est né Molière?,à Paris\n",
}


@pytest.mark.parametrize("encoding", TEXTS)
def test_a_file_in_a_national_encoding_reads_like_its_utf_8_twin(read, encoding):
    for name in ("utf-8", encoding):
        Path(f"{name}.csv").write_text(f"question,answer\n{TEXTS[encoding]}", encoding=name)
    assert read(f"{encoding}.csv") == read("utf-8.csv")


def test_one_accent_at_the_end_of_a_long_file_is_read(read):
    rows = "".join(f"{'Is it so? ' * 50}{n},yes\n" for n in range(500))
    Path("a.csv").write_text(f"question,answer\n{rows}Where is the coffee?,In the café\n", encoding="utf-8")
    assert read("a.csv")[-1]["answer"] == "In the café"


def test_a_stated_encoding_is_used_and_a_wrong_one_is_refused(cli, read):
    Path("a.csv").write_text("question,answer\nÉté?,oui\n", encoding="cp850")
    assert read("a.csv", "--encoding", "cp850")[0]["question"] == "Été?"
    assert_refused(cli("tasks", "a.csv", "--encoding", "utf-8"), "a.csv: is not text in utf-8")
    assert_refused(cli("tasks", "a.csv", "--encoding", "rot13"), "there is no such encoding")


def test_a_question_with_composed_and_decomposed_accents_is_one_question(read):
    forms = [unicodedata.normalize(form, f"Café {n}?") for form in ("NFC", "NFD") for n in range(40)]
    tasks = read([{"question": question, "answer": "oui"} for question in forms])
    assert [task["split"] is None for task in tasks] == [False] * 40 + [True] * 40


def findings_of(*sources):
    return {finding.kind: finding for finding in check_tasks(pipeline(*sources))}


def test_rows_that_differ_in_a_greeting_and_a_number_are_reported(cli):
    greetings = ("Hi!", "Good morning.", "Hello there,")
    write({"question": f"{greetings[n % 3]} Where is my order number {n} right now?", "answer": n} for n in range(90))
    held, compared = re.search(r"(\d+) of (\d+) hold-out", findings_of("a.jsonl")["near_duplicates"].evidence).groups()
    assert int(held) == int(compared) > 0
    assert "near-duplicates in training" in cli("tasks", "a.jsonl").stderr


def test_unlike_rows_are_not_reported_and_a_category_without_holdout_rows_is():
    rng = Random(0)
    questions = [" ".join("".join(rng.choices("abcdefgh", k=5)) for _ in range(8)) for _ in range(90)]
    rare = next(question for question in questions if split_of(content_key(question).hex()) == "train")
    write({"question": text, "answer": 1, "category": "rare" if text == rare else "usual"} for text in questions)
    found = findings_of("a.jsonl")
    assert "near_duplicates" not in found
    assert found["categories"].evidence.endswith("never scored: rare.")


def test_the_shares_held_back_are_keys_and_a_larger_holdout_keeps_its_rows():
    write({"question": f"What follows {n}?", "answer": n + 1} for n in range(4000))
    usual, larger = (
        task_source(pipeline({"name": "a.jsonl", **shares})).sources[0]
        for shares in ({}, {"holdout_share": 0.3, "validation_share": 0.05})
    )
    by_hash = Counter(split_of(content_key(f"What follows {n}?").hex()) for n in range(4000))
    assert usual.sizes() == by_hash
    assert all(split_of(f"{key:x}") == "holdout" for key in usual.keys[usual.splits == 2].tolist())
    assert larger.sizes() == pytest.approx({"train": 2600, "validation": 200, "holdout": 1200}, abs=70)
    assert (larger.splits[usual.splits == 2] == 2).all()
    with pytest.raises(ValueError, match="nothing to train on"):
        pipeline({"name": "a.jsonl", "holdout_share": 0.9})
