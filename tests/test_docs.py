"""The manual's links lead somewhere, the pages that the code names exist, and it stays short."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MOST_WORDS = 27_000
FOLDERS_OF_CODE = ("src", "tests", "benchmarks", "scripts", "examples", "flows", "tasks")
SUFFIXES_OF_CODE = (".py", ".yaml", ".toml", ".jinja", ".c")


def without_code_blocks(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def links_of(page):
    text = re.sub(r"`[^`\n]*`", "", without_code_blocks(page))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", text) if not re.match(r"[a-z]+:", link)]


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", without_code_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("page", [*MANUAL, ROOT / "CHANGELOG.md"], ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_resolves(page):
    assert [link for link in links_of(page) if not resolves(link, page)] == []


def test_a_missing_page_or_heading_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    links = "[a](#what-auto-chooses) [`b`](page.md#comment) [c](gone.md) [d](https://example.org/gone.md)"
    page.write_text(f"## What `auto` chooses\n\n{links}\n\n```\n# comment\n[e](code.md)\n```\n")
    assert [resolves(link, page) for link in links_of(page)] == [True, False, False]


def test_every_page_that_the_code_names_exists():
    paths = [*ROOT.iterdir(), *(path for folder in FOLDERS_OF_CODE for path in (ROOT / folder).rglob("*"))]
    files = [path for path in paths if path.suffix in SUFFIXES_OF_CODE or path.name == "Makefile"]
    # A stored workspace stays as its release left it.
    current = [path for path in files if not path.is_relative_to(ROOT / "tests" / "data")]
    named = {name for path in current for name in re.findall(r"\bdocs/[\w/-]+\.md", path.read_text())}
    assert "docs/configuration.md" in named
    assert sorted(name for name in named if not (ROOT / name).is_file()) == []


def test_the_manual_is_short():
    assert sum(len(page.read_text().split()) for page in MANUAL) <= MOST_WORDS
