"""The parameters that engines give to create_backend()."""

from __future__ import annotations

import os
from collections.abc import Mapping

from nixl.logging import get_logger

logger = get_logger(__name__)

# vLLM sets these in sleep mode, so that UCX keeps no hold on unmapped VRAM. TensorFerry keeps none anyway.
_SET_BY_VLLM = {"RCACHE_ENABLE=n", "TLS=^cuda_ipc"}

_exported_ports: set[str] = set()  # What a device_list has put in UCX_NET_DEVICES.


def _forget_parents_cards() -> None:
    """A forked worker's own device_list must win over its parent's."""
    if os.environ.get("UCX_NET_DEVICES") in _exported_ports:
        del os.environ["UCX_NET_DEVICES"]
    _exported_ports.clear()


os.register_at_fork(after_in_child=_forget_parents_cards)


def checked_params(params: Mapping[str, str]) -> dict[str, str]:
    for key, value in params.items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(f"back end parameters must be strings, but {key!r} is {value!r}")
    return dict(params)


def apply_ucx_params(params: Mapping[str, str]) -> None:
    """UCX starts with the first link that needs it, and reads its variables then."""
    if cards := params.get("device_list", "").replace(",", " ").split():
        ports = ",".join(card if ":" in card else f"{card}:1" for card in cards)
        if "UCX_NET_DEVICES" not in os.environ:
            _exported_ports.add(ports)
        if (in_use := os.environ.setdefault("UCX_NET_DEVICES", ports)) != ports:
            logger.warning("device_list=%s is without effect, because UCX_NET_DEVICES is %s", ",".join(cards), in_use)
    given = (each.strip() for each in params.get("engine_config", "").split(","))
    if settings := ",".join(each for each in given if each and each not in _SET_BY_VLLM):
        logger.warning("engine_config=%s is without effect; set TENSORFERRY_PATHS or UCX_* variables", settings)
