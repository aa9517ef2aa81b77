"""Kills under load, many peers, priorities, and what an agent costs the rest of its process."""

import contextlib
import mmap
import resource
import threading
import time

import numpy as np
import pytest

import tensorferry
from buffers import KIB, MIB, noise
from harness import PATIENCE, REMOTE_ROUTES, ROUTES, Node, Route, ending, frozen, on, raises, require_library_of
from tensorferry.testing.soak.figures import Usage
from tensorferry.testing.worker import Worker

pytestmark = pytest.mark.usefixtures("forked_peers")


class Crowd:
    def __init__(self, count, path):
        raise_descriptor_limit(None)
        self.agents = [
            tensorferry.Agent(f"peer-{number}", paths=path, copy_threads=1, log="error") for number in range(count)
        ]
        self.copies = np.zeros((count, 32 * KIB), np.uint8)
        self.regions = [agent.register(copy) for agent, copy in zip(self.agents, self.copies, strict=True)]

    def read(self, metadata, count):
        transfers = []
        for agent in self.agents[:count]:
            peer = agent.add_peer(metadata)
            peer.paths()  # In turn at first: hundreds of threads that start UCX in one process fight over its locks.
            agent.remove_peer(peer)
        for agent, region in zip(self.agents[:count], self.regions, strict=False):
            peer = agent.add_peer(metadata)
            transfers.append(
                agent.make_transfer(
                    "read", agent.prepare(region.blocks(512)), peer.prepare(peer.regions[0].blocks(512))
                )
            )
        for transfer in [transfer.post(notify="read") for transfer in transfers]:
            transfer.wait(PATIENCE)
        return self.copies[:count]


def raise_descriptor_limit(node):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def usage(node):
    return Usage()


too_slow_under_asan = pytest.mark.without_asan(reason="256 RDMA workers start too slowly for the handshake")


@pytest.mark.parametrize(
    "path", ["shm", "tcp", *(pytest.param(path, marks=too_slow_under_asan) for path in ("libfabric", "ucx"))]
)
def test_one_agent_serves_256_peers_with_the_threads_of_one(cleanup, path):
    require_library_of(path)
    if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 16384:
        pytest.skip("256 agents in one process need 16384 descriptors")
    over_tcp = {"UCX_TLS": "tcp", "FI_PROVIDER": "tcp"}
    owner = cleanup.enter_context(Worker(Node, "owner", {}, environment=over_tcp))
    owner.call("apply", raise_descriptor_limit)
    owner.call("add", "dram", 32 * KIB, 1)
    crowd = cleanup.enter_context(Worker(Crowd, 256, path, environment=over_tcp))
    crowd.call("read", owner.call("metadata"), 1)
    threads = owner.call("apply", usage).threads
    assert (crowd.call("read", owner.call("metadata"), 256) == noise(1, 32 * KIB)).all()
    assert len(owner.call("messages", 257)) == 257
    assert owner.call("apply", usage).threads == threads


@on(ROUTES)
def test_a_normal_transfer_overtakes_bulk_ones_and_they_still_finish(connect, route):
    link = connect(route, 8 * MIB)
    link.transfer("read").post().wait()
    lists, order = link.lists(MIB), np.tile(np.arange(8)[::-1], 4)
    bulk = [link.agent.make_transfer("read", *lists, order, order) for _ in range(12)]
    urgent = link.agent.make_transfer("read", *lists, np.tile(order, 2), np.tile(order, 2))

    def overtakes():
        for transfer in bulk:
            transfer.post(priority="bulk")
        stats = [transfer.wait(PATIENCE) for transfer in (urgent.post(), *bulk)]
        ends = [each.posted_at + each.duration for each in stats]
        return ends[0] < max(ends[1:])

    # Taking turns, the longest would end last. It also does if a thread loses its core while it holds a part of it.
    assert any(overtakes() for _ in range(3))
    assert np.array_equal(link.near.contents(), noise(1, link.length))
    endless = link.agent.read(*lists, np.tile(order, 100_000), np.tile(order, 100_000))
    bulk[0].post(priority="bulk").wait(PATIENCE)
    assert not endless.poll()
    for transfer in [each.post(priority="bulk") for each in bulk][::-1]:
        transfer.cancel(PATIENCE)
    with raises("INVALID_ARGUMENT", '"normal" or "bulk"'):
        urgent.post(priority="high")


@on(
    [
        Route("tcp", "vram", "dram"),
        Route("ucx", "dram", "dram"),
        Route("ucx", "dram", "dram", "reordering"),
        Route("libfabric", "dram", "dram", "fi_tcp"),
    ]
)
def test_frozen_peers_do_not_starve_the_others_of_staging_blocks(connect, cleanup, route):
    link = connect(route, 32 * MIB)
    link.near.fill(2)
    sleeper = cleanup.enter_context(Worker(Sleepers, 6, link.length))
    peers = [link.agent.add_peer(metadata) for metadata in sleeper.call("metadata")]
    backwards = np.arange(link.length // 4096)[::-1]
    stuck = [
        link.agent.make_transfer(
            "write", link.lists(4096)[0], peer.prepare(peer.regions[0].blocks(4096)), backwards, backwards
        )
        for peer in peers
    ]
    for peer in peers:
        peer.paths()
    with frozen(sleeper):
        for transfer in stuck:
            transfer.post()
        time.sleep(0.3)
        link.transfer("write", 4096).post().wait(PATIENCE)
    assert np.array_equal(link.far.call("contents"), noise(2, link.length))
    assert {ending(transfer) for transfer in stuck} == {"done"}


class Sleepers:
    def __init__(self, count, length):
        self.nodes = [Node(f"sleeper-{number}", {}) for number in range(count)]
        for node in self.nodes:
            node.add("dram", length)

    def metadata(self):
        return [node.metadata() for node in self.nodes]


def churn(node, metadata, rounds):
    peer = node.agent.add_peer(metadata)
    lists = node.agent.prepare(node.regions[0].blocks(32 * KIB)), peer.prepare(peer.regions[0].blocks(32 * KIB))
    for _ in range(rounds):
        transfers = [node.agent.read(*lists, [block], [block]) for block in range(8)]
        node.agent.lend([0], PATIENCE).revoke()
        with mmap.mmap(-1, MIB) as unrelated:
            unrelated[0] = 1
        for transfer in transfers:
            transfer.wait(PATIENCE)
    return Usage().resident_mib


@pytest.mark.without_asan(reason="ASan keeps freed memory in quarantine, so the resident size grows")
@on([route for route in REMOTE_ROUTES if route.local == route.remote == "dram" and route.variant != "checksum"])
def test_memory_stays_flat_beside_unrelated_mapping(connect, route):
    require_library_of(route.path)
    link = connect(
        Route("shm", "dram", "dram", route.variant),
        256 * KIB,
        far_options={**route.options, "log": "error"},
        paths="all",
    )
    before = link.far.call("apply", churn, link.agent.metadata(), 500)
    assert link.far.call("apply", churn, link.agent.metadata(), 2500) < before + 8


def test_waiting_calls_let_other_python_threads_run(connect, new_node):
    link = connect(Route("tcp", "dram", "dram"), far_options={"listener_port": 0}, timeout=1)
    address, stranger = (
        f"127.0.0.1:{link.far.call('apply', listener_port)}",
        new_node("stranger", paths="tcp", timeout=1),
    )
    metadata, write = link.far.call("metadata"), link.transfer("write")
    link.peer.paths()
    ticks, stop = [], threading.Event()

    def tick():
        while not stop.wait(0.001):
            ticks.append(None)

    threading.Thread(target=tick).start()
    calls = (
        lambda: stranger.agent.add_peer(metadata).paths(),
        lambda: write.post().wait(),
        lambda: write.cancel(0.2),
        lambda: link.agent.fetch_peer(listener=address, timeout=0.2),
        lambda: link.agent.publish(listener=address, timeout=0.2),
        lambda: link.agent.returned_leases(0.2),
        lambda: link.agent.close(0.2),
    )
    counts = []
    with frozen(link.far):
        for call in calls:
            ticks.clear()
            with contextlib.suppress(tensorferry.Error):
                call()
            counts.append(len(ticks))
    stop.set()
    assert min(counts) > 3, counts


def listener_port(node):
    return node.agent.listener_port
