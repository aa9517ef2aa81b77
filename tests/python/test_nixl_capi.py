"""libnixl_capi.so, NIXL's C interface: against the real one, and beside the Python stand-in in one process."""

import ctypes
import json
import os
import re
import subprocess
import urllib.request
from ctypes import c_int, c_void_p
from pathlib import Path

import nixl
import numpy as np
import pytest

import tensorferry
from harness import PATIENCE, eventually
from nixl_capi import BACKEND, DRAM, INVALID_PARAM, NOT_FOUND, READ, SUCCESS, UNKNOWN, AgentConfig, Library
from nixl_peer import PEER, PEER_LIBRARIES, needs_peer, run_python
from ports import free_port
from tensorferry.cli.run import SEARCH_PATH

HERE = Path(__file__).resolve().parent
OURS = Path(tensorferry.__file__).parent / "libraries/nixl/libnixl_capi.so"
THEIRS = PEER_LIBRARIES / "libnixl_capi.so"

# By call: NIXL's outcome and ours. docs/nixl-c.md explains each.
DELIBERATE = {
    "no such memory: create_xfer_dlist": ("[0, True]", "[-1]"),
    "read: estimate_xfer_cost": ("[0]", "[-2]"),
    "memory views: prep_mem_view_local": ("[-6]", "[-2]"),
    "memory views: prep_mem_view_remote": ("[-6]", "[-2]"),
    "telemetry that was not asked for: get_xfer_telemetry": ("[-5]", "[0]"),
}


@pytest.fixture
def c():
    return Library(OURS)


@pytest.fixture
def new_agent(c, cleanup):
    def make(name, **config):
        agent, _ = c.agent(name, **config)
        cleanup.callback(c.destroy_agent, agent)
        return agent

    return make


def exported(library):
    listing = subprocess.check_output(["nm", "--dynamic", "--defined-only", library], text=True)
    return {line.split()[-1] for line in listing.splitlines()}


def transcript(library, folder, *arguments):
    search_path = SEARCH_PATH if library == OURS else [str(PEER)]
    run_python(search_path, HERE / "nixl_capi_scenarios.py", library, folder / "transcript.json", *arguments)
    return json.loads((folder / "transcript.json").read_text())


@needs_peer
def test_it_exports_nixls_functions_and_nothing_else():
    assert exported(OURS) == {name for name in exported(THEIRS) if name.startswith("nixl_capi_")}


@needs_peer
def test_only_the_deliberate_differences_show(tmp_path):
    theirs, ours = (transcript(library, tmp_path)["lines"] for library in (THEIRS, OURS))
    assert [call for call, _ in ours] == [call for call, _ in theirs]
    differences = [(call, (real, own)) for (call, real), (_, own) in zip(theirs, ours, strict=True) if real != own]
    assert differences == list(DELIBERATE.items())
    # Two libraries that refused everything would agree too.
    assert [outcome for call, outcome in ours if call.endswith("finish")] == ["0"] * 3


def test_every_function_is_called_and_refuses_each_null_pointer(tmp_path):
    written = transcript(OURS, tmp_path, "nulls")
    assert {f"nixl_capi_{name}" for name in written["called"]} == exported(OURS)
    assert {name for name, _, _ in written["nulls"]} == set(written["called"]) - {"is_stub"}
    assert [each for each in written["nulls"] if each[2] != INVALID_PARAM] == []


def test_a_refusal_logs_its_cause(c, new_agent, capfd, monkeypatch):
    agent, buffer = new_agent(b"a"), ctypes.create_string_buffer(8)
    c.register(agent, buffer)
    pieces = c.descriptors("xfer", DRAM, (ctypes.addressof(buffer), 8, 0))
    here, there = (c.prep_xfer_dlist(agent, owner, pieces, c_void_p, None) for owner in (b"", b"a"))
    first, far_port = (c_int * 1)(), ctypes.byref(AgentConfig(enable_listen_thread=True, listen_port=70000))
    for cause, status, *call in (
        ("argument size is null", INVALID_PARAM, "get_local_md", agent, c_void_p, None),
        ("listen_port 70000", INVALID_PARAM, "create_configured_agent", b"b", far_port, c_void_p),
        ("operation 2", INVALID_PARAM, "create_xfer_req", agent, 2, pieces, pieces, b"a", c_void_p, None),
        (
            "1 indices is null",
            INVALID_PARAM,
            "make_xfer_req",
            agent,
            READ,
            here,
            None,
            1,
            there,
            first,
            1,
            c_void_p,
            None,
        ),
        ("3 bytes is null", INVALID_PARAM, "gen_notif", agent, b"a", None, 3, None),
        ("not supported", NOT_FOUND, "register_mem", agent, c.descriptors("reg", UNKNOWN, (64, 8, 0)), None),
        ("a memory view is of VRAM", BACKEND, "prep_mem_view_local", agent, pieces, c_void_p, None),
        (
            "a memory view is of VRAM",
            BACKEND,
            "prep_mem_view_remote",
            agent,
            c.create_remote_dlist(DRAM, c_void_p),
            c_void_p,
            None,
        ),
    ):
        c.call(*call)
        assert c.status == status, cause
        assert cause in capfd.readouterr().err
    monkeypatch.setenv("TENSORFERRY_LOG", "off")
    assert (c.status_of("destroy_agent", None), capfd.readouterr().err) == (INVALID_PARAM, "")
    monkeypatch.setenv("TENSORFERRY_PATHS", "pigeon")
    assert (c.create_agent(b"b", c_void_p).value, c.status) == (None, BACKEND)
    assert "pigeon" in capfd.readouterr().err


def test_metadata_goes_through_a_listener(c, new_agent):
    port = free_port()
    near, far = new_agent(b"near"), new_agent(b"far", enable_listen_thread=True, listen_port=port)
    where = c.create_opt_args(c_void_p)
    c.opt_args_set_ip_addr(where, b"127.0.0.1")
    c.opt_args_set_port(where, port)
    for call, asking, name, before, after in (
        (("fetch_remote_md", near, b"far"), near, b"far", NOT_FOUND, SUCCESS),
        (("send_local_md", near), far, b"near", NOT_FOUND, SUCCESS),
        (("invalidate_local_md", near), far, b"near", SUCCESS, NOT_FOUND),
        (("send_local_partial_md", near, c.descriptors("reg", DRAM)), far, b"near", NOT_FOUND, SUCCESS),
    ):
        assert c.status_of("check_remote_md", asking, name, None) == before
        assert c.status_of(*call, where) == SUCCESS
        assert c.poll("check_remote_md", asking, name, None, as_long_as=before) == after


def read_by_python(worker, metadata, address, size):
    """As a worker of Dynamo's reads an image that the frontend has decoded."""
    owner, mine = worker.add_remote_agent(metadata), np.zeros(size, np.uint8)
    registered = worker.register_memory([(mine.ctypes.data, size, 0, "")], "DRAM")
    remote = worker.get_xfer_descs([(address, size, 0)], "DRAM")
    request = worker.initialize_xfer("READ", registered.trim(), remote, owner)
    state = worker.transfer(request)
    while state == "PROC":
        state = worker.check_xfer_state(request)
    assert state == "DONE"
    worker.release_xfer_handle(request)
    worker.deregister_memory(registered)
    return mine.tobytes()


# From here on the process has two copies of the core: the extension's and the C library's.


def test_python_reads_what_c_registered_and_one_port_has_the_metrics_of_both(c, new_agent, monkeypatch):
    port = free_port()
    monkeypatch.setenv("TENSORFERRY_METRICS_PORT", str(port))
    frontend, worker = new_agent(b"frontend"), nixl.nixl_agent("worker")
    image = ctypes.create_string_buffer(bytes(range(256)) * 64)
    c.register(frontend, image)
    metadata = c.take_bytes("get_local_md", frontend)
    assert read_by_python(worker, metadata, ctypes.addressof(image), len(image)) == image.raw

    def agents_served():
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics", timeout=PATIENCE) as reply:
            return set(re.findall(r'tensorferry_transfers_total{agent="(\w+)"', reply.read().decode()))

    eventually(lambda: agents_served() >= {"frontend", "worker"})  # A scrape leaves out a copy that answers late.


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_is_refused_its_parents_agent_and_harms_neither_copy(c, new_agent, monkeypatch):
    monkeypatch.setenv("TENSORFERRY_PATHS", "local,shm")  # Earlier tests may have started UCX in this process.
    frontend, worker = new_agent(b"frontend"), nixl.nixl_agent("worker")
    image = ctypes.create_string_buffer(b"an image")
    c.register(frontend, image)
    source = c.take_bytes("get_local_md", frontend), ctypes.addressof(image), len(image)
    assert read_by_python(worker, *source) == image.raw
    if (child := os.fork()) == 0:
        statuses = []
        try:
            for agent in (frontend, c.agent(b"child")[0]):
                statuses += [
                    c.status_of("gen_notif", agent, b"child", b"", 0, None),
                    c.status_of("destroy_agent", agent),
                ]
        finally:
            os._exit(statuses != [INVALID_PARAM, SUCCESS, SUCCESS, SUCCESS])
    assert os.waitpid(child, 0)[1] == 0
    assert read_by_python(worker, *source) == image.raw
