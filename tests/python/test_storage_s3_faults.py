"""The s3 path against a store that fails, stalls and lies."""

import os
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import tensorferry
from buffers import KIB, MIB, noise
from harness import PATIENCE, ending, eventually, raises
from ports import free_port
from s3_servers import KEYS, Reply, error
from storing import add, codes, each_its_own, move_pieces, whole

LARGE = 17 * MIB


@pytest.fixture
def node(new_node):
    return new_node("keeper")


@pytest.fixture
def bucket(node, mock_s3):
    return node.agent.open_bucket("bucket", **mock_s3.options)


def failing(action, reply, times=1 << 30):
    left = iter(range(times))

    def fault(request, honest):
        if request.action == action and next(left, None) is not None:
            return reply(honest()) if callable(reply) else reply
        return None

    return fault


@pytest.mark.parametrize(
    ("lacks", "code", "cause"),
    [("NoSuchBucket", "NOT_FOUND", "NoSuchBucket"), ("NoSuchKey", "UNAVAILABLE", "connection to .* failed")],
)
def test_an_upload_that_the_store_hangs_up_on_names_a_missing_bucket(node, bucket, mock_s3, lacks, code, cause):
    def fault(request, honest):
        if request.action == "put":
            raise ConnectionError
        return error(404, lacks)

    mock_s3.fault = fault
    with raises(code, cause):
        each_its_own(node.agent, "write", node.add("dram", KIB), [bucket.register_object("kv")]).wait(PATIENCE)


def test_only_transient_errors_are_retried_and_each_object_has_its_status(node, bucket, mock_s3):
    replies = {
        "denied": (error(403, "AccessDenied"), "DENIED", 1),
        "missing": (error(404, "NoSuchKey"), "NOT_FOUND", 1),
        "moved": (Reply(301, headers=(("x-amz-bucket-region", "us-east-1"),)), "REFUSED", 1),
        "bad": (error(400, "InvalidRequest"), "REFUSED", 1),
        "full": (error(507, "XMinioStorageFull"), "NO_SPACE", 1),
        "down": (error(503, "ServiceUnavailable"), "UNAVAILABLE", 5),
        "in conflict": (error(409, "OperationAborted"), "UNAVAILABLE", 5),
    }
    mock_s3.objects["fine"] = noise(1, 50).tobytes()
    mock_s3.fault = lambda request, honest: replies.get(request.key, [None])[0]
    objects = [bucket.register_object(key) for key in (*replies, "fine")]
    region = node.add("dram", 50 * len(objects))
    for direction, action in (("read", "get"), ("write", "put")):
        transfer = each_its_own(node.agent, direction, region, objects)
        with raises("DENIED", r'denied" over s3 failed: .*403 "AccessDenied: as \\"asked\\"".*7 of 8'):
            transfer.wait(PATIENCE)
        assert codes(transfer) == {key: code for key, (_, code, _) in replies.items()}
        assert [mock_s3.count(action, key) for key in replies] == [tries for *_, tries in replies.values()]
        assert 'region is "us-east-1"' in str(transfer.failures()[objects[2]])
    assert np.array_equal(node.contents(), np.append(np.zeros(350), noise(1, 50)))  # No error's text has landed.


@pytest.mark.parametrize("kind", ["dram", "vram"])
@pytest.mark.parametrize(
    ("action", "reply"),
    [
        ("start", error(500, "InternalError")),
        ("part", error(503, "ServiceUnavailable")),
        ("part", Reply()),
        ("complete", error(200, "InternalError")),
        ("complete", Reply(body=b"  ")),
        ("get", error(502, "BadGateway")),
        ("get", lambda honest: honest._replace(body=bytes(len(honest.body)), sent=MIB // 2)),
        ("get", lambda honest: honest._replace(body=honest.body[:-1])),
    ],
    ids=["start", "part", "no tag", "error in a 200", "empty 200", "get", "truncated", "short"],
)
def test_a_passing_fault_is_ridden_out_and_a_lasting_one_leaves_nothing(node, bucket, mock_s3, action, reply, kind):
    stored, data = bucket.register_object("kv"), noise(1, LARGE)
    direction = "read" if action == "get" else "write"
    region = add(node, kind, LARGE, seed=None if action == "get" else 1)
    mock_s3.objects["kv"] = old = data.tobytes() if action == "get" else b"old"
    if kind == "dram":
        mock_s3.fault = failing(action, reply)
        with raises("UNAVAILABLE", '/kv" over s3 failed: .*last of 5 tries'):
            whole(node.agent, direction, region, stored).wait(PATIENCE)
        assert (mock_s3.objects["kv"], mock_s3.uploads) == (old, {})

    mock_s3.fault = failing(action, reply, times=2)
    whole(node.agent, direction, region, stored).wait(PATIENCE)
    assert mock_s3.objects["kv"] == node.contents().tobytes() == data.tobytes()


@pytest.mark.parametrize(
    "reply",
    [Reply(200, bytes(100)), Reply(206, bytes(10), (("Content-Range", "bytes 0-9/100"),)), Reply(206, bytes(10))],
    ids=["ignores the range", "another range", "no range"],
)
def test_other_bytes_than_were_asked_for_never_land(node, bucket, mock_s3, reply):
    mock_s3.fault = failing("get", reply)
    with raises("REFUSED", "asked for bytes 20-29"):
        move_pieces(node.agent, "read", node.add("dram", 10, seed=1), bucket.register_object("kv"), [(0, 20, 10)])
    assert np.array_equal(node.contents(), noise(1, 10))


def test_a_store_without_ranges_still_serves_an_objects_start(node, bucket, mock_s3):
    mock_s3.fault = failing("get", Reply(200, noise(1, 2 * MIB).tobytes()))
    whole(node.agent, "read", node.add("dram", KIB), bucket.register_object("kv")).wait(PATIENCE)
    assert np.array_equal(node.contents(), noise(1, 2 * MIB)[:KIB])


def test_an_object_that_is_replaced_between_ranges_is_an_error(new_node, mock_s3):
    def replace(request, honest):
        reply = honest()
        mock_s3.objects["kv"] = noise(2, LARGE).tobytes()
        return reply

    node = new_node("keeper", storage_threads=1)
    mock_s3.objects["kv"], mock_s3.fault = noise(1, LARGE).tobytes(), replace
    stored = node.agent.open_bucket("bucket", **mock_s3.options).register_object("kv")
    with raises("STALE", "replaced during the transfer"):
        whole(node.agent, "read", node.add("dram", LARGE), stored).wait(PATIENCE)


@pytest.mark.parametrize(
    ("action", "reply"),
    [
        ("get", Reply(stalls=True)),
        ("get", lambda honest: honest._replace(sent=9, stalls=True)),
        ("part", Reply(stalls=True)),
    ],
    ids=["before the reply", "within it", "upload"],
)
def test_a_stall_times_out_and_service_resumes(new_node, mock_s3, action, reply):
    node = new_node("keeper", timeout=2)
    stored = node.agent.open_bucket("bucket", **mock_s3.options).register_object("kv")
    mock_s3.objects["kv"], mock_s3.fault = noise(1, LARGE).tobytes(), failing(action, reply)
    transfer = whole(node.agent, "read" if action == "get" else "write", node.add("dram", LARGE, seed=2), stored)
    with raises("TIMEOUT", '/kv" over s3 failed'):
        transfer.wait(PATIENCE)
    assert (mock_s3.objects["kv"], mock_s3.uploads) == (noise(1, LARGE).tobytes(), {})
    mock_s3.fault = lambda request, honest: None
    eventually(lambda: ending(transfer.post()) == "done")
    assert mock_s3.objects["kv"] == node.contents().tobytes()


def test_cancelling_waits_neither_for_a_stalled_store_nor_for_a_turn(new_node, mock_s3):
    node = new_node("keeper", storage_threads=1, timeout=10 * PATIENCE)
    stored = node.agent.open_bucket("bucket", **mock_s3.options).register_object("kv")
    mock_s3.fault = failing("get", Reply(stalls=True))
    stalled, queued = (whole(node.agent, "read", node.add("dram", 10), stored) for _ in range(2))
    eventually(lambda: mock_s3.count("get") == 1)
    for transfer in (queued, stalled):
        transfer.cancel(PATIENCE / 2)
        assert codes(transfer) == {"kv": "CANCELLED"}
    assert mock_s3.count("get") == 1


@pytest.mark.parametrize("answers", [True, False])
def test_cancelling_waits_a_little_for_the_id_of_an_upload_and_aborts_it(new_node, mock_s3, answers):
    def answer_late(reply):
        time.sleep(0.3)
        return reply if answers else Reply(stalls=True)

    node = new_node("keeper", timeout=10 * PATIENCE)
    stored = node.agent.open_bucket("bucket", **mock_s3.options).register_object("kv")
    mock_s3.fault = failing("start", answer_late)
    transfer = whole(node.agent, "write", node.add("dram", LARGE), stored)
    eventually(lambda: mock_s3.count("start") == 1)
    transfer.cancel(PATIENCE / 2)
    assert codes(transfer) == {"kv": "CANCELLED"}
    assert (mock_s3.count("abort"), len(mock_s3.uploads)) == ((1, 0) if answers else (0, 1))


def test_closing_ends_a_stalled_query(node, bucket, mock_s3):
    mock_s3.fault = failing("head", Reply(stalls=True))
    closer = threading.Thread(target=lambda: (eventually(lambda: mock_s3.count("head")), node.agent.close()))
    closer.start()
    with raises("CANCELLED", "cannot look for"):
        bucket.query(["kv"])
    closer.join()


def test_an_unreachable_store_is_no_miss(node):
    bucket = node.agent.open_bucket("bucket", endpoint=f"http://127.0.0.1:{free_port()}", **KEYS)
    with raises("UNAVAILABLE", 'look for the object "s3://bucket/kv": the connection to 127.0.0.1'):
        bucket.query(["kv"])


def test_near_pieces_share_a_request_and_far_ones_do_not(node, bucket, mock_s3):
    mock_s3.objects["kv"] = bytes(4 * MIB)
    pieces = [(index * KIB, index * 4 * KIB, KIB) for index in range(100)] + [(100 * KIB, 3 * MIB, KIB)]
    move_pieces(node.agent, "read", node.add("dram", MIB), bucket.register_object("kv"), pieces)
    assert mock_s3.count("get") == 2


def test_keys_are_never_tidied(node, bucket, mock_s3):
    keys = ["../up", "a/./b", "/lead", "a//b", "end/", ".", "line\nbreak", "nul\0"]
    each_its_own(node.agent, "write", node.add("dram", 8), [bucket.register_object(key) for key in keys]).wait(PATIENCE)
    assert sorted(mock_s3.objects) == sorted(keys)


def test_bad_input_is_refused_before_any_request(node, bucket, mock_s3, tmp_path):
    region, stored = node.add("dram", 100), bucket.register_object("kv")
    for key in ("", "k" * 1025):
        for call in (bucket.register_object, lambda key: bucket.remove(["fine", key])):
            with raises("INVALID_ARGUMENT", "1 to 1024 bytes"):
                call(key)
    with pytest.raises(TypeError, match="list of keys"):
        bucket.remove("kv")
    for pieces, offset in (([(0, 1, 10)], 0), ([(0, 0, 10), (10, 11, 10)], 10)):
        with raises("INVALID_ARGUMENT", f"replaces all of .* no piece covers offset {offset}$"):
            move_pieces(node.agent, "write", region, stored, pieces)
    with raises("INVALID_ARGUMENT", "both files and objects"):
        node.agent.prepare_stored([stored.blocks(1), node.agent.register_file(tmp_path / "kv", create=True).blocks(1)])
    huge = node.agent.prepare(node.agent.register(tensorferry.allocate_shared(1 << 30)))
    with raises("LIMIT_EXCEEDED", "the limit is 50000000000000"):
        node.agent.write(huge, node.agent.prepare_stored(stored.blocks(1 << 30, 46567)), np.zeros(46567, int))
    assert mock_s3.requests == []


@pytest.mark.cpp
@pytest.mark.parametrize("sanitizer", ["asan", "tsan"])
def test_the_cpp_test_of_objects_passes_under_a_sanitizer(mock_s3, sanitizer):
    program = Path(__file__).parents[2] / "build" / sanitizer / "tensorferry_tests"
    if not program.exists():
        pytest.skip("make test-cpp builds it")
    fixed_addresses = ["setarch", "-R"] if subprocess.call(["setarch", "-R", "true"]) == 0 else []
    environment = {"PATH": os.environ["PATH"], "TENSORFERRY_BIND": "127.0.0.1", "TEST_S3_ENDPOINT": mock_s3.url}
    environment["ASAN_OPTIONS"] = "intercept_tls_get_addr=0"  # See tests/CMakeLists.txt.
    environment["TSAN_OPTIONS"] = f"suppressions='{Path(__file__).parents[1]}/tsan.supp'"
    subprocess.run([*fixed_addresses, program, "--gtest_filter=Storage.Objects*"], env=environment, check=True)
    assert mock_s3.count("complete") >= 9
