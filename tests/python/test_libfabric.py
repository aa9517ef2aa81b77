"""What is special about the libfabric path. The conformance suites cover the rest."""

import re
import subprocess
from pathlib import Path

import pytest

from buffers import KIB, MIB
from doctor_harness import NO_GPU, doctor, doctor_on
from harness import EFA_ROUTES, LIBFABRIC_SHM, Node, Route, eventually, on, raises, require_libfabric
from hosts import start_isolated
from kv_moves import both_directions, move, staged
from tensorferry import Reason, _core
from tensorferry.testing.worker import Worker
from test_doctor_hosts import Listener
from test_doctor_machine import Machine
from test_forked_paths import in_child, read, read_with_a_new_agent
from test_ucx import hooks, read_from

OVER_TCP = Route("libfabric", "dram", "dram", "fi_tcp")
EFA_DRAM, EFA_VRAM = EFA_ROUTES


@pytest.fixture(autouse=True)
def libfabric():
    require_libfabric()


@pytest.fixture
def no_efa():
    if _core.efa_ports():
        pytest.skip("this machine has EFA devices")


@pytest.fixture
def process(cleanup):
    def start(paths="libfabric", seed=None, **environment):
        worker = cleanup.enter_context(Worker(Node, "fresh", {"paths": paths}, environment=environment))
        worker.call("add", "dram", 4 * MIB, seed)
        return worker

    return start


@pytest.fixture
def owner(new_node, monkeypatch):
    def start(provider):
        monkeypatch.setenv("FI_PROVIDER", provider)
        node = new_node("owner", log="error")
        node.add("dram", 4 * MIB, seed=1)
        return node.metadata()

    return start


def report_on(node, metadata):
    report = next(each for each in node.agent.add_peer(metadata).paths() if each.path == "libfabric")
    return report.usable, report.reason_code, report.reason


def mapped_files(node, name):
    return set(re.findall(rf"/\S*{name}\S*", Path("/proc/self/maps").read_text()))


def thread_names(node):
    return sorted(file.read_text() for file in Path("/proc/self/task").glob("*/comm"))


def test_over_tcp_it_is_a_slow_path(connect, capfd):
    link = connect(OVER_TCP)
    assert [move(link, "read").transport for _ in range(2)] == ["tcp/lo"] * 2
    assert capfd.readouterr().err.count("slower path libfabric over tcp/lo") == 1
    with raises("SLOW_PATH", "libfabric over tcp/lo.*FI_PROVIDER"):
        move(connect(OVER_TCP, strict=True), "read")
    assert move(connect(OVER_TCP, paths="libfabric,tcp"), "read").path == "tcp"


@both_directions
def test_the_tcp_provider_reads_large_pieces_in_place_and_small_ones_packed(connect, direction):
    link = connect(OVER_TCP, log="error")
    eventually(lambda: move(link, direction).staged_bytes == 0)
    assert staged(move(link, direction, 512)) == (0, link.length)


@on([Route("libfabric", "vram", "chunked", "fi_tcp"), Route("libfabric", "pinned", "vram", "fi_shm")])
@both_directions
def test_providers_without_rdma_stage_vram_in_host_memory(connect, route, direction):
    link = connect(route, 12 * MIB, log="error")
    assert staged(move(link, direction, MIB)) == (0, link.length)


@on([OVER_TCP, LIBFABRIC_SHM, EFA_DRAM])
def test_links_that_are_given_up_at_any_stage_of_connecting_harm_no_other(connect, route):
    link = connect(route, 256 * KIB, log="error", far_options={"log": "error"})
    metadata = link.far.call("metadata")
    for pause in range(100):
        link.agent.remove_peer(link.peer)
        link.peer = link.agent.add_peer(metadata)
        link.agent.notifications(pause * 5e-5)
    assert move(link, "read").path == "libfabric"


def test_without_efa_it_is_not_loaded_and_is_no_fallback(no_efa, process, capfd):
    near, far = process("all", TENSORFERRY_STRICT="1"), process("all", 1)
    assert near.call("apply", read_from, far.call("metadata")) == ""
    usable, code, reason = near.call("apply", report_on, far.call("metadata"))
    assert (usable, code, reason) == (False, Reason.NO_LIBFABRIC_PROVIDER, "this process has access to no EFA device")
    assert not near.call("apply", mapped_files, "libfabric.so")

    # This pair does fall to tcp, but not from libfabric.
    near, far = process("all"), process("tcp,ucx,libfabric", 1)
    near.call("apply", read_from, far.call("metadata"))
    assert "libfabric" not in capfd.readouterr().err


def fake_library(folder, source):
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", folder / "libfabric.so.1"], input=source, text=True, check=True)


@pytest.mark.parametrize(
    ("source", "provider", "code", "cause"),
    [
        (None, "tcp", "LIBFABRIC_MISSING", "libfabric is not installed.*TENSORFERRY_LIBFABRIC_LIBRARY"),
        ("int other;", "tcp", "LIBFABRIC_MISSING", "is no libfabric, since it lacks fi_version"),
        ("int fi_version() { return 0x10011; }", "tcp", "LIBFABRIC_MISSING", "libfabric 1.17 at .* older than 2.1"),
        ("", None, "NO_LIBFABRIC_PROVIDER", "finds no EFA device; give the process one.*FI_PROVIDER=tcp"),
        ("", "verbs", "NO_LIBFABRIC_PROVIDER", "no usable provider for FI_PROVIDER=verbs; unset it"),
    ],
    ids=["absent", "another library", "too old", "no device", "another provider"],
)
def test_what_is_missing_is_named_at_either_end_and_the_next_path_works(
    no_efa, process, owner, new_node, tmp_path, source, provider, code, cause, capfd
):
    if source:
        fake_library(tmp_path, source)
    environment = {} if source == "" else {"TENSORFERRY_LIBFABRIC_LIBRARY": str(tmp_path)}
    lacking = process("libfabric,tcp", **environment, **({"FI_PROVIDER": provider} if provider else {}))
    assert lacking.call("apply", read_from, owner("tcp")) == ""
    assert re.search(f"slower path tcp, because libfabric is unusable: .*{cause}", capfd.readouterr().err)
    usable, found, reason = report_on(new_node("near", paths="libfabric"), lacking.call("metadata"))
    assert (usable, found.name) == (False, code)
    assert re.match(f"at the peer, .*{cause}", reason)


def test_ends_with_different_providers_are_told_so(process, owner):
    usable, code, reason = process(FI_PROVIDER="shm").call("apply", report_on, owner("tcp"))
    assert (usable, code) == (False, Reason.NO_LIBFABRIC_PROVIDER)
    assert "give both ends the same libfabric and FI_PROVIDER" in reason


@pytest.mark.parametrize("provider", ["tcp", "shm"])
def test_it_leaves_no_signal_handler_allocator_hook_thread_or_file(process, owner, provider):
    metadata = owner(provider)
    near = process()
    before = near.call("apply", hooks), near.call("apply", thread_names)
    assert near.call("apply", read_from, metadata).startswith(provider)
    assert (near.call("apply", hooks), near.call("apply", thread_names)) == before
    assert not list(Path("/dev/shm").glob(f"{near.process.pid}:*"))


def fork_around_libfabric(node, metadata):
    both = {"paths": "libfabric,tcp"}
    node.add("dram", MIB)
    before = in_child(read_with_a_new_agent, metadata, both)[0]
    read(node, metadata)
    path, reasons = in_child(read_with_a_new_agent, metadata, both)
    return before, path, reasons["libfabric"], read(node, metadata)[0]


def test_a_child_has_libfabric_unless_its_parent_has_used_it(new_node, monkeypatch):
    monkeypatch.setenv("FI_PROVIDER", "shm")
    owner = new_node("owner", log="error")
    owner.add("dram", MIB, 1)
    with Worker(Node, "parent", {"paths": "libfabric"}) as parent:
        before, after, reason, in_parent = parent.call("apply", fork_around_libfabric, owner.metadata())
    assert (before, after, in_parent) == ("libfabric", "tcp", "libfabric")
    assert "forked while its parent used libfabric" in reason


class TestOnEfa:
    @on([EFA_VRAM])
    @both_directions
    def test_small_pieces_are_staged_in_vram(self, connect, route, direction):
        link = connect(route, strict=True)
        assert staged(move(link, direction, 2 * KIB)) == (link.length, 0)

    @on([EFA_DRAM])
    def test_a_piece_longer_than_the_cards_longest_read_moves_in_place(self, connect, fabric, route):
        link = connect(route, 8 * MIB, strict=True)
        eventually(lambda: move(link, "read", 8 * MIB).staged_bytes == 0)
        before = fabric.reads, fabric.bytes_read
        move(link, "read", 8 * MIB)
        assert fabric.reads - before[0] >= 3
        assert fabric.bytes_read - before[1] == link.length

    @on([EFA_VRAM])
    @pytest.mark.parametrize(
        ("lack", "cause"), [("gpu direct", "built without CUDA"), ("vram registration", "cannot register VRAM")]
    )
    def test_vram_that_the_card_cannot_reach_is_a_fallback(self, connect, fabric, route, lack, cause, capfd):
        fabric.refuse(lack)
        link = connect(route)
        assert staged(move(link, "read")) == (0, link.length)
        assert re.search(f"no GPUDirect RDMA: libfabric .*{cause}", capfd.readouterr().err)
        with raises("SLOW_PATH", "no GPUDirect RDMA"):
            move(connect(route, strict=True), "read")

    @on([EFA_DRAM])
    def test_the_doctor_counts_it_as_rdma_between_hosts(self, cleanup, route):
        environment = {"TENSORFERRY_PATHS": "libfabric,ucx,tcp", **NO_GPU}
        listener = Listener(environment)
        cleanup.callback(listener.stop)
        visit = doctor("--peer", listener.announced["address"], "--json", "--require", "rdma", **environment)
        assert (visit.status, visit.statuses["ucx"]) == (0, "skipped")
        assert visit.about("rdma").startswith("ok: carries DRAM over efa-direct/nic0")

    @on([EFA_DRAM])
    def test_it_is_the_default_and_the_doctor_says_so(self, cleanup, tmp_path, route):
        machine = start_isolated(cleanup, Machine, tmp_path)
        machine.call("open_up")
        for number, is_given in enumerate((True, False)):
            machine.call("add_efa", f"rdmap{number}s0", f"pci0000:00/root1/0000:0{number}:00.0", is_given)
        assert machine.call("apply", default_path_to_a_peer_without_shm) == (
            "libfabric",
            "efa-direct/nic0,efa-direct/nic1",
        )
        visit = doctor_on(machine, "--json", **NO_GPU)
        assert visit.about("EFA").startswith("ok: this process may open 1 of 2 devices: rdmap0s0")
        assert "its usable providers: efa" in visit.about("libfabric")
        assert visit.about("rdma").startswith("ok: carries DRAM over efa-direct/nic0")
        required = doctor_on(machine, "--require", "rdma,libfabric", TENSORFERRY_PATHS="shm,libfabric", **NO_GPU)
        assert required.status == 0, required.errors

        lacking = doctor_on(machine, "--json", "--require", "rdma", TENSORFERRY_LIBFABRIC_LIBRARY="/none", **NO_GPU)
        assert re.match("warning: .*rc_fake.*libfabric is not installed.* -> Install", lacking.about("rdma"))


def default_path_to_a_peer_without_shm(host):
    near, far = Node("near", {"log": "error"}), Node("far", {"paths": "libfabric,ucx,tcp"})
    near.add("dram", 4 * MIB)
    far.add("dram", 4 * MIB, 1)
    transport = read_from(near, far.metadata())
    return next(each.path for each in near.agent.add_peer(far.metadata()).paths() if each.usable), transport


class TestTheDoctor:
    def test_without_efa_the_path_is_skipped_unless_it_is_required(self, no_efa):
        visit = doctor("--json", **NO_GPU)
        assert visit.statuses["libfabric"] == "skipped"
        assert visit.about("EFA").startswith("skipped: there is no device")
        assert re.match(r"ok: \S+libfabric.so\S* is version .*providers: .*tcp", visit.about("libfabric"))
        required = doctor("--require", "libfabric", **NO_GPU)
        assert required.status == 1
        assert re.search("finds no EFA device.*vpc.amazonaws.com/efa", required.errors)

    def test_the_tcp_provider_works_with_a_warning_and_is_no_rdma(self, no_efa):
        visit = doctor("--json", "--require", "libfabric,rdma", FI_PROVIDER="tcp", **NO_GPU)
        assert (visit.status, visit.statuses) == (1, {"libfabric": "warning", "rdma": "failed"})
        assert "carries DRAM over tcp/lo" in visit.about("libfabric")
