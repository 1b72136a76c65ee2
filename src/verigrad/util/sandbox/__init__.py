"""Run untrusted Python under bubblewrap, with limits on what it may use. See docs/code.md."""

from verigrad.util.sandbox.sandboxed import MIB, Limits, Sandbox, StoppedError
from verigrad.util.sandbox.scripts import ScriptResult, require_sandbox, run_script, without_addresses

__all__ = [
    "MIB",
    "Limits",
    "Sandbox",
    "ScriptResult",
    "StoppedError",
    "require_sandbox",
    "run_script",
    "without_addresses",
]
