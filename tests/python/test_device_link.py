"""Kernels that write into a peer's VRAM, over mapped and network links, by the library's calls and by NIXL's."""

import ctypes
import os
import shutil
import subprocess
from pathlib import Path

import nixl._bindings as nixl
import numpy as np
import pytest

import tensorferry
from buffers import Buffer, require_gpu, require_real_gpu
from device_links import (
    BAD_ARGUMENT,
    BLOCK,
    FAILED,
    LENGTH,
    LEVELS,
    NIXL_ERR_BACKEND,
    NIXL_IN_PROG,
    NIXL_SUCCESS,
    OK,
    ROOT,
    TIMEOUT,
    WARP,
    WORDS,
    Kind,
    Side,
    Step,
    compile_kernel,
    initial_bytes,
    nvcc,
)
from fake_fabric import FAKE_UCX, FAR_PORTS, NEAR_PORTS, using_ports
from forked_workers import forked_worker
from harness import EFA_ROUTES, REORDERING_ROUTES, Route, eventually, on
from library_threads import assert_wakes_link_threads
from tensorferry.testing.gpu import first_gpu

LOCAL, IPC = Route("local", "vram", "vram"), Route("cuda_ipc", "vram", "chunked")
UCX, EFA = REORDERING_ROUTES[1], EFA_ROUTES[1]
NEAR_SEED, FAR_SEED = 1, 2


@pytest.fixture
def sides(cleanup, route, monkeypatch):
    """Makes a near and a far side, and opens the near one's views."""
    require_gpu()

    def make(near_kind=route.local, far_kind=route.remote, timeout=30):
        settings = {"TENSORFERRY_PATHS": route.path, "TENSORFERRY_TIMEOUT": str(timeout)}
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        if route == LOCAL:
            far = Side("far", far_kind, FAR_SEED)
            cleanup.callback(far.close)
        else:
            environment = settings | (using_ports(FAR_PORTS) if route.is_on_fake_fabric else {})
            far = cleanup.enter_context(forked_worker(Side, "far", far_kind, FAR_SEED, environment=environment))
        near = Side("near", near_kind, NEAR_SEED)
        cleanup.callback(near.close)
        near.entry = near.meet(*far.call("introduction"))
        near.open([near.entry])
        return near, far

    return make


def word_at(contents, offset):
    return int(contents[offset : offset + 8].view(np.uint64)[0])


@on([LOCAL, IPC, UCX, EFA])
def test_random_puts_and_signals_take_effect_in_order(sides, route, fabric):
    near, far = sides()
    assert (near.run(Step(Kind.POINTER)) == [0]) == route.is_on_fake_fabric
    random = np.random.default_rng(0)
    source, expected, steps = initial_bytes(NEAR_SEED), initial_bytes(FAR_SEED), []
    for _ in range(120):  # In so little room that most overlap.
        unit = int(random.choice([1, 16]))
        offset, start, length = (unit * int(each) for each in random.integers(4096 // unit, size=3))
        if random.integers(3) == 0:
            steps.append(Step(Kind.SIGNAL, offset=offset // 8 * 8, operand=start))
            expected[offset // 8 * 8 :][:8] = np.array([start], np.uint64).view(np.uint8)
        else:
            steps.append(Step(Kind.PUT, int(random.choice(LEVELS)), 0, offset, start, length))
            expected[offset : offset + length] = source[start : start + length]
    results = near.run(*steps, Step(Kind.FLUSH))
    assert results == [NIXL_IN_PROG if step.kind == Kind.PUT else OK for step in steps] + [OK]
    np.testing.assert_array_equal(far.call("contents"), expected)
    assert fabric is None or fabric.bytes_written > sum(step.length for step in steps)


@on([IPC, UCX, EFA])
def test_a_peers_kernel_sees_each_put_before_its_signal(sides, route):
    """The far kernel sends each block straight back, so one that it read too early comes back wrong."""
    near, far = sides()
    far.call("open", [far.call("meet", *near.introduction())])
    size, echoes = 1024, LENGTH // 2
    here, there = [], []
    for number in range(1, 25):
        at = number * size
        here += [
            Step(Kind.PUT, WARP, 0, at, at, size),
            Step(Kind.SIGNAL, operand=number),
            Step(Kind.WAIT, operand=number),
        ]
        there += [Step(Kind.WAIT, operand=number), Step(Kind.PUT, BLOCK, 0, echoes + at, at, size)]
        there += [Step(Kind.SIGNAL, operand=number)]
    far.begin("run", *there, Step(Kind.FLUSH))
    results = near.run(*here)
    assert (far.result()[-1], results[2::3]) == (OK, 24 * [OK])
    far.call("release")
    contents = near.contents()
    np.testing.assert_array_equal(contents[echoes + size :][: 24 * size], contents[size:][: 24 * size])


@on([IPC, UCX])
def test_additions_count_once_for_each_level_and_outrun_the_queue(sides, route):
    near, far = sides()
    steps = [Step(Kind.ADD, level, offset=8, operand=10**level) for level in LEVELS]
    steps += [Step(Kind.ADD, offset=16, operand=3, repeats=10_000)]
    steps += [Step(Kind.PUT_AND_POLL, level, 0, WORDS * (level + 1), WORDS, WORDS) for level in LEVELS]
    assert near.run(*steps) == 4 * [NIXL_IN_PROG] + 3 * [NIXL_SUCCESS]
    contents = far.call("contents")
    assert (word_at(contents, 8), word_at(contents, 16)) == (111, 30_000)
    np.testing.assert_array_equal(contents[WORDS : 4 * WORDS], np.tile(initial_bytes(NEAR_SEED)[WORDS:][:WORDS], 3))


@on([EFA])
def test_an_addition_on_efa_fails_by_name(sides, route, caplog):
    near, _ = sides()
    assert near.run(Step(Kind.ADD, operand=1), Step(Kind.FLUSH))[1] == FAILED
    near.release()
    assert "EFA has no atomic addition" in caplog.text


@on([UCX])
def test_release_delivers_what_is_queued(sides, route):
    near, far = sides()
    near.run(Step(Kind.PUT, length=LENGTH))
    near.release()
    np.testing.assert_array_equal(far.call("contents"), initial_bytes(NEAR_SEED))


@on([LOCAL, UCX])
def test_bad_arguments_write_nothing_and_the_next_call_works(sides, route, caplog):
    near, far = sides(timeout=0.5 if route == LOCAL else 30)
    near.open([(0, 0, 0, "NULL_AGENT"), near.entry])
    bad = [
        Step(Kind.PUT, window=0, length=1),
        Step(Kind.PUT, window=2, length=1),
        Step(Kind.PUT, BLOCK, 1, offset=LENGTH - 1, length=2),
        Step(Kind.PUT, window=1, offset=2**64 - 1, length=2),
        Step(Kind.PUT_AND_POLL, window=1, operand=LENGTH - 1, length=2),
        Step(Kind.ADD, window=1, offset=4, operand=1),
    ]
    assert near.run(*bad) == len(bad) * [NIXL_ERR_BACKEND]
    bad = [Step(Kind.SIGNAL, window=1, offset=LENGTH), Step(Kind.FLUSH, window=2), Step(Kind.WAIT, window=1, offset=1)]
    assert near.run(*bad, Step(Kind.POINTER)) == len(bad) * [BAD_ARGUMENT] + [0]
    assert route != LOCAL or near.run(Step(Kind.WAIT, window=1, operand=1)) == [TIMEOUT]
    assert near.run(Step(Kind.SIGNAL, window=1, operand=7), Step(Kind.FLUSH, window=1)) == [OK, OK]
    expected = initial_bytes(FAR_SEED)
    expected[0] = 7
    np.testing.assert_array_equal(far.call("contents"), expected)
    near.release()
    assert "bytes outside its window" in caplog.text


@on([LOCAL])
def test_views_of_what_cannot_be_written_are_refused(sides, route):
    near, _ = sides()
    address, length, _, name = near.entry
    for entries, kind, error, words in (
        ([near.entry, (address + 1, length, 0, name)], "VRAM", "NotFound", "window 1: .* no one writable region"),
        ([(address, length, 0, "nobody")], "VRAM", "NotFound", "is not loaded"),
        ([near.entry], "DRAM", "NotSupported", "is of VRAM"),
        (4097 * [near.entry], "VRAM", "Backend", "the limit is 4096"),
    ):
        with pytest.raises(getattr(nixl, f"nixl{error}Error"), match=words):
            near.agent.prep_mem_view(near.agent.get_remote_descs(entries, kind))


@on([Route("tcp", "vram", "vram")])
def test_a_path_that_kernels_cannot_use_is_refused_by_name(sides, route):
    with pytest.raises(nixl.nixlBackendError, match=r'device link to "far" failed.*tcp: kernels cannot use it'):
        sides()


@on([IPC, UCX])
def test_a_wait_ends_when_the_peer_dies(sides, route):
    near, far = sides()
    far.kill()
    assert near.run(Step(Kind.WAIT, operand=1)) == [FAILED]


@on([IPC])
def test_a_mapped_window_holds_up_its_deregistration_until_it_is_released(sides, route):
    near, far = sides()
    far.begin("deregister")
    eventually(lambda: near.run(Step(Kind.FLUSH)) == [FAILED])
    with pytest.raises(TimeoutError):
        far.result(timeout=0.1)
    near.release()
    far.result()


@on([UCX, EFA])
def test_deregistration_stops_a_writer_over_the_network(sides, route):
    near, far = sides()
    far.call("deregister")
    assert near.run(Step(Kind.PUT_AND_POLL, length=LENGTH)) == [NIXL_ERR_BACKEND]
    np.testing.assert_array_equal(far.call("contents"), initial_bytes(FAR_SEED))


@on([IPC, UCX])
def test_replacing_the_memory_under_a_window_fails_the_link(sides, route):
    near, far = sides(far_kind="chunked")
    far.call("replace_memory", 3)
    assert near.run(Step(Kind.WAIT, operand=1)) == [FAILED]


@on([UCX])
def test_a_put_reads_the_memory_that_is_under_its_source_now(sides, route):
    near, far = sides(near_kind="chunked")
    for seed in (3, 4):
        near.replace_memory(seed)
        assert near.run(Step(Kind.PUT_AND_POLL, length=LENGTH)) == [NIXL_SUCCESS]
        np.testing.assert_array_equal(far.call("contents"), initial_bytes(seed))
    near.deregister()  # The link lets go of its source.


@on([UCX])
def test_a_source_that_is_not_registered_fails_the_link(sides, route, cleanup, caplog):
    near, _ = sides()
    other = Buffer("vram", WORDS)
    cleanup.callback(other.free)
    assert near.run(Step(Kind.PUT_FROM_ADDRESS, operand=other.address, length=8), Step(Kind.FLUSH)) == [OK, FAILED]
    near.release()
    assert "no one region of its GPU" in caplog.text


@on([UCX])
@pytest.mark.parametrize("how", ["silently", "with errors"])
def test_a_dead_rail_fails_the_link_by_the_deadline(sides, route, fabric, how):
    near, _ = sides(timeout=3)
    fabric.ports[NEAR_PORTS[0]].cut(how)
    assert near.run(Step(Kind.ADD, operand=1, repeats=70_000), Step(Kind.FLUSH))[1] == FAILED


@on([UCX])
def test_a_queue_that_stays_full_is_reported(sides, route, caplog):
    near, _ = sides(timeout=2)
    # As if other threads had taken a whole queue of tickets, and had stalled.
    tickets = np.array([4096], np.uint64)
    first_gpu().copy(near.views[1] + 32, tickets.ctypes.data, 8)
    assert near.run(Step(Kind.SIGNAL, repeats=3), Step(Kind.FLUSH)) == [FAILED, FAILED]
    near.release()
    assert "stayed full" in caplog.text


@on([UCX])
def test_a_failed_registration_is_named(sides, route, fabric):
    fabric.refuse("gpu direct")
    with pytest.raises(nixl.nixlBackendError, match="NIC cannot reach VRAM"):
        sides()


def own_library():
    (library,) = Path(tensorferry.__file__).parent.glob("libtensorferry.so*")
    return library


@on([UCX])
def test_wake_ends_the_threads_nap(route, monkeypatch):
    require_gpu()
    monkeypatch.setenv("TENSORFERRY_PATHS", "ucx")
    ctypes.CDLL(str(own_library()), ctypes.RTLD_GLOBAL)
    calls = ctypes.CDLL(f"{FAKE_UCX}/libdevice_link_calls.so")
    calls.open_link.restype = ctypes.c_void_p
    buffer = Buffer("vram", LENGTH)
    link = ctypes.c_void_p(calls.open_link(ctypes.c_void_p(buffer.address), ctypes.c_uint64(LENGTH)))
    try:
        assert_wakes_link_threads(lambda: calls.wake_link(link))
    finally:
        calls.close_link(link)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_compiles_every_call_and_the_example():
    assert b"test_device_link" in compile_kernel()
    nvcc(ROOT / "examples/device_link.cu", "-std=c++20", "-ptx", "-o", os.devnull)


def test_the_example_runs(tmp_path):
    require_real_gpu()
    library = own_library()
    linking = "-Xlinker", library, f"-Xlinker=-rpath,{library.parent}"
    nvcc(ROOT / "examples/device_link.cu", "-std=c++20", "-o", tmp_path / "example", *linking)
    assert "all 262144 values arrived" in subprocess.check_output([tmp_path / "example"], text=True)
