"""The low-level nixlAgent, whose handles are integers, in terms of a TensorFerry agent."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from math import floor
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import tensorferry
from nixl import _types as types
from nixl._backend_params import apply_ucx_params, checked_params
from nixl._backends import PLUGINS, Backends, plugin
from nixl._discovery import Errand, Errands, discovery_settings, listener_at
from nixl._failures import failure, translated
from nixl._lists import as_bytes, as_text, checked_table, nixlRegDList, nixlXferDList
from nixl._regions import Regions
from nixl._storage import STORED_TYPES, Storage
from nixl._types import NIXL_IN_PROG, NIXL_SUCCESS, NIXL_WRITE, nixl_mem_t, nixl_status_t, nixl_xfer_op_t
from tensorferry import _core
from tensorferry._memory import Memory
from tensorferry._numpy import np

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

_MEMORIES: dict[nixl_mem_t, Memory] = {types.DRAM_SEG: "dram", types.VRAM_SEG: "vram"}

_handles = itertools.count(0x1000)
_USUAL_STOP = 0.05


# What an engine does for each transfer goes straight to the extension, through plain tuples and dictionaries: on a GPU,
# each microsecond is a percent. A peer of None is the agent itself.
# A side has a flag that says it is a local one, and ends with its type if that is FILE or OBJ.
_Side: TypeAlias = tuple[_core.PieceList, bool, tensorferry.Peer | None, nixl_mem_t | None]
_Request: TypeAlias = tuple[_core.Transfer, tensorferry.Peer | None, bytes | None]  # With its notification.


def _memory(mem_type: nixl_mem_t) -> Memory:
    if mem_type not in _MEMORIES:
        raise failure("NOT_FOUND", f"no back end serves {mem_type.name} here")
    return _MEMORIES[mem_type]


def _unknown_handle() -> NoReturn:
    raise failure("INVALID_PARAM", "the handle was released or belongs to another agent")


def _telemetry_is_on(config: types.nixlAgentConfig) -> bool:
    setting = os.environ.get("NIXL_TELEMETRY_ENABLE", "").strip().lower()
    return setting in ("y", "yes", "on", "true", "enable", "1") if setting else config.captureTelemetry


def _no_views(*args: object, **kwargs: object) -> NoReturn:
    raise failure("NOT_SUPPORTED", "there is no device API, and so no memory view")


class nixlAgent:
    def __init__(self, name: str | bytes, config: types.nixlAgentConfig) -> None:
        self._name = as_text(name)
        if not self._name:
            raise ValueError("Agent needs a name")
        with self._translating():
            self._agent = tensorferry.Agent(self._name, **discovery_settings(config))
        self._native = self._agent._native
        self._telemetry = _telemetry_is_on(config)
        self._backends = Backends()
        self._storage = Storage(self._agent)
        self._regions = Regions(self._agent)
        self._errands = Errands()
        self._fetch_timeout = config.etcdWatchTimeout.total_seconds()
        self._sides: dict[int, _Side] = {}
        self._requests: dict[int, _Request] = {}
        self._storage_backend_of: dict[int, int] = {}  # By request.
        # Why a request's latest post was refused. The transfer itself still has the outcome of the post before.
        self._refusals: dict[int, Exception] = {}
        self._arrivals = itertools.starmap(self._native.notifications, itertools.repeat((0.0, tuple)))
        self._unreturned: list[tuple[str, bytes]] = []  # Taken by a call that was interrupted.

    def _failure(self, error: tensorferry.Error, peer: tensorferry.Peer | None = None) -> Exception:
        # Engines repeat their handshake only if a lost peer's metadata has been dropped.
        if peer is not None and error.code is tensorferry.ErrorCode.PEER_LOST:
            self._agent.remove_peer(peer)
        return translated(error)

    @contextlib.contextmanager
    def _translating(self, peer: tensorferry.Peer | None = None) -> Iterator[None]:
        try:
            yield
        except tensorferry.Error as error:
            raise self._failure(error, peer) from None

    def _peer(self, name: str | bytes) -> tensorferry.Peer | None:
        """None stands for the agent itself."""
        name = as_text(name)
        peer = None if name == self._name else self._find_peer(name)
        if peer is None and name != self._name:
            raise failure("NOT_FOUND", f"the metadata of {name!r} is not loaded")
        return peer

    def _find_peer(self, name: str) -> tensorferry.Peer | None:
        try:
            return self._agent.find_peer(name)
        except tensorferry.Error as error:
            raise translated(error) from None

    def _add_errand(self, listener: str, errand: Errand) -> None:
        self._find_peer(self._name)  # It raises in a forked child, where no thread would run the errand.
        self._errands.add(listener, errand)

    def getAvailPlugins(self) -> list[str]:
        return list(PLUGINS)

    def getPluginParams(self, backend: str) -> tuple[dict[str, str], list[str]]:
        mem_types, defaults = plugin(backend)
        return dict(defaults), [mem_type.name for mem_type in mem_types]

    def getBackendParams(self, backend: int) -> tuple[dict[str, str], list[str]]:
        name, params = self._backends.describe(backend)
        return dict(params), self.getPluginParams(name)[1]

    def createBackend(self, backend: str, params: Mapping[str, str]) -> int:
        self._backends.require_new(backend)
        params = checked_params(params)
        if backend == "UCX":
            apply_ucx_params(params)
        elif backend == "OBJ":
            self._storage.open_bucket(params)
        return self._backends.add(next(_handles), backend, params)

    def registerMem(self, descs: nixlRegDList, backends: Sequence[int] = ()) -> nixl_status_t:
        rows = _rows(descs, nixlRegDList).tolist()
        self._backends.serving(descs.getType(), backends)
        if descs.getType() in STORED_TYPES:
            self._storage.register(descs)
            return NIXL_SUCCESS
        with self._translating():
            self._regions.register(rows, _memory(descs.getType()))
        return NIXL_SUCCESS

    def deregisterMem(self, descs: nixlRegDList, backends: Sequence[int] = ()) -> nixl_status_t:
        rows = _rows(descs, nixlRegDList)
        with self._translating():
            if descs.getType() in STORED_TYPES:
                self._storage.deregister(descs)
            else:
                self._regions.deregister(rows.tolist())
        return NIXL_SUCCESS

    def _registered(self, descs: nixlRegDList) -> list[tensorferry.Region]:
        return self._regions.newest(_rows(descs, nixlRegDList).tolist())

    def queryMem(self, descs: nixlRegDList, backend: int) -> list[dict[str, str] | None]:
        _rows(descs, nixlRegDList)
        name, _ = self._backends.describe(backend)
        if descs.getType() not in STORED_TYPES or descs.getType() not in plugin(name).mem_types:
            raise failure("NOT_SUPPORTED", f"{name} answers no queries about {descs.getType().name}")
        return self._storage.query(descs)

    def getLocalMD(self) -> bytes:
        with self._translating():
            return self._agent.metadata()

    def getLocalPartialMD(
        self, descs: nixlRegDList, inc_conn_info: bool = False, backends: Sequence[int] = ()
    ) -> bytes:
        with self._translating():
            return self._agent.metadata(self._registered(descs))

    def loadRemoteMD(self, metadata: bytes) -> bytes:
        with self._translating():
            try:
                peer = self._agent.add_peer(as_bytes(metadata))
            except tensorferry.Error as error:
                if error.code is tensorferry.ErrorCode.STALE:  # NOT_FOUND would say that the live peer is unknown.
                    raise failure("NOT_ALLOWED", error) from None
                raise
            if peer.name == self._name:
                self._agent.remove_peer(peer)  # A namesake would get in the way of notifications to oneself.
                raise failure("INVALID_PARAM", "an agent cannot load metadata with its own name")
        return peer.name.encode()

    def invalidateRemoteMD(self, remote_agent: str | bytes) -> nixl_status_t:
        peer = self._find_peer(as_text(remote_agent))
        if peer is None or peer.name == self._name:
            return types.NIXL_ERR_NOT_FOUND
        self._agent.remove_peer(peer)
        return NIXL_SUCCESS

    def checkRemoteMD(self, remote_agent: str | bytes, descs: nixlXferDList) -> nixl_status_t:
        try:
            self._prepare_remote(remote_agent, descs.getType(), _table(descs, nixlXferDList))
        except (types.nixlNotFoundError, types.nixlInvalidParamError):
            return types.NIXL_ERR_NOT_FOUND
        return NIXL_SUCCESS

    def makeConnection(self, remote_agent: str | bytes, backends: Sequence[int] = ()) -> nixl_status_t:
        self._peer(remote_agent)  # Loading the metadata has started the connection.
        return NIXL_SUCCESS

    def sendLocalMD(self, ip_addr: str = "", port: int = 0) -> None:
        listener = listener_at(ip_addr, port)
        self._add_errand(
            listener, Errand("send the metadata", functools.partial(self._agent.publish, listener=listener))
        )

    def sendLocalPartialMD(
        self,
        descs: nixlRegDList,
        inc_conn_info: bool = False,
        backends: Sequence[int] = (),
        ip_addr: str = "",
        port: int = 0,
        label: str = "",
    ) -> None:
        listener = listener_at(ip_addr, port)
        if not listener and not label:
            raise failure("INVALID_PARAM", "partial metadata in etcd needs a label")
        publish = functools.partial(self._agent.publish, self._registered(descs), listener=listener, label=label)
        self._add_errand(listener, Errand("send partial metadata", publish))

    def fetchRemoteMD(self, remote_agent: str | bytes, ip_addr: str = "", port: int = 0, label: str = "") -> None:
        name, listener, label = as_text(remote_agent), listener_at(ip_addr, port), label or "metadata"
        # As in NIXL, a listener's answer is loaded whatever name was asked for.
        where: dict[str, Any] = {"listener": listener} if listener else {"name": name, "label": label}
        fetch = functools.partial(self._agent.fetch_peer, timeout=self._fetch_timeout, **where)
        self._add_errand(listener, Errand(f"fetch the {label} of {name!r}", fetch, subject=name))

    def invalidateLocalMD(self, ip_addr: str = "", port: int = 0) -> None:
        listener = listener_at(ip_addr, port)
        withdraw = functools.partial(self._agent.withdraw, listener=listener)
        self._add_errand(listener, Errand("withdraw the metadata", withdraw, holds_up_exit=True))

    prepMemView = releaseMemView = _no_views

    def _prepare(self, name: str, mem_type: nixl_mem_t, table: NDArray[np.uint64]) -> _Side:
        is_local = name == types.NIXL_INIT_AGENT
        peer = None if is_local else self._peer(name)
        try:
            if mem_type in STORED_TYPES and peer is None:
                return self._storage.prepare(mem_type, table), is_local, None, mem_type
            rows = table[:, [0, 1, 3, 4]] if table.shape[1] == 5 else table[:, :2]
            return (peer or self._agent).prepare(rows, memory=_memory(mem_type))._native, is_local, peer, None
        except tensorferry.Error as error:
            raise self._failure(error) from None

    def _prepare_remote(self, name: str | bytes, mem_type: nixl_mem_t, rows: NDArray[np.uint64]) -> _Side:
        if not name:
            raise failure("NOT_FOUND", "the remote agent's name is empty")
        return self._prepare(as_text(name), mem_type, rows)

    def prepXferDlist(self, *args: Any, backend: Sequence[int] = (), **named: Any) -> int:
        """([agent_name,] descs) or (agent_name, mem_type, an N x 5 array), each with back ends after it."""
        values = [*args, *(named[key] for key in ("agent_name", "mem_type", "descs") if key in named)]
        name = as_text(values.pop(0)) if isinstance(values[0], str | bytes) else types.NIXL_INIT_AGENT
        if isinstance(values[0], nixl_mem_t):
            mem_type, rows = values[0], checked_table(values[1], 5)
        else:
            rows = _table(values[0], nixlXferDList)
            mem_type = values[0].getType()
        handle = next(_handles)
        self._sides[handle] = self._prepare(name, mem_type, rows)
        return handle

    def releasedDlistH(self, handle: int) -> nixl_status_t:
        self._sides.pop(handle, None)
        return NIXL_SUCCESS

    def _make(
        self,
        operation: nixl_xfer_op_t,
        local: _Side,
        local_indices: ArrayLike | None,
        remote: _Side,
        remote_indices: ArrayLike | None,
        message: str | bytes,
        backends: Sequence[int],
    ) -> int:
        if not local[1] or remote[1]:
            raise failure("INVALID_PARAM", 'the local side must be prepared for "" and the remote one for an agent')
        if type(message) is not bytes:
            message = as_bytes(message)
        handle = next(_handles)
        if local[3] is not None:  # A read is from storage, whichever side that is.
            local, local_indices, remote, remote_indices = remote, remote_indices, local, local_indices
        backend = None if remote[3] is None else self._backends.serving(remote[3], backends)
        try:
            write = operation == NIXL_WRITE
            transfer = self._native.make_transfer(write, local[0], remote[0], local_indices, remote_indices)
        except tensorferry.Error as error:
            raise self._failure(error) from None
        if backend is not None:
            self._storage_backend_of[handle] = backend
        self._requests[handle] = transfer, remote[2], message or None
        return handle

    def makeXferReq(
        self,
        operation: nixl_xfer_op_t,
        local_side: int,
        local_indices: ArrayLike,
        remote_side: int,
        remote_indices: ArrayLike,
        notif_msg: str | bytes = "",
        backend: Sequence[int] = (),
        skip_desc_merg: bool = False,
    ) -> int:
        if local_indices is None or remote_indices is None:
            raise TypeError("indices must be a list or an array, not None")
        local = self._sides.get(local_side) or _unknown_handle()
        remote = self._sides.get(remote_side) or _unknown_handle()
        return self._make(operation, local, local_indices, remote, remote_indices, notif_msg, backend)

    def createXferReq(
        self,
        operation: nixl_xfer_op_t,
        local_descs: nixlXferDList,
        remote_descs: nixlXferDList,
        remote_agent: str | bytes,
        notif_msg: str | bytes = "",
        backend: Sequence[int] = (),
    ) -> int:
        local_rows, remote_rows = _table(local_descs, nixlXferDList), _table(remote_descs, nixlXferDList)
        if len(local_rows) != len(remote_rows):
            raise failure("INVALID_PARAM", f"there are {len(local_rows)} local and {len(remote_rows)} remote pieces")
        local = self._prepare(types.NIXL_INIT_AGENT, local_descs.getType(), local_rows)
        remote = self._prepare_remote(remote_agent, remote_descs.getType(), remote_rows)
        return self._make(operation, local, None, remote, None, notif_msg, backend)

    def postXferReq(self, reqh: int, notif_msg: str | bytes = "") -> nixl_status_t:
        transfer, peer, kept = self._requests.get(reqh) or _unknown_handle()
        try:
            message = as_bytes(notif_msg) if notif_msg else kept
            transfer.post(message, None, None)
        except Exception as error:
            refusal = self._failure(error, peer) if isinstance(error, tensorferry.Error) else error
            if not isinstance(refusal, types.nixlRepostActiveError):  # Then polls are about the post that is running.
                self._refusals[reqh] = copy.copy(refusal)  # Without the traceback, which would keep its frames alive.
            raise refusal from None
        if reqh in self._refusals:
            del self._refusals[reqh]
        if message is not kept:
            self._requests[reqh] = transfer, peer, message
        if reqh in self._storage_backend_of:  # Engines expect the outcome of storage from a later poll.
            return NIXL_IN_PROG
        try:
            return NIXL_SUCCESS if transfer.poll() else NIXL_IN_PROG
        except tensorferry.Error as error:
            raise self._failure(error, peer) from None

    def getXferStatus(self, reqh: int) -> nixl_status_t:
        transfer, peer, _ = self._requests.get(reqh) or _unknown_handle()
        if reqh in self._refusals:
            raise copy.copy(self._refusals[reqh])
        try:
            return NIXL_SUCCESS if transfer.poll() else NIXL_IN_PROG
        except tensorferry.Error as error:
            if reqh in self._storage_backend_of and error.code is tensorferry.ErrorCode.STALE:
                raise failure("BACKEND", error) from None  # Caches take this class alone for a miss.
            raise self._failure(error, peer) from None

    def releaseXferReq(self, reqh: int) -> nixl_status_t:
        transfer, _, _ = self._requests.get(reqh) or _unknown_handle()
        try:
            transfer.release(_USUAL_STOP)
        except tensorferry.Error as error:
            if error.code is not tensorferry.ErrorCode.NOT_STOPPED:
                raise self._failure(error) from None
            with self._translating():
                tensorferry.Transfer(self._agent, transfer).release()  # Ctrl-C interrupts this one.
        self._requests.pop(reqh, None)
        self._refusals.pop(reqh, None)
        self._storage_backend_of.pop(reqh, None)
        return NIXL_SUCCESS

    def getXferTelemetry(self, reqh: int) -> types.nixlXferTelemetry:
        if not self._telemetry:
            raise failure("NO_TELEMETRY", "capture_telemetry is off")
        transfer, peer, _ = self._requests.get(reqh) or _unknown_handle()
        if reqh in self._refusals:
            raise copy.copy(self._refusals[reqh])
        try:
            transfer.poll()
        except tensorferry.Error as error:
            raise self._failure(error, peer) from None
        _, size, pieces, start, post, duration, _, _ = transfer.stats()
        duration = duration if duration > post else post
        fields = floor(1e6 * start), floor(1e6 * post), floor(1e6 * duration), size, pieces
        return tuple.__new__(types.nixlXferTelemetry, fields)  # Its own constructor is slow.

    def _require_request(self, handle: int) -> _Request:
        return self._requests.get(handle) or _unknown_handle()

    def estimateXferCost(self, req_handle: int) -> tuple[int, int, int]:
        self._require_request(req_handle)
        return 0, 0, -1  # No estimate, as with NIXL's method "UNKNOWN".

    def queryXferBackend(self, reqh: int) -> int:
        self._require_request(reqh)
        return self._storage_backend_of.get(reqh) or self._backends.serving(types.DRAM_SEG)

    def genNotif(self, remote_agent: str | bytes, msg: str | bytes, backends: Sequence[int] = ()) -> nixl_status_t:
        peer = self._peer(remote_agent)
        with self._translating(peer):
            if peer is None:
                peer = self._agent.add_peer(self._agent.metadata([]))
            peer.notify(as_bytes(msg))
        return NIXL_SUCCESS

    def getNotifs(
        self, notif_map: Mapping[str, Sequence[bytes]], backends: Sequence[int] = ()
    ) -> dict[str, list[bytes]]:
        merged = {sender: list(messages) for sender, messages in notif_map.items()} if notif_map else {}
        taken: list[tuple[str, bytes]] = []
        try:
            # Python runs signal handlers between a call and the assignment of its result, but not in a `for`.
            for taken in self._arrivals:  # noqa: B007
                break
            if self._unreturned:
                taken, self._unreturned = self._unreturned + taken, []
            for sender, message in taken:
                merged.setdefault(sender, []).append(message)
        except BaseException as error:
            self._unreturned = taken + self._unreturned
            if isinstance(error, tensorferry.Error):
                raise self._failure(error) from None
            raise
        return merged


def _table(descs: object, kind: type[nixlXferDList | nixlRegDList]) -> NDArray[np.uint64]:
    if not isinstance(descs, kind):
        raise TypeError(f"expected a {kind.__name__}, not a {type(descs).__name__}")
    return descs._table


def _rows(descs: object, kind: type[nixlXferDList | nixlRegDList]) -> NDArray[np.uint64]:
    """The addresses and lengths. The device is taken from the pointer, since engines fill that column loosely."""
    return _table(descs, kind)[:, :2]
