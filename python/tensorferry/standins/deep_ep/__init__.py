"""DeepEP's V1 interface on TensorFerry's MoE exchange."""

from deep_ep_cpp import Config, EventHandle, topk_idx_t

from deep_ep.buffer import Buffer
from deep_ep.utils import EventOverlap

__all__ = ["Buffer", "Config", "EventHandle", "EventOverlap", "topk_idx_t"]
