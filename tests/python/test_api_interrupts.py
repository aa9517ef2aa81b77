"""Ctrl-C and cancelled awaits in the calls that wait for results: they end the wait, and lose and leak nothing."""

import _thread
import asyncio
import contextlib
import ctypes
import gc
import itertools
import signal
import threading
import time
import weakref

import numpy as np
import pytest

import tensorferry
from buffers import KIB, noise
from harness import PATIENCE, Route, eventually, frozen, open_descriptors, raises

LOCAL, TCP = Route("local", "dram", "dram"), Route("tcp", "dram", "dram")


@pytest.fixture(autouse=True)
def sigusr1_is_ctrl_c():
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    gc.disable()  # Python drops a KeyboardInterrupt that is raised in a finalizer, such as an earlier agent's.
    yield
    gc.enable()
    signal.signal(signal.SIGUSR1, previous)


def press_ctrl_c(after, then=lambda: None):
    time.sleep(after)
    signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
    then()


@contextlib.contextmanager
def interrupted(then=lambda: None):
    with pytest.raises(KeyboardInterrupt):
        _thread.start_new_thread(press_ctrl_c, (0.3, then))
        yield


def test_a_notification_that_comes_right_after_ctrl_c_stays(connect):
    link = connect(LOCAL)
    link.peer.paths()
    with interrupted(then=lambda: link.peer.notify("kept")):
        for _ in link.far.agent.notifications(None):
            time.sleep(PATIENCE)
    assert link.far.agent.notifications(PATIENCE) == [("near", b"kept")]


def test_a_lease_that_comes_back_right_after_ctrl_c_stays(connect):
    link = connect(LOCAL)
    lease = link.far.agent.lend([1], 1e6)
    with interrupted(then=link.peer.borrow(lease.token()).give_back):
        for _ in link.far.agent.returned_leases(None):
            time.sleep(PATIENCE)
    assert link.far.agent.returned_leases(PATIENCE) == [lease]


@pytest.mark.parametrize("timeout", [0, 1e-4, None])
@pytest.mark.parametrize("call", ["notifications", "returned_leases"])
def test_nothing_is_lost_whenever_ctrl_c_comes(connect, call, timeout):
    link, random = connect(LOCAL), np.random.default_rng(0)
    agent, batches, made = link.far.agent, [], []
    stop = threading.Event()

    def produce():
        while not stop.wait(1e-4):
            if call == "notifications":
                made.append(("near", b"%d" % len(made)))
                link.peer.notify(made[-1][1])
            else:
                made.append(agent.lend([0], 1e-6))

    producer = threading.Thread(target=produce)
    producer.start()
    for after in random.uniform(0, 1e-3, 100):
        with contextlib.suppress(KeyboardInterrupt):
            # Not a Thread, whose start() the signal could hit.
            _thread.start_new_thread(press_ctrl_c, (after,))
            batches.extend(filter(None, map(getattr(agent, call), itertools.repeat(timeout))))
    stop.set()
    producer.join()
    taken = [each for batch in batches for each in batch]
    while len(taken) < len(made) and (more := getattr(agent, call)(5)):
        taken += more
    assert taken == made if call == "notifications" else len(taken) == len(made) and set(taken) == set(made)


def test_an_interrupted_wait_can_be_taken_up_again(connect):
    link = connect(TCP, 64 * KIB, timeout=3600)
    with frozen(link.far):
        transfer = link.transfer("read").post()
        with interrupted():
            transfer.wait()
    transfer.wait(PATIENCE)
    assert np.array_equal(link.near.contents(), noise(1, link.length))


def test_ctrl_c_stays_a_keyboard_interrupt_while_an_error_is_being_made(monkeypatch):
    agent = tensorferry.Agent()
    agent.close()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tensorferry.Error, "__init__", lambda *_: signal.raise_signal(signal.SIGUSR1))
        agent.metadata()


@pytest.mark.parametrize("call", ["notifications", "returned_leases"])
def test_a_close_ends_a_wait_without_end(call):
    agent = tensorferry.Agent()
    threading.Timer(0.05, agent.close).start()
    with raises("RELEASED"):
        getattr(agent, call)(None)


def allocated_bytes():
    class Statistics(ctypes.Structure):
        _fields_ = (("figures", ctypes.c_size_t * 10),)

    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = Statistics
    gc.collect()
    figures = mallinfo2().figures
    return figures[4] + figures[7]  # In mappings of their own, and on the heap.


async def give_up(awaitable, times):
    for _ in range(times):
        waiter = asyncio.ensure_future(awaitable())
        await asyncio.sleep(0)
        assert waiter.cancel()
        await asyncio.wait([waiter])


def test_awaits_that_give_up_leave_nothing_on_a_running_transfer(connect):
    link = connect(TCP, 64 * KIB, timeout=3600)
    link.peer.paths()
    with frozen(link.far):
        transfer = link.transfer("read").post()
        asyncio.run(give_up(lambda: transfer, 100))
        descriptors, allocated = open_descriptors(), allocated_bytes()
        for _ in range(20):
            asyncio.run(give_up(lambda: transfer, 250))
        assert open_descriptors() <= descriptors
        assert allocated_bytes() - allocated < 5000 * 16  # A callback alone takes 32 bytes.

    async def finish():
        return await asyncio.wait_for(asyncio.gather(*(asyncio.ensure_future(transfer) for _ in range(3))), PATIENCE)

    assert [stats.bytes for stats in asyncio.run(finish())] == [link.length] * 3


def test_loops_on_several_threads_await_the_same_posts(connect):
    link = connect(TCP, 64 * KIB)
    transfer, ends = link.transfer("read"), []

    async def wait():
        ends.append(await asyncio.wait_for(transfer, PATIENCE))

    for _ in range(10):
        with frozen(link.far):
            transfer.post()
            threads = [threading.Thread(target=asyncio.run, args=(wait(),)) for _ in range(3)]
            for thread in threads:
                thread.start()
        for thread in threads:
            thread.join()
    assert len(ends) == 30


def test_a_loop_that_is_closed_with_a_waiter_is_collected(connect):
    link = connect(TCP, 64 * KIB)
    with frozen(link.far):
        loop = asyncio.new_event_loop()
        loop.set_exception_handler(lambda *_: None)
        waiter = asyncio.ensure_future(link.transfer("read").post(), loop=loop)
        loop.run_until_complete(asyncio.sleep(0))
        loop.close()
        collected = weakref.ref(loop)
        del loop, waiter
        eventually(lambda: gc.collect() >= 0 and collected() is None)


def test_cancelled_awaits_of_notifications_lose_and_leak_nothing(connect):
    link = connect(LOCAL)
    agent = link.far.agent

    async def race():
        await give_up(agent.next_notifications, 1)
        descriptors, received = open_descriptors(), []
        for number in range(300):
            waiter = asyncio.ensure_future(agent.next_notifications())
            await asyncio.sleep(0)
            link.peer.notify(b"%d" % number)
            for _ in range(number % 4):
                await asyncio.sleep(0)
            waiter.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                received += await waiter
        assert open_descriptors() <= descriptors
        while len(received) < 300:
            received += await asyncio.wait_for(agent.next_notifications(), PATIENCE)
        return [int(each.message) for each in received]

    link.peer.paths()
    assert asyncio.run(race()) == list(range(300))
