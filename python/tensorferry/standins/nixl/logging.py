"""NIXL's Python logging helpers."""

from __future__ import annotations

import logging
import os
import sys

__all__ = ["LOGGING_CONFIG", "get_logger", "set_log_level_by_env", "setup_logging"]

_LEVELS = {
    "TRACE": logging.DEBUG,
    "DEBUG": logging.DEBUG,
    "INFO": logging.INFO,
    "WARN": logging.WARNING,
    "ERROR": logging.ERROR,
    "FATAL": logging.CRITICAL,
}

_FORMAT, _DATE_FORMAT = "%(asctime)s NIXL %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"

# What setup_logging() does, for programs that adapt it. It is not applied as such, since logging.config.dictConfig()
# would close the program's own handlers.
LOGGING_CONFIG = {
    "version": 1,
    "disable_existing_loggers": False,
    "loggers": {"nixl": {"handlers": ["consoleHandler"], "level": "INFO", "propagate": False}},
    "handlers": {
        "consoleHandler": {
            "class": "logging.StreamHandler",
            "formatter": "simpleFormatter",
            "stream": "ext://sys.stdout",
        }
    },
    "formatters": {"simpleFormatter": {"format": _FORMAT, "datefmt": _DATE_FORMAT}},
}


def set_log_level_by_env(logger: logging.Logger) -> None:
    level = _LEVELS.get(os.environ.get("NIXL_LOG_LEVEL", "").strip().upper())
    if level is not None:
        logger.setLevel(level)


def setup_logging() -> None:
    root = logging.getLogger("nixl")
    if root.handlers:
        return
    detail = "%(filename)s:%(lineno)d " if os.environ.get("NIXL_DEBUG_LOGGING") else ""
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter(_FORMAT.replace("%(message)s", f"{detail}%(message)s"), _DATE_FORMAT))
    root.addHandler(handler)
    root.setLevel(logging.INFO)
    root.propagate = False
    set_log_level_by_env(root)


def get_logger(name: str) -> logging.Logger:
    setup_logging()
    return logging.getLogger(f"nixl.{name.lstrip('_')}")
