"""TCP between addresses other than loopback, in two network namespaces that the test makes."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest

from buffers import MIB, noise
from harness import Node, raises
from tensorferry.cli.worker import Worker

CLONE_NEWNET = 0x40000000


class Host(Node):
    def __init__(self):
        self.isolated = ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0

    def is_isolated(self):
        return self.isolated

    def ip(self, *commands):
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)

    def start(self, name, options, seed):
        Node.__init__(self, name, options)
        self.add("dram", MIB, seed)
        return self.metadata()

    def read_from(self, metadata):
        peer = self.agent.add_peer(metadata)
        lists = self.agent.prepare(self.regions[0].blocks(512)), peer.prepare(peer.regions[0].blocks(512))
        return self.agent.read(*lists, notify="read").wait().path, self.contents()


@pytest.fixture
def hosts(cleanup):
    near, far = (cleanup.enter_context(Worker(Host)) for _ in range(2))
    if not (shutil.which("ip") and near.call("is_isolated") and far.call("is_isolated")):
        pytest.skip("making network namespaces needs root and iproute2")
    near.call("ip", f"link add wire type veth peer name wire netns {far.process.pid}")
    for number, host in enumerate((near, far), 1):
        addresses = f"address add 10.9.0.{number}/24 dev wire", f"address add fd09::{number}/64 dev wire nodad"
        host.call("ip", "link set lo up", *addresses, "link set wire up")
    return near, far


@pytest.mark.parametrize("bind", ["", "0.0.0.0", "10.9.0.2", "wire", "fd09::2"])
def test_each_way_to_name_the_address(hosts, bind):
    near, far = hosts
    near.call("start", "near", {"paths": "tcp", "strict": True}, None)
    path, contents = near.call("read_from", far.call("start", "far", {"bind": bind}, 1))
    assert path == "tcp"
    assert np.array_equal(contents, noise(1, MIB))
    assert far.call("messages", 1) == [b"read"]


@pytest.mark.parametrize(
    ("bind", "code", "cause"), [("", "SLOW_PATH", "another network namespace"), ("lo", "NO_PATH", "loopback only")]
)
def test_the_reason_for_not_reaching_a_peer(hosts, bind, code, cause):
    near, far = hosts
    near.call("start", "near", {"strict": True}, None)
    with raises(code, cause):
        near.call("read_from", far.call("start", "far", {"bind": bind}, 1))
