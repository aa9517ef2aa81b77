"""A call that differs from one whose checks are remembered is still right, or refused."""

import dataclasses
import weakref

import numpy as np
import pytest

from harness import raises
from moe_harness import small_shape
from tensorferry import moe
from tensorferry.moe import _plans


@pytest.fixture
def torch():
    import torch

    return torch


@pytest.fixture
def exchange():
    with moe.Exchange(0, small_shape(ranks=1), device="cpu") as exchange:
        yield exchange


@pytest.fixture
def batch(torch, exchange):
    """Its dispatch and combine have plans. Two steps, since a library's first call may have no signature."""
    x, ids = torch.randn(9, 128).bfloat16(), torch.rand(9, 3).argsort()
    batch = x, ids, torch.tensor([[0.25, 0.25, 0.5]] * 9)
    for _ in range(2):
        assert step(exchange, *batch).equal(x)
    return batch


def step(exchange, x, ids, weights):
    arrivals = exchange.dispatch(x, ids)
    return exchange.combine(arrivals.rows, arrivals.handle, weights)


def test_other_tensors_are_read_as_they_are(exchange, batch):
    x, ids, weights = batch
    first = step(exchange, *batch)
    for other in [(-x, ids.flip(1), weights), (x, ids.int(), weights), (x[:4], ids[:4], weights[:4])]:
        assert step(exchange, *other).equal(other[0])
    assert first.equal(x)
    arrivals = exchange.dispatch(x, ids)
    assert exchange.combine(arrivals.rows.half(), arrivals.handle, weights).equal(x.half())


def test_scales_are_read_with_their_own_strides(torch, exchange, batch):
    x, ids, _ = batch
    scales = torch.rand(9, 2)
    for each in (scales, scales.T.contiguous().T):
        assert exchange.dispatch(x, ids, format="opaque", scales=each).scales[0].equal(scales)


def test_bad_tensors_are_refused(torch, exchange, batch):
    x, ids, weights = batch
    shifted = torch.empty(x.numel() + 1, dtype=x.dtype)[1:].view(x.shape)
    for arrays, cause in [
        ((x.half(), ids, weights), "x has the type float16"),
        ((x.T.contiguous().T, ids, weights), "x is not contiguous"),
        ((x.to_sparse(), ids, weights), "x is not contiguous"),
        ((shifted, ids, weights), "multiple of 16 bytes"),
        ((x.to("meta"), ids, weights), "tensors on meta"),
        ((x, ids[:5], weights), "ids has the shape"),
        ((x, ids.numpy(), weights), "ids is a NumPy array"),
        ((x, ids, weights[:1].expand(9, 3)), "weights is not contiguous"),
        ((x, ids, None), "needs weights"),
    ]:
        with raises("INVALID_ARGUMENT", cause):
            step(exchange, *arrays)
    arrivals = exchange.dispatch(x, ids)
    exchange.combine(arrivals.rows, arrivals.handle, weights, out=torch.empty_like(x))
    with raises("INVALID_ARGUMENT", "out does not start at a multiple"):
        exchange.combine(arrivals.rows, arrivals.handle, weights, out=shifted)
    with raises("INVALID_ARGUMENT", "weights has the shape"):
        exchange.combine(arrivals.rows, exchange.dispatch(x[:4], ids[:4]).handle, weights)
    for view in (False, True):
        with raises("INVALID_ARGUMENT", "qint8 cannot be exchanged"):
            exchange.dispatch(x.view(torch.qint8), ids, format="opaque", view=view)
    with raises("INVALID_ARGUMENT", "qint8 cannot be exchanged"):
        exchange.send_buffer(x.shape, torch.qint8)
    with pytest.raises(TypeError, match="sm_budget must be an integer"):
        exchange.dispatch(x, ids, sm_budget=0.0)
    x.t_()
    with raises("INVALID_ARGUMENT", "x has the shape"):
        exchange.dispatch(x, ids)


def test_exchanges_of_different_shapes_share_no_plan(exchange, batch):
    with moe.Exchange(0, dataclasses.replace(exchange.shape, layout="flat"), device="cpu") as flat:
        assert flat.dispatch(*batch[:2]).rows.equal(batch[0])


def test_an_output_that_became_read_only_is_refused(exchange):
    arrivals = exchange.dispatch(np.zeros((9, 128), np.uint16), np.zeros((9, 3), np.int32), np.ones((9, 3), np.float32))
    out = exchange.combine(arrivals.rows, arrivals.handle, out=np.empty((9, 128), np.uint16))
    out.flags.writeable = False
    with raises("INVALID_ARGUMENT", "out is read-only"):
        exchange.combine(arrivals.rows, arrivals.handle, out=out)


def test_outputs_are_made_as_pytorchs_modes_ask(torch, exchange, batch):
    x, ids, _ = batch
    with torch.inference_mode():
        assert step(exchange, *batch).is_inference()
    assert not step(exchange, *batch).is_inference()
    torch._C._set_deterministic_algorithms(True)  # The public call imports the compiler, which takes seconds.
    try:
        assert exchange.dispatch(x[:1], ids[:1]).rows[:, 1:].isnan().all()
    finally:
        torch._C._set_deterministic_algorithms(False)


def test_a_plan_keeps_no_array_alive(exchange, batch):
    arrays = [each[:7].clone() for each in batch]
    arrays.append(step(exchange, *arrays))
    alive = [weakref.ref(each) for each in arrays]
    del arrays
    assert not any(each() is not None for each in alive)


def test_plans_are_made_once_and_are_bounded():
    made = []
    find = _plans.Plans(lambda *arguments: made.append(arguments) or arguments).find
    calls = [(1, (2,)), ((1, 2),), (1, (2,)), (1.0, (2,)), (1.0, (2,))]
    assert [find(*each) for each in calls] == calls
    assert len(made) == 4
    for number in range(_plans.MOST_PLANS):
        find(number)
    find(*calls[0])
    assert made[-1] == calls[0]
