"""Improve a language model with rewards that a program can verify."""

from typing import TYPE_CHECKING, Any

from verigrad.util.errors import InputError, RunError

if TYPE_CHECKING:
    from verigrad.api import Run, run

__version__ = "0.2.0"
__all__ = ["InputError", "Run", "RunError", "__version__", "run"]


def __getattr__(name: str) -> Any:
    """Imported on first use, so that `verigrad --help` stays instant."""
    if name not in ("Run", "run"):
        raise AttributeError(f"module 'verigrad' has no attribute '{name}'")
    from verigrad import api

    return getattr(api, name)
