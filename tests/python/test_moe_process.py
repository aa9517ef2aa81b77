"""An exchange through the life of its process: Ctrl-C, exit, fork, and running out of what the system gives."""

import contextlib
import errno
import functools
import mmap
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tensorferry
from harness import frozen, raises
from moe_harness import PATIENCE, at_once, small_shape
from moe_processes import Ranks, are_whole, both_links, ones, states, step, tiny_shape
from shortages import address_space, can_limit_threads, can_use_up_mappings, few_descriptors, few_mappings, few_threads
from tensorferry import moe

FOREVER = 1e6

forks = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def interrupt(call):
    """The call would wait for ever, so only the signal can end it."""
    timer = threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT])
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            call()
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)


def connected_pair(cleanup, shape=None, **options):
    ranks = Ranks(cleanup, shape or tiny_shape(2), **{"timeout": FOREVER} | options)
    pair = ranks.here(0), ranks.here(1)
    at_once(*(rank.connect for rank in pair))
    return pair


def both_step(pair):
    assert at_once(*(functools.partial(step, rank, [0, 1]) for rank in pair)) == [[True, True]] * 2
    for rank in pair:
        rank.check()


@both_links
@pytest.mark.parametrize("call", ["dispatch", "exact dispatch", "combine"])
def test_ctrl_c_in_a_whole_call_leaves_it_in_flight(cleanup, link, call):
    pair = first, second = connected_pair(cleanup, tiny_shape(2, layout="flat"), link=link)
    rows = {"rows": "exact"} if call == "exact dispatch" else {}

    def interrupted(own, peers):
        interrupt(own)
        interrupt(first.receive_all)
        theirs = peers()
        (ours,) = first.receive_all()
        return ours, theirs

    def run(calls, is_interrupted):
        return interrupted(*calls) if is_interrupted else at_once(*calls)

    arrivals = run([functools.partial(rank.dispatch, *ones(rank, [0, 1]), **rows) for rank in pair], call != "combine")
    combines = [functools.partial(rank.combine, got.rows, got.handle) for rank, got in zip(pair, arrivals, strict=True)]
    assert [are_whole(sums) for sums in run(combines, call == "combine")] == [[True, True]] * 2
    assert first.receive_all() == second.receive_all() == []
    both_step(pair)


def test_ctrl_c_in_either_phase_lets_it_be_repeated(cleanup):
    pair = first, second = connected_pair(cleanup, in_flight=1)
    tokens = ones(first, [0, 1, 1])
    sent = first.send_dispatch(*tokens)
    interrupt(sent.receive)
    unread = second.send_dispatch(*tokens)
    assert sent.receive().expert_counts.tolist() == [2]

    interrupt(lambda: first.dispatch(*tokens))  # It waits for the peer to read the first message.
    assert first.receive_all() == []
    assert unread.receive().expert_counts.tolist() == [4]
    both_step(pair)


def test_ctrl_c_in_a_call_that_waits_for_another_thread_s(cleanup):
    pair = first, second = connected_pair(cleanup)
    sent = first.send_dispatch(*ones(first, [1]))
    with ThreadPoolExecutor(1) as thread:
        received = thread.submit(sent.receive)

        def mask_until_it_waits():
            while True:
                first.mask([])
                time.sleep(0.001)

        interrupt(mask_until_it_waits)
        second.dispatch(*ones(second, [0]))
        assert received.result().expert_counts.tolist() == [1]
    both_step(pair)


@pytest.mark.parametrize("store", ["embedded", "silent", "silent etcd"])
def test_ctrl_c_in_connect(cleanup, store):
    ranks = Ranks(cleanup, tiny_shape(2))
    if store == "embedded":
        pair = ranks.here(0), ranks.here(1)
        interrupt(lambda: pair[0].connect(timeout=FOREVER))
        at_once(*(rank.connect for rank in pair))
        both_step(pair)
        return
    silent = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    prefix = "token@" if store == "silent" else "etcd://http://"
    rank = ranks.here(0, store=f"{prefix}127.0.0.1:{silent.getsockname()[1]}")
    began = time.monotonic()
    interrupt(lambda: rank.connect(timeout=FOREVER))
    assert time.monotonic() - began < 20  # The store's own timeout is 30 s.
    assert step(rank, [0]) == [True]


def test_ctrl_c_in_a_disconnect_that_waits_for_the_stream(lockstep):
    group = lockstep(small_shape(), timeout=FOREVER)
    if group.device.name == "cpu":
        pytest.skip("the CPU has no stream")
    first, second = group.ranks[0], group.new_rank(1, stream=type(group.device)().stream)
    at_once(first.connect, second.connect)
    inputs = [group.upload(batch) for batch in group.new_batches()]
    group.keep(second.dispatch(*inputs[1]))
    interrupt(lambda: second.disconnect(0))
    group.keep(first.dispatch(*inputs[0]))
    assert group.states(0) == states(second) == ["ACTIVE", "ACTIVE"]
    second.disconnect(0)
    assert states(second) == ["UNCONNECTED", "ACTIVE"]


def receive_one_token(exchange):
    arrivals = exchange.dispatch(*ones(exchange, []))
    return are_whole(arrivals.rows[0, : arrivals.expert_counts[0]])


def test_ctrl_c_in_close_lets_it_be_repeated(cleanup):
    ranks = Ranks(cleanup, tiny_shape(2), link="proxy", paths="tcp", timeout=FOREVER)
    sender, receiver = ranks.here(0), ranks.apart(1)
    at_once(sender.connect, lambda: receiver.call("connect"))
    with frozen(receiver):
        sender.send_dispatch(*ones(sender, [1]))
        interrupt(sender.close)
    with ThreadPoolExecutor(1) as thread:
        closed = thread.submit(sender.close)
        assert receiver.call("run", receive_one_token) == [True]
        closed.result()


def test_a_signal_handler_may_close_the_exchange_that_it_interrupts(cleanup):
    first, second = connected_pair(cleanup)

    def leave(*_):
        first.close()
        raise KeyboardInterrupt

    cleanup.callback(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, leave))
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGUSR1]).start()
    with pytest.raises(KeyboardInterrupt):
        first.dispatch(*ones(first, [1]))
    assert step(second, [0, 1]) == [False, True]
    assert states(second) == ["GONE", "ACTIVE"]


EXIT_PROGRAM = """
import sys, threading, time
import numpy as np
from tensorferry import moe

class SlowStore(dict):
    set, remove = dict.__setitem__, dict.pop
    def get(self, key):
        time.sleep(0.001)

def start(call):
    threading.Thread(target=call, daemon=True).start()

def pair(name, **options):
    ranks = [moe.Exchange(rank, shape, store=server.address, device="cpu", name=name, **options) for rank in (0, 1)]
    start(ranks[0].connect)
    ranks[1].connect()
    return ranks

def work(rank):
    while True:
        arrivals = rank.dispatch(*tokens)
        rank.combine(arrivals.rows, arrivals.handle)

server = moe.StoreServer()
shape = moe.Shape(ranks=2, experts_per_rank=1, hidden=128, top_k=1, max_tokens=4)
tokens = np.zeros((1, 128), np.uint16), np.zeros((1, 1), np.int32), np.ones((1, 1), np.float32)
for store in (server.address, SlowStore()):
    start(moe.Exchange(0, shape, store=store, device="cpu").connect)
for link in ("mapped", "proxy"):
    waiting, busy = pair(f"waiting {link}", link=link), pair(f"busy {link}", link=link)
    for rank in (waiting[0], *busy):
        start(lambda rank=rank: work(rank))
    globals()[link] = waiting
time.sleep(float(sys.argv[1]))
"""


@pytest.mark.parametrize("delay", [0.02, 0.05, 0.11, 0.17])
def test_exit_with_threads_in_every_kind_of_call(delay):
    command = [sys.executable, "-c", EXIT_PROGRAM, str(delay)]
    environment = os.environ | {"TENSORFERRY_LOG": "error"}
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, env=environment, check=False)
    assert (result.returncode, result.stderr) == (0, "")


def sockets():
    """By the names that the kernel gives them."""
    found = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found.add(os.readlink(descriptor))
    return {name for name in found if name.startswith("socket:")}


def fork_and_run(action):
    """Gives the child's exit status."""
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(PATIENCE)
            action()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    return os.waitpid(child, 0)[1]


def make_own_pair(link):
    with contextlib.ExitStack() as cleanup:
        pair = connected_pair(cleanup, link=link)
        both_step(pair)


@both_links
@forks
def test_a_forked_child_gets_errors_and_harms_nothing(cleanup, link):
    others = sockets()
    store = cleanup.enter_context(moe.StoreServer())
    pair = first, second = connected_pair(cleanup, link=link, store=store.address)
    tokens = ones(first, [1])
    sent = first.send_dispatch(*tokens)

    def in_child():
        assert sockets() <= others
        calls = [first.connect, first.check, first.ranks, sent.receive, first.receive_all]
        calls += [lambda: first.dispatch(*tokens), lambda: first.mask(1), lambda: first.disconnect(1)]
        for call in calls:
            with raises("RELEASED", "forked child"):
                call()
        for inherited in (*pair, store):
            inherited.close()
        make_own_pair(link)

    with ThreadPoolExecutor(1) as thread:
        received = thread.submit(sent.receive)  # It holds the exchange's lock through the fork.
        time.sleep(0.05)
        assert sockets() - others  # Those of earlier tests may have closed meanwhile.
        status = fork_and_run(in_child)
        second.dispatch(*ones(second, [0]))
        assert (status, received.result().expert_counts.tolist()) == (0, [1])
    both_step(pair)
    at_once(*(rank.connect for rank in pair))
    both_step(pair)


@forks
def test_a_child_makes_its_own_exchange_whatever_other_threads_were_doing():
    others, is_over = sockets(), threading.Event()

    def churn(link):
        while not is_over.is_set():
            make_own_pair(link)

    def in_child(link):
        assert sockets() <= others
        make_own_pair(link)

    for link in ("mapped", "proxy"):
        make_own_pair(link)  # Python's own import locks must not be held at a fork.
    with ThreadPoolExecutor(2) as threads:
        churning = [threads.submit(churn, link) for link in ("mapped", "proxy")]
        try:
            statuses = [fork_and_run(functools.partial(in_child, link)) for link in 10 * ("mapped", "proxy")]
        finally:
            is_over.set()
    assert statuses == [0] * 20
    assert [each.result() for each in churning] == [None, None]


@forks
def test_the_child_of_a_signal_handler_does_not_go_on_with_its_parent_s_call(cleanup):
    pair = first, second = connected_pair(cleanup)
    parent, statuses = os.getpid(), []

    def fork(*_):
        if child := os.fork():
            second.send_dispatch(*ones(second, [0]))  # The child sees this in the memory that it shares.
            statuses.append(os.waitpid(child, 0)[1])

    cleanup.callback(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, fork))
    sent = first.send_dispatch(*ones(first, [1]))
    threading.Timer(0.2, os.kill, [parent, signal.SIGUSR1]).start()
    outcome = None
    try:
        outcome = sent.receive()
    except tensorferry.Error as error:
        outcome = error
    finally:
        if os.getpid() != parent:
            os._exit(0 if "forked child" in str(outcome) else 1)
    assert (statuses, outcome.expert_counts.tolist()) == ([0], [1])
    second.receive_all()
    both_step(pair)


def little_address_space(room):
    return address_space(room * (3 << 20))


THREADS = pytest.param(few_threads, marks=can_limit_threads)
MAPPINGS = pytest.param(few_mappings, marks=can_use_up_mappings)


def join_with_ever_more_room(exchange, shortage):
    """Gives the failures before the first success."""
    failures = []
    for room in range(200):
        try:
            with shortage(room):
                moe.Exchange(0, tiny_shape(2), device="cpu", copy_threads=3).close()
                exchange.connect(timeout=0.5)
        except (tensorferry.Error, MemoryError) as error:
            failures.append(error.code.name if isinstance(error, tensorferry.Error) else "SYSTEM")
        else:
            return failures
    raise AssertionError(failures)


@pytest.mark.parametrize("link", [None, "proxy"])
@pytest.mark.parametrize("shortage", [few_descriptors, little_address_space, THREADS, MAPPINGS])
def test_a_shortage_is_an_error_that_ends_with_it(cleanup, shortage, link):
    ranks = Ranks(cleanup, tiny_shape(2), link=link)
    rich, poor = ranks.here(0), ranks.apart(1)
    has_joined = threading.Event()

    def keep_connecting():
        while not has_joined.is_set():
            with contextlib.suppress(tensorferry.Error):
                rich.connect(timeout=0.5)
                assert rich.ranks()[1].link == (link or "mapped")

    with ThreadPoolExecutor(1) as thread:
        connecting = thread.submit(keep_connecting)
        try:
            failures = poor.call("run", join_with_ever_more_room, shortage)
        finally:
            has_joined.set()
    connecting.result()
    assert "SYSTEM" in failures
    at_once(rich.connect, lambda: poor.call("connect"))
    assert rich.ranks()[1].link == (link or "mapped")
    assert at_once(lambda: step(rich, [0, 1]), lambda: poor.call("run", step, [0, 1])) == [[True, True]] * 2


def start_threads_with_the_last_mappings(_):
    """Gives the exit statuses. Each try has a process of its own, in which no earlier thread has left a heap."""

    def start(room):
        pages = [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(40)]
        random.Random(room).shuffle(pages)
        with few_mappings(0):
            for page in pages[:room]:
                page.close()
            try:
                moe.Exchange(0, tiny_shape(2), device="cpu", copy_threads=3).close()
            except (tensorferry.Error, MemoryError):
                os._exit(errno.ENOMEM)

    return {os.waitstatus_to_exitcode(fork_and_run(functools.partial(start, room))) for room in [*range(2, 14), 40]}


@can_use_up_mappings
def test_a_thread_that_starts_with_the_last_mappings_does_not_end_the_process(cleanup):
    worker = Ranks(cleanup, tiny_shape(2), copy_threads=1).apart(0)
    assert worker.call("run", start_threads_with_the_last_mappings) == {errno.ENOMEM, 0}


def step_within(exchange, shortage):
    with shortage(0):
        wholes = [step(exchange, [0, 1]) for _ in range(20)]
    exchange.check()
    return wholes


@both_links
@pytest.mark.parametrize("shortage", [few_descriptors, THREADS])
def test_a_connected_rank_needs_no_more_descriptors_or_threads(cleanup, shortage, link):
    ranks = Ranks(cleanup, tiny_shape(2), link=link)
    rich, poor = ranks.here(0), ranks.apart(1)
    at_once(rich.connect, lambda: poor.call("connect"))
    poor.begin("run", step_within, shortage)
    assert [step(rich, [0, 1]) for _ in range(20)] == poor.result() == [[True, True]] * 20
