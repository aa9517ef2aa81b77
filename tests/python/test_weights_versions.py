"""A receiver gets one whole version or an error, from the publishers or from other receivers."""

import contextlib
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from forked_workers import forked_worker
from harness import PATIENCE, eventually, frozen, raises
from tensorferry import Error, ErrorCode
from tensorferry.weights import Publisher, Receiver
from weight_sides import Server, Trainer, holds, model, train

both_types = pytest.mark.parametrize("dtype", [np.float32, np.float16])


@pytest.fixture
def trainer():
    made = Trainer()
    with made.publisher:
        yield made


@pytest.fixture
def new_server(cleanup):
    def make(*arguments, **settings):
        server = Server(*arguments, **settings)
        cleanup.enter_context(server.receiver)
        return server

    return make


@pytest.fixture
def pool(cleanup):
    return cleanup.enter_context(ThreadPoolExecutor(8))


@both_types
def test_versions_follow_each_other(trainer, new_server, pool, dtype):
    server = new_server(trainer.metadata(), dtype)
    for version in (0, 1, 5):
        pull = pool.submit(server.pull)
        train(trainer.tensors, version)
        with trainer.publisher.publish(version):
            trainer.publisher.wait(1, PATIENCE)
        assert pull.result().version == server.receiver.version == version
    assert server.receiver.pull(5).bytes == 0


def test_a_version_that_cannot_be_had_leaves_the_tensors_whole(trainer, new_server):
    server = new_server(trainer.metadata())
    trainer.step(1)
    server.pull()
    trainer.step(3)
    with raises("STALE", "are as they were: .* has withdrawn version 2"):
        server.receiver.pull(2)
    with raises("TIMEOUT", "are as they were: .* version 4 .* has not been published"):
        server.receiver.pull(4, timeout=0.01)
    trainer.publisher.withdraw()
    with raises("STALE", "has withdrawn version 3"):
        server.receiver.pull(3)
    assert server.receiver.version == 1
    assert holds(server.tensors, 1)


def test_a_publisher_refuses_calls_out_of_order(trainer):
    publisher = trainer.publisher
    with raises("NOT_POSTED", "no version"):
        publisher.wait(1)
    with publisher.publish(2):
        with raises("BUSY", "version 2 is still published"):
            publisher.publish(3)
        with raises("TIMEOUT", "only 0 of 1 receivers have version 2"):
            publisher.wait(1, timeout=0)
    with raises("INVALID_ARGUMENT", "not above the last one, 2"):
        publisher.publish(2)
    publisher.close()
    with raises("RELEASED", "closed"):
        publisher.publish(3)


def test_publishers_must_agree_on_the_version(cleanup, pool):
    tensors, found = model(), model()
    halves = {"norm": tensors["norm"]}, {name: tensors[name] for name in ("embedding", "projection")}
    ahead, behind = (cleanup.enter_context(Publisher(half)) for half in halves)
    receiver = cleanup.enter_context(Receiver(found, [ahead.metadata(), behind.metadata()]))
    train(halves[0], 2)
    train(halves[1], 1)
    ahead.publish(2)
    with behind.publish(1), raises("TIMEOUT", "are as they were"):
        receiver.pull(timeout=0.1)
    assert not any(tensor.any() for tensor in found.values())
    pull = pool.submit(receiver.pull)
    train(halves[1], 2)
    behind.publish(2)
    assert pull.result().version == 2
    assert holds(found, 2)


@both_types
def test_a_trainer_that_never_waits_causes_errors_but_no_mixture(trainer, new_server, pool, dtype):
    last = 14

    def serve(server):
        while server.receiver.version != last:
            try:
                server.pull()  # It checks every value.
            except Error as error:
                assert error.code is ErrorCode.STALE
                assert server.receiver.version is None or holds(server.tensors, server.receiver.version)

    servers = [pool.submit(serve, new_server(trainer.metadata(), dtype)) for _ in range(3)]
    for version in range(last + 1):
        trainer.step(version)
        time.sleep(version / 2000)  # Some versions last long enough, and some do not.
    for server in servers:
        server.result()


@both_types
@pytest.mark.parametrize("is_relayed", [False, True])
def test_tensors_that_change_in_the_middle_of_a_read_are_not_taken(cleanup, pool, dtype, is_relayed):
    source, relayed, found = np.ones(16 << 20, np.float32), np.zeros(16 << 20, dtype), np.zeros(16 << 20, dtype)
    publisher = cleanup.enter_context(Publisher({"w": source}))
    relay, receiver = (cleanup.enter_context(Receiver({"w": w}, publisher.metadata())) for w in (relayed, found))
    publisher.publish(1)
    if is_relayed:
        relay.pull(1)
    pull = pool.submit(receiver.pull, 1)
    while not (found[0] or pull.done()):
        pass
    publisher.withdraw()
    relay.withdraw()
    source[::1024] = relayed[::1024] = 2
    if error := pull.exception():  # Nearly always; else the pull was quicker.
        assert (error.code, receiver.version) == (ErrorCode.STALE, None)
        assert "hold no whole version" in str(error)
    else:
        assert (found == 1).all()
    source[:] = 3
    publisher.publish(2)
    receiver.pull(2)
    assert (found == 3).all()


def test_a_relay_that_lets_go_after_it_has_answered_every_request_is_not_believed(cleanup, pool):
    """The cast tensor is one step, so only the check that follows the read can notice."""
    source, relayed, found = (np.zeros(1 << 19, dtype) for dtype in (np.float32, np.float16, np.float16))
    publisher = cleanup.enter_context(Publisher({"w": source}))
    relay, receiver = (cleanup.enter_context(Receiver({"w": w}, publisher.metadata())) for w in (relayed, found))
    for version in range(1, 101):
        source[:] = version
        publisher.publish(version)
        relay.pull(version)
        pull = pool.submit(receiver.pull, version)
        while found[0] != version and not pull.done():
            pass
        relay.withdraw()
        relayed[-1] = -1
        pull.result()  # The publisher still has it.
        assert (found == version).all()
        receiver.withdraw()
        publisher.withdraw()


@both_types
@pytest.mark.parametrize("path", ["shm", "tcp"])
def test_the_publisher_sends_the_model_once(trainer, new_server, pool, dtype, path):
    servers = [new_server(trainer.metadata(), dtype, paths=path) for _ in range(5)]
    for version in (1, 2):
        pulls = [pool.submit(server.pull, version) for server in servers]
        trainer.step(version)
        trainer.publisher.wait(5, PATIENCE)
        stats = [pull.result() for pull in pulls]
        assert sum(each.bytes - each.relayed_bytes for each in stats) == stats[0].bytes


def test_a_late_receiver_gets_a_withdrawn_version_from_another(trainer, new_server):
    trainer.step(1)
    new_server(trainer.metadata()).pull()
    trainer.publisher.withdraw()
    train(trainer.tensors, 2)
    stats = new_server(trainer.metadata()).pull(1)
    assert stats.relayed_bytes == stats.bytes


@pytest.mark.parametrize("why", ["no relay", "withdrawn", "closed", "other type"])
def test_a_receiver_that_cannot_supply_is_not_read(trainer, new_server, why):
    trainer.step(1)
    first = new_server(trainer.metadata(), np.float32 if why == "other type" else np.float16, relay=why != "no relay")
    first.pull()
    if why in ("withdrawn", "closed"):
        (first.receiver.withdraw if why == "withdrawn" else first.receiver.close)()
    train(first.tensors, 7)
    assert new_server(trainer.metadata()).pull().relayed_bytes == 0


def test_a_relay_that_dies_while_it_is_followed_is_routed_around(trainer, new_server, cleanup, pool):
    relay = cleanup.enter_context(forked_worker(Server, trainer.metadata()))
    first, second = new_server(trainer.metadata()), new_server(trainer.metadata())
    trainer.step(1)
    for server in (first, second):
        server.pull()
    trainer.step(2)
    relay.call("pull")
    trainer.publisher.wait(1, PATIENCE)
    with contextlib.suppress(ProcessLookupError), frozen(relay):  # It cannot be thawed once it is dead.
        pulls = [pool.submit(server.pull) for server in (first, second)]
        eventually(lambda: first.receiver.version != 1 and second.receiver.version != 1)
        relay.kill()
    stats = [pull.result() for pull in pulls]
    assert sorted(each.relayed_bytes for each in stats) == [0, stats[0].bytes]


def test_a_frozen_relay_is_routed_around(trainer, new_server, cleanup):
    relay = cleanup.enter_context(forked_worker(Server, trainer.metadata()))
    trainer.step(1)
    relay.call("pull")
    with frozen(relay):
        assert new_server(trainer.metadata(), timeout=2).pull().relayed_bytes == 0


def test_a_dead_publisher_ends_the_wait(cleanup, new_server, pool):
    trainer = cleanup.enter_context(forked_worker(Trainer))
    server = new_server(trainer.call("metadata"))
    trainer.call("step", 1)
    server.pull()
    pull = pool.submit(server.pull)
    trainer.kill()
    with raises("PEER_LOST", "are as they were"):
        pull.result()
    assert server.receiver.version == 1


def test_a_closed_publisher_ends_the_wait(trainer, new_server, pool):
    pull = pool.submit(new_server(trainer.metadata()).pull)
    trainer.publisher.close()
    with raises("PEER_LOST", "are as they were"):
        pull.result()


def test_a_signal_or_close_ends_a_pull(trainer, new_server, pool, cleanup):
    server = new_server(trainer.metadata())

    def is_pulling():
        try:
            server.receiver.withdraw()
        except Error as error:
            return error.code is ErrorCode.BUSY
        return False

    def interrupt():
        eventually(is_pulling)
        os.kill(os.getpid(), signal.SIGUSR1)

    cleanup.callback(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, signal.default_int_handler))
    pool.submit(interrupt)
    with pytest.raises(KeyboardInterrupt):
        server.pull()
    pull = pool.submit(server.pull)
    eventually(is_pulling)
    server.receiver.close()
    with raises("RELEASED", "closed"):
        pull.result()
