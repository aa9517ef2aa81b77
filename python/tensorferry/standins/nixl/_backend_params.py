"""The parameters that engines give to create_backend()."""

from __future__ import annotations

import os
from collections.abc import Mapping

from nixl.logging import get_logger

logger = get_logger(__name__)


def checked_params(params: Mapping[str, str]) -> dict[str, str]:
    for key, value in params.items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(f"back end parameters must be strings, but {key!r} is {value!r}")
    return dict(params)


def apply_ucx_params(params: Mapping[str, str]) -> None:
    """UCX starts with the first link that needs it, and reads its variables then."""
    if cards := params.get("device_list", "").replace(",", " ").split():
        ports = ",".join(card if ":" in card else f"{card}:1" for card in cards)
        if (in_use := os.environ.setdefault("UCX_NET_DEVICES", ports)) != ports:
            logger.warning("device_list=%s is without effect, because UCX_NET_DEVICES is %s", ",".join(cards), in_use)
    if settings := params.get("engine_config"):
        logger.warning("engine_config=%s is without effect; set TENSORFERRY_PATHS or UCX_* variables", settings)
