"""NIXL EP's interface on TensorFerry's MoE exchange."""

from nixl_ep.buffer import DEFAULT_TIMEOUT_MS, Buffer
from nixl_ep.nixl_ep_cpp import Config, EventHandle, topk_idx_t
from nixl_ep.utils import EventOverlap

__all__ = ["DEFAULT_TIMEOUT_MS", "Buffer", "Config", "EventHandle", "EventOverlap", "topk_idx_t"]
