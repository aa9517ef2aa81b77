"""Context managers that leave this process only so much of something. Use them in a worker."""

import contextlib
import ctypes
import mmap
import os
import resource
from pathlib import Path

import pytest

MOST_MAPPINGS = int(Path("/proc/sys/vm/max_map_count").read_text())

can_limit_threads = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become a user without other threads")
can_use_up_mappings = pytest.mark.skipif(
    MOST_MAPPINGS > 100_000, reason="vm.max_map_count is too high to reach quickly"
)


@contextlib.contextmanager
def limited(kind, amount):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (amount, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def few_descriptors(room):
    held = [os.open(os.devnull, os.O_RDONLY) for _ in range(room + 1)]
    for descriptor in held:
        os.close(descriptor)
    return limited(resource.RLIMIT_NOFILE, held[-1])


def address_space(spare):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    return limited(resource.RLIMIT_AS, used + spare)


@contextlib.contextmanager
def few_threads(room):
    user = 3_000_000 + os.getpid() % 100_000  # The limit counts a user's threads, and spares root.
    os.setresuid(user, user, 0)
    try:
        with limited(resource.RLIMIT_NPROC, len(os.listdir("/proc/self/task")) + room):
            yield
    finally:
        os.setresuid(0, 0, 0)


@contextlib.contextmanager
def few_mappings(room):
    """Splits one mapping page by page until the kernel refuses, and then joins some again."""
    libc, page = ctypes.CDLL(None), resource.getpagesize()
    libc.mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    with mmap.mmap(-1, (MOST_MAPPINGS + 2) * page, mmap.MAP_PRIVATE) as memory:
        start = end = ctypes.addressof(ctypes.c_char.from_buffer(memory)) + page
        while libc.mprotect(end, page, mmap.PROT_READ) == 0:
            end += 2 * page
        libc.mprotect(start, 2 * room * page, mmap.PROT_READ | mmap.PROT_WRITE)
        yield
