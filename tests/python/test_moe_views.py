"""Outputs in a send buffer: a dispatch's view, which the experts overwrite and the combine sends in place."""

import numpy as np
import pytest

from harness import raises
from moe_harness import LAYOUTS, small_shape
from tensorferry import moe
from tensorferry.testing.moe import checks, reference


@pytest.fixture
def alone(with_send_buffers):
    """The group, its one rank, and that rank's x and ids. Each token arrives, so a combine of the rows gives x."""
    group = with_send_buffers(small_shape("flat", ranks=1))
    return group, group.ranks[0], *group.upload(group.new_batches()[0][:2])


def assert_same(group, found, expected):
    np.testing.assert_array_equal(group.device.read(found), group.device.read(expected))


@pytest.mark.parametrize("format", ["bf16", "fp8"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_view_holds_the_rows_and_their_scales(with_send_buffers, layout, format):
    with_send_buffers(small_shape(layout, ranks=3, hidden=1152)).run_rounds(format=format, view=True)


@pytest.mark.parametrize(
    ("layout", "format"), [("expert_major", "bf16"), ("rank_major", "bf16"), ("flat", "bf16"), ("rank_major", "fp8")]
)
def test_peers_read_results_from_the_view_itself(with_send_buffers, layout, format):
    """So these are written between the phases, which a program must never do."""
    group = with_send_buffers(small_shape(layout, ranks=3))
    is_fp8 = format == "fp8"
    for _ in range(3):
        batches = group.new_batches(ragged=True)
        arrivals = group.dispatch(batches, format=format, view=True)
        group.check_arrivals(arrivals, batches, format)
        sent = [
            rank.send_combine(got.rows, got.handle, format="fp8" if is_fp8 else None, scales=got.scales)
            for rank, got in zip(group.ranks, arrivals, strict=True)
        ]
        for got, delivery in zip(arrivals, group.deliveries(batches), strict=True):
            results = reference.quantize(delivery.answers, format) if is_fp8 else [delivery.answers]
            for view, values in zip((got.rows, got.scales), results, strict=False):
                group.device.write(view, checks.in_place(delivery, values, got.source_tokens.shape))
        for sums, batch in zip(group.receive(group.keep(sent)), batches, strict=True):
            expected = reference.combined(group.shape, batch, range(3), reference.Summing(as_fp8=is_fp8))
            np.testing.assert_array_equal(group.device.read(sums), expected)


def test_two_batches_in_flight_have_a_view_each(with_send_buffers):
    group = with_send_buffers(small_shape("rank_major"))
    for _ in range(3):
        both = [group.new_batches() for _ in range(2)]
        dispatches, combines = [group.send_dispatch(batches, view=True) for batches in both], []
        for batches, sent in zip(both, dispatches, strict=True):
            arrivals = group.receive(sent)
            for got, answers in zip(arrivals, group.check_arrivals(arrivals, batches), strict=True):
                group.device.copy(got.rows, answers)
            combines.append(group.send_combine([got.rows for got in arrivals], arrivals))
        for batches, sent in zip(both, combines, strict=True):
            group.check_sums(group.receive(sent), batches)


def test_a_view_of_exact_rows_and_of_a_repeat(alone):
    group, rank, x, ids = alone
    if group.device.name == "cuda:0":  # The fake driver has no current stream, which exact rows need.
        first = group.keep(rank.dispatch(x, ids, view=True))
    else:
        assert len(rank.dispatch(x[:0], ids[:0], rows="exact", view=True).rows) == 0
        first = rank.dispatch(x, ids, rows="exact", view=True)
    for got in (first, group.keep(rank.dispatch(x, first.handle, view=True))):
        assert_same(group, group.keep(rank.combine(got.rows, first.handle)), x)
        with raises("STALE", "still to be sent"):
            rank.combine(got.rows, first.handle)


def test_a_view_that_has_ended_is_neither_sent_nor_written(alone):
    group, rank, x, ids = alone
    replaced, sent, latest = (group.keep(rank.dispatch(x, ids, view=True)) for _ in range(3))
    group.keep(rank.combine(sent.rows, sent.handle))
    (y,) = group.upload([group.device.read(x)])
    for ended in (replaced, sent):
        with raises("STALE", "the rows lie in a send buffer, .* only the last 2"):
            rank.combine(ended.rows, ended.handle)
        for dispatch, routing in [(rank.dispatch, ids), (rank.send_dispatch, ids), (rank.send_dispatch, sent.handle)]:
            with raises("STALE", "the output lies in a send buffer"):
                dispatch(x, routing, out=ended)
        for combine in (rank.combine, rank.send_combine):
            with raises("STALE", "the output lies in a send buffer"):
                combine(y, latest.handle, out=ended.rows)
    assert rank.receive_all() == []
    assert_same(group, rank.combine(latest.rows, latest.handle), x)
    rank.check()


@pytest.mark.parametrize("operation", ["dispatch", "combine"])
def test_a_send_buffer_that_an_operation_has_yet_to_fill_is_neither_sent_nor_handed_out(alone, operation):
    group, rank, x, ids = alone
    earlier = group.keep(rank.dispatch(x, ids))
    if operation == "dispatch":
        pending = group.keep(rank.send_dispatch(x, ids, view=True))
        rows = pending.output.rows
    else:
        rows = rank.send_buffer(x.shape, x.dtype)
        pending = group.keep(rank.send_combine(earlier.rows, earlier.handle, out=rows))
    rank.send_buffer(x.shape, x.dtype)
    for call in (lambda: rank.send_buffer(x.shape, x.dtype), lambda: rank.send_dispatch(rows, ids)):
        with raises("BUSY", f"the output of a {operation} that must be received first"):
            call()
    pending.receive()
    assert_same(group, group.keep(rank.dispatch(rows, ids)).rows, x)
    rank.check()


def test_a_view_without_room_is_refused_before_anything_is_sent(lockstep):
    group = lockstep(small_shape())
    with raises("LIMIT_EXCEEDED", "needs moe_send_buffer_mib=1, but that is 0"):
        group.ranks[0].dispatch(*group.upload(group.new_batches()[0]), view=True)
    group.run_rounds()


def test_the_next_call_works_after_exact_rows_found_no_room():
    """Their number is known only after the send phase."""
    x, ids = np.ones((4, 128), np.uint16), np.zeros((4, 3), np.int64)
    with moe.Exchange(0, small_shape("flat", ranks=1), device="cpu", log="error") as exchange:
        with raises("LIMIT_EXCEEDED", "needs moe_send_buffer_mib=1"):
            exchange.dispatch(x, ids, rows="exact", view=True)
        np.testing.assert_array_equal(exchange.dispatch(x, ids, rows="exact").rows, x)


def test_a_view_may_be_zeroed_and_is_an_ordinary_tensor_where_a_gradient_is_recorded():
    torch = pytest.importorskip("torch")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with moe.Exchange(0, small_shape("rank_major", ranks=1), device=device, moe_send_buffer_mib=1) as exchange:
        for _ in range(2):
            exchange.send_buffer((1 << 20,), torch.uint8).fill_(255)
        x, ids = torch.ones(4, 128, device=device).bfloat16(), torch.zeros(4, 3, device=device).long()
        view = exchange.dispatch(x, ids, view=True, zeroed=True)
        assert view.rows.sum() == x.sum()

        x.requires_grad_()
        recorded = exchange.dispatch(x, ids, view=True), exchange.send_dispatch(x, ids, view=True).receive()
        exchange.combine(recorded[0].rows, recorded[0].handle).sum().backward()
        assert torch.equal(x.grad, torch.ones_like(x))
        assert torch.equal(exchange.combine(view.rows, view.handle), x)  # Neither took a send buffer.
