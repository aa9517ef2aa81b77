"""The parts of the Python API that do not depend on the path."""

import array
import asyncio
import gc
import os
import pickle
import select
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

import tensorferry
from buffers import MIB, noise
from harness import PATIENCE, Route, eventually, frozen, raises
from tensorferry import Agent, Run

LOCAL, TCP = Route("local", "dram", "dram"), Route("tcp", "dram", "dram")


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True, timeout=PATIENCE)


def test_a_first_agent_loads_no_array_library():
    modules = run_python("import sys, tensorferry; tensorferry.Agent(); print(*sys.modules)").stdout.split()
    assert "tensorferry._core" in modules
    assert not {"numpy", "torch", "cupy", "rich", "asyncio"} & set(modules)


class OnlyDlpack:
    def __init__(self, values):
        self.values = values

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)


def test_arrays_are_registered_in_place():
    torch = pytest.importorskip("torch")
    plain = np.zeros((4, 8), np.uint16)
    arrays = [
        np.zeros((4, 8), np.float16).T,
        bytearray(64),
        array.array("i", [0] * 16),
        torch.zeros(2, 4, 4, dtype=torch.bfloat16).permute(2, 0, 1),
        torch.nn.Parameter(torch.zeros(16)),
        OnlyDlpack(plain),
    ]
    with Agent() as agent:
        source = agent.prepare(agent.register(b"\x41" * 64))
        for each in arrays:
            agent.read(agent.prepare(agent.register(each)), source).wait()
    assert arrays[0].tobytes() == bytes(arrays[1]) == arrays[2].tobytes() == plain.tobytes() == b"\x41" * 64
    assert (arrays[3].view(torch.int16) == 0x4141).all()
    assert (arrays[4].detach().view(torch.int32) == 0x41414141).all()


def test_an_array_lives_as_long_as_its_registration():
    with Agent() as agent:
        values = np.zeros(8)
        alive, region = weakref.ref(values), agent.register(values)
        del values
        assert alive() is not None
        agent.deregister(region)
        assert alive() is None


def test_partial_metadata_adds_regions_and_full_metadata_also_drops_them(new_node):
    near, far = new_node("near"), new_node("far")
    first, second, third = (far.add("dram", 64, seed) for seed in range(3))
    peer = near.agent.add_peer(far.agent.metadata([]))
    assert (peer.name, peer.regions) == ("far", [])
    near.agent.add_peer(far.agent.metadata([second]))
    with raises("NOT_REGISTERED"):
        peer.prepare(first)
    near.agent.read(near.agent.prepare(near.add("dram", 64)), peer.prepare(second)).wait()
    assert np.array_equal(near.contents(), noise(1, 64))

    far.deregister(1)
    near.agent.add_peer(far.metadata())
    assert peer.regions == [first, third]


def test_six_million_blocks_cost_a_few_runs(new_node):
    near, far = new_node("near"), new_node("far")
    planes, blocks = 160, 40_000
    pool = far.add("dram", planes * blocks * 4, seed=1)
    assert len(far.metadata()) < 1024
    peer = near.agent.add_peer(far.metadata())
    remote = peer.prepare([Run(pool.address + 4 * plane, 3, 4 * planes, blocks) for plane in range(planes)])
    assert len(remote) == planes * blocks
    near.agent.read(near.agent.prepare(near.add("dram", 6).blocks(3)), remote, None, [len(remote) - 1, blocks]).wait()
    sent = noise(1, pool.length)
    assert list(near.contents()) == [*sent[-4:-1], *sent[4:7]]


def test_an_empty_transfer_is_done_and_notifies(connect):
    link = connect(TCP)
    assert link.agent.write(*link.lists(), [], [], notify="").wait().bytes == 0
    assert link.far.call("messages", 1) == [b""]


def test_statistics_describe_the_latest_post(connect):
    transfer = connect(LOCAL, MIB).transfer("read", 4096)
    assert transfer.stats == (None, MIB, 256, 0, 0, 0, "", 0)
    first, second = transfer.post().wait(), transfer.post().wait()
    assert second[:3] == ("local", MIB, 256)
    assert second.posted_at >= first.posted_at + first.duration > first.posted_at


@pytest.mark.parametrize("route", [LOCAL, TCP], ids=str)
def test_notifications_arrive_once_and_in_order_even_after_close(connect, route):
    link = connect(route)
    messages = [b"%d\0\xff" % number for number in range(5000)]
    for message in messages:
        link.peer.notify(message)
    link.agent.close(PATIENCE)
    assert link.far.call("messages", len(messages)) == messages


def test_unread_notifications_are_bounded_and_none_is_lost(connect):
    link = connect(LOCAL)
    sent = 0
    with raises("LIMIT_EXCEEDED", "not taking its notifications"):
        for sent in range(200):
            link.peer.notify(bytes([sent]) * MIB)
    assert [message[0] for message in link.far.messages(sent)] == list(range(sent))


def test_notifications_can_be_selected_and_awaited(connect):
    link = connect(LOCAL)
    far = link.far.agent
    assert far.notifications(0.01) == []
    link.peer.notify("first")
    assert select.select([far], [], [], PATIENCE)[0]
    assert far.notifications() == [("near", b"first")]
    assert not select.select([far], [], [], 0)[0]

    async def exchange():
        transfers = [link.agent.read(*link.lists(), [block], [block], notify="read") for block in range(50)]
        received = []
        while len(received) < len(transfers):
            received += await far.next_notifications()
        return await asyncio.gather(*transfers)

    assert len(asyncio.run(exchange())) == 50


def test_an_awaited_failure_is_raised(connect):
    link = connect(TCP)
    transfer = link.transfer("read")
    link.far.kill()

    async def post():
        await transfer.post()

    with raises("PEER_LOST") as caught:
        asyncio.run(post())
    assert pickle.loads(pickle.dumps(caught.value)).code is tensorferry.ErrorCode.PEER_LOST


def test_a_waiting_thread_holds_neither_the_gil_nor_the_agent(connect):
    link = connect(TCP)
    transfer = link.transfer("read")
    with frozen(link.far):
        waiter = threading.Thread(target=transfer.post().wait)
        waiter.start()
        assert link.near.add("dram", 8).length == 8
        assert waiter.is_alive()
    waiter.join(PATIENCE)
    assert transfer.poll()


def test_a_closed_agent_refuses_every_call(connect):
    link = connect(LOCAL)
    transfer = link.transfer("read")
    link.agent.close()
    for use in (transfer.post, link.agent.metadata, link.lists, link.agent.notifications, link.peer.paths):
        with raises("RELEASED", "closed"):
            use()


def test_a_forgotten_agent_ends_its_threads():
    gc.collect()
    threads = len(os.listdir("/proc/self/task"))
    agent = Agent()
    agent.add_peer(agent.metadata()).notify("x")
    del agent
    eventually(lambda: len(os.listdir("/proc/self/task")) <= threads)


def test_a_forked_child_is_told_to_make_its_own_agent_and_harms_nothing():
    code = """
import os, sys, numpy, tensorferry
agent = tensorferry.Agent()
pieces = [agent.prepare(agent.register(numpy.zeros(8))) for _ in range(2)]
if os.fork() == 0:
    try:
        agent.read(*pieces)
    except tensorferry.Error as error:
        print(error, tensorferry.Agent("child").name)
    sys.exit()
print(os.wait()[1], agent.read(*pieces).wait().bytes)
"""
    assert run_python(code).stdout == "an agent cannot be used in a forked child; create a new one there child\n0 64\n"


def test_a_process_may_exit_with_transfers_running():
    code = """
import numpy, tensorferry
near, far = tensorferry.Agent(paths="tcp"), tensorferry.Agent()
region = far.register(numpy.ones(1 << 24))
lists = near.prepare(near.register(numpy.zeros(1 << 24))), near.add_peer(far.metadata()).prepare(region)
running = [near.read(*lists) for _ in range(20)]
"""
    assert run_python(code).stderr == ""


def test_settings_ignore_case_and_blanks_and_a_misspelt_one_warns(monkeypatch):
    monkeypatch.setenv("TENSORFERRY_PATHS", " TCP , Shm\r\n")
    monkeypatch.setenv("TENSORFERRY_STRIKT", "1")
    code = (
        "import tensorferry as t; a = t.Agent(); print(*(r.path for r in a.add_peer(a.metadata()).paths() if r.usable))"
    )
    result = run_python(code)
    assert result.stdout == "shm\n"
    assert "TENSORFERRY_STRIKT" in result.stderr


def test_a_name_cannot_forge_a_line_of_an_error():
    agent = Agent('ferry ⛴\n"x"')
    agent.close()
    with raises("RELEASED") as caught:
        agent.metadata()
    assert str(caught.value) == r'the agent "ferry ⛴\x0a\"x\"" is closed'


def test_the_standins_first_agent_needs_no_numpy():
    program = "import sys, nixl; nixl.nixl_agent('first'); sys.exit('numpy' in sys.modules)"
    assert subprocess.call([sys.executable, "-m", "tensorferry", "run", sys.executable, "-c", program]) == 0
