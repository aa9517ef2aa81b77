"""The stand-in through the life of a process: exit, fork, Ctrl-C, and a shortage of threads."""

import os
import signal
import subprocess
import sys
import threading
from unittest import mock

import nixl
import pytest

import tensorferry
from etcd_server import Etcd
from harness import PATIENCE, eventually
from tensorferry.cli.run import STANDINS
from test_nixl_standin import BLOCK, Side


def run(program, **environment):
    command = [sys.executable, "-m", "tensorferry", "run", sys.executable, "-c", program]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=PATIENCE, check=True
    )


# The withdrawal is slow, as to a distant listener, so it is sure to be waiting still when the program ends.
LEAVER = """
import atexit, multiprocessing, time, nixl, tensorferry

def slow(self, withdraw=tensorferry.Agent.withdraw, **where):
    time.sleep(0.2)
    withdraw(self, **where)
tensorferry.Agent.withdraw = slow

def work(leave=lambda call, *place: call(*place)):
    agent = nixl.nixl_agent("leaver")
    agent.agent._agent.publish(listener="{listener}", timeout=60)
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
def test_a_withdrawal_just_before_the_end_reaches_the_listener(new_node, ending):
    agent = new_node("listening", listener_port=0).agent
    place = "127.0.0.1", agent.listener_port
    ended = run(LEAVER.format(listener="{}:{}".format(*place), place=place, ending=ENDINGS[ending]))
    assert "Traceback" not in ended.stderr
    assert agent.find_peer("leaver") is None, ended.stdout


def test_a_forked_workers_withdrawal_reaches_etcd(tmp_path):
    with Etcd(tmp_path) as etcd:
        program = LEAVER.format(listener="", place=(), ending=ENDINGS["forked worker"])
        assert "Traceback" not in run(program, NIXL_ETCD_ENDPOINTS=etcd.url).stderr
        assert not etcd.contents()


FORKER = """
import os, threading, nixl

def make(name, cards):
    agent = nixl.nixl_agent(name, nixl.nixl_agent_config(backends=[]))
    agent.create_backend("UCX", {"device_list": cards})
    return agent

parent = make("parent", "mlx5_0")
registered = parent.register_memory([(nixl.malloc_passthru(64), 64, 0, "")], "DRAM")
holder = threading.Thread(target=lambda: [each._lock.acquire() for each in (parent, parent.agent._regions)])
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
        if frame.f_code.co_filename == str(STANDINS / "nixl" / "_agent.py"):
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


@pytest.mark.parametrize("kind", ["DRAM", "FILE"])
def test_an_interrupted_deregistration_can_be_repeated(tmp_path, kind):
    side = Side("near", 1, backends=["UCX", "POSIX"])
    rows = [
        (side.address + at * BLOCK if kind == "DRAM" else 0, BLOCK, at, f"rw,create:{tmp_path}/{at}")
        for at in (1, 2, 2)
    ]
    registered = side.agent.register_memory(rows, kind)
    stopped, deregister = [], tensorferry.Agent.deregister

    def interrupted(agent, region):
        deregister(agent, region)
        stopped.append(region)
        if len(stopped) == 2:
            raise KeyboardInterrupt

    with mock.patch.object(tensorferry.Agent, "deregister", interrupted), pytest.raises(KeyboardInterrupt):
        side.agent.deregister_memory(registered)
    side.agent.deregister_memory(registered)
    with pytest.raises(nixl.nixlNotFoundError):
        side.agent.deregister_memory(side.agent.get_reg_descs(rows[-1:], kind))


def test_without_threads_a_withdrawal_still_goes_out_and_the_rest_works_afterwards(new_node):
    listening, agent = new_node("listening", listener_port=0).agent, nixl.nixl_agent("short")
    place = "127.0.0.1", listening.listener_port
    listening.add_peer(agent.get_agent_metadata())
    with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError("can't start new thread")):
        for _ in range(100):
            with pytest.raises(nixl.nixlBackendError, match="no thread can be started"):
                agent.send_local_metadata(*place)
        agent.invalidate_local_metadata(*place)
    assert listening.find_peer("short") is None
    agent.send_local_metadata(*place)
    eventually(lambda: listening.find_peer("short"))
