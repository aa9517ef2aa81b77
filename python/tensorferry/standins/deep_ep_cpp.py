"""What programs take from DeepEP's extension module. Its own Buffer, which only deep_ep.Buffer calls, is left out."""

import torch
from _tensorferry_ep.buffer import BufferBase, Config, low_latency_size_hint
from _tensorferry_ep.events import EventHandle

__all__ = ["Config", "EventHandle", "get_low_latency_rdma_size_hint", "is_sm90_compiled", "topk_idx_t"]

topk_idx_t = torch.int64
get_low_latency_rdma_size_hint = low_latency_size_hint
is_sm90_compiled = BufferBase.is_sm90_compiled
