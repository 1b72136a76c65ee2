"""Keep text as text in Markdown."""

import re
from collections.abc import Mapping, Sequence

from verigrad.util.terminal import printable


def escape(text: object) -> str:
    """On one line, with control characters spelt out, and a backslash before whatever could begin markup or a link."""
    line = printable(" ".join(str(text).split()))
    return re.sub(r"([\\`*_\[\]<>|~&#!$]|:(?=//)|(?<=www)\.|@)", r"\\\1", line)


def fenced(text: str) -> str:
    """In a code block whose fence is longer than any inside it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    shown = re.sub(r"[^\n\t]+", lambda run: printable(run[0]), text)
    return f"{fence}\n{shown}\n{fence}"


def table(rows: Sequence[Mapping[str, str]]) -> str:
    lines = [list(map(escape, rows[0])), ["---"] * len(rows[0])]
    lines += [list(map(escape, row.values())) for row in rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
