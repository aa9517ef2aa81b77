"""NIXL's descriptors of files and objects, in which the device column says which one is meant."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import tensorferry
from nixl._failures import failure
from nixl._forks import Locked
from nixl._lists import nixlRegDList
from nixl._types import FILE_SEG, OBJ_SEG, nixl_mem_t
from tensorferry import _core
from tensorferry._numpy import np

if TYPE_CHECKING:
    from numpy.typing import NDArray

STORED_TYPES = (FILE_SEG, OBJ_SEG)
_PATH_FLAGS = {b"direct", b"sync", b"noatime", b"create"}


class _Registration(NamedTuple):
    offset: int
    length: int  # 0 covers everything.
    stored: tensorferry.Stored
    is_descriptor: bool

    def covers(self, start: int, end: int) -> bool:
        return start >= self.offset and (self.length == 0 or end <= self.offset + self.length)


def _flag(params: Mapping[str, str], name: str) -> bool | None:
    word = params.get(name, "").strip().lower()
    if word not in ("", "true", "false"):
        raise failure("BACKEND", f"{name} cannot be {params[name]!r}: it takes true or false")
    return word == "true" if word else None


class Storage(Locked):
    def __init__(self, agent: tensorferry.Agent) -> None:
        super().__init__()
        self._agent = agent
        self._bucket: tensorferry.Bucket
        self._registered: dict[tuple[nixl_mem_t, int], list[_Registration]] = {}

    def open_bucket(self, params: Mapping[str, str]) -> None:
        name = params.get("bucket") or os.environ.get("AWS_DEFAULT_BUCKET")
        if not name:
            raise failure("BACKEND", "OBJ needs the parameter bucket, or AWS_DEFAULT_BUCKET")
        endpoint = params.get("endpoint_override") or os.environ.get("AWS_ENDPOINT_OVERRIDE")
        if endpoint and "://" not in endpoint:
            endpoint = f"{params.get('scheme') or 'https'}://{endpoint}"
        try:
            self._bucket = self._agent.open_bucket(
                name,
                endpoint=endpoint,
                virtual_hosted=_flag(params, "use_virtual_addressing"),
                instance_metadata=bool(_flag(params, "instance_metadata")),
                **{
                    key: params.get(key) for key in ("region", "access_key", "secret_key", "session_token", "ca_bundle")
                },
            )
        except tensorferry.Error as error:
            raise failure("BACKEND", error) from None

    def register(self, descs: nixlRegDList) -> None:
        mem_type = descs.getType()
        with contextlib.ExitStack() as rollback:
            for row, (offset, length, device) in enumerate(descs._table.tolist()):
                try:
                    new = _Registration(offset, length, *self._open(mem_type, device, descs._labels.get(row, b"")))
                except tensorferry.Error as error:
                    raise failure("BACKEND", error) from None
                with self._lock:
                    others = self._registered.setdefault((mem_type, device), [])
                    # A descriptor's number may have passed to another file, but a name must not be taken for another.
                    if (
                        others
                        and others[-1].stored.name != new.stored.name
                        and not (new.is_descriptor and others[-1].is_descriptor)
                    ):
                        raise failure("BACKEND", f"device {device} already stands for {others[-1].stored.name!r}")
                    others.append(new)
                rollback.callback(self._forget, mem_type, device, new)
                rollback.callback(self._agent.deregister, new.stored)
            rollback.pop_all()

    def _open(self, mem_type: nixl_mem_t, device: int, label: bytes) -> tuple[tensorferry.Stored, bool]:
        if mem_type == OBJ_SEG:
            return self._bucket.register_object(label or str(device)), False
        modes, _, path = label.partition(b":")
        access, *flags = modes.split(b",")
        if access not in (b"ro", b"rw") or b":" not in label:
            return self._agent.register_file(device), True
        if not _PATH_FLAGS.issuperset(flags):  # Taking the device for a descriptor could write to any file.
            raise failure(
                "BACKEND", f"{modes.decode(errors='replace')!r} has a flag other than direct, sync, noatime and create"
            )
        options = {"create": b"create" in flags, "direct": b"direct" in flags, "durable": b"sync" in flags}
        return self._agent.register_file(path, read_only=access == b"ro", **options), False

    def deregister(self, descs: nixlRegDList) -> None:
        """None is forgotten before all have stopped, so the same call can be repeated after a failure or Ctrl-C."""
        mem_type = descs.getType()
        chosen: dict[int, tuple[int, _Registration]] = {}
        with self._lock:
            for offset, length, device in descs._table.tolist():
                # Lists use the newest copy, so it goes last.
                for each in self._registered.get((mem_type, device), ()):
                    if each[:2] == (offset, length) and id(each) not in chosen:
                        chosen[id(each)] = device, each
                        break
                else:
                    raise failure(
                        "NOT_FOUND", f"{length} bytes at offset {offset} of device {device} were not registered"
                    )
        for _, registration in chosen.values():
            self._agent.deregister(registration.stored)
        for device, registration in chosen.values():
            self._forget(mem_type, device, registration)

    def _forget(self, mem_type: nixl_mem_t, device: int, registration: _Registration) -> None:
        with self._lock:
            others = [each for each in self._registered.pop((mem_type, device), ()) if each is not registration]
            if others:
                self._registered[mem_type, device] = others

    def prepare(self, mem_type: nixl_mem_t, table: NDArray[np.uint64]) -> _core.PieceList:
        """The rows are (offset, length, device), or those and (stride, count)."""
        runs = (
            table[:, [0, 1, 3, 4]]
            if table.shape[1] == 5
            else np.column_stack((table[:, :2], table[:, 1], np.ones(len(table), np.uint64)))
        )
        places = []
        with self._lock:
            for device, (offset, length, stride, count) in zip(table[:, 2].tolist(), runs.tolist(), strict=True):
                end = offset + max(count - 1, 0) * stride + length
                for registration in reversed(self._registered.get((mem_type, device), ())):
                    if registration.covers(offset, end):
                        places.append(registration.stored._native)
                        break
                else:
                    raise failure(
                        "NOT_FOUND", f"the bytes from {offset} to {end} of device {device} are not registered"
                    )
        return self._agent._native.prepare_stored(places, runs)

    def query(self, descs: nixlRegDList) -> list[dict[str, str] | None]:
        names = [descs._labels.get(row, b"") for row in range(descs.descCount())]
        try:
            if descs.getType() == OBJ_SEG:
                found = self._bucket.query(names)
            else:
                found = [tensorferry.query_file(name) if name else None for name in names]
        except tensorferry.Error as error:
            raise failure("BACKEND", error) from None
        return [
            info and {"size": str(info.size), "mode": str(info.mode), "mtime": str(int(info.modified))}
            for info in found
        ]
