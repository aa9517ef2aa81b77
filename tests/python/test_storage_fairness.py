"""A silent store starves nobody, and a wait behind moving work is no stall."""

import signal
import threading
import time

import numpy as np
import pytest

from buffers import KIB, MIB, noise
from harness import PATIENCE, ending, eventually
from s3_servers import MockS3, Reply
from storing import add, each_its_own, whole


@pytest.mark.parametrize("silent_stores", [1, 5])
@pytest.mark.parametrize("kind", ["dram", "vram"])
def test_silent_stores_hold_up_no_other_bucket_and_no_file(new_node, mock_s3, cleanup, tmp_path, silent_stores, kind):
    node = new_node("keeper", storage_threads=2, timeout=10 * PATIENCE)
    agent, stalled = node.agent, []
    for _ in range(silent_stores):
        silent = cleanup.enter_context(MockS3())
        silent.fault = lambda request, honest: Reply(stalls=True)
        bucket = agent.open_bucket("bucket", **silent.options)
        objects = [bucket.register_object(str(key)) for key in range(8)]
        stalled.append(each_its_own(agent, "write", add(node, kind, 8 * KIB), objects))
        eventually(lambda silent=silent: silent.requests)

    healthy = agent.open_bucket("bucket", **mock_s3.options)
    for place in (healthy.register_object("kv"), agent.register_file(tmp_path / "kv", create=True)):
        whole(agent, "write", add(node, kind, MIB, seed=1), place).wait(PATIENCE / 2)
        whole(agent, "read", add(node, kind, MIB), place).wait(PATIENCE / 2)
        assert np.array_equal(node.contents(-1), noise(1, MIB))
    assert healthy.query(["kv"])[0].size == MIB
    assert not any(transfer.poll() for transfer in stalled)
    assert len(silent.requests) <= 2


def test_a_transfer_across_buckets_keeps_each_step_to_its_own_buckets_threads(new_node, mock_s3, cleanup):
    node, silent = new_node("keeper", storage_threads=1, timeout=10 * PATIENCE), cleanup.enter_context(MockS3())
    silent.fault = lambda request, honest: Reply(stalls=True)
    good, bad = (node.agent.open_bucket("bucket", **each.options).register_object("kv") for each in (mock_s3, silent))
    mixed = each_its_own(node.agent, "write", node.add("dram", 2 * KIB), [good, bad])
    eventually(lambda: silent.requests)
    whole(node.agent, "read", node.add("dram", KIB), good).wait(PATIENCE / 2)
    assert not mixed.poll()


@pytest.mark.parametrize("call", ["query", "remove"])
def test_ctrl_c_stops_a_call_to_a_silent_store(new_node, mock_s3, cleanup, call):
    bucket = new_node("keeper", storage_threads=1, timeout=10 * PATIENCE).agent.open_bucket("bucket", **mock_s3.options)
    mock_s3.objects.update(first=b"1", second=b"22")
    main = threading.get_ident()

    def stall_and_interrupt(request, honest):
        signal.pthread_kill(main, signal.SIGUSR1)
        return Reply(stalls=True)

    cleanup.callback(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, signal.default_int_handler))
    mock_s3.fault = stall_and_interrupt
    with pytest.raises(KeyboardInterrupt):
        getattr(bucket, call)(["first", "second"])
    mock_s3.fault = lambda request, honest: None
    assert [info.size for info in bucket.query(["first", "second"])] == [1, 2]
    assert len(mock_s3.requests) == 3


def test_time_behind_moving_transfers_is_no_stall(new_node, mock_s3):
    node = new_node("keeper", storage_threads=1, timeout=2)
    mock_s3.objects["kv"], mock_s3.fault = bytes(KIB), lambda request, honest: time.sleep(0.05)
    stored, region = node.agent.open_bucket("bucket", **mock_s3.options).register_object("kv"), node.add("dram", KIB)
    assert {ending(each) for each in [whole(node.agent, "read", region, stored) for _ in range(60)]} == {"done"}
