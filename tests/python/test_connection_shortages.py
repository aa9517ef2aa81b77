"""Running out of descriptors or memory while connecting is an error at most, and its effects end with it."""

import contextlib
import ctypes
import os
import resource
import time

import numpy as np
import pytest

import tensorferry
from buffers import KIB, noise, require_gpu, require_real_gpu
from harness import Link, Node, Route, ending, eventually, on, require_library_of, require_ucx
from tensorferry.testing.failure import RunFailed
from tensorferry.testing.soak.shortages import SHORTAGES
from tensorferry.testing.worker import Worker
from test_storage_shortages import address_space, limited

LENGTH = 256 * KIB


@contextlib.contextmanager
def descriptors(spare):
    held = []
    with limited(resource.RLIMIT_NOFILE, 512):
        with contextlib.suppress(OSError):
            while True:
                held.append(os.dup(0))
        for _ in range(spare):
            os.close(held.pop())
        yield
    for each in held:
        os.close(each)


class End:
    """One end of a connection, with a new agent for each round."""

    def __init__(self, kind):
        self.kind, self.node, self.shortage = kind, None, contextlib.ExitStack()

    def start(self, name, paths, seed):
        if self.node:
            self.node.close()
        self.node = Node(name, {"paths": paths, "log": "off", "copy_threads": 1})
        self.node.add(self.kind, LENGTH, seed)
        return self.node.metadata()

    def run_short(self, shortage, spare):
        self.shortage.enter_context(shortage(spare))

    def recover(self):
        self.shortage.close()

    def connect(self, metadata):
        agent = self.node.agent
        self.peer = agent.add_peer(metadata)
        self.peer.notify("first")
        lists = agent.prepare(self.node.regions[0]), self.peer.prepare(self.peer.regions[0])
        self.transfer = agent.make_transfer("read", *lists).post()
        with contextlib.suppress(tensorferry.Error, TimeoutError):
            self.transfer.wait(0.1)
        time.sleep(0.02)

    def finish(self, path):
        first = ending(self.transfer)
        eventually(lambda: ending(self.transfer.post()) == "done" and self.transfer.stats.path == path)
        self.peer.notify("second")
        return first, np.array_equal(self.node.contents(), noise(1, LENGTH))

    def messages(self):
        return self.node.messages(2)


@pytest.mark.parametrize("short", ["caller", "owner"])
@pytest.mark.parametrize(
    ("paths", "kind", "path", "spares"),
    [
        ("shm", "dram", "shm", range(7)),
        ("all", "dram", "shm", range(7)),
        ("tcp", "dram", "tcp", range(2)),
        ("cuda_ipc", "chunked", "cuda_ipc", range(7)),
        ("ucx", "dram", "ucx", (1, 2, 4, 33, 36, 48)),
        ("ucx,tcp", "dram", "ucx", (1, 2, 4, 33, 36, 48)),
        ("libfabric", "dram", "libfabric", (1, 2, 4, 33, 36, 48)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_shortage_of_descriptors_ends_with_its_cause(cleanup, short, paths, kind, path, spares, monkeypatch):
    require_library_of(path)
    if path == "libfabric":
        monkeypatch.setenv("FI_PROVIDER", "tcp")
    if kind != "dram":
        require_gpu()
    ends = {name: cleanup.enter_context(Worker(End, kind)) for name in ("caller", "owner")}
    for spare in spares:
        ends["caller"].call("start", "caller", paths, None)
        metadata = ends["owner"].call("start", "owner", paths, 1)
        ends[short].call("run_short", descriptors, spare)
        ends["caller"].call("connect", metadata)
        ends[short].call("recover")
        first, is_right = ends["caller"].call("finish", path)
        assert first in ("done", "SYSTEM"), spare
        assert is_right
        assert ends["owner"].call("messages") == [b"first", b"second"]


@pytest.mark.parametrize("short", ["caller", "owner"])
@pytest.mark.parametrize(("paths", "path"), [("all", "shm"), ("ucx,tcp", "ucx")])
def test_a_shortage_of_address_space_ends_with_its_cause(cleanup, short, paths, path):
    if path == "ucx":
        require_ucx()
    ends = {name: cleanup.enter_context(Worker(End, "dram")) for name in ("caller", "owner")}
    ends["caller"].call("start", "caller", paths, None)
    metadata = ends["owner"].call("start", "owner", paths, 1)
    ends[short].call("run_short", address_space, 1024 * KIB)
    ends["caller"].call("connect", metadata)
    ends[short].call("recover")
    first, is_right = ends["caller"].call("finish", path)
    assert first in ("done", "SYSTEM")
    assert is_right
    assert ends["owner"].call("messages") == [b"first", b"second"]


def adds_callback_without_threads(node):
    gpu = require_gpu()
    with SHORTAGES["threads"](0), contextlib.suppress(RunFailed):
        gpu.call("cuStreamAddCallback", 0, ctypes.CDLL(None).getpid, 0, 0)
        return True
    return False


@on([Route("ucx", "vram", "vram"), Route("ucx", "vram", "vram", "reordering")])
def test_cuda_needs_no_new_thread_for_callbacks_once_ucx_has_vram(cleanup, route):
    """UCX adds one when its worker goes to sleep during a copy, and aborts if that fails."""
    if not route.is_on_fake_fabric:
        require_real_gpu()
    link = Link(cleanup, route)
    assert not link.far.call("apply", adds_callback_without_threads)
    transfer = link.transfer("read")  # The owner of a read copies nothing, so UCX adds no callback there.
    eventually(lambda: ending(transfer.post()) == "done" and link.far.call("apply", adds_callback_without_threads))
