"""The tool `python`, which runs a model's code in the sandbox."""

from verigrad.util.sandbox import Limits, run_script, without_addresses

# Well under the default of `episodes.timeout`, so that this limit, which a busy machine does not move, comes first.
_LIMITS = Limits(seconds=5, output_bytes=2**20)


def python(code: str) -> str:
    """Run a Python program, and return what it prints. Nothing is kept between calls.

    Args:
        code: The program. It can import only the standard library.
    """
    result = run_script(code, _LIMITS, shows_last_value=True)
    parts = [result.output.rstrip("\n"), result.errors.rstrip("\n")]
    if result.stopped:
        # First, since a long result is cut at its end.
        parts.insert(0, f"The program {result.stopped}.")
    elif result.status and not result.errors:
        parts.append(f"The program exited with status {result.status}.")
    return without_addresses("\n".join(filter(None, parts))) or "The program printed nothing."
