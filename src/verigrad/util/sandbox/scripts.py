"""Run a whole script in a sandbox, and find out whether this machine has one."""

import functools
import re
import sys
from pathlib import Path
from typing import NamedTuple

from verigrad.util.errors import InputError, RunError
from verigrad.util.sandbox.sandboxed import Limits, Sandbox, StoppedError

_RUNNER = Path(__file__).with_name("script_runner.py")
_HOW_TO_GET_ONE = """\
Install bubblewrap 0.7 or later: `apt-get install bubblewrap`, `dnf install bubblewrap` or \
`conda install -c conda-forge bubblewrap`.
It needs Linux, and leave to make user namespaces, which Docker and Ubuntu 24.04 withhold by default. \
docs/code.md says how to give it."""


class ScriptResult(NamedTuple):
    output: str
    # Its standard error, which ends with any exception that it did not catch.
    errors: str
    # None if it passed a limit.
    status: int | None
    # Which limit, in words that follow "The program".
    stopped: str = ""


def run_script(code: str, limits: Limits, given: str = "", *, shows_last_value: bool = False) -> ScriptResult:
    """Run Python source with `given` on its standard input. A `RunError` means that the sandbox itself failed."""
    source, data = code.encode(errors="replace"), given.encode(errors="replace")
    with Sandbox(_RUNNER, limits) as sandbox:
        sandbox.send(b"%d %d %d\n%b%b" % (len(source), len(data), shows_last_value, source, data))
        try:
            status, stopped = sandbox.wait(), ""
        except StoppedError as error:
            status, stopped = None, str(error)
    printed = (stream[: limits.output_bytes].decode(errors="replace") for stream in (sandbox.output, sandbox.errors))
    return ScriptResult(next(printed), next(printed), status, stopped)


def without_addresses(text: str) -> str:
    """Take the addresses out of texts such as <map object at 0x7f01>, since they differ from run to run."""
    return re.sub(r" at 0x[0-9a-f]+>", ">", text)


@functools.cache
def require_sandbox() -> None:
    """Raise an `InputError` that says how to get a sandbox, unless code runs in one here."""
    try:
        if sys.platform != "linux":
            raise RunError("this is not Linux")
        result = run_script("import math; print(math.isqrt(49))", Limits())
        if result.output != "7\n":
            raise RunError(f"Python does not work in it: {result.errors.strip() or result.stopped}")
    except RunError as error:
        cause = str(error).rstrip(".")
        raise InputError(
            f"A model's code runs only in a sandbox, and there is none that works: {cause}.\n{_HOW_TO_GET_ONE}"
        ) from error
