"""Say which key of a pipeline names a model or a file that cannot be pinned."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from verigrad.config.pipelines_file import PipelinesFile
from verigrad.config.yaml_document import KeyPath
from verigrad.util.errors import InputError


class UnpinnedError(InputError):
    """What a key names cannot be found or read."""

    def __init__(self, key: KeyPath, cause: str) -> None:
        super().__init__(cause)
        self.key = key


@contextmanager
def pinning(*key: str) -> Iterator[None]:
    """Blame this key for any bad input that the block finds."""
    try:
        yield
    except InputError as error:
        raise UnpinnedError(key, str(error)) from error


@contextmanager
def placing(pipelines: PipelinesFile, name: str, overrides: Sequence[str]) -> Iterator[None]:
    """Add the line or the `--set` at which the blamed key was written."""
    try:
        yield
    except UnpinnedError as error:
        raise InputError(f"{pipelines.place_of(name, overrides, error.key)}: {error}") from error
