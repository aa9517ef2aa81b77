"""Forbids system calls, as containers do."""

import ctypes
import errno
import platform
import struct

# On x86-64 and on Arm.
NUMBERS = {
    "seccomp": (317, 277),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    "pidfd_open": (434, 434),
    "io_uring_setup": (425, 425),
    "io_uring_enter": (426, 426),
    "fsync": (74, 82),
    "fdatasync": (75, 83),
}


def forbid(calls, error=errno.EPERM):
    """For all threads of this process, for good. False if the kernel does not allow it."""
    seccomp, *forbidden = (NUMBERS[call][platform.machine() == "aarch64"] for call in ("seccomp", *calls))
    load_number, skip_unless_equal, give, fail_with, allow = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
    program = [(load_number, 0, 0, 0)]
    for number in forbidden:
        program += [(skip_unless_equal, 0, 1, number), (give, 0, 0, fail_with | error)]
    program.append((give, 0, 0, allow))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    libc = ctypes.CDLL(None)
    no_new_privileges, set_filter, on_all_threads = 38, 1, 1
    libc.prctl(no_new_privileges, 1, 0, 0, 0)
    return (
        libc.syscall(seccomp, set_filter, on_all_threads, struct.pack("HP", len(program), ctypes.addressof(code))) == 0
    )
