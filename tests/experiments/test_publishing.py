"""An export is for publishing: it names no local path, and a user's text is only text in it."""

import contextlib
import json
import re
import shutil
from pathlib import Path

from judging import SUMS, write_rows
from markdown_it import MarkdownIt
from tiny import BY_LENGTH, tiny_settings, write_pipelines

from verigrad.report.view import fenced
from verigrad.util.terminal import plain_table, results_console

CATEGORY = "\x1b]0;title\x07\x9b2J\u202e<b>[red]x|y"


def test_an_export_holds_no_local_path_or_control_character_and_still_runs(cli, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = shutil.copytree(model_folder, tmp_path / "private models/base")
    for folder in ("private one", "private-two"):
        Path(folder).mkdir()
    first = write_rows([row | {"category": CATEGORY} for row in SUMS], str(tmp_path / "private one/sums.jsonl"))
    second = write_rows([row | {"question": f"Say: {row['question']}"} for row in SUMS], "private-two/sums.jsonl")
    Path("private-two/own.py").write_text(
        "def reward(completion, answer, **options):\n    return completion == answer\n"
        "def generate(rng, level):\n    return {'question': f'Is {rng.randrange(10**6)} odd?', 'answer': 'yes'}\n"
    )
    options = {
        "rubric": "private-two/rubric.txt",
        "run": f"python {tmp_path}/private-two/own.py",
        "judge": "org/j-1.5B",
        "flags": "--in data/private/x --out=private-two/y/ '/opt/my private docs/a.py' file:///private/{id}.txt",
        "text": "Give 1/2 and/or </answer> to https://judge.invalid/v1/chat",
        "password": "apple",
    }
    settings = tiny_settings(
        model,
        **BY_LENGTH,
        rounds=1,
        prompt={"examples": 1},
        tasks={"sources": [first, second, f"{tmp_path}/private-two/own.py:generate"]},
        reward={"verifiers": [{"name": f"{tmp_path}/private-two/own.py:reward", "options": options}]},
    )
    write_pipelines(tmp_path, tiny=settings)
    assert cli("run", "tiny", "--no-prefect", "--out", "private-run").returncode == 0
    printed = cli("run", "tiny", "--no-prefect", "--out", "run", "--set", f"lora.start={tmp_path}/private-run/adapter")
    assert cli("export", "run", "merged").returncode == 0

    for file in Path("merged").iterdir():
        assert not re.search(rb"private|" + re.escape(tmp_path.name.encode()), file.read_bytes()), file
    lineage, card = json.loads(Path("merged/adapter_lineage.json").read_text()), Path("merged/README.md").read_text()
    assert list(lineage["data"]["files"]) == ["sums.jsonl", "2-sums.jsonl", "own.py"]
    (verifier,) = lineage["config"]["reward"]["verifiers"]
    shortened = {"rubric": "rubric.txt", "run": "python own.py", "flags": "--in x --out=y 'a.py' {id}.txt"}
    assert verifier["options"] == options | shortened | {"password": "REDACTED"}
    with contextlib.chdir("merged"):
        exec(re.search("```python\n(.*)```", card, re.DOTALL)[1], names := {})
    assert len(names["examples"]) == 1

    for text in (card, printed.stdout, printed.stderr):
        assert text.replace("\n", "").isprintable()
    assert r"\x1b]0;title\x07\x9b2J\u202e<b>[red]x|y" in printed.stdout
    assert r"<td>\x1b]0;title\x07\x9b2J\u202e&lt;b&gt;[red]x|y</td>" in MarkdownIt().enable("table").render(card)


def test_the_console_and_code_blocks_spell_out_control_characters(capsys):
    results_console().print(f"a {CATEGORY}", plain_table([{CATEGORY: CATEGORY}]))
    assert capsys.readouterr().out.count(r"\x1b]0;title\x07\x9b2J\u202e<b>[red]x|y") == 3
    assert fenced("a\x1b[2J\n\tb") == "```\na\\x1b[2J\n\tb\n```"
