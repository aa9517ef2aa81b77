"""Turns TensorFerry's errors into NIXL's exceptions. Their text is NIXL's status name, then the cause."""

from __future__ import annotations

from nixl import _types as types
from tensorferry import Error, ErrorCode

_EXCEPTIONS: dict[str, type[Exception]] = {
    "NOT_POSTED": types.nixlNotPostedError,
    "INVALID_PARAM": types.nixlInvalidParamError,
    "BACKEND": types.nixlBackendError,
    "NOT_FOUND": types.nixlNotFoundError,
    "MISMATCH": types.nixlMismatchError,
    "NOT_ALLOWED": types.nixlNotAllowedError,
    "REPOST_ACTIVE": types.nixlRepostActiveError,
    "NOT_SUPPORTED": types.nixlNotSupportedError,
    "REMOTE_DISCONNECT": types.nixlRemoteDisconnectError,
    "CANCELED": types.nixlCancelledError,
    "NO_TELEMETRY": types.nixlNoTelemetryError,
}

_STATUSES = {
    ErrorCode.INVALID_ARGUMENT: "INVALID_PARAM",
    ErrorCode.RELEASED: "INVALID_PARAM",
    ErrorCode.NOT_REGISTERED: "NOT_FOUND",
    ErrorCode.STALE: "NOT_FOUND",
    ErrorCode.BAD_METADATA: "MISMATCH",
    ErrorCode.BUSY: "REPOST_ACTIVE",
    ErrorCode.NOT_STOPPED: "REPOST_ACTIVE",
    ErrorCode.NOT_POSTED: "NOT_POSTED",
    ErrorCode.CANCELLED: "CANCELED",
    ErrorCode.PEER_LOST: "REMOTE_DISCONNECT",
}


def failure(status: str, cause: object) -> Exception:
    return _EXCEPTIONS[status](f"NIXL_ERR_{status}: {cause}")


def translated(error: Error) -> Exception:
    return failure(_STATUSES.get(error.code, "BACKEND"), error)
