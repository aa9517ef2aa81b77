"""Hosts and pods: worker processes in namespaces that the test makes."""

import ctypes
import fcntl
import os
import shutil
import socket
import struct
import subprocess

import pytest

from boot_ids import NEW_MOUNTS, take_boot_id
from buffers import MIB
from harness import PATIENCE, Node, ending
from tensorferry.testing.worker import Worker

NEW_IPC, NEW_PIDS, NEW_NETWORK = 0x8000000, 0x20000000, 0x40000000


def run(*commands):
    for command in commands:
        subprocess.run(command.split(), check=True, capture_output=True)


def bring_up_loopback():
    set_flags, up = 0x8914, 1
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up))


class Host(Node):
    """It has its own network, and its own boot id, by which agents tell hosts apart."""

    def __init__(self, boot_id_file):
        self.isolated = ctypes.CDLL(None).unshare(NEW_NETWORK | NEW_MOUNTS) == 0
        try:
            if self.isolated:
                run("mount --make-rprivate /", "mount -t sysfs sysfs /sys")
                bring_up_loopback()
            if self.isolated and boot_id_file:
                take_boot_id(boot_id_file)
        except (subprocess.CalledProcessError, OSError):
            self.isolated = False

    def is_isolated(self):
        return self.isolated

    def ip(self, *commands):
        run(*(f"ip {command}" for command in commands))

    def start(self, name, options, seed=None, kind="dram", length=MIB):
        Node.__init__(self, name, options)
        self.add(kind, length, seed)
        self.transfers = {}
        return self.metadata()

    def post(self, metadata, direction="read", repeats=1, **options):
        peer = self.agent.add_peer(metadata)
        lists = self.agent.prepare(self.regions[0].blocks(4096)), peer.prepare(peer.regions[0].blocks(4096))
        picks = list(range(len(lists[0])))[::-1] * repeats
        self.transfers[peer.name] = self.agent.make_transfer(direction, *lists, picks, picks).post(**options)
        return peer.name

    def move(self, metadata, direction="read", notify=None):
        stats = self.transfers[self.post(metadata, direction, notify=notify)].wait(PATIENCE)
        return stats.path, stats.transport

    def post_endless(self, metadata, direction, deadline):
        self.post(metadata, direction, 20_000, deadline=deadline)

    def ending(self, name):
        return ending(self.transfers[name])


class Pod(Host):
    """Also its own PID and IPC namespaces and /dev/shm, and this host's boot id."""

    def __init__(self, mount_from, mount_at, pid):
        super().__init__(None)
        self.isolated = self.isolated and ctypes.CDLL(None).unshare(NEW_IPC) == 0
        if not self.isolated:
            return
        run("mount -t tmpfs tmpfs /dev/shm", f"mount --bind {mount_from} {mount_at}")
        self.isolated = ctypes.CDLL(None).unshare(NEW_PIDS) == 0
        die_with_parent, kill = 1, 9
        for _ in range(pid * self.isolated):  # Only children enter the namespace. The last answers from here on.
            if child := os.fork():
                os.waitpid(child, 0)
                os._exit(0)
            ctypes.CDLL(None).prctl(die_with_parent, kill)
        if self.isolated:
            run("mount -t proc proc /proc")

    def pid(self):
        return os.getpid()


def start_isolated(cleanup, kind, *arguments, environment=None):
    worker = cleanup.enter_context(Worker(kind, *arguments, environment=environment))
    if not worker.call("is_isolated"):
        pytest.skip("making namespaces needs root")
    return worker


def require_iproute2():
    if not shutil.which("ip"):
        pytest.skip("making a network needs iproute2")


class Network:
    """Hosts 10.9.0.1 and up, on a switch whose ports can be cut without the hosts noticing."""

    def __init__(self, cleanup, folder, count, own_boot_ids=True, kind=Host):
        require_iproute2()
        self._switch = start_isolated(cleanup, Host, None)
        self._switch.call("ip", "link add switch type bridge", "link set switch up")
        self.hosts = []
        for number in range(1, count + 1):
            boot_id = folder / f"boot-id-{number}"
            boot_id.write_text(f"host {number}\n")
            host = start_isolated(
                cleanup, kind, own_boot_ids and boot_id, environment={"UCX_TLS": "tcp", "TENSORFERRY_BIND": ""}
            )
            self._switch.call(
                "ip",
                f"link add port{number} type veth peer name wire netns {host.process.pid}",
                f"link set port{number} up master switch",
            )
            addresses = f"address add 10.9.0.{number}/24 dev wire", f"address add fd09::{number}/64 dev wire nodad"
            host.call("ip", *addresses, "link set wire up")
            self.hosts.append(host)

    def cut(self, host):
        self._switch.call("ip", f"link set port{self.hosts.index(host) + 1} nomaster")

    def restore(self, host):
        self._switch.call("ip", f"link set port{self.hosts.index(host) + 1} master switch")
