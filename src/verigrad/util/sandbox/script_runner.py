"""Runs inside a sandbox: one script, with its standard input."""

import os
import sys

_NAME = "<program>"


def main() -> None:
    sizes = sys.stdin.buffer.readline().split()
    code, given = (sys.stdin.buffer.read(int(size)) for size in sizes[:2])
    # A real file, since fast readers ask for its size.
    with open("/dev/stdin", "wb") as file:  # noqa: PTH123 - pathlib takes longer to import than most scripts to run
        file.write(given)
    os.dup2(os.open("/dev/stdin", os.O_RDONLY), 0)
    sys.stdin = sys.__stdin__ = os.fdopen(0, closefd=False)  # type: ignore[misc]
    sys.argv = [_NAME]
    if b"random" in code:
        import random

        random.seed(0)
    script = sys.modules["__main__"] = type(sys)("__main__")
    try:
        _run(code.decode(errors="replace"), vars(script), shows_last_value=sizes[2] == b"1")
    except Exception as error:
        sys.stdout.flush()
        print(_described(error), file=sys.stderr)
        sys.exit(1)


def _run(code: str, names: dict[str, object], *, shows_last_value: bool) -> None:
    if not shows_last_value:
        exec(compile(code, _NAME, "exec"), names)
        return
    import ast

    tree = ast.parse(code, _NAME)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, _NAME, "exec"), names)
    if last:
        exec(compile(ast.Interactive([last]), _NAME, "single"), names)


def _described(error: Exception) -> str:
    """The error, and the script's last line on the way to it. A traceback would show this machine's paths."""
    place, step = "", error.__traceback__
    while step:
        if step.tb_frame.f_code.co_filename == _NAME:
            place = f" (line {step.tb_lineno})"
        step = step.tb_next
    return f"{type(error).__name__}: {error}".removesuffix(": ") + place


if __name__ == "__main__":
    main()
