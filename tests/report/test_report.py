from html.parser import HTMLParser

import pytest
from reporting import print_closing_table, write_report
from tiny import has_an_e, make_job

from verigrad.model.renderer import Renderer
from verigrad.store.files import read_json

MARKUP = '</td><script>alert("e")</script><img src=x> {{ 7 * 7 }}'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def finished(model_folder, tmp_path, use_verifier):
    use_verifier(has_an_e)

    def finished(**changes):
        job = make_job(model_folder, tmp_path, **changes)
        job.run()
        write_report(job.folder)
        return job.folder

    return finished


def test_the_page_and_the_closing_table_show_the_summarys_figures(finished, capsys):
    folder = finished(ema={"enabled": True})
    capsys.readouterr()
    print_closing_table(folder)
    summary, page = read_json(folder.summary), Page(folder.report)
    went = f"went from {summary['baseline']['accuracy']:.1%} to {summary['final']['accuracy']:.1%} on 8 tasks"
    for text in (page.text, capsys.readouterr().out):
        for words in (went, "may be format alone", "Averaged", "pass@2", "Well-formed", "syllogism", "movement"):
            assert words in text
    titles = {attributes["alt"].removesuffix(" by round") for tag, attributes in page.tags if tag == "img"}
    assert titles >= {"Reward", "Accuracy", "Entropy", "Length", "Groups with signal"}


def test_the_page_and_the_closing_table_show_guessing_at_each_level_of_the_holdout(finished, capsys):
    folder = finished()
    capsys.readouterr()
    print_closing_table(folder)
    summary = read_json(folder.summary)
    assert summary["guessing"].keys() == summary["final"]["by_family"].keys()
    for text in (Page(folder.report).text, capsys.readouterr().out):
        for family, levels in summary["guessing"].items():
            assert {level: each["final"] for level, each in levels.items()} == (
                summary["final"]["by_family"][family]["by_level"]
            )
            for level, guess in levels.items():
                (line,) = (line for line in text.splitlines() if f"{family} {level}" in line)
                assert f"{guess['accuracy']:.1%}{guess['form']}".replace(" ", "") in line.replace(" ", "")


def test_model_text_stays_text_and_the_page_needs_no_other_file(finished, monkeypatch):
    monkeypatch.setattr(Renderer, "text_of", lambda self, completion, **_: MARKUP)
    page = Page(finished().report)
    assert MARKUP in page.text
    assert not [tag for tag, _ in page.tags if tag in ("script", "link", "iframe")]
    assert all(attributes["src"].startswith("data:") for _, attributes in page.tags if "src" in attributes)


def test_the_same_run_gives_the_same_page(finished):
    assert finished().report.read_bytes() == finished().report.read_bytes()
