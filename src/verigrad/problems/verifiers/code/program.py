"""Find the program in a model's reply."""

import re
import textwrap
import warnings

from verigrad.problems.verifiers.code.suite import defines, parsed

_FENCE = re.compile(r"^([^`\n]*)```[ \t]*([\w+-]*)[ \t]*$", re.MULTILINE)
_PYTHON = ("", "python", "python3", "py")
_INDENT = "    "


def blocks_in(completion: str) -> list[str]:
    """The reply's fenced blocks of Python, or else all of it. A fence may lack its opening or its closing."""
    text = completion.replace("\r\n", "\n")
    if "<answer>" in text and not parsed(text):
        text = text.rpartition("<answer>")[2].partition("</answer>")[0]
    fences = list(_FENCE.finditer(text))
    if not fences or parsed(text):
        return [text.strip("`") if text.startswith("`") else text]
    blocks = []
    # The prompt may have opened the first.
    if len(fences) == 1 and not fences[0][2] and not text[fences[0].end() :].strip().startswith(("def ", "import ")):
        blocks.append(text[: fences[0].end(1)])
    for opening, closing in zip(fences[::2], [*fences[1::2], None], strict=False):
        if opening[2].lower() in _PYTHON:
            blocks.append(text[opening.end() + 1 : closing.end(1) if closing else None])
    return [block for block in blocks if block.strip()]


def script_in(completion: str) -> str:
    """The last block that reads or prints, since a sample of the output may follow it in a fence of its own."""
    blocks = [textwrap.dedent(block) for block in blocks_in(completion)] or [""]
    scripts = [block for block in blocks if re.search(r"\b(?:input|print|stdin|stdout)\b", block) and not fault(block)]
    return (scripts or blocks)[-1]


def function_in(completion: str, name: str, prompt: str) -> tuple[str, str]:
    """What runs first, and the code that defines `name`. `prompt` is the code that the reply may complete."""
    blocks = blocks_in(completion) or [""]
    wholes = [textwrap.dedent(block) for block in blocks]
    for whole in reversed(wholes):
        tree = parsed(whole)
        if tree and (defines(tree, name) or defines(tree, "Solution")):
            return prompt, whole
    broken = [whole for whole in wholes if re.search(rf"^def {re.escape(name)}\b", whole, re.MULTILINE)]
    if broken or not (prompt and blocks[-1].strip()):
        return prompt, (broken or wholes)[-1]
    programs = [f"{prompt.rstrip()}\n{body}" for block in reversed(blocks) for body in _as_bodies(block)]
    return "", next((program for program in programs if not fault(program)), programs[0])


def _as_bodies(block: str) -> list[str]:
    """The ways to read a text as a function's body. It may have lost its indent, or only that of its first line."""
    block = block.lstrip("\n")
    if block.startswith((" ", "\t")):
        bodies = [block, _INDENT + block.lstrip()]
    else:
        bodies = [_INDENT + block, textwrap.indent(block, _INDENT)]
    # A model that continues a file goes on past the function, until it is cut off.
    return bodies + [re.split(r"\n(?=[^\s#])", body)[0] for body in bodies[:1] if re.search(r"(?m)^ +return\b", body)]


def fault(code: str) -> str | None:
    """Why the code does not compile, if it does not. Compiling runs none of it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(code, "<answer>", "exec", dont_inherit=True)
    except SyntaxError as error:
        return f"{type(error).__name__}: {error.msg} (line {error.lineno})"
    except (ValueError, RecursionError, MemoryError, OverflowError) as error:
        return f"{type(error).__name__}: {error}"
    return None
