"""Agents with memory, in this process or another, and links between them."""

import contextlib
import functools
import importlib.util
import os
import signal
import socket
import struct
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

import tensorferry
from buffers import HOST_KINDS, KINDS, MIB, VRAM_KINDS, Buffer, noise, require_gpu
from fake_fabric import FAR_PORTS, using_ports
from rack import join_rack, on_another_host
from tensorferry import _core
from tensorferry.testing.worker import Worker

PATIENCE = 60
DATA_SOCKETS = 3
PROVIDERS = {"fi_tcp": "tcp", "fi_shm": "shm", "fake_efa": "efa"}  # The last has two rails of the fake fabric.


class Route(NamedTuple):
    path: str
    local: str
    remote: str
    # "checksum"; "threads" for data sockets on tcp; "tcp" to hold UCX to that transport instead of shared memory;
    # "reordering" for two rails of the fake UCX; or one of libfabric's PROVIDERS.
    variant: str = ""

    def __str__(self):
        return "-".join(filter(None, self))

    @property
    def options(self):
        return {"paths": self.path, "checksum": self.variant == "checksum"}

    @property
    def is_on_fake_fabric(self):
        return self.variant in ("reordering", "fake_efa")


def _has_test_transport():
    try:
        _core.allowed_paths("unix")
    except tensorferry.Error:
        return False
    return True


HAS_TEST_TRANSPORT = _has_test_transport()  # See tests/transports.
_TEST_PATHS = ("unix",) if HAS_TEST_TRANSPORT else ()


def carries(route):
    return route.path != "cuda_ipc" or (route.remote in VRAM_KINDS and route.local not in HOST_KINDS)


EVERY_ROUTE = [
    route
    for path in ("local", "cuda_ipc", "shm", "ucx", "tcp", *_TEST_PATHS)
    for local in KINDS
    for remote in KINDS
    if carries(route := Route(path, local, remote))
]
REORDERING_ROUTES = [Route("ucx", kind, kind, "reordering") for kind in ("dram", "vram")]
EFA_ROUTES = [Route("libfabric", kind, kind, "fake_efa") for kind in ("dram", "vram")]
# This provider holds a lock in shared memory, on which its peer spins for ever if the holder is killed or frozen. So it
# is not among the ROUTES, whose tests do that.
LIBFABRIC_SHM = Route("libfabric", "dram", "dram", "fi_shm")
# One for each mechanism.
ROUTES = [
    Route(*text.split())
    for text in (
        "local dram dram",
        "local vram vram",
        "local dram vram",
        "cuda_ipc vram vram",
        "cuda_ipc pinned chunked",
        "cuda_ipc private private",
        "shm dram dram",
        "shm dram shared",
        "shm vram vram",
        "nvlink_fabric vram fabric",
        "libfabric dram dram fi_tcp",
        "ucx dram dram",
        "ucx dram dram tcp",
        "ucx vram vram",
        "tcp dram dram",
        "tcp dram dram checksum",
        "tcp dram dram threads",
        "tcp vram vram",
        *(f"{path} dram dram" for path in _TEST_PATHS),
    )
] + [*REORDERING_ROUTES, *EFA_ROUTES]
REMOTE_ROUTES = [route for route in ROUTES if route.path != "local"]


def on(routes):
    return pytest.mark.parametrize("route", routes, ids=str)


@contextlib.contextmanager
def raises(code, match=None):
    with pytest.raises(tensorferry.Error, match=match) as caught:
        yield caught
    assert caught.value.code.name in code.split("|"), caught.value


def eventually(condition):
    end = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < end, "the condition never came true"
        time.sleep(0.002)


def ending(transfer):
    try:
        transfer.wait(PATIENCE)
    except tensorferry.Error as error:
        return error.code.name
    return "done"


def packaged_ucx():
    package = importlib.util.find_spec("libucx")
    return package and str(Path(package.origin).with_name("lib"))


@functools.cache
def why_no_ucx():
    with tensorferry.Agent("probe", paths="ucx", log="off") as agent:
        report = next(each for each in agent.add_peer(agent.metadata()).paths() if each.path == "ucx")
    absent = "plugin was not built" in report.reason or "UCX is not installed" in report.reason
    return report.reason if absent else None


def require_ucx():
    if reason := why_no_ucx():
        pytest.skip(reason)


@functools.cache
def why_no_libfabric():
    """libfabric reads FI_PROVIDER only once, so this process gets all the providers that its tests will name."""
    with mock.patch.dict(os.environ, FI_PROVIDER=",".join(PROVIDERS.values())):
        try:
            providers = _core.libfabric_library()[3]
        except tensorferry.Error as error:
            return str(error)
    return None if providers else "needs libfabric 2.1 or later, which `make test-python` installs with micromamba"


def require_libfabric():
    if reason := why_no_libfabric():
        pytest.skip(reason)


def require_library_of(path):
    {"ucx": require_ucx, "libfabric": require_libfabric}.get(path, lambda: None)()


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))


def tcp_traffic():
    """The bytes that each TCP connection of this process has sent and received, by its inode."""
    traffic = {}
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if not os.readlink(link).startswith("socket:"):
                continue
            with socket.socket(fileno=os.dup(int(link.name))) as each:
                info = each.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
                traffic[os.fstat(each.fileno()).st_ino] = sum(struct.unpack_from("2Q", info, 120))
    return traffic


def sockets_used_by(transfer):
    """How many connections of this process carry a good part of one post."""
    before = tcp_traffic()
    transfer.post().wait(PATIENCE)
    return sum(total - before.get(inode, 0) > MIB // 8 for inode, total in tcp_traffic().items())


class Node:
    """An agent and its buffers. Its methods take and give plain values, so they work from another process too."""

    def __init__(self, name, options):
        self.agent = tensorferry.Agent(name, **options)
        self.buffers, self.regions = [], []

    def call(self, method, *arguments):
        return getattr(self, method)(*arguments)

    def add(self, kind, length, seed=None):
        self.buffers.append(Buffer(kind, length))
        self.regions.append(self.agent.register_address(self.buffers[-1].address, length))
        self.fill(seed, -1)
        return self.regions[-1]

    def fill(self, seed, index=0):
        length = self.buffers[index].length
        self.buffers[index].write(np.zeros(length, np.uint8) if seed is None else noise(seed, length))

    def contents(self, index=0):
        return self.buffers[index].read()

    def contents_when_notified(self):
        return self.agent.notifications(PATIENCE), self.contents()

    def deregister(self, index=0, timeout=PATIENCE):
        self.agent.deregister(self.regions[index], timeout)

    def register_again(self, index=0):
        self.regions[index] = self.agent.register_address(self.buffers[index].address, self.buffers[index].length)
        return self.regions[index]

    def metadata(self):
        return self.agent.metadata()

    def messages(self, count):
        received = []
        while len(received) < count and (taken := self.agent.notifications(PATIENCE)):
            received += [notification.message for notification in taken]
        return received

    def apply(self, function, *arguments):
        return function(self, *arguments)

    def close(self):
        self.agent.close(PATIENCE)
        for buffer in self.buffers:
            buffer.free()


@contextlib.contextmanager
def frozen(worker):
    pid = worker.process.pid
    os.kill(pid, signal.SIGSTOP)
    try:
        tasks = Path(f"/proc/{pid}/task")
        eventually(lambda: all((task / "stat").read_text().rpartition(") ")[2][0] == "T" for task in tasks.iterdir()))
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def all_paths_with(path):
    """A setting of `paths`. An agent has a test transport only if the setting names it, which "all" does not."""
    return f"local,cuda_ipc,shm,ucx,tcp,{path}"


class Link:
    """The node `near` in this process and the node `far`, each with one buffer: zeros near, and noise(1) far."""

    def __init__(self, cleanup, route, length=4 * MIB, far_options=None, **options):
        if not {route.local, route.remote} <= set(HOST_KINDS):
            require_gpu()
        self._cleanup, self.route, self.length, self._far_options = cleanup, route, length, far_options or {}
        if route.path == "nvlink_fabric" or "fabric" in (route.local, route.remote):
            join_rack(cleanup)
        if route.path in (*_TEST_PATHS, "nvlink_fabric"):
            self._far_options = {"paths": all_paths_with(route.path)} | self._far_options
        require_library_of(route.path)
        if route.variant in PROVIDERS:
            cleanup.enter_context(mock.patch.dict(os.environ, FI_PROVIDER=PROVIDERS[route.variant]))
        if route.variant == "tcp":
            cleanup.enter_context(mock.patch.dict(os.environ, UCX_TLS="tcp"))
        if route.variant == "threads":
            cleanup.enter_context(mock.patch.dict(os.environ, TENSORFERRY_TCP_THREADS=str(DATA_SOCKETS)))
        self.near = Node("near", {**route.options, **options})
        self.agent = self.near.agent
        cleanup.callback(self.near.close)
        self.local_region = self.near.add(route.local, length)
        self.start_far()
        if route.variant == LIBFABRIC_SHM.variant:
            cleanup.callback(self.agent.close, PATIENCE)  # Before the far node is killed.
        if route.path == "tcp" and route.variant == "threads" and length >= 2 * MIB:
            eventually(lambda: sockets_used_by(self.transfer("read", length)) == DATA_SOCKETS)
            self.near.fill(None)

    def start_far(self):
        if self.route.path == "local":
            self.far = Node("far", self._far_options)
            self._cleanup.callback(self.far.close)
        else:
            ports = using_ports(FAR_PORTS) if self.route.is_on_fake_fabric else None
            is_in_rack = "nvlink_fabric" in self._far_options.get("paths", "")
            factory = (on_another_host, Node) if is_in_rack else (Node,)
            self.far = self._cleanup.enter_context(Worker(*factory, "far", self._far_options, environment=ports))
        self.remote_region = self.far.call("add", self.route.remote, self.length, 1)
        self.peer = self.agent.add_peer(self.far.call("metadata"))

    def lists(self, block=64 * 1024):
        return self.agent.prepare(self.local_region.blocks(block)), self.peer.prepare(self.remote_region.blocks(block))

    def transfer(self, direction, block=64 * 1024):
        """Of the whole buffer, in pieces that cannot be joined."""
        backwards = np.arange(self.length // block)[::-1]
        return self.agent.make_transfer(direction, *self.lists(block), backwards, backwards)
