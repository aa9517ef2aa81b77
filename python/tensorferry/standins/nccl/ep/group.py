"""The ranks of a communicator as one exchange. nccl_ep.h explains the fields."""

from __future__ import annotations

from ctypes import byref, c_uint, c_uint64, c_void_p
from dataclasses import dataclass, field
from typing import Any

from nccl.ep._library import HEAD, Mirrored, Owned, address_of, call, stream_address, struct_of
from nccl.ep.allocator import AllocConfig
from nccl.ep.enums import Algorithm, Layout, OverflowPolicy, ZeroCopyMode
from nccl.ep.handle import Handle, HandleConfig, LayoutInfo
from nccl.ep.tensor import Tensor

_API_VERSION = 2


@dataclass(kw_only=True)
class GroupConfig(Mirrored):
    _struct = struct_of(
        *HEAD,
        *(("version", c_uint), ("algorithm", c_uint), ("num_experts", c_uint)),
        *(("max_dispatch_tokens_per_rank", c_uint), ("max_recv_tokens_per_rank", c_uint), ("max_token_bytes", c_uint)),
        *(("rdma_buffer_size", c_uint64), ("num_qp_per_rank", c_uint), ("num_channels", c_uint)),
        *(("max_num_sms", c_uint), ("alloc", AllocConfig._struct), ("enable_mask", c_uint), ("timeout_ns", c_uint64)),
        *(("zero_copy", c_uint), ("overflow_policy", c_uint), ("num_topk", c_uint)),
    )

    algorithm: Algorithm = Algorithm.LOW_LATENCY
    num_experts: int = 0
    max_dispatch_tokens_per_rank: int = 0
    max_recv_tokens_per_rank: int = 0
    max_token_bytes: int = 0
    rdma_buffer_size: int = 0
    num_qp_per_rank: int = 0
    num_channels: int = 0
    max_num_sms: int = 0
    alloc: AllocConfig = field(default_factory=AllocConfig)
    enable_mask: bool = False
    timeout_ns: int = 0
    zero_copy: ZeroCopyMode = ZeroCopyMode.AUTO
    overflow_policy: OverflowPolicy = OverflowPolicy.AUTO
    num_topk: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._lowpp.version = _API_VERSION


class Group(Owned):
    _comm: object = None  # The library goes on using it.

    @classmethod
    def create(cls, comm: Any, config: GroupConfig) -> Group:
        """`comm` is a Communicator of nccl4py's, or any object whose `ptr` is an ncclComm_t."""
        made = c_void_p()
        call("ncclEpCreateGroup", byref(made), comm.ptr, address_of(config))
        group = cls(made.value or 0)
        group._comm = comm
        return group

    def create_handle(
        self,
        layout: Layout,
        topk_idx: Tensor,
        *,
        layout_info: LayoutInfo | None = None,
        config: HandleConfig | None = None,
        stream: Any,
    ) -> Handle:
        made, structs = c_void_p(), map(address_of, (layout_info, config))
        call("ncclEpCreateHandle", byref(made), self.ptr, layout, topk_idx.ptr, *structs, stream_address(stream))
        handle = Handle(made.value or 0)
        handle._ids = topk_idx
        return handle

    def destroy(self) -> None:
        address, self._ptr = self._ptr, 0  # The library frees it even if it reports a failure.
        call("ncclEpGroupDestroy", address)
        self._comm = None
