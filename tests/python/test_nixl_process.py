"""The stand-in through the life of a process: exit, fork, Ctrl-C, and a shortage of threads."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import nixl
import pytest

from buffers import MIB, Buffer
from etcd_server import Etcd
from harness import PATIENCE, Node, eventually, frozen
from s3_servers import KEYS, Reply
from tensorferry.cli.run import STANDINS
from tensorferry.testing.worker import Worker
from test_nixl_standin import BLOCK, Side


def run(program, **environment):
    command = [sys.executable, "-m", "tensorferry", "run", sys.executable, "-c", program]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=PATIENCE, check=True
    )


class SlowRelay:
    """Delays each connection to a listener, so that a withdrawal is sure to be waiting still when its program ends."""

    def __init__(self, cleanup, port):
        self.server = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        cleanup.callback(self.server.shutdown, socket.SHUT_RDWR)
        self.place, self.connections = self.server.getsockname(), 0
        threading.Thread(target=self.serve, args=(port,), daemon=True).start()

    def serve(self, port):
        with contextlib.suppress(OSError):
            while True:
                with self.server.accept()[0] as client:
                    time.sleep(0.2)
                    self.connections += 1
                    with socket.create_connection(("127.0.0.1", port)) as listener:
                        answers = threading.Thread(target=self.copy, args=(listener, client), daemon=True)
                        answers.start()
                        self.copy(client, listener)
                        answers.join()

    @staticmethod
    def copy(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)


LEAVER = """
import atexit, multiprocessing, nixl

def work(leave=lambda call, *place: call(*place)):
    agent = nixl.nixl_agent("leaver")
    agent.send_local_metadata(*{place})
    leave(agent.invalidate_local_metadata, *{place})
    return agent

{ending}
"""
ENDINGS = {
    "kept": "agent = work()",
    "dropped": "work()",
    "exit handler": "work(atexit.register)",
    "forked worker": "multiprocessing.get_context('fork').Process(target=work).start()",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_withdrawal_just_before_the_end_reaches_the_listener(new_node, cleanup, ending):
    agent = new_node("listening", listener_port=0).agent
    relay = SlowRelay(cleanup, agent.listener_port)
    ended = run(LEAVER.format(place=relay.place, ending=ENDINGS[ending]))
    assert "Traceback" not in ended.stderr
    assert (relay.connections, agent.find_peer("leaver")) == (2, None), ended.stdout


def test_a_forked_workers_withdrawal_reaches_etcd(tmp_path):
    with Etcd(tmp_path) as etcd:
        program = LEAVER.format(place=(), ending=ENDINGS["forked worker"])
        assert "Traceback" not in run(program, NIXL_ETCD_ENDPOINTS=etcd.url).stderr
        assert not etcd.contents()


ENDLESS_FETCH = """
import datetime, socket, nixl
config = nixl.nixlAgentConfig(etcdWatchTimeout=datetime.timedelta(hours=1))
silent = socket.create_server(("127.0.0.1", 0))
agents = [nixl.nixlAgent(f"agent-{number}", config) for number in range(2)]
for agent in agents:
    agent.fetchRemoteMD("silent", *silent.getsockname())
dropped, kept = agents
connections = [silent.accept()[0] for _ in agents]
del agents, agent, dropped
for connection in connections:
    connection.setblocking(False)
    try:
        while connection.recv(4096):
            pass
    except BlockingIOError:
        print("still fetching")
"""


def test_the_end_of_an_agent_does_not_wait_for_a_fetch():
    ended = run(ENDLESS_FETCH)
    assert (ended.stdout, ended.stderr) == ("still fetching\n" * 2, "")


POLLER = """
import threading, nixl
agent = nixl.nixl_agent("polled")
def poll():
    while True:
        agent.get_new_notifs()
        polling.set()
polling = threading.Event()
threading.Thread(target=poll, daemon=True).start()
polling.wait()
"""


def test_a_daemon_thread_that_polls_ends_quietly():
    assert run(POLLER).stderr == ""


def test_the_classes_are_made_when_nixl_is_imported_and_it_can_be_imported_again():
    program = """
import gc, sys, tensorferry
print(any(isinstance(each, type) and each.__name__ == "nixlAgent" for each in gc.get_objects()))
import nixl
for name in [name for name in sys.modules if name.partition(".")[0] == "nixl"]:
    del sys.modules[name]
import nixl
try:
    nixl.nixl_agent("again").make_connection("nobody")
except nixl.nixlNotFoundError:
    print(nixl.nixlAgent.__module__)
"""
    assert run(program, NIXL_LOG_LEVEL="WARN").stdout.split() == ["False", "nixl._bindings"]


FORKER = """
import os, threading, nixl

def make(name, cards):
    agent = nixl.nixl_agent(name, nixl.nixl_agent_config(backends=[]))
    agent.create_backend("UCX", {"device_list": cards})
    return agent

parent = make("parent", "mlx5_0")
registered = parent.register_memory([(nixl.malloc_passthru(64), 64, 0, "")], "DRAM")
holder = threading.Thread(target=parent._lock.acquire)
holder.start(), holder.join()
if os.fork() == 0:
    def refusal(call, *arguments):
        try:
            call(*arguments)
        except nixl.nixlInvalidParamError as error:
            return "forked child" in str(error)
    print(
        refusal(parent.update_notifs),
        refusal(parent.deregister_memory, registered),
        refusal(parent.invalidate_local_metadata, "127.0.0.1", 1),
        make("child", "mlx5_1").name,
        os.environ["UCX_NET_DEVICES"],
    )
else:
    print(os.wait()[1], os.environ["UCX_NET_DEVICES"])
"""


def test_a_forked_child_is_refused_its_parents_agent_and_chooses_its_own_cards():
    lines = run(FORKER, NIXL_LOG_LEVEL="WARN").stdout.splitlines()
    assert lines == ["True True True child mlx5_1:1", "0 mlx5_0:1"]


def test_interrupts_lose_no_notification(cleanup):
    near, far = Side("near", 1), Side("far", 2)
    far.agent.add_remote_agent(near.agent.get_agent_metadata())

    def interrupt(number, frame):
        if frame.f_code.co_filename == str(STANDINS / "nixl" / "_api.py"):
            raise InterruptedError

    cleanup.callback(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, interrupt))
    done, main = threading.Event(), threading.get_ident()
    sent, interrupts = [], 0

    def send():
        while interrupts < 100:
            for _ in range(20):
                sent.append(b"%d" % len(sent))
                far.agent.send_notif("near", sent[-1])
            signal.pthread_kill(main, signal.SIGUSR1)
        done.set()

    threading.Thread(target=send, daemon=True).start()
    while not done.is_set():
        try:
            near.agent.update_notifs()
        except InterruptedError:
            interrupts += 1
    far.agent.send_notif("near", b"last")
    eventually(lambda: near.agent.update_notifs().get("far", [])[-1:] == [b"last"])
    assert near.agent.notifs["far"] == [*sent, b"last"]


def keep_writing(node, metadata):
    peer = node.agent.add_peer(metadata)
    node.agent.write(node.agent.prepare(node.regions[0]), peer.prepare(peer.regions[-1]), [0] * 100_000, [0] * 100_000)


def interrupt_with_sigusr1(cleanup):
    cleanup.callback(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, signal.default_int_handler))
    main = threading.get_ident()
    return lambda: signal.pthread_kill(main, signal.SIGUSR1)


def test_an_interrupted_deregistration_can_be_repeated(cleanup):
    """A frozen peer that is copying into the second buffer holds the call up. The timer shows that the GIL is free."""
    side, busy = Side("near", 1), Buffer("shared", 16 * MIB)
    rows = [(side.address, BLOCK, 0, ""), (busy.address, 16 * MIB, 0, "")]
    registered = side.agent.register_memory(rows, "DRAM")
    writer = cleanup.enter_context(Worker(Node, "writer", {}))
    writer.call("add", "dram", 16 * MIB, 1)
    writer.call("apply", keep_writing, side.agent.get_agent_metadata())
    eventually(lambda: busy.read().any())
    with frozen(writer), pytest.raises(KeyboardInterrupt) as interrupted:
        threading.Timer(0.2, interrupt_with_sigusr1(cleanup)).start()
        side.agent.deregister_memory(registered)
    assert interrupted.value.__context__ is None, "the call ran into its timeout"
    writer.process.kill()
    side.agent.deregister_memory(registered)
    for row in rows:
        with pytest.raises(nixl.nixlNotFoundError):
            side.agent.deregister_memory(side.agent.get_reg_descs([row], "DRAM"))


def test_ctrl_c_ends_a_query_of_a_silent_store(cleanup, mock_s3, monkeypatch):
    monkeypatch.setenv("TENSORFERRY_TIMEOUT", "3600")
    agent, interrupt = nixl.nixl_agent("cache"), interrupt_with_sigusr1(cleanup)
    agent.create_backend("OBJ", {"bucket": "bucket", "endpoint_override": mock_s3.url, **KEYS})
    mock_s3.objects["key"], mock_s3.fault = b"22", lambda request, honest: interrupt() or Reply(stalls=True)
    with pytest.raises(KeyboardInterrupt):
        agent.query_memory([(0, 0, 0, "key")], "OBJ", "OBJ")
    mock_s3.fault = lambda request, honest: None
    assert agent.query_memory([(0, 0, 0, "key")], "OBJ", "OBJ")[0]["size"] == "2"


# No thread can be started while the default stack is larger than the address space.
SHORT_OF_THREADS = """
import ctypes, time, nixl, tensorferry

def set_stack_size(size, libc=ctypes.CDLL(None)):
    attributes = ctypes.create_string_buffer(256)
    assert libc.pthread_attr_init(attributes) == libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(size)) == 0
    assert libc.pthread_setattr_default_np(attributes) == 0

listening, agent = tensorferry.Agent("listening", listener_port=0), nixl.nixl_agent("short")
place = "127.0.0.1", listening.listener_port
listening.add_peer(agent.get_agent_metadata())
set_stack_size(1 << 60)
try:
    agent.send_local_metadata(*place)
except nixl.nixlBackendError as error:
    print(error)
agent.invalidate_local_metadata(*place)
print(listening.find_peer("short"))
set_stack_size(8 << 20)
agent.send_local_metadata(*place)
while not listening.find_peer("short"):
    time.sleep(0.001)
del agent  # This waits for the listener's answer, which the exit would not.
"""


def test_without_threads_a_withdrawal_still_goes_out_and_the_rest_works_afterwards():
    lines = run(SHORT_OF_THREADS, NIXL_LOG_LEVEL="WARN").stdout.splitlines()
    assert lines == ["NIXL_ERR_BACKEND: no thread can be started for sendLocalMD", "None"]
