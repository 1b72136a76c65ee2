"""The host's process. It imports the users' files once, and forks a process for each socket that it is sent.

A fork starts from the files as they were imported, so no episode sees what another did. It reads one request a line,
and answers each in JSON.
"""

import contextlib
import gc
import json
import os
import signal
import socket
import sys
import traceback
from collections.abc import Iterator
from typing import Any, NoReturn

import psutil

from verigrad.envs.episodes.instance import Instance
from verigrad.envs.episodes.parts import Parts
from verigrad.envs.episodes.seeding import Seeder
from verigrad.util.errors import InputError
from verigrad.util.redaction import known_secrets, redact, redact_printing, remember
from verigrad.util.user_code import describe_failure, names_function
from verigrad.util.user_code.file_use import FileUse, watching_process

_LONGEST_ERROR = 20_000
_REPEAT_SECONDS = 0.1
# The programs that were running when a call ran out of time. They are killed when the episode ends.
_abandoned: list[psutil.Process] = []


class _OutOfTime(BaseException):
    """Not an `Exception`, so that a tool's own handlers let it through."""


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Interrupt the code, which leaves the episode its state. Code that catches that is late all the same."""
    is_late = False

    def interrupt(*_: object) -> None:
        nonlocal is_late
        if not is_late:
            is_late = True
            # Now, since `subprocess.run` will kill only its shell, and what that started can then not be found.
            signal.setitimer(signal.ITIMER_REAL, 0)
            with contextlib.suppress(psutil.Error):
                _abandoned.extend(psutil.Process().children(recursive=True))
            signal.setitimer(signal.ITIMER_REAL, _REPEAT_SECONDS, _REPEAT_SECONDS)
        raise _OutOfTime

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds, _REPEAT_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        if is_late:
            raise _OutOfTime


def _answer(instance: Instance, request: dict[str, Any]) -> dict[str, Any]:
    """A `value`, or else an `error` for the model and a `failure` that names its place for the user."""
    try:
        with _time_limit(request["seconds"]):
            return {"value": getattr(instance, request["method"])(**request["arguments"])}
    except _OutOfTime:
        return {"is_late": True}
    except BaseException as error:
        is_refusal = isinstance(error, InputError) and request["method"] == "schemas"
        failure = str(error) if is_refusal else describe_failure(instance.running, error)
        message = f"It exited with {error.code!r}." if isinstance(error, SystemExit) else str(error)
        texts = {"error": message or type(error).__name__, "failure": failure}
        return {key: redact(text[:_LONGEST_ERROR]).encode(errors="replace").decode() for key, text in texts.items()}


def _send(connection: socket.socket, content: object) -> None:
    connection.sendall(json.dumps(content).encode() + b"\n")


def _serve_episode(descriptor: int, instance: Instance) -> NoReturn:
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.set_inheritable(descriptor, False)
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, descriptor)
        connection.setblocking(True)
        _send(connection, os.getpid())
        for line in connection.makefile("rb"):
            with watching_process() as files:
                reply = _answer(instance, json.loads(line))
            sys.stderr.flush()
            # The files that verigrad's own tool uses are no inputs.
            use: FileUse = files if names_function(instance.running) else {}
            _send(connection, reply | {"files": use})
    except ConnectionError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        for program in _abandoned:
            with contextlib.suppress(psutil.Error):
                program.kill()
        os._exit(0)


def main() -> None:
    control = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    redact_printing()
    with control.makefile("rb") as lines:
        settings = json.loads(lines.readline())
    for secret in settings["secrets"]:
        remember(secret)
    seeder = Seeder()
    try:
        with watching_process() as files:
            parts = Parts(**settings["parts"])
    except InputError as error:
        _send(control, {"refusal": str(error)})
        return
    seeder.adopt(parts.namespaces)
    # They include any that the users' files have put in the environment. The longest go first.
    secrets = sorted(known_secrets(), key=len, reverse=True)
    instance = Instance(parts, seeder, secrets)
    sys.stderr.flush()
    _send(control, {"about": parts.about(), "files": files, "secrets": secrets})

    # So the system clears away the forks that have ended.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # A collection in a fork would touch every object, and so copy its page.
    gc.freeze()
    while True:
        message, descriptors, *_ = socket.recv_fds(control, 1, 1)
        if not message:
            return
        for descriptor in descriptors:
            # If there is no room for a process, the trainer sees the socket close.
            with contextlib.suppress(OSError):
                if not os.fork():
                    control.close()
                    _serve_episode(descriptor, instance)
            os.close(descriptor)


if __name__ == "__main__":
    main()
