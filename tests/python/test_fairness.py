"""Transfers that share a link, a queue or the staging blocks, and peers that all connect at once."""

import collections
import os
import resource
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import tensorferry
from buffers import KIB, MIB, noise, require_gpu
from harness import PATIENCE, Node, Route, ending, frozen, on
from hosts import Host, run, start_isolated
from tensorferry.testing.worker import Worker


@pytest.fixture
def slow_host(cleanup):
    """Two agents on a loopback of 200 Mbit/s."""
    if not shutil.which("tc"):
        pytest.skip("limiting a link's rate needs iproute2")
    host = start_isolated(cleanup, Host, None)
    host.call("apply", limit_rate)
    return host


def limit_rate(_):
    run("tc qdisc add dev lo root tbf rate 200mbit burst 256kb latency 20ms")


def two_agents(length, kind="dram", **options):
    near, far = Node("near", {"paths": "tcp", **options}), Node("far", {"paths": "tcp"})
    near.add(kind, length, 1)
    far.add(kind, length, 2)
    peer = near.agent.add_peer(far.metadata())
    peer.paths()
    return (
        near,
        far,
        lambda size: (near.agent.prepare(near.regions[0].blocks(size)), peer.prepare(far.regions[0].blocks(size))),
    )


def bytes_on_loopback():
    line = next(each for each in Path("/proc/net/dev").read_text().splitlines() if each.split()[0] == "lo:")
    return int(line.split()[1])


def bytes_ahead_of_small_transfers(_, direction, kind):
    near, far, lists = two_agents(24 * MIB, kind)
    expected = noise(2 if direction == "read" else 1, 24 * MIB)
    small = near.agent.make_transfer(direction, *lists(4 * KIB), [1], [1])
    large, ahead = near.agent.make_transfer(direction, *lists(MIB)).post(), []
    while not large.poll():
        before = bytes_on_loopback()
        small.post().wait(PATIENCE)
        ahead.append(bytes_on_loopback() - before)
    assert np.array_equal(near.contents(), expected)
    assert np.array_equal(far.contents(), expected)
    return ahead


@pytest.mark.parametrize("direction", ["read", "write"])
@pytest.mark.parametrize("kind", ["dram", "vram"])
def test_little_of_a_large_transfer_goes_ahead_of_a_small_one(slow_host, direction, kind):
    if kind == "vram":
        require_gpu()
    ahead = slow_host.call("apply", bytes_ahead_of_small_transfers, direction, kind)
    assert np.median(ahead) <= 1.5 * MIB, ahead


def endings_of_a_long_queue(_, priority):
    near, far, lists = two_agents(40 * MIB, timeout=0.6)
    blocks = lists(64 * KIB)
    transfers = [near.agent.read(*blocks, [block], [block], priority=priority) for block in range(640)]
    endings = collections.Counter(map(ending, transfers))
    assert np.array_equal(near.contents(), far.contents())
    return endings, transfers[-1].stats.duration


@pytest.mark.parametrize("priority", ["normal", "bulk"])
def test_time_in_the_queue_of_a_moving_link_is_no_stall(slow_host, priority):
    endings, longest = slow_host.call("apply", endings_of_a_long_queue, priority)
    assert endings == {"done": 640}
    assert longest > 1.2


@on([Route("local", "dram", "dram"), Route("local", "vram", "vram")])
def test_time_behind_other_copies_is_no_stall(connect, route):
    link = connect(route, MIB, timeout=0.6)
    lists, order = link.lists(128 * KIB), np.tile(np.arange(8)[::-1], 200_000)
    long_reads = [link.agent.make_transfer("read", *lists, order, order) for _ in range(3)]
    for read in long_reads:
        read.post()
    bulk = [link.agent.read(*lists, [0], [0], priority="bulk") for _ in range(300)]
    # A GPU moves one of these in a fraction of a second, so each is posted again as it ends.
    deadline = time.monotonic() + 1
    while time.monotonic() < deadline:
        for read in long_reads:
            if read.poll():
                read.post()
        time.sleep(0.01)
    for read in long_reads:
        read.cancel(PATIENCE)
    assert set(map(ending, bulk)) == {"done"}


def test_a_frozen_peer_still_times_out_beside_a_moving_one(connect, new_node):
    link, moving = connect(Route("tcp", "dram", "dram"), MIB, timeout=0.5), new_node("moving")
    moving.add("dram", MIB)
    peer, order = link.agent.add_peer(moving.metadata()), np.tile(np.arange(16)[::-1], 100_000)
    link.peer.paths()
    endless = link.agent.read(link.lists()[0], peer.prepare(peer.regions[0].blocks(64 * KIB)), order, order)
    with frozen(link.far):
        assert ending(link.transfer("read").post()) == "TIMEOUT"
        assert not endless.poll()


def raise_descriptor_limit(_=None):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


class Readers:
    def __init__(self, count, paths, length):
        raise_descriptor_limit()
        self.agents = [tensorferry.Agent(f"reader-{n}", paths=paths, copy_threads=1, log="off") for n in range(count)]
        self.copy = np.zeros(length, np.uint8)

    def connect(self, metadata, waits):
        self.transfers = []
        for agent in self.agents:
            peer = agent.add_peer(metadata)
            if waits:
                peer.paths()
            lists = agent.prepare(agent.register(self.copy)), peer.prepare(peer.regions[0])
            self.transfers.append(agent.make_transfer("read", *lists))

    def post(self):
        for transfer in self.transfers:
            transfer.post()

    def paths_taken(self):
        return collections.Counter(
            each.stats.path if (end := ending(each)) == "done" else end for each in self.transfers
        )


def test_more_frozen_readers_than_staging_blocks_starve_nobody(connect, cleanup):
    link = connect(Route("tcp", "dram", "dram"), 16 * MIB, far_options={"checksum": True, "log": "off"}, timeout=10)
    readers = cleanup.enter_context(Worker(Readers, 150, "tcp", link.length))
    readers.call("connect", link.far.call("metadata"), True)
    link.peer.paths()
    with frozen(link.far):
        readers.call("post")
        time.sleep(0.2)
        os.kill(readers.process.pid, signal.SIGSTOP)
    time.sleep(1)
    link.transfer("read").post().wait(PATIENCE)
    readers.kill()
    assert np.array_equal(link.near.contents(), noise(1, link.length))


@pytest.mark.parametrize(("paths", "path"), [("tcp", "tcp"), ("all", "shm")])
def test_more_peers_than_may_be_in_the_handshake_connect_at_once(cleanup, paths, path):
    if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 16384:
        pytest.skip("600 agents in one process need 16384 descriptors")
    owner = cleanup.enter_context(Worker(Node, "owner", {}))
    owner.call("apply", raise_descriptor_limit)
    owner.call("add", "dram", 4 * KIB, 1)
    readers, metadata = cleanup.enter_context(Worker(Readers, 600, paths, 4 * KIB)), owner.call("metadata")
    with frozen(owner):
        readers.call("connect", metadata, False)
        readers.call("post")
    assert readers.call("paths_taken") == {path: 600}


def unmap(node, index):
    node.buffers[index].free()


@on([Route("tcp", "chunked", "chunked"), Route("ucx", "chunked", "chunked", "tcp"), Route("shm", "chunked", "chunked")])
@pytest.mark.parametrize("unmapped", ["near", "far"])
def test_vram_that_was_unmapped_fails_its_own_transfers_and_not_the_link(connect, route, unmapped):
    link = connect(route)
    mine, theirs = link.near.add("dram", MIB), link.far.call("add", "dram", MIB, 2)
    link.agent.add_peer(link.far.call("metadata")).paths()
    order = np.tile(np.arange(16)[::-1], 1_000_000)
    healthy = link.agent.prepare(mine.blocks(64 * KIB)), link.peer.prepare(theirs.blocks(64 * KIB))
    endless = link.agent.read(*healthy, order, order)
    transfers = [link.transfer(direction) for direction in ("read", "write")]
    getattr(link, unmapped).call("apply", unmap, 0)
    assert [ending(each.post()) for each in transfers] == ["STALE", "STALE"]
    assert not endless.poll()
    endless.cancel(PATIENCE)
