"""A routing, its dispatches and combines, and their arguments. nccl_ep.h explains the fields."""

from __future__ import annotations

from ctypes import c_size_t, c_uint, c_void_p
from dataclasses import dataclass
from typing import Any

from nccl.ep._library import HEAD, Mirrored, Owned, address_of, call, stream_address, struct_of, struct_of_tensors
from nccl.ep.enums import CombineQuantizationRecipe, DispatchQuantizationRecipe, ExpertIdKind, PassDir
from nccl.ep.tensor import Tensor


@dataclass(kw_only=True)
class HandleConfig(Mirrored):
    _struct = struct_of(*HEAD, ("dispatch_output_per_expert_alignment", c_size_t))

    dispatch_output_per_expert_alignment: int = 0


@dataclass(kw_only=True)
class DispatchConfig(Mirrored):
    _struct = struct_of(
        *HEAD, ("send_only", c_uint), ("round_scales", c_uint), ("pass_direction", c_uint), ("quant_recipe", c_uint)
    )

    send_only: int = 0
    round_scales: int = 0
    pass_direction: PassDir = PassDir.FWD
    quantization_recipe: DispatchQuantizationRecipe = DispatchQuantizationRecipe.NONE


@dataclass(kw_only=True)
class CombineConfig(Mirrored):
    _struct = struct_of(*HEAD, ("send_only", c_uint), ("pass_direction", c_uint), ("quant_recipe", c_uint))

    send_only: int = 0
    pass_direction: PassDir = PassDir.FWD
    quantization_recipe: CombineQuantizationRecipe = CombineQuantizationRecipe.NONE


@dataclass(kw_only=True)
class LayoutInfo(Mirrored):
    _struct = struct_of(
        *HEAD,
        *(("expert_counters", c_void_p), ("src_rank_counters", c_void_p)),
        *(("expert_offsets", c_void_p), ("recv_total_counter", c_void_p)),
        ("recv_topk_idx_kind", c_uint),
    )

    expert_counters: Tensor | None = None
    src_rank_counters: Tensor | None = None
    expert_offsets: Tensor | None = None
    recv_total_counter: Tensor | None = None
    recv_topk_idx_kind: ExpertIdKind = ExpertIdKind.AUTO


@dataclass(kw_only=True)
class DispatchInputs(Mirrored):
    _struct = struct_of_tensors("tokens", "topk_weights", "scales")

    tokens: Tensor | None = None
    topk_weights: Tensor | None = None
    scales: Tensor | None = None


@dataclass(kw_only=True)
class DispatchOutputs(Mirrored):
    _struct = struct_of_tensors("tokens", "topk_weights", "scales", "topk_idx")

    tokens: Tensor | None = None
    topk_weights: Tensor | None = None
    scales: Tensor | None = None
    topk_idx: Tensor | None = None


@dataclass(kw_only=True)
class CombineInputs(Mirrored):
    _struct = struct_of_tensors("tokens", "topk_weights", "scales")

    tokens: Tensor | None = None
    topk_weights: Tensor | None = None
    scales: Tensor | None = None


@dataclass(kw_only=True)
class CombineOutputs(Mirrored):
    _struct = struct_of_tensors("tokens", "topk_weights")

    tokens: Tensor | None = None
    topk_weights: Tensor | None = None


class Handle(Owned):
    _ids: Tensor | None = None  # Low latency reads them in each later dispatch.

    def update(self, topk_idx: Tensor, *, layout_info: LayoutInfo | None = None, stream: Any) -> None:
        call("ncclEpUpdateHandle", self.ptr, topk_idx.ptr, address_of(layout_info), stream_address(stream))
        self._ids = topk_idx

    def dispatch(
        self,
        inputs: DispatchInputs,
        outputs: DispatchOutputs,
        *,
        layout_info: LayoutInfo | None = None,
        config: DispatchConfig | None = None,
        stream: Any,
    ) -> None:
        structs = map(address_of, (inputs, outputs, layout_info, config))
        call("ncclEpDispatch", self.ptr, *structs, stream_address(stream))

    def combine(
        self, inputs: CombineInputs, outputs: CombineOutputs, *, config: CombineConfig | None = None, stream: Any
    ) -> None:
        call("ncclEpCombine", self.ptr, *map(address_of, (inputs, outputs, config)), stream_address(stream))

    def complete(self, *, config: int = 0, stream: Any) -> None:
        call("ncclEpComplete", self.ptr, config, stream_address(stream))

    def destroy(self) -> None:
        call("ncclEpHandleDestroy", self._ptr)
        self._ptr, self._ids = 0, None
