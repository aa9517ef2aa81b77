"""`tensorferry bench soak`: a short run of it, and that its checks find what they look for."""

import json
import os
import signal
import subprocess
import sys
import threading
import types

import pytest

from buffers import require_fake_driver, require_gpu
from harness import Route, on, require_library_of, why_no_ucx
from tensorferry.testing.failure import RunFailed
from tensorferry.testing.gpu import why_no_gpu
from tensorferry.testing.soak import plan
from tensorferry.testing.soak.endpoint import Setup
from tensorferry.testing.soak.member import Member
from tensorferry.testing.soak.memory import SLOT
from tensorferry.testing.soak.supervisor import Supervisor


def soak(tmp_path, arguments, **environment):
    report = tmp_path / "soak.json"
    # A machine may have only NumPy.
    program = "import sys; sys.modules.update(rich=None, yaml=None); from tensorferry.cli.main import main; main()"
    command = [sys.executable, "-c", program, "bench", "soak", "--json", report, *arguments.split()]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(report.read_text())


def test_every_kind_of_fault_on_every_path(tmp_path):
    figures = soak(tmp_path, "--faults 400 --peers 2 --seed 1")
    assert sum(figures["faults"].values()) == 400
    assert set(figures["faults"]) == set(plan.WEIGHTS) - ({"remap"} if why_no_gpu() else set())
    absent = {"cuda_ipc": why_no_gpu(), "ucx": why_no_ucx()}
    paths = {path for path in ("local", "cuda_ipc", "shm", "ucx", "tcp") if not absent.get(path)}
    assert set(figures["checked_by_path"]) == paths
    assert figures["checked_notifications"] > figures["checked_transfers"] > 400
    assert figures["refused_calls"] > 0
    assert {"PEER_LOST", "STALE"} <= set(figures["failed_transfers"])


def test_data_sockets_that_open_late_do_not_look_like_a_leak(tmp_path):
    arguments = "--kills 1 --peers 2 --seed 1 --path tcp --memory dram"
    without, with_them = (soak(tmp_path, arguments, TENSORFERRY_TCP_THREADS=count)["early"] for count in ("1", "5"))
    links = 4  # Each of the survivor's peers has one in each direction.
    assert with_them["descriptors"] - without["descriptors"] >= 5 * links
    assert with_them["threads_by_name"]["tf-tcp"] == 5


@pytest.mark.parametrize(
    ("path", "memory", "transports"),
    [
        ("shm", "dram", "all"),
        ("cuda_ipc", "vram", "all"),
        ("tcp", "vram", "all"),
        ("ucx", "dram", "tcp"),
        ("libfabric", "dram", "tcp"),
    ],
)
def test_kills_on_one_path(tmp_path, path, memory, transports):
    if memory == "vram":
        require_gpu()
    require_library_of(path)
    figures = soak(
        tmp_path, f"--kills 4 --peers 2 --seed 3 --path {path} --memory {memory}", UCX_TLS=transports, FI_PROVIDER="tcp"
    )
    assert figures["kills"] == 4
    assert figures["freezes"] > 0
    assert figures["checked_transfers"] == figures["checked_by_path"][path] >= 6


@on([Route("cuda_ipc", "vram", "vram"), Route("tcp", "vram", "vram"), Route("ucx", "vram", "vram", "reordering")])
def test_nothing_looks_at_vram_unsafely_while_it_is_replaced(tmp_path, route):
    require_fake_driver()
    arguments = f"--faults 60 --only remap remove_peer --peers 1 --seed 4 --path {route.path}"
    figures = soak(tmp_path, arguments, FAKE_CUDA_UNMAP_RACE="1")
    assert figures["faults"]["remap"] > 10
    assert figures["checked_by_path"][route.path] > 10


def test_the_seed_decides_the_faults():
    first, again, other = (list(plan.bursts(1000, list(plan.WEIGHTS), seed)) for seed in (1, 1, 2))
    assert first == again != other
    assert sum(map(len, first)) == 1000
    assert any(len(burst) > 20 and set(burst) <= set(plan.HARMLESS) for burst in first)


class Saboteur(Member):
    """Does what a fault of the library would, when the soak's one fault comes."""

    def interrupt(self, path):
        self.sabotage(self.endpoints[path], next(iter(self.endpoints[path].flows.values())))


class WrongByte(Saboteur):
    def sabotage(self, endpoint, flow):
        memory = endpoint.memories["dram"]
        source = memory.read(memory.source)
        source[::512] ^= 1  # One in each piece.
        memory.write(memory.source, source)


class Crash(Saboteur):
    def sabotage(self, endpoint, flow):
        threading.Timer(0, signal.raise_signal, (signal.SIGTERM,)).start()


class HangingCall(Saboteur):
    def sabotage(self, endpoint, flow):
        threading.Event().wait()


class HangingTransfer(Saboteur):
    def sabotage(self, endpoint, flow):
        flow.start_round()
        flow.transfer = types.SimpleNamespace(poll=lambda: False)


class LostNotification(Saboteur):
    def sabotage(self, endpoint, flow):
        flow.stream.sent += 1


class RepeatedNotification(Saboteur):
    def sabotage(self, endpoint, flow):
        flow.stream.sent -= 1


class FailureWithoutCause(Saboteur):
    def sabotage(self, endpoint, flow):
        flow.remove_peer()
        endpoint.agent.remove_peer(flow._connect())


class DeadPeer(FailureWithoutCause):
    def sabotage(self, endpoint, flow):
        flow.is_excused = True
        super().sabotage(endpoint, flow)


class LateWrite(Member):
    def dismiss(self, path, partner):
        super().dismiss(path, partner)
        memory = self.endpoints[path].memories["dram"]
        memory.write(memory.lent_slot(0) + SLOT - 8, memory.read(memory.source, 8))


@pytest.mark.parametrize(
    ("member", "finding"),
    [
        (WrongByte, r"succeeded with \d+ wrong bytes"),
        (Crash, "crashed, with SIGTERM"),
        (HangingCall, "hangs: no answer"),
        (HangingTransfer, "hangs: a .* has not ended|has not recovered"),
        (LostNotification, r"notification \d+ of \S+ came when|lacks 1 notifications"),
        (RepeatedNotification, r"notification \d+ of \S+ came when"),
        (FailureWithoutCause, "no fault explains STALE"),
        (DeadPeer, "has not recovered: .* was removed"),
        (LateWrite, "landed after its lease was revoked"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_soak_finds(member, finding):
    hang_timeout = 3 if member in (HangingCall, HangingTransfer, DeadPeer) else 60
    bursts = [["revoke" if member is LateWrite else "interrupt"], *[["signal"]] * 20]
    supervisor = Supervisor(Setup({"tcp": ("dram",)}, 1, hang_timeout), 5, member)
    with supervisor, pytest.raises(RunFailed, match=rf"({finding}).*\nwith seed 5, at fault \d"):
        supervisor.run(bursts, lambda done: None)


class LeakedDescriptor(Saboteur):
    def sabotage(self, endpoint, flow):
        os.open(os.devnull, os.O_RDONLY)


class LeakedThread(Saboteur):
    def sabotage(self, endpoint, flow):
        threading.Thread(target=threading.Event().wait, daemon=True).start()


@pytest.mark.parametrize(("member", "finding"), [(LeakedDescriptor, "descriptors"), (LeakedThread, "threads")])
def test_the_soak_finds_a_leak(member, finding):
    with Supervisor(Setup({"tcp": ("dram",)}, 1, 60), 5, member) as supervisor:
        figures = supervisor.run([["interrupt"] * 10] * 8, lambda done: None)
    assert f"{finding} have grown" in figures.leak()
