"""The s3 path against a real MinIO, over TLS, with boto3 as the second opinion."""

import time
import uuid

import numpy as np
import pytest

from buffers import KIB, MIB, noise
from harness import PATIENCE, raises
from storing import add, codes, copy_pieces, each_its_own, move_pieces, random_pieces, whole


@pytest.fixture
def node(new_node):
    return new_node("keeper")


@pytest.fixture
def bucket(node, minio):
    minio.client.create_bucket(Bucket=(name := uuid.uuid4().hex))
    return node.agent.open_bucket(name, **minio.options)


@pytest.mark.parametrize("kind", ["dram", "vram"])
@pytest.mark.parametrize("total", [2 * MIB, 36 * MIB], ids=["one part", "several"])
def test_scattered_pieces_become_one_object_and_come_back(node, minio, bucket, kind, total):
    pieces, stored = random_pieces(1, total, gaps=False), bucket.register_object("kv")
    stats = move_pieces(node.agent, "write", add(node, kind, 2 * total, seed=1), stored, pieces)
    expected = copy_pieces(noise(1, 2 * total), np.zeros(stats.bytes, np.uint8), pieces, "write")
    assert stats.path == "s3"
    assert minio.get(bucket.name, "kv") == expected.tobytes()

    some = [*pieces[::2], (2 * total - 1000, 10, 1000), (2 * total - 2000, 500, 1000)]  # With gaps and overlaps.
    move_pieces(node.agent, "read", add(node, kind, 2 * total, seed=2), stored, some)
    assert np.array_equal(node.contents(1), copy_pieces(expected, noise(2, 2 * total), some, "read"))


@pytest.mark.parametrize("length", [0, 1, 8 * MIB, 8 * MIB + 1])
def test_sizes_at_the_edges(node, minio, bucket, length):
    region, stored = node.add("dram", length + 1, seed=1), bucket.register_object("kv")
    move_pieces(node.agent, "write", region, stored, [(0, 0, length)])
    assert minio.get(bucket.name, "kv") == node.contents()[:length].tobytes()
    move_pieces(node.agent, "read", node.add("dram", length + 1), stored, [(0, 0, length)])
    assert np.array_equal(node.contents(1), np.append(node.contents(0)[:length], 0))
    with raises("NOT_FOUND", 'object "s3://.*/kv"'):
        whole(node.agent, "read", region, stored).wait(PATIENCE)


def test_dram_and_vram_mix_in_one_object(node, minio, bucket):
    regions = [add(node, kind, 3 * MIB + 7, seed) for seed, kind in enumerate(["vram", "dram", "chunked", "pinned"])]
    lists = node.agent.prepare(regions), node.agent.prepare_stored(bucket.register_object("kv").blocks(3 * MIB + 7, 4))
    node.agent.write(*lists).wait(PATIENCE)
    node.agent.read(*lists, [3, 2, 1, 0]).wait(PATIENCE)
    assert minio.get(bucket.name, "kv") == b"".join(node.contents(index).tobytes() for index in (3, 2, 1, 0))
    assert np.array_equal(node.contents(0), noise(3, 3 * MIB + 7))


def test_any_spelling_of_a_key(node, minio, bucket):
    keys = [
        "a b",
        "a+b",
        "a%20b",
        "a?b=c&d",
        "a#b",
        "é/模型/🙂",
        "m@1:2,3;4",
        "~*'\"()<>[]{}|^`$!",
        "a\tb",
        "x/" * 400 + "y",
    ]
    objects = [bucket.register_object(key) for key in keys]
    each_its_own(node.agent, "write", node.add("dram", 10 * len(keys), seed=1), objects).wait(PATIENCE)
    assert b"".join(minio.get(bucket.name, key) for key in keys) == node.contents().tobytes()
    each_its_own(node.agent, "read", node.add("dram", 10 * len(keys)), objects).wait(PATIENCE)
    assert np.array_equal(node.contents(1), node.contents(0))
    whole(node.agent, "write", node.add("dram", 9 * MIB, seed=2), objects[3]).wait(PATIENCE)
    assert [info.size for info in bucket.query(keys[2:4])] == [10, 9 * MIB]


def test_queries_see_the_present(node, minio, bucket):
    minio.client.put_object(Bucket=bucket.name, Key="there", Body=b"abc")
    there, missing = bucket.query(["there", b"missing"])
    assert (there.size, missing) == (3, None)
    assert there.modified == pytest.approx(time.time(), abs=PATIENCE)
    bucket.remove(["there", "missing"])
    assert bucket.query(["there"]) == [None]
    assert bucket.query([]) == []


def test_each_object_has_its_own_outcome(node, minio, bucket):
    for key, length in {"whole": KIB, "short": KIB - 1}.items():
        minio.client.put_object(Bucket=bucket.name, Key=key, Body=noise(1, KIB)[:length].tobytes())
    objects = [bucket.register_object(key) for key in ("missing", "whole", "short")]
    transfer = each_its_own(node.agent, "read", node.add("dram", 3 * KIB), objects)
    with raises("NOT_FOUND", 'missing" over s3 failed: .*404 "NoSuchKey.*2 of 3'):
        transfer.wait(PATIENCE)
    assert codes(transfer) == {"missing": "NOT_FOUND", "short": "NOT_FOUND"}
    assert np.array_equal(node.contents().reshape(3, -1), [np.zeros(KIB), noise(1, KIB), np.zeros(KIB)])


@pytest.mark.parametrize(
    ("changes", "code", "cause"),
    [
        ({"name": "no-such-bucket"}, "NOT_FOUND", "NoSuchBucket"),
        ({"secret_key": "not the secret"}, "DENIED", "SignatureDoesNotMatch"),
        ({"access_key": "stranger"}, "DENIED", "InvalidAccessKeyId"),
        ({"ca_bundle": None}, "REFUSED", "certificate"),
    ],
)
def test_a_wrong_setting_is_named_by_every_call(node, minio, bucket, changes, code, cause):
    wrong = node.agent.open_bucket(**{"name": bucket.name, **minio.options, **changes})
    small, medium, large = (node.add("dram", length) for length in (10, 7 * MIB, 17 * MIB))
    for direction, region in [("read", small), ("write", small), ("write", medium), ("write", large)]:
        with raises(code, f'/kv".*{cause}') as caught:
            whole(node.agent, direction, region, wrong.register_object("kv")).wait(PATIENCE)
        assert "the secret" not in str(caught.value)
    for call in (wrong.query, wrong.remove):
        with raises(code, f'/kv".*{cause}'):
            call(["kv"])


def test_a_cancelled_upload_leaves_the_old_object_and_no_parts(node, minio, bucket):
    minio.client.put_object(Bucket=bucket.name, Key="kv", Body=b"old")
    lists = (
        node.agent.prepare(node.add("dram", MIB)),
        node.agent.prepare_stored(bucket.register_object("kv").blocks(MIB, 1 << 16)),
    )
    uploads = lambda: minio.client.list_multipart_uploads(Bucket=bucket.name, Prefix="kv").get("Uploads")  # noqa: E731
    transfer = node.agent.write(*lists, np.zeros(1 << 16, int))
    while not uploads():
        assert not transfer.poll()
    transfer.cancel(PATIENCE)
    assert (uploads(), minio.get(bucket.name, "kv")) == (None, b"old")
