"""Keep text as text in Markdown."""

import re
from collections.abc import Mapping, Sequence


def escape(text: object) -> str:
    """On one line, with a backslash before whatever could begin markup, HTML or a link."""
    return re.sub(r"([\\`*_\[\]<>|~&#!$]|:(?=//)|(?<=www)\.|@)", r"\\\1", " ".join(str(text).split()))


def fenced(text: str) -> str:
    """In a code block whose fence is longer than any inside it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def table(rows: Sequence[Mapping[str, str]]) -> str:
    lines = [list(map(escape, rows[0])), ["---"] * len(rows[0])]
    lines += [list(map(escape, row.values())) for row in rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
