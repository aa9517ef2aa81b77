"""The enums, plain records and exceptions of NIXL's bindings."""

from __future__ import annotations

import datetime
import enum
from dataclasses import dataclass
from typing import NamedTuple

NIXL_INIT_AGENT = ""
DEFAULT_COMM_PORT = 8888
HAVE_UCX_GPU_DEVICE_API = True


class _Enum(enum.IntEnum):
    def __str__(self) -> str:
        return f"{type(self).__name__}.{self.name}"


class nixl_mem_t(_Enum):
    DRAM_SEG = 0
    VRAM_SEG = 1
    BLK_SEG = 2
    OBJ_SEG = 3
    FILE_SEG = 4


class nixl_xfer_op_t(_Enum):
    NIXL_READ = 0
    NIXL_WRITE = 1


class nixl_thread_sync_t(_Enum):
    NIXL_THREAD_SYNC_NONE = 0
    NIXL_THREAD_SYNC_STRICT = 1
    NIXL_THREAD_SYNC_RW = 2
    NIXL_THREAD_SYNC_DEFAULT = 0


class nixl_cost_t(_Enum):
    NIXL_COST_ANALYTICAL_BACKEND = 0


class nixl_status_t(_Enum):
    NIXL_IN_PROG = 1
    NIXL_SUCCESS = 0
    NIXL_ERR_NOT_POSTED = -1
    NIXL_ERR_INVALID_PARAM = -2
    NIXL_ERR_BACKEND = -3
    NIXL_ERR_NOT_FOUND = -4
    NIXL_ERR_MISMATCH = -5
    NIXL_ERR_NOT_ALLOWED = -6
    NIXL_ERR_REPOST_ACTIVE = -7
    NIXL_ERR_UNKNOWN = -8
    NIXL_ERR_NOT_SUPPORTED = -9


DRAM_SEG, VRAM_SEG, BLK_SEG, OBJ_SEG, FILE_SEG = nixl_mem_t
NIXL_READ, NIXL_WRITE = nixl_xfer_op_t
NIXL_THREAD_SYNC_NONE, NIXL_THREAD_SYNC_STRICT, NIXL_THREAD_SYNC_RW = nixl_thread_sync_t
NIXL_THREAD_SYNC_DEFAULT = nixl_thread_sync_t.NIXL_THREAD_SYNC_DEFAULT
NIXL_COST_ANALYTICAL_BACKEND = nixl_cost_t.NIXL_COST_ANALYTICAL_BACKEND
(
    NIXL_IN_PROG,
    NIXL_SUCCESS,
    NIXL_ERR_NOT_POSTED,
    NIXL_ERR_INVALID_PARAM,
    NIXL_ERR_BACKEND,
    NIXL_ERR_NOT_FOUND,
    NIXL_ERR_MISMATCH,
    NIXL_ERR_NOT_ALLOWED,
    NIXL_ERR_REPOST_ACTIVE,
    NIXL_ERR_UNKNOWN,
    NIXL_ERR_NOT_SUPPORTED,
) = nixl_status_t


@dataclass
class nixlAgentConfig:
    """The fields about threads have no effect: an agent always makes progress by itself and is always thread-safe."""

    useProgThread: bool = False
    useListenThread: bool = False
    listenPort: int = DEFAULT_COMM_PORT
    syncMode: nixl_thread_sync_t = NIXL_THREAD_SYNC_DEFAULT
    _workers: int = 1
    pthrDelay: int = 0
    lthrDelay: int = 100_000
    captureTelemetry: bool = False
    etcdWatchTimeout: datetime.timedelta = datetime.timedelta(seconds=5)


class nixlXferTelemetry(NamedTuple):
    """Times are in microseconds."""

    startTime: int = 0
    postDuration: int = 0
    xferDuration: int = 0
    totalBytes: int = 0
    descCount: int = 0


class nixlNotPostedError(Exception): ...


class nixlInvalidParamError(Exception): ...


class nixlBackendError(Exception): ...


class nixlNotFoundError(Exception): ...


class nixlMismatchError(Exception): ...


class nixlNotAllowedError(Exception): ...


class nixlRepostActiveError(Exception): ...


class nixlUnknownError(Exception): ...


class nixlNotSupportedError(Exception): ...


class nixlRemoteDisconnectError(Exception): ...


class nixlCancelledError(Exception): ...


class nixlNoTelemetryError(Exception): ...
