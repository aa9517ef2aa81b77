"""The eight contracts of docs/contracts.md on every path. The wire-level half of the last is in tests/cpp."""

import asyncio
import functools
import hashlib
import os
import select
import time

import numpy as np
import pytest

from buffers import KIB, MIB, noise
from harness import (
    LIBFABRIC_SHM,
    PATIENCE,
    REMOTE_ROUTES,
    ROUTES,
    Route,
    ending,
    eventually,
    frozen,
    on,
    open_descriptors,
    raises,
)
from library_threads import library_threads, wake_ups

pytestmark = pytest.mark.usefixtures("forked_peers")

both_directions = pytest.mark.parametrize("direction", ["read", "write"])
# On these the peer's threads take part, so a frozen peer holds a transfer up.
SERVED_ROUTES = [route for route in REMOTE_ROUTES if route.path != "cuda_ipc" and route.remote != "shared"]


def readable(waitable, timeout=PATIENCE):
    return bool(select.select([waitable], [], [], timeout)[0])


def endless(link, direction, length):
    """Moves the first `length` bytes again and again, for much longer than a test lasts."""
    first = np.zeros(400_000, np.int32)
    return link.agent.make_transfer(direction, *link.lists(length), first, first)


def start_moving(link, direction, **options):
    """Gives a transfer of the whole buffer that has moved bytes and is still running."""
    source, destination = (link.far, link.near) if direction == "read" else (link.near, link.far)
    source.call("fill", 2)
    destination.call("fill", None)
    transfer = endless(link, direction, link.length).post(**options)
    eventually(lambda: destination.call("apply", is_filled))
    assert not transfer.poll()
    return transfer


def is_filled(node):
    return node.contents().all()


def is_empty(node):
    return not node.contents().any()


def register_a_mapped_file(node, path):
    node.mapped = np.memmap(path, np.uint8, "w+", shape=node.buffers[0].length)
    return node.agent.register(node.mapped)


@on(ROUTES)
class TestDoneMeansVisible:
    def test_the_notification_follows_the_last_byte_once_for_each_post(self, connect, route):
        link = connect(route)
        transfer = link.transfer("write", 4 * KIB)
        for seed in range(2, 8):
            link.near.fill(seed)
            transfer.post(notify=bytes([seed]))
            notifications, contents = link.far.call("contents_when_notified")
            assert notifications == [("near", bytes([seed]))]
            assert np.array_equal(contents, noise(seed, link.length))
            transfer.wait()

    def test_the_source_may_be_reused_at_done(self, connect, route):
        link = connect(route)
        link.near.fill(2)
        link.transfer("write").post().wait()
        link.near.fill(3)
        assert np.array_equal(link.far.call("contents"), noise(2, link.length))

    def test_a_failed_transfer_sends_no_notification(self, connect, route):
        link = connect(route)
        transfer = link.transfer("write")
        link.far.call("deregister")
        with raises("STALE"):
            transfer.post(notify="failed").wait()
        link.peer.notify("later")
        assert link.far.call("messages", 1) == [b"later"]

    @pytest.mark.parametrize("cause", ["STALE", "CANCELLED"])
    def test_a_transfer_that_fails_midway_sends_no_notification(self, connect, route, cause):
        link = connect(route, 16 * MIB)
        transfer = start_moving(link, "write", notify="failed")
        link.far.call("deregister") if cause == "STALE" else transfer.cancel(PATIENCE)
        assert ending(transfer) == cause
        link.peer.notify("later")
        assert link.far.call("messages", 1) == [b"later"]


class TestPostingDoesNotWait:
    @on(ROUTES)
    def test_a_transfer_finishes_with_no_further_call(self, connect, route):
        link = connect(route)
        link.transfer("read").post(notify="read")
        assert link.far.call("messages", 1) == [b"read"]
        assert np.array_equal(link.near.contents(), noise(1, link.length))

    @on(ROUTES)
    def test_every_way_to_wait(self, connect, route):
        async def awaited():
            return await transfer.post()

        transfer = connect(route).transfer("read")
        assert not readable(transfer, 0)
        assert readable(transfer.post())
        assert transfer.poll()
        eventually(transfer.post().poll)
        assert asyncio.run(awaited()).path == route.path

    @on(SERVED_ROUTES)
    @both_directions
    def test_a_frozen_peer_holds_up_the_transfer_but_not_the_post(self, connect, route, direction):
        link = connect(route, 16 * MIB)
        transfer = link.transfer(direction, 512)
        with frozen(link.far):
            transfer.post()
            with pytest.raises(TimeoutError):
                transfer.wait(0.05)
            with raises("BUSY"):
                transfer.post()
        transfer.wait()
        assert np.array_equal(link.near.contents(), link.far.call("contents"))


class TestEveryTransferEnds:
    @on(REMOTE_ROUTES)
    @both_directions
    def test_a_killed_peer_fails_running_and_later_transfers(self, connect, route, direction, tmp_path):
        link, parts = connect(route, 16 * MIB), 16
        arrived = link.near.contents if direction == "read" else None  # Most kinds of memory die with their owner.
        if direction == "write" and route.remote == "dram":
            link.near.fill(1)
            link.remote_region = link.far.call("apply", register_a_mapped_file, tmp_path / "far")
            link.agent.add_peer(link.far.call("metadata"))
            arrived = functools.partial(np.fromfile, tmp_path / "far", np.uint8)

        # Each passes some time in the first half of the buffer, and ends with a part of the second that is its own.
        transfers = []
        for number, block in enumerate((512, 64 * KIB) * (parts // 2)):
            blocks = np.arange(link.length // block).reshape(2, parts, -1)
            picks = np.concatenate((*blocks[0, :number], blocks[1, number][::-1]))
            transfers.append(link.agent.make_transfer(direction, *link.lists(block), picks, picks))
        running = endless(link, direction, link.length // 2).post()
        for transfer in transfers:
            transfer.post()
        transfers[0].wait(PATIENCE)
        link.far.kill()

        assert ending(running) == "PEER_LOST"
        endings = np.array([ending(transfer) for transfer in transfers])
        assert set(endings) <= {"done", "PEER_LOST"}
        if arrived:
            found, sent = (each.reshape(2, parts, -1)[1] for each in (arrived(), noise(1, link.length)))
            assert np.array_equal(found[endings == "done"], sent[endings == "done"])
        for transfer in transfers[:2]:
            with raises("PEER_LOST", "far"):
                transfer.post().wait(PATIENCE)

    @on(SERVED_ROUTES)
    def test_the_error_names_the_peer_the_path_and_the_cause(self, connect, route):
        link = connect(route)
        link.peer.paths()
        with frozen(link.far), raises("TIMEOUT", f"read from .far. over {route.path} failed: its deadline of 0.1 s"):
            link.transfer("read", 512).post(deadline=0.1).wait(PATIENCE)
        link.transfer("read", 512).post().wait()
        assert np.array_equal(link.near.contents(), noise(1, link.length))

    def test_a_stalled_transfer_ends_without_a_deadline(self, connect):
        link = connect(Route("tcp", "dram", "dram"), timeout=1)
        link.peer.paths()
        with frozen(link.far), raises("TIMEOUT", "nothing moved for 1 s"):
            link.transfer("read").post().wait(PATIENCE)


class TestStoppedMeansStopped:
    @on(ROUTES)
    @both_directions
    @pytest.mark.parametrize("how", ["cancel", "release", "deregister near", "deregister far"])
    def test_no_byte_moves_afterwards(self, connect, route, direction, how):
        link = connect(route, 16 * MIB)
        destination = link.near if direction == "read" else link.far
        transfers = [link.transfer(direction, block) for block in (KIB, 64 * KIB) * 6]
        running = start_moving(link, direction)
        transfers = [*(transfer.post() for transfer in transfers), running]
        if how.startswith("deregister"):
            side = getattr(link, how.split()[1])
            side.call("deregister")
            if side is not destination:
                side.call("fill", None)  # A transfer that still read this memory would bring zeros.
                assert {ending(transfer) for transfer in transfers} <= {"done", "STALE"}
                for transfer in transfers:
                    transfer.cancel(PATIENCE)
                assert destination.call("apply", is_filled)
                assert ending(running) == "STALE"
                return
        else:
            for transfer in transfers:
                getattr(transfer, how)(PATIENCE)
        destination.call("fill", None)
        time.sleep(0.05)
        assert destination.call("apply", is_empty)
        assert ending(running) == {"cancel": "CANCELLED", "release": "RELEASED"}.get(how, "STALE")

    @on([route for route in SERVED_ROUTES if route.path != "nvlink_fabric"])  # There the write has not begun.
    def test_a_write_to_a_frozen_peer_cannot_be_called_stopped(self, connect, route):
        link = connect(route)
        link.peer.paths()
        transfer = link.transfer("write", 512)
        with frozen(link.far):
            transfer.post()
            time.sleep(0.2)
            with raises("NOT_STOPPED", "may still move"):
                transfer.release(0.05)
        transfer.release(PATIENCE)


@on(ROUTES)
class TestStaleIsAnError:
    @both_directions
    def test_a_reused_address_refuses_old_handles_and_serves_new_ones(self, connect, route, direction):
        link = connect(route)
        old = link.transfer(direction)
        link.transfer("read").post().wait()
        link.near.fill(2)
        link.far.call("deregister")
        link.remote_region = link.far.call("register_again")
        with raises("STALE"):
            old.post().wait()
        assert np.array_equal(link.near.contents(), noise(2, link.length))
        assert np.array_equal(link.far.call("contents"), noise(1, link.length))

        link.agent.add_peer(link.far.call("metadata"))
        link.transfer(direction).post().wait()
        assert np.array_equal(link.near.contents(), link.far.call("contents"))

    def test_a_restarted_peer_refuses_old_handles_and_serves_new_ones(self, connect, route):
        link = connect(route)
        old = link.transfer("write")
        old.post().wait()
        link.far.close() if route.path == "local" else link.far.kill()
        link.start_far()
        with raises("STALE", "restarted"):
            old.post().wait()
        link.transfer("read").post().wait()
        assert np.array_equal(link.near.contents(), noise(1, link.length))


# For each route, the paths to allow so that its own is the fastest. Their order in the setting must not matter.
ALLOWED_PATHS = {
    **{route: "all" for route in ROUTES if route.path in ("local", "cuda_ipc", "shm")},
    Route("shm", "vram", "vram"): "tcp,ucx,shm",
    LIBFABRIC_SHM: "tcp,ucx,libfabric",
    Route("ucx", "dram", "dram"): "tcp,ucx",
    Route("ucx", "vram", "vram"): "tcp,ucx",
    Route("tcp", "dram", "dram"): "tcp,cuda_ipc,local",
}


class TestNoSilentSlowPath:
    @on(ALLOWED_PATHS)
    def test_the_fastest_allowed_path_is_taken(self, connect, route, capfd):
        link = connect(route, paths=ALLOWED_PATHS[route], strict=True)
        assert link.transfer("read").post().wait().path == route.path
        assert link.transfer("write").post().wait().path == route.path
        assert all(report.usable or report.reason for report in link.peer.paths())
        assert not capfd.readouterr().err

    def test_tcp_is_taken_where_ucx_would_itself_use_tcp(self, connect, capfd):
        link = connect(Route("ucx", "dram", "dram", "tcp"), paths="ucx,tcp")
        assert [link.transfer(direction).post().wait().path for direction in ("read", "write")] == ["tcp", "tcp"]
        assert capfd.readouterr().err.count("slower path tcp") == 1

    def test_a_fall_warns_once_and_strict_mode_refuses_it(self, new_node, capfd):
        far = new_node("far", paths="tcp")
        far.add("dram", 64, seed=1)

        def read(node):
            peer = node.agent.add_peer(far.metadata())
            return node.agent.read(node.agent.prepare(node.add("dram", 64)), peer.prepare(peer.regions)).wait()

        lenient, strict = new_node("lenient"), new_node("strict", strict=True)
        assert [read(lenient).path, read(lenient).path] == ["tcp", "tcp"]
        assert capfd.readouterr().err.count("slower path tcp") == 1
        with raises("SLOW_PATH", "not among the peer's allowed paths"):
            read(strict)
        assert not strict.contents().any()

    def test_vram_that_cannot_be_shared_says_why_and_still_moves(self, connect, capfd):
        link = connect(Route("cuda_ipc", "vram", "private"), paths="all", staging_vram_mib=0)
        assert link.transfer("read").post().wait().path == "shm"
        assert np.array_equal(link.near.contents(), noise(1, link.length))
        assert "cuda_ipc is unusable" in capfd.readouterr().err
        assert "export a chunk" in next(report.reason for report in link.peer.paths() if report.path == "cuda_ipc")

    def test_no_allowed_path_gives_each_reason(self, connect):
        link = connect(Route("cuda_ipc", "dram", "dram"))
        with raises("NO_PATH", "cuda_ipc: the remote memory is not VRAM; shm: it is not among this agent's"):
            link.transfer("read").post().wait()


@on(ROUTES)
class TestAGoodGuest:
    def test_an_idle_agent_sleeps(self, connect, route):
        connect(route).transfer("read").post(notify="x").wait()
        time.sleep(0.3)
        eventually(lambda: {status["State"][0] for status in library_threads()} == {"S"})
        before = wake_ups()
        time.sleep(0.3)
        assert wake_ups() - before < 20

    def test_descriptors_and_threads_do_not_grow(self, connect, route):
        link = connect(route, 256 * KIB)

        def churn(rounds):
            for _ in range(rounds):
                link.agent.remove_peer(link.peer)
                link.peer = link.agent.add_peer(link.far.call("metadata"))
                assert readable(link.transfer("read").post(notify="unread"))
            return len(os.listdir("/proc/self/task"))

        threads = churn(3)
        descriptors = open_descriptors()
        assert churn(30) <= threads
        eventually(lambda: open_descriptors() <= descriptors)


@on(ROUTES)
class TestOnlyInvitedPeers:
    def test_a_wrong_secret_reaches_nothing(self, connect, route):
        link = connect(route)
        link.agent.remove_peer(link.peer)
        blob = bytearray(link.far.call("metadata")[:-32])
        blob[blob.index(b"far") + len("far") + 8] ^= 1  # The secret follows the name and the incarnation.
        link.peer = link.agent.add_peer(blob + hashlib.sha256(blob).digest())
        with raises("REFUSED|NO_PATH", "secret"):
            link.transfer("write").post().wait()
        assert np.array_equal(link.far.call("contents"), noise(1, link.length))

    def test_read_only_memory_is_not_written(self, connect, route):
        link = connect(route)
        link.remote_region = link.far.call("apply", register_read_only)
        link.agent.add_peer(link.far.call("metadata"))
        with raises("INVALID_ARGUMENT", "read-only"):
            link.transfer("write")
        link.transfer("read").post().wait()
        assert np.array_equal(link.near.contents(), noise(1, link.length))


def register_read_only(node):
    node.deregister()
    return node.agent.register_address(node.buffers[0].address, node.buffers[0].length, read_only=True)
