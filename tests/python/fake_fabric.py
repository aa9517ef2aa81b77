"""The RDMA fabric of tests/fake_ucx: its faults and its counters."""

import contextlib
import ctypes
import mmap
import os
import tempfile
from pathlib import Path
from unittest import mock

FAKE_UCX = os.environ.get("TEST_FAKE_UCX")  # The folder with its libucp.so.0, and the libfabric.so.1 that runs on that.
# Each end has ports of its own, so that a cut can be at either.
NEAR_PORTS, FAR_PORTS = (0, 1), (2, 3)

_CUTS = {"silently": 1, "with errors": 2}
_REFUSALS = {"dram registration": 1, "vram registration": 2, "key unpacking": 4, "remote access": 8, "gpu direct": 16}


def _words(names):
    return [(name, ctypes.c_uint64) for name in names.split()]


def using_ports(ports):
    return {"UCX_NET_DEVICES": ",".join(f"nic{port}:1" for port in ports)}


class Port(ctypes.Structure):
    _fields_ = _words("_cut _cut_from packets reads bytes_read bytes_written")

    def cut(self, how, after_packets=0):
        self._cut_from = self.packets + after_packets
        self._cut = _CUTS[how]

    @property
    def is_cut(self):
        return self._cut != 0 and self.packets >= self._cut_from

    def heal(self):
        self._cut = 0


class Fabric(ctypes.Structure):
    """As in tests/fake_ucx/fabric.h."""

    _fields_ = (*_words("seed has_free_reads is_like_efa _refusals misuses _is_writing"), ("ports", Port * 8))

    def refuse(self, *what):
        """Ends the earlier refusals."""
        self._refusals = sum(_REFUSALS[each] for each in what)

    @property
    def reads(self):
        return sum(port.reads for port in self.ports)

    @property
    def bytes_read(self):
        return sum(port.bytes_read for port in self.ports)

    @property
    def bytes_written(self):
        return sum(port.bytes_written for port in self.ports)


@contextlib.contextmanager
def new_fabric():
    """Agents that start UCX meanwhile are on it, also in child processes."""
    with tempfile.TemporaryDirectory() as folder:  # Short enough for the path of a socket, unlike pytest's.
        state = Path(folder, "state")
        state.write_bytes(Fabric(seed=int(os.environ.get("TEST_FAKE_UCX_SEED", 0))))
        with state.open("r+b") as file:
            fabric = Fabric.from_buffer(mmap.mmap(file.fileno(), 0))
        with mock.patch.dict(os.environ, FAKE_UCX_FABRIC=folder, **using_ports(NEAR_PORTS)):
            yield fabric
