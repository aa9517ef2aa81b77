"""The one kernel that makes the ids and running sums of a DeepEP V2 handle."""

import numpy as np
import pytest

from moe_harness import small_shape


def address(array):
    return array.data_ptr() if hasattr(array, "data_ptr") else array.ctypes.data


@pytest.mark.parametrize(("experts", "alignment", "ids"), [(1, 1, 0), (33, 128, 5), (257, 3, 300), (1024, 4096, 5000)])
@pytest.mark.parametrize("includes_padding", [False, True])
def test_running_sums_and_copies_of_ids(lockstep, experts, alignment, ids, includes_padding):
    group, random = lockstep(small_shape(ranks=1)), np.random.default_rng(experts)
    values = [random.integers(-1, 99, ids, kind) for kind in (np.int64, np.int32)]
    values += [random.integers(0, 300, size, np.int32) for size in (64, experts)]
    kinds = (np.int64, np.int64 if includes_padding else np.int32, np.int32, np.int32)
    sources = group.upload(values)
    targets = group.upload([np.full(len(each) + 1, -7, kind) for each, kind in zip(values, kinds, strict=True)])
    options = [(1, 1), (0, includes_padding), (1, 0), (alignment, includes_padding)]
    parts = zip(sources, targets, options, strict=True)
    (rank,) = group.ranks
    rank._native.summarize(*((address(a), address(b), len(a), *more) for a, b, more in parts), rank._stream())

    padding = -values[3] % alignment
    ends = (values[3] + padding).cumsum() - (0 if includes_padding else padding)
    for target, expected in zip(targets, (*values[:2], values[2].cumsum(), ends), strict=True):
        assert group.device.read(target).tolist() == [*expected, -7]
