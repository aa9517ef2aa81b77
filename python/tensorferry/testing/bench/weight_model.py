"""A transformer's tensors, sharded as FSDP and tensor parallelism do, with values that can be checked anywhere."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tensorferry.testing.pool import Pool
from tensorferry.weights import Shard

_STEP_ELEMENTS = 1 << 20
_ROW_STARTS = 1 << 17
_MOST_COLUMNS = 1 << 16


@functools.cache
def _random_bits(item_size: int, sign: int) -> NDArray[Any]:
    """Of FP32 between 2^-7 and 2, or of the nearest BF16. Each row is a slice of these, which is quick to make."""
    bits = np.random.default_rng(0).integers(0x3C000000, 0x40000000, _ROW_STARTS + _MOST_COLUMNS, np.uint32)
    bits |= np.uint32(sign << 31)
    return bits if item_size == 4 else np.asarray((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, np.uint16)


class Block(NamedTuple):
    """Some rows and columns of tensor `number`."""

    number: int
    rows: range
    columns: range

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.columns)

    def overlap(self, other: Block) -> Block:
        both = (range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(self[1:], other[1:], strict=True))
        return Block(self.number, *both)

    def within(self, outer: Block) -> tuple[slice, ...]:
        pairs = zip(self[1:], outer[1:], strict=True)
        return tuple(slice(own.start - other.start, own.start - other.start + len(own)) for own, other in pairs)

    def bits(self, version: int, item_size: int) -> NDArray[Any]:
        """The sign alternates, so that every value differs from the previous version's."""
        rows = np.arange(self.rows.start, self.rows.stop, dtype=np.uint32) + np.uint32(self.number * 4099 + version * 7)
        starts = rows * np.uint32(0x9E3779B1) % _ROW_STARTS + self.columns.start
        return np.asarray(sliding_window_view(_random_bits(item_size, version % 2), len(self.columns))[starts])


class Model(NamedTuple):
    layers: int
    hidden: int
    trainers: int
    ranks: int
    memory: str
    trained_item_size: int

    def shapes(self) -> list[tuple[int, int, int]]:
        """Each tensor's rows and columns, and the axis that tensor parallelism cuts: q, k, v, o, gate, up, down."""
        hidden, kv, inner = self.hidden, self.hidden // 4, self.hidden * 11 // 4
        attention = [(hidden, hidden, 0), (kv, hidden, 0), (kv, hidden, 0), (hidden, hidden, 1)]
        return [*attention, (inner, hidden, 0), (inner, hidden, 0), (hidden, inner, 1)] * self.layers

    @property
    def parameters(self) -> int:
        return sum(rows * columns for rows, columns, _ in self.shapes())

    def blocks(self, rank: int, is_trainer: bool) -> list[Block]:
        ranks = self.trainers if is_trainer else self.ranks
        blocks = []
        for number, (*shape, parallel_axis) in enumerate(self.shapes()):
            ranges, axis = [range(size) for size in shape], 0 if is_trainer else parallel_axis
            ranges[axis] = range(shape[axis] * rank // ranks, shape[axis] * (rank + 1) // ranks)
            blocks.append(Block(number, *ranges))
        return blocks


def packed(blocks: list[Block]) -> Iterator[tuple[Block, int]]:
    """Each block, and the element at which it starts when they lie one after the other."""
    start = 0
    for block in blocks:
        yield block, start
        start += block.size


class RankMemory:
    """One rank's blocks, one after the other in a pool."""

    def __init__(self, model: Model, rank: int, is_trainer: bool) -> None:
        self.model = model
        self.blocks = model.blocks(rank, is_trainer)
        self.item_size = model.trained_item_size if is_trainer else 2
        self.pool = Pool(model.memory, sum(block.size for block in self.blocks) * self.item_size)
        self.addresses = [self.pool.address + start * self.item_size for _, start in packed(self.blocks)]

    def shards(self) -> dict[str, Shard]:
        size, shapes, shards = self.item_size, self.model.shapes(), {}
        dtype = "float32" if size == 4 else "bfloat16"
        for block, address in zip(self.blocks, self.addresses, strict=True):
            layout = {"shape": block.shape, "strides": (len(block.columns) * size, size), "itemsize": size}
            array = SimpleNamespace(data=SimpleNamespace(ptr=address), dtype=dtype, **layout)  # As CuPy's look.
            shards[str(block.number)] = Shard(array, (block.rows.start, block.columns.start), shapes[block.number][:2])
        return shards

    def _values(self, version: int) -> Iterator[tuple[int, NDArray[Any]]]:
        """Addresses and what belongs there, a few rows at a time so that they stay in the cache."""
        for block, address in zip(self.blocks, self.addresses, strict=True):
            rows = max(_STEP_ELEMENTS // len(block.columns), 1)
            for first in range(0, len(block.rows), rows):
                part = block._replace(rows=block.rows[first : first + rows])
                yield address + first * len(block.columns) * self.item_size, part.bits(version, self.item_size)

    def fill(self, version: int) -> None:
        for address, bits in self._values(version):
            self.pool.copy(address, bits.ctypes.data, bits.nbytes)

    def count_wrong(self, version: int) -> int:
        wrong = 0
        for address, expected in self._values(version):
            found = np.empty_like(expected)
            self.pool.copy(found.ctypes.data, address, found.nbytes)
            wrong += int(np.count_nonzero(found != expected))
        return wrong
