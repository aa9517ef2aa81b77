"""Rows that peers read in place, from a send buffer."""

import gc
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from harness import raises
from moe_harness import LAYOUTS, at_once, small_shape
from tensorferry import moe
from tensorferry.testing.moe import checks, reference


def in_send_buffer(group, rank, rows, scales=None):
    """Gives the arrays, filled."""
    values = [rows] if scales is None else [rows, scales]
    forms = [(each.shape, each.dtype) for each in group.upload(values)]
    arrays = rank.send_buffer(*forms[0], scales=None if scales is None else forms[1])
    arrays = [arrays] if scales is None else arrays
    for array, own in zip(arrays, values, strict=True):
        group.device.write(array, own)
    return arrays


def blank(group, rank, *values):
    return in_send_buffer(group, rank, *(np.zeros_like(each) for each in values))


def fill(group, arrays, *values):
    for array, own in zip(arrays, values, strict=True):
        group.device.write(array, own)


@pytest.mark.parametrize("format", ["bf16", "fp8"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_are_read_by_the_receive_phase_and_not_before(with_send_buffers, layout, format):
    """So these are written between the phases, which a program must never do."""
    group = with_send_buffers(small_shape(layout, ranks=3, hidden=1152))
    is_fp8 = format == "fp8"

    def payload(rows):
        return reference.quantize(rows, format) if is_fp8 else (rows,)

    for _ in range(2):
        batches = group.new_batches(ragged=True)
        exposed = [blank(group, rank, *payload(batch.x)) for rank, batch in zip(group.ranks, batches, strict=True)]
        sent = [
            rank.send_dispatch(own[0], *group.upload(batch[1:]), format=format, scales=own[1] if is_fp8 else None)
            for rank, own, batch in zip(group.ranks, exposed, batches, strict=True)
        ]
        for own, batch in zip(exposed, batches, strict=True):
            fill(group, own, *payload(batch.x))
        arrivals = group.receive(group.keep(sent))
        group.check_arrivals(arrivals, batches, format)
        if layout == "packed":
            continue

        results = [
            [checks.in_place(delivery, each, got.source_tokens.shape) for each in payload(delivery.answers)]
            for delivery, got in zip(group.deliveries(batches), arrivals, strict=True)
        ]
        exposed = [blank(group, rank, *own) for rank, own in zip(group.ranks, results, strict=True)]
        sent = [
            rank.send_combine(own[0], got.handle, **({"format": "fp8", "scales": own[1]} if is_fp8 else {}))
            for rank, own, got in zip(group.ranks, exposed, arrivals, strict=True)
        ]
        for own, values in zip(exposed, results, strict=True):
            fill(group, own, *values)
        for sums, batch in zip(group.receive(group.keep(sent)), batches, strict=True):
            expected = reference.combined(group.shape, batch, range(3), reference.Summing(as_fp8=is_fp8))
            np.testing.assert_array_equal(group.device.read(sums), expected)
    group.run_rounds()


@pytest.mark.parametrize(
    ("layout", "link", "format"), [("packed", None, "bf16"), ("flat", "proxy", "bf16"), ("flat", None, "fp8")]
)
def test_what_cannot_be_read_in_place_is_copied(with_send_buffers, layout, link, format):
    group = with_send_buffers(small_shape(layout), link=link)
    batches = group.new_batches()
    sent = [
        rank.send_dispatch(*in_send_buffer(group, rank, batch.x), *group.upload(batch[1:]), format=format)
        for rank, batch in zip(group.ranks, batches, strict=True)
    ]
    arrivals = group.receive(group.keep(sent))
    answers = map(group.device.read, group.check_arrivals(arrivals, batches, format))
    exposed = [in_send_buffer(group, rank, y)[0] for rank, y in zip(group.ranks, answers, strict=True)]
    sent = [
        rank.send_combine(y, got.handle, carry_weights=got.weights)
        for rank, y, got in zip(group.ranks, exposed, arrivals, strict=True)
    ]
    outputs = group.receive(group.keep(sent))
    group.check_sums(outputs if layout == "packed" else [sums for sums, _ in outputs], batches)


def expose_results(group):
    """Both ranks send a combine, and rank 0 receives it. Gives the batches and rank 1's receive phase."""
    batches = group.new_batches()
    arrivals = group.dispatch(batches)
    answers = map(group.device.read, group.check_arrivals(arrivals, batches))
    exposed = [in_send_buffer(group, rank, y)[0] for rank, y in zip(group.ranks, answers, strict=True)]
    first, second = group.send_combine(exposed, arrivals)
    first.receive()
    group.device.synchronize()
    return batches, second


def overwrite_both_buffers(device, rank, like):
    for _ in range(2):
        device.write(rank.send_buffer(like.shape, like.dtype), np.zeros(like.shape, np.uint16))


@pytest.mark.parametrize("event", ["reuse", "reuse while masked", "disconnect", "close"])
def test_the_owner_waits_for_a_slow_reader(with_send_buffers, device, event):
    with ThreadPoolExecutor(1) as thread:
        group = with_send_buffers(small_shape("rank_major"), connect=False)
        own_device = thread.submit(device).result()
        owner = group.ranks[0] = group.new_rank(0, stream=own_device.stream, moe_send_buffer_mib=1)
        synchronize = group.device.synchronize
        group.device.synchronize = lambda: (own_device.synchronize(), synchronize())
        at_once(*(rank.connect for rank in group.ranks))
        batches, slow = expose_results(group)
        (like,) = group.upload([np.zeros((2, 9, 128), np.uint16)])
        group.device.synchronize = synchronize

        def go_on():
            if event == "close":
                return owner.close()
            if event != "reuse":
                owner.disconnect(1) if event == "disconnect" else owner.mask(1)
            return overwrite_both_buffers(own_device, owner, like)

        going_on = thread.submit(go_on)
        assert not wait([going_on], 0.2).done
        sums = group.device.read(slow.receive())
        going_on.result()
    np.testing.assert_array_equal(sums, reference.combined(group.shape, batches[1], range(2)))
    group.ranks[1].check()


def test_a_reader_that_masks_the_owner_instead_of_reading_does_not_hold_it_up(with_send_buffers):
    group = with_send_buffers(small_shape("rank_major"))
    _, slow = expose_results(group)
    group.ranks[1].mask(0)
    slow.receive()
    overwrite_both_buffers(group.device, group.ranks[0], *group.upload([np.zeros(8, np.uint16)]))
    assert group.states(0) == ["ACTIVE", "ACTIVE"]


def test_a_reader_that_misses_the_deadline_gets_nan_and_an_error_but_no_wrong_sum(with_send_buffers):
    group = with_send_buffers(small_shape("rank_major"))
    _, slow = expose_results(group)
    group.ranks[0].set_timeout(0.05)
    overwrite_both_buffers(group.device, group.ranks[0], *group.upload([np.zeros((2, 9, 128), np.uint16)]))
    assert group.states(0) == ["ACTIVE", "TIMED_OUT"]
    assert np.isnan(reference.from_bf16(group.device.read(slow.receive()))).all()
    with raises("PEER_LOST", "while it read that rank's send buffer"):
        group.ranks[1].check()
    at_once(*(rank.connect for rank in group.ranks))
    with raises("TIMEOUT", "missed the deadline"):
        group.ranks[0].check()
    group.run_rounds()


@pytest.mark.parametrize("device", ["gpu"], indirect=True)
def test_a_graph_that_sends_a_buffer_without_asking_for_it_is_reported(with_send_buffers):
    group = with_send_buffers(small_shape(ranks=1))
    (rank,), (batch,) = group.ranks, group.new_batches()
    inputs = *in_send_buffer(group, rank, batch.x), *group.upload(batch[1:])
    replay = group.device.capture(lambda: group.keep(rank.dispatch(*inputs)))
    replay()
    group.device.synchronize()
    rank.check()
    replay()
    group.device.synchronize()
    with raises("STALE", "sent a send buffer again"):
        rank.check()


def test_mistakes_are_named_and_the_next_call_works(with_send_buffers):
    group = with_send_buffers(small_shape("flat", ranks=1))
    (rank,), (batch,) = group.ranks, group.new_batches()
    ids, scales = group.upload([batch.ids, np.zeros((9, 1), np.float32)])
    with raises("LIMIT_EXCEEDED", "1048580 bytes needs moe_send_buffer_mib=2, but that is 1"):
        rank.send_buffer([(1 << 18) + 1], scales.dtype)
    old, _, x = (in_send_buffer(group, rank, batch.x)[0] for _ in range(3))
    for call, code, cause in [
        (lambda: rank.dispatch(old, ids), "STALE", "not at the start of one that is still to be sent"),
        (lambda: rank.dispatch(x[1:], ids[1:]), "STALE", "not at the start"),
        (lambda: rank.dispatch(x, ids, format="opaque", scales=scales), "INVALID_ARGUMENT", "scales there too"),
    ]:
        with raises(code, cause):
            call()
    pending = group.keep(rank.send_dispatch(x, ids))
    with raises("STALE", "still to be sent"):
        rank.dispatch(x, ids)
    (y,) = in_send_buffer(group, rank, batch.x)
    with raises("BUSY", "holds the rows of a dispatch that must be received first"):
        in_send_buffer(group, rank, batch.x)
    handle = pending.receive().handle
    for call in (rank.combine, rank.send_combine):
        with raises("INVALID_ARGUMENT", "cannot overwrite input in a send buffer"):
            call(y, handle, out=y)
    np.testing.assert_array_equal(group.device.read(rank.combine(y, handle)), batch.x)
    rank.check()


def test_ranks_with_send_buffers_of_different_sizes_do_not_connect(with_send_buffers):
    group = with_send_buffers(small_shape(), connect=False)

    def refused(rank):
        with raises("INVALID_ARGUMENT", "moe_send_buffer_mib=(0.*=1|1.*=0)"):
            rank.connect()

    at_once(lambda: refused(group.ranks[0]), lambda: refused(group.new_rank(1)))


def test_an_array_keeps_its_memory_after_the_exchange_has_gone():
    with moe.Exchange(0, small_shape(ranks=1), device="cpu", moe_send_buffer_mib=1) as exchange:
        array = exchange.send_buffer((3, 4), np.int32)[1:]
        with raises("INVALID_ARGUMENT", "holds numbers, not object"):
            exchange.send_buffer((3, 4), object)
    with raises("RELEASED", "closed"):
        exchange.send_buffer((3, 4), np.int32)
    del exchange
    gc.collect()
    array[...] = 7
    assert array.sum() == 56
