"""Keep text as text in Markdown."""

import re


def escape(text: object) -> str:
    """On one line, with a backslash before whatever could begin markup, HTML or a link."""
    return re.sub(r"([\\`*_\[\]<>|~&#!$]|:(?=//)|(?<=www)\.|@)", r"\\\1", " ".join(str(text).split()))


def fenced(text: str) -> str:
    """In a code block whose fence is longer than any inside it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"
