"""The files that a verifier reads."""

from pathlib import Path

from verigrad.config.credentials import options_of
from verigrad.config.reward import VerifierEntry
from verigrad.util.errors import InputError
from verigrad.util.hashing import hash_file
from verigrad.util.user_code import file_of, names_function, pin_code


def pin_verifier(entry: VerifierEntry) -> dict[str, str]:
    """Their hashes, by path."""
    # A variable that is not set is refused now, before anything is written.
    options_of(entry)
    if names_function(entry.name):
        return {str(file_of(entry.name)): pin_code(entry.name)}
    if entry.name == "json" and isinstance(schema := entry.options.get("schema"), str):
        try:
            return {schema: hash_file(Path(schema)).hex()}
        except OSError as error:
            raise InputError(f"{schema}: cannot be read: {error.strerror}.") from error
    return {}
