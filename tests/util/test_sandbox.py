"""What sandboxed code can and cannot do. Whatever it is aimed at, the test has made."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from verigrad.envs.episodes.python_tool import python
from verigrad.util.errors import InputError, RunError
from verigrad.util.sandbox import MIB, Limits, require_sandbox, run_script, sandboxed
from verigrad.util.sandbox.mounts import Installation, this_python

SMALL = Limits(seconds=1, memory_bytes=256 * MIB, output_bytes=MIB, scratch_bytes=MIB)


def printed(code):
    result = run_script(code, Limits())
    assert (result.status, result.errors) == (0, "")
    return result.output.strip()


def sandboxes_of(pid):
    return [child for child in psutil.Process(pid).children(recursive=True) if "marshal" in str(child.cmdline())]


def test_a_script_reads_its_input_in_every_usual_way():
    ways = ["input()", "open(0).read()", "open('/dev/stdin').read()", "os.read(0, os.fstat(0).st_size).decode()"]
    for way in ways:
        assert run_script(f"import os\nprint({way}.strip())\nexit()", Limits(), "é 1\n") == ("é 1\n", "", 0, "")


def test_the_standard_library_threads_and_a_scratch_folder_work_and_nothing_is_kept():
    code = """
import asyncio, decimal, hashlib, os, sqlite3, tempfile, threading, zlib
threading.stack_size(2**26)
thread = threading.Thread(target=print, args=(os.listdir(), tempfile.gettempdir()))
thread.start()
thread.join()
open("note", "w").write("kept?")
print("unseen", file=open(os.devnull, "w"))
asyncio.run(asyncio.sleep(0))
"""
    assert "note" not in printed(code)
    assert "note" not in printed("import os; print(os.listdir())")


def test_sets_and_random_numbers_are_the_same_in_every_run():
    code = "import random; print(set('abcdefghij'), random.random())"
    assert printed(code) == printed(code)


def test_no_file_or_variable_of_the_users_is_seen_or_changed(tmp_path, monkeypatch):
    (secret := tmp_path / "secret.txt").write_text("secret")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("A_KEY", "secret")
    assert "FileNotFoundError" in run_script(f"open({str(secret)!r}).read()", SMALL).errors
    run_script(f"import os; os.makedirs({str(tmp_path)!r}); open({str(secret)!r}, 'w').write('changed')", SMALL)
    assert secret.read_text() == "secret"
    assert printed("import os; print(dict(os.environ), os.path.exists('/proc'))") == "{} False"
    assert "ModuleNotFoundError" in run_script("import verigrad", SMALL).errors
    writable = "[p for p in ('/', '/dev', '/usr/lib', os.path.dirname(os.__file__), '.') if os.access(p, os.W_OK)]"
    assert printed(f"import os; print({writable})") == "['.']"
    packages = "glob.glob(os.path.dirname(os.__file__) + '/site-packages/*')"
    assert printed(f"import glob, os; print({packages})") == "[]"


@pytest.mark.parametrize("place", ["inside", "itself", "around"])
def test_a_python_that_shares_a_folder_with_the_workspace_shows_none_of_it(tmp_path, monkeypatch, place):
    real = this_python()
    prefix = tmp_path / "python"
    workspace = {"inside": tmp_path, "itself": prefix, "around": prefix / "lib" / "work"}[place]
    own = Installation(prefix / "bin" / "python", prefix, prefix / real.standard_library.relative_to(real.prefix))
    own.executable.parent.mkdir(parents=True)
    shutil.copy(real.executable, own.executable)
    for name in ("encodings", "lib-dynload"):
        shutil.copytree(real.standard_library / name, own.standard_library / name, ignore=lambda *_: ["__pycache__"])
    shutil.copy(real.standard_library / "os.py", own.standard_library)
    # The copy may look for its shared libraries here, or where it was built.
    for library in (real.prefix / "lib").glob("libpython*.so*"):
        shutil.copy(library, prefix / "lib")
    monkeypatch.setitem(sandboxed._VARIABLES, "LD_LIBRARY_PATH", str(prefix / "lib"))
    secrets = [workspace / "secret", workspace / "lib" / "secret", own.standard_library / "site-packages" / "secret"]
    for secret in secrets:
        secret.parent.mkdir(parents=True, exist_ok=True)
        secret.write_text("secret")
    monkeypatch.chdir(workspace)
    monkeypatch.setattr(sandboxed, "this_python", lambda: own)
    code = f"import os, sys; print(sys.executable, any(map(os.path.exists, {list(map(str, secrets))})))"
    assert printed(code) == f"{own.executable} False"


def test_a_server_on_this_machine_is_not_reached():
    with socket.create_server(("127.0.0.1", 0)) as server:
        result = run_script(f"import socket; socket.create_connection({server.getsockname()}, 1)", SMALL)
        assert "PermissionError" in result.errors
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


ENDLESS = {
    "loops": ("while True: pass", "1 s of processor time"),
    "sleeps": ("import time; time.sleep(1000)", "waiting for 1 s"),
    "prints": ("while True: print('a' * 1000)", "1,048,576 bytes of output"),
    "allocates": ("a = []\nwhile True: a.append(bytearray(10**7))", "MemoryError"),
    # Bounded, so that a sandbox that failed this test would do no harm.
    "forks": ("import os\nfor _ in range(3): os.fork()", "PermissionError"),
    "spawns": ("import subprocess, sys; subprocess.run([sys.executable, '-V'])", "PermissionError"),
    "starts threads": (
        "import threading as t\nt.stack_size(2**16)\nfor _ in range(200): t.Thread(target=t.Event().wait).start()",
        "more than 64 threads",
    ),
    "writes": ("for n in range(99): open(str(n), 'wb').write(bytes(2**19))", "No space left"),
    "makes files": ("import time\nfor n in range(11_000): open(str(n), 'wb')\ntime.sleep(9)", "10,000 files"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ENDLESS)
def test_code_that_uses_too_much_is_stopped_and_nothing_is_left_running(name):
    code, cause = ENDLESS[name]
    result = run_script(code, SMALL)
    assert result.status != 0
    assert cause in result.stopped + result.errors
    assert not sandboxes_of(os.getpid())


@pytest.mark.slow
def test_a_sandbox_ends_with_an_owner_that_is_killed():
    code = "from verigrad.util.sandbox import *; run_script('import time; time.sleep(60)', Limits(60))"
    with subprocess.Popen([sys.executable, "-c", code]) as owner:
        while not any(each.name().startswith("python") for each in sandboxes_of(owner.pid)):
            assert owner.poll() is None
            time.sleep(0.05)
        inside = sandboxes_of(owner.pid)
        owner.send_signal(signal.SIGKILL)
    _, alive = psutil.wait_procs(inside, timeout=0.5)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(alive, timeout=3 * bool(alive))[1])


@pytest.mark.slow
def test_waiting_for_a_busy_processor_counts_against_no_limit():
    core = min(os.sched_getaffinity(0))
    # It gets about a sixth of the core, so by the clock it takes several times its limit.
    pinned = f"import os, time\nos.sched_setaffinity(0, [{core}])\n"
    spin = [sys.executable, "-c", f"{pinned}print(flush=True)\nwhile True: pass"]
    with contextlib.ExitStack() as stack:
        for _ in range(5):
            # Linux may share a core out by session.
            busy = stack.enter_context(subprocess.Popen(spin, stdout=subprocess.PIPE, start_new_session=True))
            stack.callback(busy.kill)
            busy.stdout.readline()
        result = run_script(f"{pinned}while time.process_time() < 0.6: pass", SMALL)
    assert result.status == 0


@pytest.mark.parametrize(("stand_in", "cause"), [(None, "not on the PATH"), ("echo No permissions >&2", "No perm")])
def test_without_a_working_sandbox_nothing_runs_and_the_user_is_told_how_to_get_one(
    tmp_path, monkeypatch, stand_in, cause
):
    if stand_in:
        (tmp_path / "bwrap").write_text(f"#!/bin/sh\n{stand_in}\nexit 1\n")
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    require_sandbox.cache_clear()
    with pytest.raises(InputError, match=f"(?s){cause}.*apt-get install bubblewrap"):
        require_sandbox()
    with pytest.raises(RunError, match=cause):
        python(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert not Path(tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("code", "result"),
    [
        ("print(6 * 7)", "42"),
        ("a = 6\na * 7", "42"),
        ("a = 6", "The program printed nothing."),
        ("print(1)\n1 / 0", "1\nZeroDivisionError: division by zero (line 2)"),
        ("print(", "SyntaxError: '(' was never closed (<program>, line 1)"),
        ("map(str, [])", "<map object>"),
        ("exit(3)", "The program exited with status 3."),
    ],
)
def test_the_python_tool_returns_what_was_printed_or_the_error(code, result):
    assert python(code) == result
