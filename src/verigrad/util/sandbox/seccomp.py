"""The system calls that sandboxed code may not make, as the filter that bubblewrap hands to the kernel."""

import errno
import platform
import struct

from verigrad.util.errors import RunError

# Each processor's column in the tables below, and the kernel's number for it.
_PROCESSORS = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
_CLONE = (56, 220)
_CLONE3 = 435
_DENIED = {
    # Limits bind each process alone, and the limit on their number does not bind root. So there is only one.
    "fork": (57, None),
    "vfork": (58, None),
    "socket": (41, 198),
    # These hold memory that no limit counts.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "mq_open": (240, 180),
    # With this, it could ask to outlive its parent.
    "prctl": (157, 167),
    # No namespace hides the user's keys or the kernel's log.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "syslog": (103, 116),
    # Parts of the kernel that ordinary programs do without.
    "unshare": (272, 97),
    "setns": (308, 268),
    "ptrace": (101, 117),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "io_uring_setup": (425, 425),
}
_CLONE_THREAD = 0x10000
# From here on, x86_64 has the same calls again under other numbers.
_FIRST_X32_CALL = 0x40000000

# Classic BPF's operations, the places in a call's description, and a filter's answers.
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_BITS, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER, _PROCESSOR, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x00050000


def seccomp_filter() -> bytes:
    if platform.machine() not in _PROCESSORS:
        raise RunError(f"it knows the system calls of {' and '.join(_PROCESSORS)}, and not of {platform.machine()}")
    column, processor = _PROCESSORS[platform.machine()]
    allow, deny = _step(_RETURN, _ALLOW), _step(_RETURN, _FAIL_WITH | errno.EPERM)

    steps = [_step(_LOAD, _PROCESSOR), _step(_IF_EQUAL, processor, skip_if_so=1), deny]
    steps += [_step(_LOAD, _NUMBER), _step(_IF_AT_LEAST, _FIRST_X32_CALL, skip_if_not=1), deny]
    for numbers in _DENIED.values():
        if (number := numbers[column]) is not None:
            steps += [_step(_IF_EQUAL, number, skip_if_not=1), deny]
    # A filter cannot read clone3's flags. Told that there is no such call, the C library falls back on clone.
    steps += [_step(_IF_EQUAL, _CLONE3, skip_if_not=1), _step(_RETURN, _FAIL_WITH | errno.ENOSYS)]
    steps += [_step(_IF_EQUAL, _CLONE[column], skip_if_so=1), allow]
    steps += [_step(_LOAD, _FIRST_ARGUMENT), _step(_IF_BITS, _CLONE_THREAD, skip_if_not=1), allow, deny]
    return b"".join(steps)


def _step(operation: int, value: int, *, skip_if_so: int = 0, skip_if_not: int = 0) -> bytes:
    return struct.pack("=HBBI", operation, skip_if_so, skip_if_not, value)
