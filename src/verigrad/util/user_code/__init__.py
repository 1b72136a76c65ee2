"""Load the user's own functions and classes, and notice which files they use."""

from verigrad.util.user_code.references import (
    code_files,
    describe_failure,
    file_of,
    load_class,
    load_function,
    names_function,
    pin_code,
)

__all__ = ["code_files", "describe_failure", "file_of", "load_class", "load_function", "names_function", "pin_code"]
