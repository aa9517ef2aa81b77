"""`tensorferry doctor` on one host: its trials, and its use as a start-up probe."""

import os
import select
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from buffers import require_gpu
from doctor_harness import COMMAND, NO_GPU, doctor, with_python_hook
from harness import eventually, require_ucx
from tensorferry import Reason
from tensorferry._doctor import advice, ucx


def test_every_path_is_tried_with_both_kinds_of_memory():
    gpu = require_gpu()
    require_ucx()
    visit = doctor("--json", TENSORFERRY_STRICTT="1")
    assert (visit.status, visit.report["ok"], visit.errors) == (0, True, "")
    for path in ("local", "shm", "ucx", "tcp", "file"):
        assert visit.paths[path]["detail"].startswith("carries DRAM and VRAM")
    assert visit.about("cuda_ipc").startswith("ok: carries VRAM")
    assert visit.about("part cuda").startswith("ok: loads")
    assert gpu.name in visit.about("GPU 0")
    assert '"TENSORFERRY_STRICTT" is not a setting' in visit.about("settings")


def test_the_text_says_why_a_path_fails_and_what_to_change(tmp_path):
    require_ucx()
    visit = doctor(TENSORFERRY_UCX_LIBRARY=str(tmp_path), **NO_GPU)
    lines = [" ".join(line.split()) for line in visit.output.splitlines()]
    assert visit.status == 0
    assert "ok tcp carries DRAM" in lines
    assert any(line.startswith("skipped part ucx ") for line in lines)
    assert any(line.startswith("skipped cuda_ipc there is no GPU") for line in lines)
    failure = next(number for number, line in enumerate(lines) if line.startswith("failed ucx "))
    assert lines[failure] == f"failed ucx UCX is not installed at TENSORFERRY_UCX_LIBRARY={tmp_path}"
    assert lines[failure + 1].startswith("-> For RDMA, install ")
    assert (visit.output.count("not installed at"), visit.output.count("[ucx]")) == (1, 1)
    assert "skipped part ucx there is no UCX (see ucx)" in lines


def test_a_ucx_that_does_not_load_is_told_from_a_missing_one(tmp_path):
    require_ucx()
    (tmp_path / "libucp.so.0").write_text("half a download")
    visit = doctor("--json", "--require", "rdma", TENSORFERRY_UCX_LIBRARY=str(tmp_path), **NO_GPU)
    assert f"UCX does not load ({tmp_path}/libucp.so.0: file too short)" in visit.errors
    assert "[ucx]" in visit.errors


def test_every_reason_has_advice():
    assert [reason for reason in Reason if not advice.ADVICE[reason]] == [Reason.NONE]


def test_advice_follows_the_reason_code_whatever_the_wording(tmp_path):
    source = """import tensorferry
paths = tensorferry.Peer.paths
def refused(self):
    reports = [each._replace(usable=False, reason='no token, and CUDA_ERROR_OUT_OF_MEMORY') for each in paths(self)]
    for report in reports:
        report.reason_code = tensorferry.Reason.NO_ROUTE if report.path == 'tcp' else tensorferry.Reason.NONE
    return reports
tensorferry.Peer.paths = refused"""
    visit = doctor("--json", "--require", "shm,tcp", **with_python_hook(tmp_path, source), **NO_GPU)
    assert (visit.paths["shm"]["advice"], visit.paths["tcp"]["advice"]) == ("", advice.ADVICE[Reason.NO_ROUTE])


def test_a_region_that_ucx_cannot_register_is_a_warning(tmp_path):
    """Only an RDMA card refuses a registration, so the library's line is made up here."""
    source = """import logging, tensorferry._logging as log
take = log.take_lines
line = log.LogLine(logging.WARNING, 0, 'agent', 'it is staged', log.Reason.REGISTRATION_REFUSED)
log.take_lines = lambda queue: [*take(queue), line]"""
    visit = doctor("--json", "--require", "tcp", **with_python_hook(tmp_path, source), **NO_GPU)
    assert visit.about("tcp") == f"warning: carries DRAM; it is staged -> {advice.RAISE_LOCK_LIMIT}"


def test_the_probes_reach_cuda_and_ucx_only_through_the_library(tmp_path):
    require_gpu()
    source = "sys.addaudithook(lambda event, what: event == 'ctypes.dlopen' and what[0] and sys.exit(str(what[0])))"
    visit = doctor("--json", TENSORFERRY_PATHS="cuda_ipc,ucx", **with_python_hook(tmp_path, source))
    assert (visit.statuses["cuda_ipc"], "crashed" in visit.output) == ("ok", False)


def test_require_tries_only_what_it_names_however_it_is_typed():
    visit = doctor("--json", "--require", " TCP ,, Local", "--require", "tcp", **NO_GPU)
    assert (visit.status, visit.statuses, visit.report["machine"]) == (0, {"local": "ok", "tcp": "ok"}, [])


def test_require_gives_the_reason_of_each_that_fails():
    visit = doctor("--json", "--require", "shm,tcp,cuda_ipc", TENSORFERRY_PATHS=" CUDA_IPC , tcp", **NO_GPU)
    assert (visit.status, visit.report["ok"], visit.statuses["tcp"]) == (1, False, "ok")
    assert "shm is required, but TENSORFERRY_PATHS leaves out shm" in visit.errors
    assert "cuda_ipc is required, but there is no GPU" in visit.errors


def test_ucx_without_a_card_is_not_rdma():
    require_ucx()
    visit = doctor("--json", "--require", "ucx,rdma", UCX_TLS="sm,tcp", **NO_GPU)
    assert (visit.status, visit.statuses) == (1, {"ucx": "ok", "rdma": "failed"})
    assert "/memory" in visit.about("ucx")
    assert "UCX chose tcp/lo" in visit.errors


def test_rdma_is_tried_on_every_gpu_and_warns_of_staged_vram(tmp_path):
    """No card is at hand, so UCX's TCP is given the name of one."""
    require_gpu()
    require_ucx()
    source = """import tensorferry
paths = tensorferry.Peer.paths
tensorferry.Peer.paths = lambda self: [each._replace(transport='rc_mlx5/a:1', reason='') for each in paths(self)]"""
    visit = doctor("--json", "--require", "rdma", UCX_TLS="tcp", **with_python_hook(tmp_path, source))
    count = require_gpu().create("cuDeviceGetCount")
    assert visit.status == 0
    assert visit.about("rdma").startswith(f"warning: carries DRAM and VRAM {f'on {count} GPUs ' * (count > 1)}over rc_")
    assert "VRAM is staged through the host, since " in visit.about("rdma")


@pytest.mark.parametrize(
    ("transport", "is_rdma"),
    [
        ("rc_mlx5/mlx5_0:1,rc_mlx5/mlx5_1:1", True),
        ("dc_mlx5/mlx5_0:1", True),
        ("srd/rdmap0:1", True),
        ("rc_verbs/mlx5_0:1,sysv/memory", False),
        ("tcp/ib0,ud_verbs/mlx5_0:1", False),
        ("cuda_ipc/cuda,tcp/src_0", False),
        ("", False),
    ],
)
def test_which_transports_count_as_rdma(transport, is_rdma):
    assert ucx.is_rdma(transport) == is_rdma


def test_strict_mode_decides_whether_a_slow_path_will_do():
    require_ucx()
    lenient = doctor("--json", "--require", "ucx,tcp", UCX_TLS="tcp", **NO_GPU)
    assert (lenient.status, lenient.statuses) == (0, {"ucx": "warning", "tcp": "ok"})
    strict = doctor("--require", "ucx,tcp", UCX_TLS="tcp", TENSORFERRY_STRICT="On", **NO_GPU)
    assert strict.status == 1
    assert "strict mode refuses the slower path ucx over tcp/lo" in strict.errors
    assert "tcp is required, but strict mode refuses it" in strict.errors
    assert doctor("--require", "tcp", TENSORFERRY_STRICT="1", TENSORFERRY_PATHS="shm,tcp", **NO_GPU).status == 0


def test_a_probe_leaves_the_engines_ports_etcd_and_socket_dir_alone(cleanup, tmp_path):
    taken = {
        name: cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        for name in ("PORT", "LISTENER_PORT", "METRICS_PORT", "ETCD")
    }
    engine = {f"TENSORFERRY_{name}": str(each.getsockname()[1]) for name, each in taken.items()}
    engine["TENSORFERRY_ETCD"] = f"127.0.0.1:{engine['TENSORFERRY_ETCD']}"
    engine |= {"NIXL_TELEMETRY_ENABLE": "y", "NIXL_TELEMETRY_PROMETHEUS_PORT": engine["TENSORFERRY_METRICS_PORT"]}
    visit = doctor("--require", "shm,tcp", TENSORFERRY_SOCKET_DIR=str(tmp_path), **engine, **NO_GPU)
    assert (visit.status, visit.errors) == (0, "")
    assert select.select(list(taken.values()), [], [], 0)[0] == []
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("TENSORFERRY_PATHS", "tpc", 'TENSORFERRY_PATHS cannot be "tpc": it takes all, or a list'),
        ("TENSORFERRY_PORT", "tcp://127.0.0.1:80", "TENSORFERRY_PORT cannot be"),
        ("TENSORFERRY_SOCKET_DIR", "/no/such/folder", "cannot open the socket_dir"),
    ],
)
def test_a_setting_that_would_stop_the_engine_stops_the_probe(variable, value, cause):
    visit = doctor("--require", "tcp", **{variable: value})
    assert visit.status == 1
    assert cause in visit.errors
    assert advice.ADVICE[Reason.OTHER_NETWORK_NAMESPACE if "SOCKET" in variable else Reason.BAD_SETTING] in visit.errors


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (
            ["--require", "tcp,roce"],
            "'roce' is not one of local, cuda_ipc, shm, nvlink_fabric, libfabric, ucx, rdma, tcp, file, gds, s3",
        ),
        (["--require", " , "], "is not one of local"),
        (["--peer", "http://127.0.0.1"], "is not HOST or HOST:PORT"),
        (["--peer", "127.0.0.1:70000"], "is not HOST or HOST:PORT"),
        (["--peer", "127.0.0.1", "--listen"], "not allowed with"),
        (["--peer", "127.0.0.1", "--require", "file"], "with --peer, --require takes local"),
        (["--listen", "--require", "tcp"], "--require belongs with --peer"),
        (["--peer", "127.0.0.1", "--folder", "."], "do not go with"),
        (["--bucket", "s3://"], "it is empty"),
        (["--timeout", "0"], "not a number above 0"),
    ],
)
def test_bad_options_are_refused(arguments, cause):
    visit = doctor(*arguments)
    assert (visit.status, visit.output) == (2, "")
    assert cause in visit.errors


def test_other_commands_do_not_pay_for_importing_the_doctor():
    code = "import sys, tensorferry.cli.main; print(*(name for name in sys.modules if '._doctor.' in name))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["tensorferry._doctor.names"]


def on_shm(action):
    """Makes a probe do that after each transfer on shm. `self` is the transfer."""
    return f"""import os, signal, tensorferry
wait = tensorferry.Transfer.wait
def faulty(self, *arguments):
    stats = wait(self, *arguments)
    if stats.path == 'shm':
        {action}
    return stats
tensorferry.Transfer.wait = faulty"""


def test_a_crash_fails_its_path_alone(tmp_path):
    hook = with_python_hook(tmp_path, on_shm("print('last words', flush=True); os.kill(os.getpid(), signal.SIGSEGV)"))
    visit = doctor("--json", "--require", "shm,tcp", **hook, **NO_GPU)
    assert (visit.status, visit.statuses) == (1, {"shm": "failed", "tcp": "ok"})
    assert "the probe crashed (Segmentation fault): last words" in visit.errors


def test_a_driver_that_hangs_as_it_loads_fails_only_what_needs_it(tmp_path):
    source = "import signal, tensorferry\ntensorferry._core.gpus = signal.pause"
    hook = with_python_hook(tmp_path, source)
    visit = doctor("--json", "--require", "cuda_ipc,tcp", "--timeout", 8, **hook)
    assert (visit.status, visit.statuses) == (1, {"cuda_ipc": "failed", "tcp": "ok"})
    assert "the GPU cannot be used: the probe hung for 8 s" in visit.errors


@pytest.mark.parametrize("operation", ["read", "write"])
def test_a_transfer_that_reports_success_but_drops_a_piece_is_found(tmp_path, operation):
    source = f"""import tensorferry
make = tensorferry.Agent.make_transfer
def faulty(self, direction, local, remote, mine=None, theirs=None, **more):
    if direction == '{operation}' and mine is not None:
        mine, theirs = mine[1:], theirs[1:]
    return make(self, direction, local, remote, mine, theirs, **more)
tensorferry.Agent.make_transfer = faulty"""
    visit = doctor("--json", TENSORFERRY_PATHS="tcp", **with_python_hook(tmp_path, source), **NO_GPU)
    assert visit.status == 1
    assert f"bytes were wrong after a {operation} that reported success" in visit.about("tcp")
    assert ("on file, " in visit.errors) == (operation == "write")  # A file is only read in order.


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except OSError:
        return False


def test_a_frozen_probe_does_not_outlive_a_killed_doctor(tmp_path, cleanup):
    note = tmp_path / "pid"
    hook = with_python_hook(
        tmp_path, on_shm(f"os.symlink(str(os.getpid()), '{note}'); os.kill(os.getpid(), signal.SIGSTOP)")
    )
    process = cleanup.enter_context(subprocess.Popen([*COMMAND, "--require", "shm"], env=os.environ | hook))
    cleanup.callback(process.kill)
    eventually(note.is_symlink)
    assert is_running(note.readlink())
    process.kill()
    eventually(lambda: not is_running(note.readlink()))
