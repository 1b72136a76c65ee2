"""Pass on what a child process prints, without keys."""

import contextlib
import os
from multiprocessing.connection import wait
from typing import IO

from verigrad.util.redaction import redact

# More than a pipe holds, so one read empties it.
_MOST_BYTES = 2**20


class OutputForwarder:
    """Copies a pipe to standard error. An unfinished line waits, since it may end in half a key."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self.pipe, self._unfinished = pipe, b""
        os.set_blocking(pipe.fileno(), False)

    def forward(self, *, is_last: bool = False) -> bool:
        """Write what has come to standard error, without waiting. Returns whether more can come."""
        try:
            new = os.read(self.pipe.fileno(), _MOST_BYTES)
        except BlockingIOError:
            new = None
        data = self._unfinished + (new or b"")
        end = len(data) if is_last or len(data) > _MOST_BYTES else max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        self._unfinished = data[end:]
        if end:
            with contextlib.suppress(OSError), open(2, "wb", closefd=False) as stderr:
                stderr.write(redact(data[:end].decode(errors="backslashreplace")).encode())
        return new != b""

    def forward_until_closed(self) -> None:
        """Wait for all that comes, and then close the pipe. It is for a thread of its own."""
        with self.pipe:
            while self.forward():
                wait([self.pipe.fileno()])
            self.forward(is_last=True)
