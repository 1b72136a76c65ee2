"""A curve's words may come from a user's file, and its column may be missing from some rounds."""

import shutil
from html import unescape

import pytest
from markdown_it import MarkdownIt
from reporting import view_and_curves
from tiny import ROOT

from verigrad.report.plots import draw_curves
from verigrad.report.run_reports import write_report
from verigrad.report.view import Curve
from verigrad.store.run_folder import RunFolder

TITLE = r'$\nocommand$ <b>"x"</b> ](y) *z*'
CAPTION = "<script>a</script> [b](c)\n\n# d"


@pytest.fixture(params=["text", "control"])
def with_own_curve(request, tmp_path):
    folder = RunFolder(shutil.copytree(ROOT / "tests/data/stored/0.1.0/runs" / request.param, tmp_path / "run"))
    view, metrics = view_and_curves(folder)
    view.curves = [Curve(TITLE, CAPTION, {"baseline": ""})]
    metrics[-1]["baseline"] = 0.5
    return folder, view, metrics


def test_a_curves_words_stay_text_on_the_page(with_own_curve):
    folder, view, metrics = with_own_curve
    write_report(folder, view, metrics)
    page = folder.report.read_text()
    for words in (TITLE, CAPTION):
        assert words not in page
        assert words in unescape(page)


def test_a_curves_words_stay_text_in_markdown(with_own_curve):
    _, view, metrics = with_own_curve
    plot = draw_curves(view, metrics, "png")[0]
    title, caption, image = (token.children for token in MarkdownIt().parse(plot.markdown) if token.children)
    assert [(part.type, part.content) for part in title] == [("text", TITLE)]
    assert [(part.type, part.content) for part in caption] == [("text", " ".join(CAPTION.split()))]
    assert [part.attrs.get("src") for part in image] == [plot.data_url]
