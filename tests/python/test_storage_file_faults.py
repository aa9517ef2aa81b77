"""Bad input, failing disks and tight limits on the file path."""

import contextlib
import ctypes
import errno
import gc
import os
import resource
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

import tensorferry
from boot_ids import NEW_MOUNTS
from buffers import KIB, MIB, HeldStream, noise, require_gpu
from harness import PATIENCE, Node, ending, eventually, open_descriptors, raises
from hosts import run
from seccomp import forbid
from storing import add, codes, each_its_own, move_pieces, whole
from tensorferry import StoredRun
from tensorferry.testing.worker import Worker


@pytest.fixture
def node(new_node):
    return new_node("keeper")


@pytest.fixture
def apart(cleanup):
    """Runs a function with a node in a process of its own."""
    return lambda function, *arguments: cleanup.enter_context(Worker(Node, "apart", {})).call(
        "apply", function, *arguments
    )


def test_what_is_no_file_is_refused_at_registration(node, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(tmp_path / "log", "ab") as appending:
        for file, code, cause in [
            (tmp_path / "missing", "NOT_FOUND", 'missing": No such file'),
            (tmp_path, "INVALID_ARGUMENT", "Is a directory"),
            (tmp_path / "pipe", "INVALID_ARGUMENT", 'pipe": it is neither a regular file'),
            (tmp_path / ("x" * 300), "INVALID_ARGUMENT", "too long"),
            ("", "INVALID_ARGUMENT", "not a path"),
            ("a\0b", "INVALID_ARGUMENT", "not a path"),
            (-1, "INVALID_ARGUMENT", "not a file descriptor"),
            (1_000_000, "INVALID_ARGUMENT", "descriptor 1000000.*Bad file descriptor"),
            (appending, "INVALID_ARGUMENT", "O_APPEND"),
        ]:
            with raises(code, cause):
                node.agent.register_file(file)
    with pytest.raises(TypeError, match="a path, a descriptor or an open file"):
        node.agent.register_file(None)
    assert sorted(os.listdir(tmp_path)) == ["log", "pipe"]


def test_bad_lists_are_refused_before_a_byte_moves(node, new_node, tmp_path):
    agent, region, path = node.agent, node.add("dram", 100, seed=1), tmp_path / "kv"
    file = agent.register_file(path, create=True)
    with raises("INVALID_ARGUMENT", "two pieces would both be written at offset 9"):
        move_pieces(agent, "write", region, file, [(0, 0, 10), (50, 9, 10)])
    with open(path, "rb") as reading:
        for read_only in (agent.register_file(path, read_only=True), agent.register_file(reading, direct=True)):
            with raises("INVALID_ARGUMENT", 'kv" is read-only'):
                whole(agent, "write", region, read_only)
    with raises("INVALID_ARGUMENT", "is read-only"):
        whole(agent, "read", agent.register(b"constant"), file)
    with raises("INVALID_ARGUMENT", "largest offset"):
        agent.prepare_stored(StoredRun(file, (1 << 63) - 1, 1))
    with raises("INVALID_ARGUMENT", "wraps around"):
        agent.prepare_stored(file.blocks(1 << 40, 1 << 40))
    stored, memory = agent.prepare_stored(file.blocks(10, 10)), agent.prepare(region.blocks(10))
    with raises("INVALID_ARGUMENT", "must be the remote list"):
        agent.read(stored, memory)
    with raises("INVALID_ARGUMENT", "remote index 10 at position 1"):
        agent.write(memory, stored, [0, 1], [0, 10])
    with raises("INVALID_ARGUMENT", "differ in length"):
        agent.write(agent.prepare(region), stored, None, [0])
    with raises("NOT_REGISTERED", "not registered with this agent"):
        new_node("other").agent.prepare_stored(file.blocks(1))
    with pytest.raises(TypeError, match="expected a StoredRun"):
        agent.prepare_stored(file)
    assert path.read_bytes() == b""


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("kind", ["shared", "vram"])
def test_each_file_has_its_own_outcome(node, tmp_path, kind, direct):
    lengths = {"whole": 8192, "short": 8191, "gone": 8192, "empty": 0, "long": 9000}
    for name, length in lengths.items():
        noise(1, 9000)[:length].tofile(tmp_path / name)
    files = [node.agent.register_file(tmp_path / name, direct=direct) for name in lengths]
    (tmp_path / "gone").unlink()
    transfer = each_its_own(node.agent, "read", add(node, kind, 5 * 8192), files)
    with raises("NOT_FOUND", 'file ".*/short" over file failed: it has 8191 bytes, but a piece ends at 8192.*3 of 5'):
        transfer.wait(PATIENCE)
    assert codes(transfer) == dict.fromkeys(["short", "gone", "empty"], "NOT_FOUND")
    assert "No such file" in str(transfer.failures()[files[2]])
    assert np.array_equal(node.contents().reshape(5, -1)[[0, 4]], [noise(1, 9000)[:8192]] * 2)


def test_a_descriptor_that_was_closed_and_reused_is_not_written(node, tmp_path):
    with open(tmp_path / "mine", "wb") as mine, open(tmp_path / "other", "wb") as other:
        file = node.agent.register_file(mine)
        os.dup2(other.fileno(), mine.fileno())
        with raises("STALE", "closed while it was registered"):
            whole(node.agent, "write", node.add("dram", 10), file).wait(PATIENCE)
    assert (tmp_path / "other").read_bytes() == b""


@pytest.mark.parametrize("how", ["cancel", "deregister memory", "deregister file", "deadline", "close"])
@pytest.mark.parametrize("direct", [False, True])
def test_stopped_means_stopped(node, tmp_path, how, direct):
    agent, path = node.agent, tmp_path / "kv"
    region = node.add("shared", MIB, seed=1)
    file = agent.register_file(path, create=True, direct=direct)
    lists = agent.prepare(region), agent.prepare_stored(file.blocks(MIB, 1 << 16))
    transfer = agent.write(*lists, np.zeros(1 << 16, int), notify="no", deadline=0.01 if how == "deadline" else None)
    code = {"deadline": "TIMEOUT", "cancel": "CANCELLED", "close": "CANCELLED"}.get(how, "STALE")
    {
        "cancel": lambda: transfer.cancel(PATIENCE),
        "deregister memory": lambda: agent.deregister(region, PATIENCE),
        "deregister file": lambda: agent.deregister(file, PATIENCE),
        "deadline": lambda: ending(transfer),
        "close": lambda: agent.close(PATIENCE),
    }[how]()
    node.fill(2)
    written = path.stat().st_size
    with raises(code, "write to the file"):
        transfer.wait(PATIENCE)
    assert codes(transfer) == {"kv": code}
    assert path.stat().st_size == written
    blocks = np.fromfile(path, np.uint8).reshape(-1, MIB)
    assert all(np.array_equal(block, noise(1, MIB)) for block in blocks if block.any())
    if how.startswith("deregister"):
        assert ending(transfer.post()) == "STALE"
        assert agent.notifications() == []


def test_a_transfer_that_never_began_lists_every_file(node, tmp_path):
    require_gpu()
    region, file = node.add("pinned", 10), node.agent.register_file(tmp_path / "kv", create=True)
    stream = HeldStream()  # Only now: a first registration loads the kernel, which would wait for this stream.
    transfer = whole(node.agent, "write", region, file, after=stream.handle)
    with raises("BUSY"):
        transfer.failures()
    transfer.cancel()
    stream.release()
    assert codes(transfer) == {"kv": "CANCELLED"}


def mount_own(kind, folder):
    """Before there is an agent, whose threads would stay in the old namespace."""
    if ctypes.CDLL(None).unshare(NEW_MOUNTS) != 0:
        return False
    with contextlib.suppress(subprocess.CalledProcessError):
        run("mount --make-rprivate /", f"mount -t {kind} -o size=1m none {folder}")
        return True
    return False


def fill_the_disk(_, folder, kind):
    if not mount_own("tmpfs", folder):
        return None
    node = Node("mounted", {})
    file = node.agent.register_file(folder / "kv", create=True)
    with raises("NO_SPACE", 'kv" over file failed: No space left'):
        whole(node.agent, "write", node.add(kind, 3 * MIB), file).wait(PATIENCE)
    (folder / "kv").unlink()
    whole(node.agent, "write", node.add(kind, 100 * KIB, seed=1), file).wait(PATIENCE)
    return (folder / "kv").read_bytes()


@pytest.mark.parametrize("kind", ["dram", "vram"])
def test_a_full_disk_is_an_error_until_there_is_room(apart, tmp_path, kind):
    if kind == "vram":
        require_gpu()
    if (stored := apart(fill_the_disk, tmp_path, kind)) is None:
        pytest.skip("needs the right to mount a file system")
    assert stored == noise(1, 100 * KIB).tobytes()


def go_without_direct_io(_, folder):
    if not mount_own("ramfs", folder):
        return None
    results = []
    for node in (Node("lenient", {}), Node("strict", {"strict": True})):
        file = node.agent.register_file(folder / node.agent.name, create=True, direct=True)
        transfers = [whole(node.agent, "write", node.add("shared", 8192, seed=1), file) for _ in range(2)]
        results.append({(ending(transfer), transfer.stats.indirect_bytes) for transfer in transfers})
    return results, (folder / "lenient").read_bytes()


def test_a_file_system_without_direct_io_warns_once_and_counts(apart, tmp_path, capfd):
    if (result := apart(go_without_direct_io, tmp_path)) is None:
        pytest.skip("needs the right to mount a file system")
    assert result == ([{("done", 8192)}, {("SLOW_PATH", 0)}], noise(1, 8192).tobytes())
    assert capfd.readouterr().err.count("transfers go without direct I/O") == 1


def lack_permission(node, folder):
    os.chdir(folder)
    (folder / "kv").touch(0o444)
    if os.geteuid() == 0:
        os.seteuid(65534)
    try:
        with raises("DENIED", 'kv": Permission denied'):
            node.agent.register_file(folder / "kv")
    finally:
        os.seteuid(os.getuid())
    return True


def test_no_permission_names_the_file(apart, tmp_path):
    assert apart(lack_permission, tmp_path)


def write_with_failing(node, path, call, durable):
    if not forbid([call], errno.EIO):
        return None
    file = node.agent.register_file(path, create=True, durable=durable)
    transfer = whole(node.agent, "write", node.add("dram", MIB), file)
    return ending(transfer), [str(error) for error in transfer.failures().values()]


@pytest.mark.parametrize(("call", "cause"), [("fdatasync", "Input/output"), ("fsync", "cannot flush its folder")])
def test_durable_is_not_done_unless_the_bytes_and_the_name_are_flushed(apart, tmp_path, call, cause):
    if (result := apart(write_with_failing, tmp_path / "kv", call, True)) is None:
        pytest.skip("this kernel does not let the test install a seccomp filter")
    assert result[0] == "SYSTEM"
    assert cause in result[1][0]
    assert apart(write_with_failing, tmp_path / "kv", call, False) == ("done", [])


def round_trip(node, path, forbidden):
    if forbidden and not forbid([forbidden]):
        return None
    file = node.agent.register_file(path, create=True, direct=True)
    whole(node.agent, "write", node.add("shared", 5 * MIB + 1, seed=1), file).wait(PATIENCE)
    transport = whole(node.agent, "read", node.add("shared", 5 * MIB + 1), file).wait(PATIENCE).transport
    return transport, np.array_equal(node.contents(1), noise(1, 5 * MIB + 1))


@pytest.mark.parametrize("forbidden", [None, "io_uring_setup", "io_uring_enter"])
def test_threads_take_over_where_io_uring_is_forbidden(apart, tmp_path, forbidden):
    if not forbidden and (problem := dict(tensorferry._core.optional_parts())["io_uring"]):
        pytest.skip(problem)
    if (result := apart(round_trip, tmp_path / "kv", forbidden)) is None:
        pytest.skip("this kernel does not let the test install a seccomp filter")
    assert result == ("threads" if forbidden else "io_uring", True)


def store_many(node, folder, count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    files = [node.agent.register_file(folder / str(index), create=True) for index in range(count)]
    each_its_own(node.agent, "write", node.add("dram", count * 16, seed=1), files).wait(PATIENCE)
    each_its_own(node.agent, "read", node.add("dram", count * 16), files).wait(PATIENCE)
    running = [whole(node.agent, "read", node.add("dram", 16), file) for file in files[:2000]]
    assert {ending(transfer) for transfer in running} == {"done"}
    for file in files:
        node.agent.deregister(file)
    return node.contents(1)


def test_50000_files_need_only_256_descriptors(apart):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:  # A disk may take minutes to delete them.
        assert np.array_equal(apart(store_many, Path(folder), 50_000), noise(1, 50_000 * 16))


def leftovers(_, tmp_path):
    def counts():
        gc.collect()
        return open_descriptors(), len(os.listdir("/proc/self/task"))

    before = counts()
    for _ in range(3):
        with tensorferry.Agent(paths="file") as agent:
            file = agent.register_file(tmp_path / "kv", create=True, direct=True)
            whole(agent, "write", agent.register(noise(1, 9 * MIB + 1)), file).wait(PATIENCE)
        with raises("RELEASED"):
            agent.register_file(tmp_path / "kv")
    del agent, file
    eventually(lambda: counts()[1] == before[1])  # A thread stays listed for a moment after it was joined.
    return counts()[0] - before[0]


def test_closing_gives_back_every_descriptor_and_thread(apart, tmp_path):
    assert apart(leftovers, tmp_path) == 0


def peak_growth(node, path, kind):
    region = node.add(kind, 4 * MIB + 1, seed=1)
    file = node.agent.register_file(path, create=True, direct=True)
    lists = node.agent.prepare(region), node.agent.prepare_stored(file.blocks(region.length, 64))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    node.agent.write(*lists, np.zeros(64, int)).wait(PATIENCE)
    path.unlink()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * KIB


@pytest.mark.parametrize("kind", ["dram", "vram"])
def test_staging_does_not_grow_with_the_transfer(apart, tmp_path, kind):
    if kind == "vram":
        require_gpu()
    assert apart(peak_growth, tmp_path / "kv", kind) < 64 * MIB
