"""Where bytes are staged, how many launches that takes, and what happens when there is no staging buffer in VRAM."""

import contextlib
import ctypes
import os
import time
from unittest import mock

import numpy as np
import pytest

import tensorferry
from buffers import KIB, MIB, noise, require_fake_driver
from forked_workers import forked_worker
from harness import PATIENCE, REORDERING_ROUTES, Node, Route, eventually, frozen, on, raises
from kv_moves import PIECE, both_directions, check_move, ends, hold_launches, launches, move, prepare_move, staged
from tensorferry import Reason

pytestmark = pytest.mark.usefixtures("forked_peers")

RDMA_DRAM, RDMA = REORDERING_ROUTES
UNEXPORTABLE = Route("cuda_ipc", "private", "private")
IN_VRAM = [RDMA, UNEXPORTABLE, Route("cuda_ipc", "pool", "pool")]
IN_HOST = [Route(path, "vram", "vram") for path in ("tcp", "shm")] + [Route("tcp", "vram", "vram", "threads")]
SMALL_PIECE = 2 * KIB


@contextlib.contextmanager
def launches_held(node):
    node.call("apply", hold_launches, True)
    try:
        yield
    finally:
        node.call("apply", hold_launches, False)


@both_directions
class TestTheStatistics:
    @on(IN_VRAM)
    def test_small_pieces_are_staged_in_vram(self, connect, route, direction, capfd):
        link = connect(route, strict=True)
        stats = move(link, direction, SMALL_PIECE)
        assert (stats.path, staged(stats)) == (route.path, (link.length, 0))
        assert not capfd.readouterr().err

    @on([*IN_HOST, RDMA_DRAM, Route("local", "dram", "vram"), Route("tcp", "dram", "dram", "checksum")])
    def test_staging_in_host_memory_is_no_fallback_where_nothing_is_faster(self, connect, route, direction):
        link = connect(route, strict=True)
        assert staged(move(link, direction, SMALL_PIECE)) == (0, link.length)

    @on([Route("cuda_ipc", "vram", "chunked"), Route("tcp", "dram", "dram"), Route("local", "vram", "vram")])
    def test_other_paths_stage_nothing(self, connect, route, direction):
        assert move(connect(route), direction, SMALL_PIECE).staged_bytes == 0


def test_each_post_counts_for_itself_and_the_tuple_keeps_its_eight_fields(connect):
    transfer = connect(IN_HOST[0]).transfer("read")
    assert [transfer.post().wait(PATIENCE).staged_bytes for _ in range(2)] == [4 * MIB] * 2
    assert len(transfer.stats) == 8


@on([RDMA, UNEXPORTABLE, *IN_HOST[::2]])  # On an idle GPU, shm keeps less than this transfer in flight.
@both_directions
@pytest.mark.parametrize("end", [0, 1], ids=["gathers", "scatters"])
def test_all_that_comes_up_behind_a_waiting_launch_shares_the_next(connect, route, direction, end):
    require_fake_driver()
    link = connect(route, 8 * MIB)
    move(link, direction, SMALL_PIECE)
    node, transfer = ends(link, direction)[end], prepare_move(link, direction, SMALL_PIECE)
    before = node.call("apply", launches)
    with launches_held(node):
        transfer.post()
        eventually(lambda: node.call("apply", launches) > before)
        time.sleep(0.5)  # For the other segments to arrive. Without sharing there would be eight launches.
        assert node.call("apply", launches) == before + 1
    check_move(link, direction, transfer)
    assert node.call("apply", launches) - before < 8  # How many had arrived by then depends on the machine's load.


def write_all(node, metadata):
    peer = node.agent.add_peer(metadata)
    node.transfer = node.agent.write(node.agent.prepare(node.regions[0]), peer.prepare(peer.regions[0]))


def test_the_writes_of_a_lost_link_share_no_launch_with_later_ones(new_node, cleanup):
    require_fake_driver()
    owner = new_node("owner", paths="tcp")
    owner.add("vram", 8 * MIB)
    before = launches(owner)
    with launches_held(owner):
        for number in (1, 2):  # The first one's write makes the launch that the second one's waits behind.
            writer = cleanup.enter_context(forked_worker(Node, f"writer {number}", {"paths": "tcp"}))
            writer.call("add", "dram", 8 * MIB, number)
            writer.call("apply", write_all, owner.metadata())
            eventually(lambda: launches(owner) == before + 1)
        time.sleep(0.5)
        assert launches(owner) == before + 1
        writer.kill()
        eventually(lambda: launches(owner) == before + 2)


def delay_launches(node, microseconds):
    ctypes.CDLL("libcuda.so.1").fake_cuda_delay_launches(ctypes.c_uint64(microseconds))


@on([RDMA, UNEXPORTABLE, *IN_HOST[:2]])
@pytest.mark.parametrize(("direction", "end"), [("read", 0), ("read", 1), ("write", 1)])
def test_where_launches_wait_for_a_model_a_link_moves_more_with_each(connect, cleanup, fabric, route, direction, end):
    require_fake_driver()
    link = connect(route, 40 * MIB)
    node = ends(link, direction)[end]
    node.call("apply", delay_launches, 50_000)
    cleanup.callback(delay_launches, link.near, 0)

    def takes_large_steps():
        launches_before, reads_before = node.call("apply", launches), fabric and fabric.reads
        assert move(link, direction, SMALL_PIECE).staged_bytes == link.length
        has_large_segments = not fabric or fabric.reads - reads_before < link.length // MIB // 2
        return has_large_segments and node.call("apply", launches) - launches_before <= 6  # A new link's window: 32.

    eventually(takes_large_steps)


@on([RDMA, UNEXPORTABLE, *IN_HOST])
@both_directions
def test_a_transfer_goes_round_a_small_staging_buffer(connect, route, direction):
    link = connect(route, 40 * MIB, far_options={"staging_vram_mib": 16}, strict=True)
    assert move(link, direction, SMALL_PIECE).staged_bytes == link.length


def taken_by_registering(node):
    driver = ctypes.CDLL("libcuda.so.1")
    driver.fake_cuda_mapped_bytes.restype = ctypes.c_size_t
    node.add("vram", 2 * MIB)
    node.add("vram", 2 * MIB)
    return (driver.fake_cuda_mapped_bytes() - 4 * MIB) // MIB


@pytest.mark.parametrize(
    ("options", "free_mib", "taken_mib"),
    [
        ({}, 80_000, 256),
        ({"staging_vram_mib": 100}, 80_000, 96),
        ({"staging_vram_mib": 0}, 80_000, 0),
        ({"paths": "shm,tcp"}, 80_000, 0),
        ({}, 200, 48),
        ({}, 60, 0),
    ],
)
def test_the_buffer_is_taken_at_registration_and_spares_a_full_card(cleanup, options, free_mib, taken_mib):
    require_fake_driver()
    worker = forked_worker(Node, "node", options, environment={"FAKE_CUDA_FREE_MIB": str(free_mib)})
    assert cleanup.enter_context(worker).call("apply", taken_by_registering) == taken_mib


@pytest.mark.parametrize("value", [8, 257, -1, "1 GiB"])
def test_a_size_beyond_the_limits_is_refused(value):
    with raises("INVALID_ARGUMENT", "0, or a number of MiB from 16 to 256"):
        tensorferry.Agent(staging_vram_mib=value)


def check_fallback(connect, route, direction, capfd, reason, words, piece=SMALL_PIECE, **options):
    link = connect(route, **options)
    assert [staged(move(link, direction, piece)) for _ in range(2)] == [(0, link.length)] * 2
    warnings = [line for line in capfd.readouterr().err.splitlines() if "slower" in line]
    assert len(warnings) == 1
    assert words in warnings[0]
    with raises("SLOW_PATH", words) as caught:
        move(connect(route, strict=True, **options), direction, piece)
    assert caught.value.reason == reason


@both_directions
class TestFallbacks:
    @on([RDMA, UNEXPORTABLE])
    @pytest.mark.parametrize("end", ["near", "far"])
    def test_with_the_setting_at_0(self, connect, route, direction, end, capfd):
        none = {"staging_vram_mib": 0}
        options = {"paths": "ucx" if route == RDMA else "cuda_ipc,shm"} | (
            none if end == "near" else {"far_options": none}
        )
        words = "at the peer, " * (end == "far") + "the setting staging_vram_mib is 0"
        check_fallback(connect, route, direction, capfd, Reason.NO_STAGING_VRAM, words, **options)

    @on([RDMA])
    def test_on_a_full_card(self, connect, route, direction, capfd):
        connect(route)  # This process has its buffer from here on.
        with mock.patch.dict(os.environ, FAKE_CUDA_FREE_MIB="10"):
            check_fallback(connect, route, direction, capfd, Reason.NO_STAGING_VRAM, "too little free VRAM")

    @on([RDMA])
    @pytest.mark.parametrize("refusal", ["gpu direct", "vram registration"])
    def test_without_gpudirect(self, connect, fabric, route, direction, refusal, capfd):
        fabric.refuse(refusal)
        check_fallback(connect, route, direction, capfd, Reason.NO_GPU_DIRECT, "no GPUDirect RDMA", PIECE)

    @on([RDMA])
    def test_kv_pieces_need_no_buffer(self, connect, route, direction):
        link = connect(route, strict=True, staging_vram_mib=0, far_options={"staging_vram_mib": 0})
        assert move(link, direction).staged_bytes == 0


@on([RDMA])
def test_vram_leaves_host_memory_again_once_it_can_be_registered(connect, fabric, route):
    fabric.refuse("vram registration")
    link = connect(route, log="off", far_options={"log": "off"})
    assert move(link, "read").host_staged_bytes == link.length
    fabric.refuse()
    eventually(lambda: move(link, "read").staged_bytes == 0)


@on([RDMA_DRAM])
@pytest.mark.parametrize("refusal", ["dram registration", "key unpacking", "remote access"])
def test_a_fabric_that_refuses_keys_leaves_tcp_and_says_why(connect, fabric, route, refusal, capfd):
    fabric.refuse(refusal)
    assert move(connect(route, paths="ucx,tcp"), "read").path == "tcp"
    assert "slower path tcp, because ucx is unusable" in capfd.readouterr().err


def read_for_ever(node, metadata):
    peer = node.agent.add_peer(metadata)
    lists = node.agent.prepare(node.regions[0].blocks(SMALL_PIECE)), peer.prepare(peer.regions[0].blocks(SMALL_PIECE))
    order = np.tile(np.arange(0, node.regions[0].length // SMALL_PIECE, 2), 2000)
    node.transfer = node.agent.read(*lists, order, order)


@on([RDMA, UNEXPORTABLE])
def test_a_frozen_reader_does_not_keep_others_from_being_served(connect, cleanup, route):
    link = connect(route, far_options={"staging_vram_mib": 16}, log="error")
    other = cleanup.enter_context(forked_worker(Node, "other", route.options))
    other.call("add", route.local, link.length)
    other.call("apply", read_for_ever, link.far.call("metadata"))
    eventually(lambda: other.call("contents").any())
    with frozen(other):
        link.transfer("read", SMALL_PIECE).post().wait(PATIENCE)
        assert np.array_equal(link.near.contents(), noise(1, link.length))
    other.kill()
    eventually(lambda: staged(move(link, "read", SMALL_PIECE)) == (link.length, 0))


@on([RDMA])
@both_directions
def test_within_a_host_rdma_comes_before_host_memory(connect, route, direction, capfd):
    unexportable = route._replace(local="private", remote="private")
    link = connect(unexportable, paths="cuda_ipc,shm,ucx", staging_vram_mib=0)
    assert [report.usable for report in link.peer.paths() if report.path == "ucx"] == [False]
    assert move(link, direction).path == "ucx"
    eventually(lambda: move(link, direction).staged_bytes == 0)  # Once the regions are registered.
    assert "slower path ucx, because cuda_ipc is unusable" in capfd.readouterr().err
