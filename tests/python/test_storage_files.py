"""The file path moves the right bytes, and only those."""

import asyncio
import os
import stat
import time

import numpy as np
import pytest

import tensorferry
from buffers import KIB, KINDS, MIB, HeldStream, noise, require_gpu
from harness import PATIENCE, raises
from storing import add, copy_pieces, each_its_own, move_pieces, random_pieces, whole

either_way = pytest.mark.parametrize("direct", [False, True], ids=["cached", "direct"])


@pytest.fixture
def node(new_node):
    return new_node("keeper", paths="file")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "kv"


def require_direct_io(folder):
    try:
        os.close(os.open(folder / "probe", os.O_CREAT | os.O_RDWR | os.O_DIRECT))
    except OSError:
        pytest.skip("the file system of the temporary folder has no direct I/O")


@either_way
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_pieces_of_any_size_and_alignment_go_out_and_come_back(node, path, kind, direct, seed):
    pieces, before = random_pieces(seed, 5 * MIB, gaps=True), noise(7, 10 * MIB + 3)
    before.tofile(path)
    file = node.agent.register_file(path, direct=direct)
    stats = move_pieces(node.agent, "write", add(node, kind, 10 * MIB, seed=1), file, pieces)
    assert (stats.path, stats.bytes) == ("file", sum(piece[2] for piece in pieces))
    stored = np.fromfile(path, np.uint8)
    assert np.array_equal(stored, copy_pieces(noise(1, 10 * MIB), before, pieces, "write"))

    move_pieces(node.agent, "read", add(node, kind, 10 * MIB, seed=2), file, pieces)
    assert np.array_equal(node.contents(1), copy_pieces(stored, noise(2, 10 * MIB), pieces, "read"))


@either_way
@pytest.mark.parametrize("kind", ["shared", "vram"])
@pytest.mark.parametrize("length", [1, 4095, 4096, 4097, 3 * MIB + 1])
def test_a_new_file_holds_the_bytes_and_nothing_else(node, path, kind, direct, length):
    file = node.agent.register_file(path, create=True, direct=direct, durable=True)
    whole(node.agent, "write", add(node, kind, length, seed=1), file).wait(PATIENCE)
    assert path.read_bytes() == noise(1, length).tobytes()
    assert os.listdir(path.parent) == [path.name]
    whole(node.agent, "read", add(node, kind, length), file).wait(PATIENCE)
    assert np.array_equal(node.contents(1), noise(1, length))


@pytest.mark.parametrize(
    ("at", "offset", "length", "indirect"),
    [(0, 0, 8192, 0), (1, 0, 8192, 8192), (0, 1, 8192, 8192), (0, 0, 8191, 8191)],
    ids=["aligned", "address", "offset", "length"],
)
def test_direct_io_counts_what_it_had_to_align(node, path, at, offset, length, indirect):
    require_direct_io(path.parent)
    region = node.add("shared", MIB, seed=1)
    file = node.agent.register_file(path, create=True, direct=True)
    for direction in ("write", "read"):
        assert move_pieces(node.agent, direction, region, file, [(at, offset, length)]).indirect_bytes == indirect
    assert path.read_bytes() == bytes(offset) + noise(1, MIB)[at : at + length].tobytes()


def test_direct_transfers_that_share_blocks_keep_each_others_bytes(node, path):
    region = node.add("dram", 500 * 5000, seed=1)
    file = node.agent.register_file(path, create=True, direct=True)
    lists = node.agent.prepare(region.blocks(5000)), node.agent.prepare_stored(file.blocks(5000, 500))
    for transfer in [node.agent.write(*lists, [index], [index]) for index in np.random.default_rng(0).permutation(500)]:
        transfer.wait(PATIENCE)
    assert np.array_equal(np.fromfile(path, np.uint8), node.contents())


@pytest.mark.parametrize("flags", [0, os.O_DIRECT], ids=["cached", "O_DIRECT"])
@either_way
def test_a_descriptor_stays_the_callers(node, path, flags, direct):
    require_direct_io(path.parent)
    descriptor = os.open(path, os.O_CREAT | os.O_RDWR | flags)
    file = node.agent.register_file(descriptor, direct=direct, durable=True)
    stats = whole(node.agent, "write", node.add("dram", 10_001, seed=1), file).wait(PATIENCE)
    assert stats.indirect_bytes == (10_001 if flags or direct else 0)
    node.agent.deregister(file)
    assert (file.name, os.lseek(descriptor, 0, os.SEEK_CUR)) == (str(path), 0)
    os.close(descriptor)
    assert path.read_bytes() == noise(1, 10_001).tobytes()


def test_dram_and_vram_mix_in_one_transfer(node, path):
    regions = [add(node, kind, MIB + 7, seed) for seed, kind in enumerate(["dram", "vram", "pinned", "chunked"])]
    file = node.agent.register_file(path, create=True)
    node.agent.write(node.agent.prepare(regions), node.agent.prepare_stored(file.blocks(MIB + 7, 4))).wait(PATIENCE)
    assert np.array_equal(np.fromfile(path, np.uint8), np.concatenate([noise(seed, MIB + 7) for seed in range(4)]))


def test_indices_pick_blocks_of_a_huge_sparse_file_and_reads_may_repeat(node, path):
    region, far = node.add("dram", 16 * KIB, seed=1), [1 << 28, 3, (1 << 28) + 1, 0]
    blocks = node.agent.prepare_stored(node.agent.register_file(path, create=True).blocks(4 * KIB, 1 << 29))
    node.agent.write(node.agent.prepare(region.blocks(4 * KIB)), blocks, None, far).wait(PATIENCE)
    target = node.agent.prepare(node.add("dram", 12 * KIB).blocks(4 * KIB))
    node.agent.read(target, blocks, None, [1 << 28, 0, 1 << 28]).wait(PATIENCE)
    assert np.array_equal(node.contents(1).reshape(3, -1), node.contents(0).reshape(4, -1)[[0, 3, 0]])


def test_a_path_means_the_file_that_is_there_now(node, path, monkeypatch):
    monkeypatch.chdir(path.parent)
    region, file = node.add("dram", 100), node.agent.register_file(path.name, create=True)
    monkeypatch.chdir("/")
    noise(1, 100).tofile(path.with_name("new"))
    path.with_name("new").replace(path)
    whole(node.agent, "read", region, file).wait(PATIENCE)
    assert np.array_equal(node.contents(), noise(1, 100))
    path.unlink()
    with raises("NOT_FOUND", "No such file"):
        whole(node.agent, "read", region, file).wait(PATIENCE)
    whole(node.agent, "write", region, file).wait(PATIENCE)
    assert path.read_bytes() == noise(1, 100).tobytes()


def test_names_need_not_be_text(node, tmp_path):
    path = os.fsencode(tmp_path) + b"/caf\xe9 \n'\""
    file = node.agent.register_file(path, create=True)
    whole(node.agent, "write", node.add("dram", 10, seed=1), file).wait(PATIENCE)
    assert os.fsencode(file.name) == path
    assert tensorferry.query_file(path).size == 10


def test_queries_see_the_present(path):
    assert tensorferry.query_file(path) is None
    path.write_bytes(b"abc")
    size, modified, mode = tensorferry.query_file(path)
    assert (size, stat.S_ISREG(mode)) == (3, True)
    assert modified == pytest.approx(time.time(), abs=PATIENCE)
    assert tensorferry.query_file(path / "below") is None
    path.unlink()
    assert tensorferry.query_file(path) is None


def test_a_write_waits_for_its_stream_and_notifies_after_the_last_byte(node, path):
    require_gpu()
    region, stream = node.add("pinned", MIB, seed=1), HeldStream()
    file = node.agent.register_file(path, create=True)
    transfer = whole(node.agent, "write", region, file, after=stream.handle, notify="saved")
    node.fill(2)
    stream.release()
    assert node.agent.notifications(PATIENCE) == [("keeper", b"saved")]
    assert path.read_bytes() == noise(2, MIB).tobytes()
    assert asyncio.run(asyncio.wait_for(transfer, PATIENCE)).path == "file"


def test_transfers_can_be_posted_again_at_either_priority(node, tmp_path):
    files = [node.agent.register_file(tmp_path / str(index), create=True) for index in range(20)]
    transfer = each_its_own(node.agent, "write", node.add("dram", 20 * 64 * KIB), files)
    for seed, priority in enumerate(["bulk", "normal"]):
        transfer.wait(PATIENCE)
        node.fill(seed)
        transfer.post(priority=priority).wait(PATIENCE)
        assert b"".join((tmp_path / str(index)).read_bytes() for index in range(20)) == node.contents().tobytes()
        assert transfer.failures() == {}


def test_a_list_of_paths_to_peers_leaves_storage_allowed(new_node, path):
    assert new_node("a", paths="tcp").agent.register_file(path, create=True).name == str(path)
    with raises("NO_PATH", "neither file nor gds"):
        new_node("b", paths="tcp, S3").agent.register_file(path)
    with raises("NO_PATH", "does not allow s3"):
        new_node("c", paths="file").agent.open_bucket("bucket", endpoint="http://127.0.0.1:1")
