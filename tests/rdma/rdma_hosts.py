"""Worker processes that TensorFerry and UCX take for hosts of their own, at one end of the rails."""

import ctypes
import os
import resource
import time

import numpy as np

from boot_ids import take_boot_id
from buffers import noise
from forked_workers import forked_worker
from harness import PATIENCE, Node, ending
from soft_roce import RAIL

_libc = ctypes.CDLL(None, use_errno=True)


def _check(result):
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _limit_locked_memory(limit):
    """Root is exempt from the limit until it gives up CAP_IPC_LOCK."""
    version_3, ipc_lock = 0x20080522, 1 << 14
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
    header, sets = (ctypes.c_uint32 * 2)(version_3, 0), (ctypes.c_uint32 * 6)()
    _check(_libc.capget(header, sets))
    sets[0] &= ~ipc_lock  # Effective
    sets[1] &= ~ipc_lock  # Permitted
    _check(_libc.capset(header, sets))


def _build(factory, *arguments):
    take_boot_id()
    return factory(*arguments)


def variables_at(end, rails=(RAIL,)):
    return {"TENSORFERRY_BIND": RAIL.address(end), "UCX_NET_DEVICES": ",".join(rail.port(end) for rail in rails)}


def worker_on_own_host(factory, *arguments, environment):
    return forked_worker(_build, factory, *arguments, environment=environment)


def _shuffled(count):
    return np.random.default_rng(count).permutation(count)


class RdmaHost(Node):
    """An agent with one peer, and one buffer at the start of a region.

    Its transfers pair its own pieces, from the last, with shuffled ones of the peer.
    """

    def __init__(self, name, options, length, region_length, output, locked_memory):
        descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
        for stream in (1, 2):  # UCX prints to the first.
            os.dup2(descriptor, stream)
        if locked_memory is not None:
            _limit_locked_memory(locked_memory)
        super().__init__(name, options)
        whole = np.zeros(region_length, np.uint8)
        self.regions.append(self.agent.register(whole))
        self.buffer = whole[:length]

    def fill(self, seed):
        self.buffer[:] = 0 if seed is None else noise(seed, self.buffer.size)

    def add_peer(self, metadata):
        self.peer = self.agent.add_peer(metadata)
        return self.ucx_report()

    def ucx_report(self):
        return next(report for report in self.peer.paths() if report.path == "ucx")

    def post(self, direction, piece, repeats=1, token=None, deadline=None):
        lists = self.agent.prepare(self.regions[0].blocks(piece)), self.peer.prepare(self.peer.regions[0].blocks(piece))
        count = self.buffer.size // piece
        picks = (np.tile(order, repeats) for order in (np.arange(count)[::-1], _shuffled(count)))
        loan = token and self.peer.borrow(token)
        self.transfer = self.agent.make_transfer(direction, *lists, *picks, loan=loan).post(deadline=deadline)

    def wait(self):
        return self.transfer.wait(2 * PATIENCE)

    def is_running(self):
        return not self.transfer.poll()

    def ending(self):
        return ending(self.transfer)

    def cancel(self):
        self.transfer.cancel(PATIENCE)

    def lend_all(self, piece):
        self.lease = self.agent.lend(np.arange(self.buffer.size // piece), 10 * PATIENCE)
        return self.lease.token()

    def revoke(self):
        self.lease.revoke(PATIENCE)

    def let_lease_expire(self):
        self.lease.renew(0.01)
        assert self.agent.returned_leases(PATIENCE) == [self.lease]

    def has_received(self, direction, piece, seed):
        """Whether the buffer is what such a transfer makes of noise(seed)."""
        found, sent = (each.reshape(-1, piece) for each in (self.buffer, noise(seed, self.buffer.size)))
        order = _shuffled(len(sent))
        if direction == "read":
            return np.array_equal(found[::-1], sent[order])
        return np.array_equal(found[order], sent[::-1])

    def is_filled(self):
        return self.buffer.all()

    def is_empty(self):
        return not self.buffer.any()

    def stays_empty_after(self, method, seconds):
        """Clears the buffer as soon as the method returns, as a program that reuses it would."""
        getattr(self, method)()
        self.buffer.fill(0)
        time.sleep(seconds)
        return self.is_empty()
