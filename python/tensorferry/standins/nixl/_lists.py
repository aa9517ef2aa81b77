"""NIXL's descriptor lists."""

from __future__ import annotations

import operator
import struct
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar

from nixl._failures import failure
from nixl._types import nixl_mem_t
from tensorferry._numpy import np

if TYPE_CHECKING:
    from numpy.typing import NDArray


def as_text(value: str | bytes) -> str:
    return value if isinstance(value, str) else str(value, errors="backslashreplace")


def as_bytes(value: str | bytes) -> bytes:
    if type(value) is bytes:
        return value
    return value.encode() if isinstance(value, str) else memoryview(value).tobytes()


def checked_table(array: NDArray[Any], columns: int) -> NDArray[np.uint64]:
    if array.ndim != 2 or array.shape[1] != columns or array.dtype not in (np.uint64, np.int64):
        raise ValueError(f"descs must be a Nx{columns} numpy array of uint64 or int64")
    if not array.flags.c_contiguous:
        raise ValueError("descs must be a C-contiguous numpy array")
    return array.view(np.uint64)


def _numbers(rows: list[Any]) -> NDArray[np.uint64]:
    try:
        return np.array([[operator.index(value) for value in row[:3]] for row in rows], np.uint64).reshape(-1, 3)
    except (OverflowError, TypeError) as error:
        raise RuntimeError(f"descriptors hold unsigned 64-bit numbers: {error}") from None


class _DescList:
    """Rows of (address, length, device) in an array, since lists can have millions, and each row's label if any."""

    _WIDTH: ClassVar[int] = 4
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, type: nixl_mem_t, descs: int | Iterable[Any] = 0, *, init_size: int = 0) -> None:
        self._type = nixl_mem_t(type)
        self._labels: dict[int, bytes] = {}
        if isinstance(descs, np.ndarray):
            self._rows = checked_table(descs, 3).copy()
        elif isinstance(descs, Iterable):
            rows = [self._checked(row) for row in descs]
            self._rows = _numbers(rows)
            self._labels = {at: as_bytes(row[3]) for at, row in enumerate(rows) if len(row) == 4 and row[3]}
        else:
            self._rows = np.zeros((descs or init_size, 3), np.uint64)
        self._count = len(self._rows)

    def _checked(self, row: Any) -> Any:
        if len(row) != self._WIDTH:
            raise ValueError(f"each descriptor must be a tuple of {self._WIDTH} elements, not {row!r}")
        return row

    def _position(self, index: int) -> int:
        if not 0 <= index < self._count:
            raise IndexError("Index is out of range")
        return index

    def _label(self, label: bytes) -> bytes | str:
        return label

    @property
    def _table(self) -> NDArray[np.uint64]:
        return self._rows[: self._count]

    def getType(self) -> nixl_mem_t:
        return self._type

    def descCount(self) -> int:
        return self._count

    def isEmpty(self) -> bool:
        return self._count == 0

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        numbers = self._rows[self._position(index)].tolist()
        return (*numbers, self._label(self._labels.get(index, b"")))[: self._WIDTH]

    def __setitem__(self, index: int, desc: tuple[Any, ...]) -> None:
        self._rows[self._position(index)] = _numbers([self._checked(desc)])[0]
        self._labels.pop(index, None)
        if len(desc) == 4 and desc[3]:
            self._labels[index] = as_bytes(desc[3])

    def addDesc(self, desc: tuple[Any, ...]) -> None:
        _numbers([self._checked(desc)])
        if self._count == len(self._rows):
            self._rows = np.resize(self._rows, (2 * self._count + 8, 3))
        self._count += 1
        self[self._count - 1] = desc

    append = addDesc

    def remDesc(self, index: int) -> None:
        self._rows = np.delete(self._table, self._position(index), axis=0)
        self._count -= 1
        self._labels = {at - (at > index): label for at, label in self._labels.items() if at != index}

    def clear(self) -> None:
        self._count = 0
        self._labels = {}

    def print(self) -> None:
        print(f"DescList of mem type {self._type.value}")
        for index in range(self._count):
            print(f"  {self[index]}")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, type(self)):
            return NotImplemented
        return self._type == other._type and self._labels == other._labels and np.array_equal(self._table, other._table)


class _LocalList(_DescList):
    """The lists that can be searched and serialized."""

    # The binary form: this header, the rows, and a (row, size) and the bytes of each label.
    _HEADER = struct.Struct("<4sBBBQQ")
    _LABEL = struct.Struct("<QQ")
    _MAGIC = b"TFDL"
    _VERSION = 1

    def index(self, desc: tuple[Any, ...]) -> int:
        matches = np.flatnonzero((self._table == _numbers([self._checked(desc)])).all(axis=1))
        if not matches.size:
            raise failure("NOT_FOUND", f"{desc!r} is not in the list")
        return int(matches[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return deserialize, (serialize(self),)


class nixlXferDList(_LocalList):
    _WIDTH = 3


class nixlRegDList(_LocalList):
    def trim(self) -> nixlXferDList:
        return nixlXferDList(self._type, self._table)


class nixlRemoteDList(_DescList):
    def _label(self, label: bytes) -> str:
        return as_text(label)


# What the ranks with nothing to send give to a collective, in NIXL's kvbench.
_NO_LIST = _LocalList._HEADER.pack(_LocalList._MAGIC, _LocalList._VERSION, 0, 0, 0, 0)


def serialize(descs: _LocalList | None) -> bytes:
    if descs is None:
        return _NO_LIST
    if not isinstance(descs, _LocalList):
        raise TypeError(f"only descriptor lists and None can be serialized, not a {type(descs).__name__}")
    header = descs._HEADER.pack(
        descs._MAGIC, descs._VERSION, descs._WIDTH, descs._type, descs._count, len(descs._labels)
    )
    labels = (descs._LABEL.pack(at, len(label)) + label for at, label in descs._labels.items())
    return b"".join((header, descs._table.tobytes(), *labels))


def deserialize(blob: bytes) -> nixlXferDList | nixlRegDList | None:
    """Never pickle: these bytes come from other processes."""
    try:
        return None if memoryview(blob) == _NO_LIST else _parse(memoryview(blob))
    except (struct.error, ValueError, IndexError, KeyError, OverflowError) as error:
        raise failure("MISMATCH", f"the bytes are not a descriptor list serialized by TensorFerry ({error})") from None


def _parse(blob: memoryview) -> nixlXferDList | nixlRegDList:
    magic, version, width, mem_type, count, label_count = _LocalList._HEADER.unpack_from(blob)
    if (magic, version) != (_LocalList._MAGIC, _LocalList._VERSION):
        raise ValueError("wrong magic or version")
    table = np.frombuffer(blob, np.uint64, 3 * count, _LocalList._HEADER.size).reshape(-1, 3)
    kinds: dict[int, type[nixlXferDList | nixlRegDList]] = {3: nixlXferDList, 4: nixlRegDList}
    descs = kinds[width](nixl_mem_t(mem_type), table)
    offset = _LocalList._HEADER.size + table.nbytes
    for _ in range(label_count):
        at, size = _LocalList._LABEL.unpack_from(blob, offset)
        offset += _LocalList._LABEL.size + size
        descs._labels[descs._position(at)] = bytes(blob[offset - size : offset])
    if offset != len(blob):
        raise ValueError("wrong length")
    return descs
