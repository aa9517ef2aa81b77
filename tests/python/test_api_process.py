"""The Python package at exit and in a forked child."""

import subprocess
import sys

import pytest

from harness import PATIENCE, Route, frozen


def run_python(code, *arguments):
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize("attempt", range(3))
def test_exit_is_silent_with_daemon_threads_in_every_kind_of_call(connect, attempt):
    code = """
import asyncio, socket, sys, threading, time, numpy, tensorferry
agent, other = tensorferry.Agent(paths="tcp", log="off"), tensorferry.Agent()
stuck = agent.add_peer(bytes.fromhex(sys.argv[1]))
busy = agent.add_peer(other.metadata([other.register(bytearray(64))]))
local = agent.prepare(agent.register(numpy.zeros(64, numpy.uint8)))
silent = socket.create_server(("127.0.0.1", 0))
async def await_a_read():
    await agent.read(local, stuck.prepare(stuck.regions[0]))
def repeat(call):
    while True:
        call()
for call in [
    lambda: agent.notifications(None),
    lambda: other.notifications(None),
    lambda: agent.returned_leases(None),
    lambda: agent.read(local, stuck.prepare(stuck.regions[0])).wait(),
    lambda: agent.read(local, busy.prepare(busy.regions[0]), notify="read").wait(),
    lambda: agent.deregister(agent.register(bytearray(8))),
    lambda: agent.fetch_peer(listener=f"127.0.0.1:{silent.getsockname()[1]}", timeout=3600),
    lambda: asyncio.run(await_a_read()),
    lambda: asyncio.run(agent.next_notifications()),
    lambda: tensorferry.Agent().close(),
    stuck.paths,
]:
    threading.Thread(target=repeat, args=(call,), daemon=True).start()
time.sleep(0.2)
"""
    link = connect(Route("tcp", "dram", "dram"), 64)
    metadata = link.far.call("metadata")
    with frozen(link.far):
        run_python(code, metadata.hex())


def test_a_daemon_thread_can_still_catch_its_error_and_be_joined_at_exit():
    code = """
import atexit, threading, tensorferry
def listen():
    try:
        agent.notifications(None)
    except tensorferry.Error as error:
        print(error.code.name)
thread = threading.Thread(target=listen, daemon=True)
atexit.register(thread.join)
agent = tensorferry.Agent()
thread.start()
"""
    assert run_python(code) == "RELEASED\n"


@pytest.mark.parametrize("where", ["program", "worker", "thread_of_a_worker"])
def test_notifications_that_are_queued_at_exit_go_out(new_node, where):
    code = """
import multiprocessing, sys, threading, tensorferry
def program():
    global agent
    agent = tensorferry.Agent(paths="tcp")
    peer = agent.add_peer(bytes.fromhex(sys.argv[1]))
    def send():
        for number in range(2000):
            peer.notify(str(number))
    if sys.argv[2] == "thread_of_a_worker":
        threading.Timer(0.1, lambda: (send(), agent.close())).start()
    else:
        send()
if sys.argv[2] == "program":
    program()
else:
    multiprocessing.get_context("fork").Process(target=program).start()
"""
    node = new_node("receiver")
    run_python(code, node.metadata().hex(), where)
    assert [int(each.message) for each in node.agent.notifications()] == list(range(2000))


def test_a_child_can_be_forked_while_a_thread_makes_the_first_registration():
    code = """
import os, signal, sys, threading, time, warnings, tensorferry
warnings.simplefilter("ignore")
agent = tensorferry.Agent()
threading.Thread(target=agent.register, args=(bytearray(8),)).start()
while "numpy" not in sys.modules:
    time.sleep(0.001)
if os.fork() == 0:
    signal.alarm(30)
    print(tensorferry.Agent().register(bytearray(8)).length, flush=True)
    os._exit(0)
os.wait()
"""
    assert run_python(code) == "8\n"


def test_a_child_that_drops_inherited_awaits_leaves_its_parents_running():
    code = """
import asyncio, os, warnings, tensorferry
warnings.simplefilter("ignore")
async def main():
    agent = tensorferry.Agent()
    waiter = agent.next_notifications()
    task = asyncio.ensure_future(waiter)
    await asyncio.sleep(0)
    if os.fork() == 0:
        waiter.close()
        os._exit(0)
    os.wait()
    agent.add_peer(agent.metadata()).notify("still here")
    print((await asyncio.wait_for(task, 30))[0].message)
asyncio.run(main())
"""
    assert run_python(code) == "b'still here'\n"
