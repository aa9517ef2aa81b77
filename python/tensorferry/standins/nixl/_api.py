"""NIXL's high-level Python API. Every call goes through `self.agent`, which some engines replace."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from itertools import starmap
from typing import TYPE_CHECKING, Any, TypeAlias

from nixl import _bindings as nixlBind
from nixl._bindings import _deserialize, _serialize, nixlRegDList, nixlRemoteDList, nixlXferDList
from nixl._forks import Locked
from nixl._lists import build_list
from nixl._types import DEFAULT_COMM_PORT, NIXL_SUCCESS
from nixl.logging import get_logger
from tensorferry._numpy import np

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

__all__ = [
    "DEFAULT_COMM_PORT",
    "logger",
    "nixlBind",
    "nixl_agent",
    "nixl_agent_config",
    "nixl_backend_handle",
    "nixl_prepped_dlist_handle",
    "nixl_thread_sync_t",
    "nixl_xfer_handle",
]

logger = get_logger("api")

nixl_backend_handle: TypeAlias = int
_NOTHING: Mapping[str, list[bytes]] = {}
_THREAD_PARAMS = {"UCX": "num_threads", "OBJ": "num_threads", "GDS_MT": "thread_count"}


class nixl_thread_sync_t(enum.Enum):
    NIXL_THREAD_SYNC_NONE = nixlBind.NIXL_THREAD_SYNC_NONE
    NIXL_THREAD_SYNC_STRICT = nixlBind.NIXL_THREAD_SYNC_STRICT
    NIXL_THREAD_SYNC_RW = nixlBind.NIXL_THREAD_SYNC_RW
    NIXL_THREAD_SYNC_DEFAULT = nixlBind.NIXL_THREAD_SYNC_DEFAULT


class nixl_agent_config:
    def __init__(
        self,
        enable_prog_thread: bool = True,
        enable_listen_thread: bool = False,
        listen_port: int = DEFAULT_COMM_PORT,
        capture_telemetry: bool = False,
        num_threads: int = 0,
        backends: Sequence[str] = ("UCX",),
        sync_mode: nixl_thread_sync_t | None = None,
    ) -> None:
        if not isinstance(sync_mode, nixl_thread_sync_t | None):
            raise TypeError(f"sync_mode must be a nixl_thread_sync_t, not {sync_mode!r}")
        self.enable_pthread = enable_prog_thread
        self.enable_listen = enable_listen_thread
        self.port = listen_port
        self.capture_telemetry = capture_telemetry
        self.num_threads = num_threads
        self.backends = list(backends)
        self.sync_mode = sync_mode


def _binding_config(config: nixl_agent_config) -> nixlBind.nixlAgentConfig:
    """Field by field and without arguments, since programs put their own nixlAgentConfig in the bindings."""
    usual_mode = nixlBind.NIXL_THREAD_SYNC_STRICT if config.enable_listen else nixlBind.NIXL_THREAD_SYNC_NONE
    lower = nixlBind.nixlAgentConfig()
    lower.syncMode = config.sync_mode.value if config.sync_mode else usual_mode
    lower.useProgThread, lower.pthrDelay = config.enable_pthread, 0
    lower.useListenThread, lower.listenPort, lower.lthrDelay = config.enable_listen, config.port, 100_000
    lower.captureTelemetry = config.capture_telemetry
    return lower


class _Handle:
    __slots__ = ("_agent", "_handle", "_released")

    def __init__(self, agent: nixlBind.nixlAgent, value: int) -> None:
        self._agent = agent
        self._handle = value
        self._released = False

    def release(self) -> None:
        raise NotImplementedError

    def __del__(self) -> None:
        try:
            if not self._released:
                self.release()
        except Exception as error:
            logger.error("%r was collected but could not be released: %s", self, error)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._handle:#x}, released={self._released})"


class nixl_prepped_dlist_handle(_Handle):
    __slots__ = ()

    def release(self) -> None:
        self._agent.releasedDlistH(self._handle)
        self._released = True


class nixl_xfer_handle(_Handle):
    __slots__ = ()

    def release(self) -> None:
        if not self._released:
            self._agent.releaseXferReq(self._handle)
            self._released = True


class nixl_agent(Locked):
    def __init__(
        self, agent_name: str, nixl_conf: nixl_agent_config | None = None, instantiate_all: bool = False
    ) -> None:
        super().__init__()
        config = nixl_conf or nixl_agent_config()
        self.name = agent_name
        self.agent = nixlBind.nixlAgent(agent_name, _binding_config(config))
        self.notifs: dict[str, list[bytes]] = {}
        self.nixl_mems = {
            "DRAM": nixlBind.DRAM_SEG,
            "VRAM": nixlBind.VRAM_SEG,
            "FILE": nixlBind.FILE_SEG,
            "BLOCK": nixlBind.BLK_SEG,
            "OBJ": nixlBind.OBJ_SEG,
            "cpu": nixlBind.DRAM_SEG,
            "cuda": nixlBind.VRAM_SEG,
        }
        self.nixl_ops = {"READ": nixlBind.NIXL_READ, "WRITE": nixlBind.NIXL_WRITE}

        self.plugin_list = self.agent.getAvailPlugins()
        self.plugin_b_options = {name: self.agent.getPluginParams(name)[0] for name in self.plugin_list}
        self.plugin_mem_types = {name: self.agent.getPluginParams(name)[1] for name in self.plugin_list}
        self.backends: dict[str, nixl_backend_handle] = {}
        self.backend_options: dict[str, dict[str, str]] = {}
        self.backend_mems: dict[str, list[str]] = {}
        needs_no_params = [name for name in self.plugin_list if name != "OBJ"]
        for name in needs_no_params if instantiate_all and nixl_conf is None else config.backends:
            if name in self.plugin_list:
                has_threads = config.num_threads > 0 and name in _THREAD_PARAMS
                self.create_backend(name, {_THREAD_PARAMS[name]: str(config.num_threads)} if has_threads else {})
            else:
                logger.warning("The back end %s is left out; TensorFerry offers %s", name, ", ".join(self.plugin_list))
        logger.info("Agent %r runs on TensorFerry", agent_name)

    def _handles(self, backends: Sequence[str] | None) -> list[int]:
        try:
            return [self.backends[name] for name in backends] if backends else []
        except KeyError as missing:
            raise KeyError(
                f"the back end {missing} was not created; TensorFerry offers {', '.join(self.plugin_list)}"
            ) from None

    def get_plugin_list(self) -> list[str]:
        return self.plugin_list

    def get_plugin_mem_types(self, backend: str) -> list[str]:
        return self.plugin_mem_types.get(backend, [])

    def get_plugin_params(self, backend: str) -> dict[str, str]:
        return self.plugin_b_options.get(backend, {})

    def get_backend_mem_types(self, backend: str) -> list[str]:
        return self.backend_mems.get(backend, [])

    def get_backend_params(self, backend: str) -> dict[str, str]:
        return self.backend_options.get(backend, {})

    def create_backend(self, backend: str, initParams: Mapping[str, str] | None = None) -> None:
        handle = self.backends[backend] = self.agent.createBackend(backend, initParams or {})
        self.backend_options[backend], self.backend_mems[backend] = self.agent.getBackendParams(handle)

    # These three give None for a wrong form. Typed as Any, so that the next call's TypeError stays NIXL's behaviour.
    def get_reg_descs(self, descs: Any, mem_type: str | None = None) -> Any:
        return build_list(nixlRegDList, descs, mem_type, self.nixl_mems)

    def get_xfer_descs(self, descs: Any, mem_type: str | None = None) -> Any:
        return build_list(nixlXferDList, descs, mem_type, self.nixl_mems)

    def get_remote_descs(self, descs: Any, mem_type: str | None = None) -> Any:
        return build_list(nixlRemoteDList, descs, mem_type, self.nixl_mems)

    def get_serialized_descs(self, descs: nixlXferDList | nixlRegDList | None) -> bytes:
        return _serialize(descs)

    def deserialize_descs(self, serialized_descs: bytes) -> Any:
        return _deserialize(serialized_descs)

    def register_memory(self, reg_list: Any, mem_type: str | None = None, backends: Sequence[str] = ()) -> nixlRegDList:
        descs: nixlRegDList = self.get_reg_descs(reg_list, mem_type)
        self.agent.registerMem(descs, self._handles(backends))
        return descs

    def deregister_memory(self, dereg_list: nixlRegDList, backends: Sequence[str] = ()) -> None:
        self.agent.deregisterMem(dereg_list, self._handles(backends))

    def query_memory(self, reg_list: Any, backend: str, mem_type: str | None = None) -> list[dict[str, str] | None]:
        if backend not in self.backends:
            raise ValueError(f"the back end {backend!r} has not been created; there are {list(self.backends)}")
        return self.agent.queryMem(self.get_reg_descs(reg_list, mem_type), self.backends[backend])

    def make_connection(self, remote_agent: str, backends: Sequence[str] = ()) -> None:
        self.agent.makeConnection(remote_agent, self._handles(backends))

    def prep_xfer_dlist(
        self, agent_name: str, xfer_list: Any, mem_type: str | None = None, backends: Sequence[str] = ()
    ) -> nixl_prepped_dlist_handle:
        name = nixlBind.NIXL_INIT_AGENT if agent_name == "NIXL_INIT_AGENT" else agent_name
        if not (isinstance(xfer_list, np.ndarray) and xfer_list.shape[1:] == (5,)):
            described = [self.get_xfer_descs(xfer_list, mem_type)]
        elif mem_type is None:
            raise ValueError("strided descriptors need a mem_type")
        else:
            described = [self.nixl_mems[mem_type], xfer_list]
        return nixl_prepped_dlist_handle(
            self.agent, self.agent.prepXferDlist(name, *described, self._handles(backends))
        )

    def make_prepped_xfer(
        self,
        operation: str,
        local_xfer_side: nixl_prepped_dlist_handle,
        local_indices: ArrayLike,
        remote_xfer_side: nixl_prepped_dlist_handle,
        remote_indices: ArrayLike,
        notif_msg: bytes = b"",
        backends: Sequence[str] = (),
        skip_desc_merge: bool = False,
    ) -> nixl_xfer_handle:
        handle = self.agent.makeXferReq(
            self.nixl_ops[operation],
            local_xfer_side._handle,
            local_indices,
            remote_xfer_side._handle,
            remote_indices,
            notif_msg,
            self._handles(backends) if backends else (),
            skip_desc_merge,
        )
        return nixl_xfer_handle(self.agent, handle)

    def initialize_xfer(
        self,
        operation: str,
        local_descs: nixlXferDList,
        remote_descs: nixlXferDList,
        remote_agent: str,
        notif_msg: bytes = b"",
        backends: Sequence[str] = (),
    ) -> nixl_xfer_handle:
        handle = self.agent.createXferReq(
            self.nixl_ops[operation], local_descs, remote_descs, remote_agent, notif_msg, self._handles(backends)
        )
        return nixl_xfer_handle(self.agent, handle)

    def transfer(self, handle: nixl_xfer_handle, notif_msg: bytes = b"") -> str:
        return "DONE" if self.agent.postXferReq(handle._handle, notif_msg) is NIXL_SUCCESS else "PROC"

    def check_xfer_state(self, handle: nixl_xfer_handle) -> str:
        return "DONE" if self.agent.getXferStatus(handle._handle) is NIXL_SUCCESS else "PROC"

    def estimate_xfer_cost(self, req_handle: nixl_xfer_handle) -> tuple[int, int, str]:
        duration, margin, method = self.agent.estimateXferCost(req_handle._handle)
        return duration, margin, "ANALYTICAL_BACKEND" if method == nixlBind.NIXL_COST_ANALYTICAL_BACKEND else "UNKNOWN"

    def get_xfer_telemetry(self, handle: nixl_xfer_handle) -> nixlBind.nixlXferTelemetry:
        return self.agent.getXferTelemetry(handle._handle)

    def query_xfer_backend(self, handle: nixl_xfer_handle) -> str:
        names = {backend: name for name, backend in self.backends.items()}
        return names[self.agent.queryXferBackend(handle._handle)]

    def release_xfer_handle(self, handle: nixl_xfer_handle) -> None:
        if not handle._released:  # Not through release(): each call counts in a short request.
            handle._agent.releaseXferReq(handle._handle)
            handle._released = True

    def release_dlist_handle(self, handle: nixl_prepped_dlist_handle) -> None:
        handle.release()

    def send_notif(self, remote_agent_name: str, notif_msg: bytes, backend: str | None = None) -> None:
        self.agent.genNotif(remote_agent_name, notif_msg, self._handles([backend] if backend else ()))

    def get_new_notifs(self, backends: Sequence[str] = ()) -> dict[str, list[bytes]]:
        # Python runs signal handlers after a call, and drops its result if one raises. It runs none after unpacking.
        [arrived] = starmap(self.agent.getNotifs, ((_NOTHING, self._handles(backends) if backends else ()),))
        return arrived

    def update_notifs(self, backends: Sequence[str] = ()) -> dict[str, list[bytes]]:
        with self._lock:
            [self.notifs] = starmap(self.agent.getNotifs, [(self.notifs, self._handles(backends))])  # As above.
            return self.notifs

    def check_remote_xfer_done(
        self,
        remote_agent_name: str | bytes,
        lookup_tag: str | bytes,
        backends: Sequence[str] = (),
        tag_is_prefix: bool = True,
    ) -> bool:
        tag = lookup_tag.encode() if isinstance(lookup_tag, str) else memoryview(lookup_tag).tobytes()
        name = remote_agent_name
        sender = name if isinstance(name, str) else name.decode(errors="backslashreplace")
        with self._lock:
            messages = self.update_notifs(backends).get(sender, [])
            for position, message in enumerate(messages):
                if message.startswith(tag) if tag_is_prefix else tag in message:
                    del messages[position]
                    return True
        return False

    def get_agent_metadata(self) -> bytes:
        return self.agent.getLocalMD()

    def get_partial_agent_metadata(
        self, descs: nixlRegDList, inc_conn_info: bool = False, backends: Sequence[str] = ()
    ) -> bytes:
        return self.agent.getLocalPartialMD(descs, inc_conn_info, self._handles(backends))

    def add_remote_agent(self, metadata: bytes) -> bytes:
        return self.agent.loadRemoteMD(metadata)

    def remove_remote_agent(self, agent: str) -> None:
        self.agent.invalidateRemoteMD(agent)

    def check_remote_metadata(self, agent: str, descs: nixlXferDList | None = None) -> bool:
        return self.agent.checkRemoteMD(agent, descs or nixlXferDList(nixlBind.DRAM_SEG)) is NIXL_SUCCESS

    def send_local_metadata(self, ip_addr: str = "", port: int = DEFAULT_COMM_PORT) -> None:
        self.agent.sendLocalMD(ip_addr, port)

    def send_partial_agent_metadata(
        self,
        descs: nixlRegDList,
        inc_conn_info: bool = False,
        backends: Sequence[str] = (),
        ip_addr: str = "",
        port: int = DEFAULT_COMM_PORT,
        label: str = "",
    ) -> None:
        self.agent.sendLocalPartialMD(descs, inc_conn_info, self._handles(backends), ip_addr, port, label)

    def fetch_remote_metadata(
        self, remote_agent: str, ip_addr: str = "", port: int = DEFAULT_COMM_PORT, label: str = ""
    ) -> None:
        self.agent.fetchRemoteMD(remote_agent, ip_addr, port, label)

    def invalidate_local_metadata(self, ip_addr: str = "", port: int = DEFAULT_COMM_PORT) -> None:
        self.agent.invalidateLocalMD(ip_addr, port)

    def prep_mem_view(self, dlist: nixlXferDList | nixlRemoteDList, *, backends: Sequence[str] | None = None) -> int:
        return self.agent.prepMemView(dlist, self._handles(backends))

    def release_mem_view(self, mvh: int) -> None:
        self.agent.releaseMemView(mvh)
