from __future__ import annotations

import enum


class ErrorCode(enum.Enum):
    """Why a call or a transfer failed. The numbers are those of the C++ API."""

    INVALID_ARGUMENT = 1
    NOT_REGISTERED = 2
    STALE = 3
    BAD_METADATA = 4
    BUSY = 5
    NOT_POSTED = 6
    RELEASED = 7
    CANCELLED = 8
    TIMEOUT = 9
    NOT_STOPPED = 10
    PEER_LOST = 11
    REFUSED = 12
    NO_PATH = 13
    SLOW_PATH = 14
    LIMIT_EXCEEDED = 15
    SYSTEM = 16
    GPU = 17
    CORRUPTED = 18
    NOT_FOUND = 19
    DENIED = 20
    NO_SPACE = 21
    UNAVAILABLE = 22


class Error(Exception):
    """A failure with a `code` to act on and a sentence that names the cause."""

    def __init__(self, code: ErrorCode | int, message: str) -> None:
        super().__init__(code, message)
        self.code = ErrorCode(code)

    def __str__(self) -> str:
        return str(self.args[1])


def invalid(message: str) -> Error:
    return Error(ErrorCode.INVALID_ARGUMENT, message)
