"""Runs vLLM's all-to-all managers and its prepare and finalize classes over the stand-ins, against a dense reference.

It is not part of `make test`, and needs no GPU. In an environment with TensorFerry and vllm==0.36.0:

    unshare --net sh -c 'ip link set lo up && tensorferry run -- python tests/engines/drive_moe_vllm.py'

Triton's interpreter runs vLLM's own Triton kernels. The experts are ours, and `without_cuda` has all that is replaced.
"""

import contextlib
import importlib
import os
import sys
from types import SimpleNamespace
from unittest import mock

os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1", VLLM_LOGGING_LEVEL="ERROR")
os.environ.update(VLLM_TARGET_DEVICE="cpu", CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1", EP_DISABLE_GIN="1")

import moe_layer as layer
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed.device_communicators import all2all
from vllm.model_executor.layers.fused_moe import all2all_utils, config
from vllm.model_executor.layers.fused_moe import topk_weight_and_reduce as reduction
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.platforms import current_platform

MANAGERS = {
    "deepep_low_latency": all2all.DeepEPLLAll2AllManager,
    "deepep_high_throughput": all2all.DeepEPHTAll2AllManager,
    "deepep_v2": all2all.DeepEPV2All2AllManager,
    "nixl_ep": all2all.NixlEPAll2AllManager,
}
TYPES = {
    "BF16": config.FusedMoEQuantConfig.make(),
    "FP8": config.FusedMoEQuantConfig.make(torch.float8_e4m3fn, block_shape=[layer.BLOCK, layer.BLOCK]),
}


@contextlib.contextmanager
def without_cuda(rank):
    with mock.patch.object(type(current_platform), "is_cuda_alike", return_value=True):
        importlib.reload(all2all_utils)  # Only then does it import the classes.
    # vLLM's own groups need its compiled communicators.
    group = SimpleNamespace(rank_in_group=rank, world_size=layer.RANKS)
    with (
        mock.patch.multiple("vllm.distributed.parallel_state", get_dp_group=lambda: group, get_tp_group=lambda: None),
        mock.patch("torch.accelerator.synchronize"),
        mock.patch("torch.cuda.is_current_stream_capturing", return_value=False),
        layer.zeros_on_the_cpu(),
    ):
        yield


def dispatcher(backend, manager, quantisation, alignment=1):
    rank = manager.rank
    sizes = {"tp_size": 1, "pcp_size": 1, "sp_size": 1, "dp_size": layer.RANKS, "ep_size": layer.RANKS}
    ranks = {"tp_rank": 0, "pcp_rank": 0, "dp_rank": rank, "ep_rank": rank}
    moe = config.FusedMoEConfig(
        num_experts=layer.EXPERTS,
        num_logical_experts=layer.EXPERTS,
        num_local_experts=layer.LOCAL_EXPERTS,
        experts_per_token=layer.TOP_K,
        hidden_dim=layer.HIDDEN,
        intermediate_size=32,
        max_num_tokens=layer.MAX_TOKENS,
        activation=MoEActivation.SILU,
        routing_method=config.RoutingMethodType.Default,
        device="cpu",
        in_dtype=torch.bfloat16,
        moe_parallel_config=config.FusedMoEParallelConfig(
            **sizes, **ranks, use_ep=True, all2all_backend=backend, enable_eplb=False
        ),
    )
    return all2all_utils.maybe_make_prepare_finalize(
        moe, quantisation, all2all_manager=manager, expert_input_alignment=alignment
    )


def hook_and_receiver(result):
    return result if isinstance(result, tuple) else (lambda: None, result)


def forward(calls, quantisation, batch):
    """The calls of vLLM's modular kernel. It yields where dual-batch overlap turns to the other batch."""
    x, ids, weights = batch
    prepared = calls.prepare_async(x, weights, ids, layer.EXPERTS, None, False, quantisation)
    hook, receiver = hook_and_receiver(prepared)
    yield
    hook()
    rows, scales, counted, their_ids, their_weights = receiver()
    assert (rows.dtype, scales is None) == (quantisation.quant_dtype or x.dtype, not quantisation.is_quantized)
    if their_ids is None:
        results = layer.experts_by_slab(rows, scales, counted.expert_num_tokens)
        rest = weights, ids, False, reduction.TopKWeightAndReduceDelegate()
    else:
        local_ids = their_ids - layer.first_expert()
        results, counts = layer.experts_by_id(layer.plain(rows, scales), local_ids, their_weights)
        assert counted.expert_num_tokens is None or counted.expert_num_tokens.tolist() == counts
        rest = their_weights, their_ids, False, reduction.TopKWeightAndReduceNoOP()
    output = torch.full_like(x, torch.nan)
    hook, receiver = hook_and_receiver(calls.finalize_async(output, results, *rest))
    yield
    hook()
    receiver()
    yield output


def run(backend, calls, quantisation, batches, tokens):
    """Two batches take turns. vLLM would give each a thread, which needs CUDA streams."""
    forwards = [forward(calls, quantisation, batch) for batch in batches]
    module = sys.modules[type(calls).__module__]
    context = SimpleNamespace(dp_metadata=SimpleNamespace(num_tokens_across_dp_cpu=torch.tensor(tokens)))
    in_a_step = {"is_forward_context_available": lambda: True, "get_forward_context": lambda: context}
    with mock.patch.multiple(module, **in_a_step) if backend == "deepep_v2" else contextlib.nullcontext():
        for _ in range(3):
            outputs = []
            for number, each in enumerate(forwards):
                with mock.patch.object(module, "dbo_current_ubatch_id", return_value=number):
                    outputs.append(next(each))
    return outputs


def check(name, backend, calls, quantisation):
    errors = []
    for batch, tokens in layer.steps():
        for batches in ([batch], [batch, layer.batch(9, len(batch.x))]):
            outputs = run(backend, calls, quantisation, batches, tokens)
            errors += [layer.error(got, layer.dense(*each)) for got, each in zip(outputs, batches, strict=True)]
    layer.report(name, errors)


def check_masks(backend, manager):
    """vLLM's fault tolerance: the last rank sits out a step, and then all clean their buffers and go on."""
    calls, last = dispatcher(backend, manager, TYPES["BF16"]), layer.RANKS - 1
    x, ids, weights = batch = layer.batch(0, 8)

    def step(present):
        (got,) = run(backend, calls, TYPES["BF16"], [batch], [8])
        return layer.error(got, layer.dense(x, torch.where(present, ids, -1), weights))

    errors, owners = [], ids // layer.LOCAL_EXPERTS
    assert not manager.query_fault()
    if manager.rank != last:
        manager.update_mask(last)
        errors.append(step(owners != last))
        assert manager.query_active_mask().tolist() == [0] * last + [1] and not manager.query_fault()
    torch.distributed.barrier()
    manager.clean_buffers()
    errors.append(step(owners >= 0))
    if backend == "nixl_ep":
        with manager.mask_remote_ranks():  # As when one rank warms up by itself.
            for _ in range(1 + manager.rank):
                errors.append(step(owners == manager.rank))
        errors.append(step(owners >= 0))
    assert not manager.query_fault()
    layer.report(f"{backend}, masked ranks", errors)


@torch.inference_mode()
def drive(rank, address, backend):
    torch.distributed.init_process_group("gloo", address, rank=rank, world_size=layer.RANKS)
    settings = VllmConfig()
    settings.parallel_config.enable_fault_tolerance = True
    with set_current_vllm_config(settings), without_cuda(rank):
        manager = MANAGERS[backend](torch.distributed.group.WORLD)
        for name, quantisation in TYPES.items():
            calls = dispatcher(backend, manager, quantisation)
            check(f"{backend}, {name}", backend, calls, quantisation)
            if backend in ("deepep_low_latency", "nixl_ep") and quantisation.is_quantized:
                calls.post_init_setup(mock.Mock(supports_packed_ue8m0_act_scales=lambda: True))
                check(f"{backend}, FP8 with UE8M0 scales", backend, calls, quantisation)
            for expands, syncs in [(True, False), (True, True), (False, True)] * (backend == "deepep_v2"):
                kernels = {"deepep_v2_do_expand": expands, "deepep_v2_do_cpu_sync": syncs}
                with mock.patch.multiple(settings.kernel_config, **kernels):
                    calls = dispatcher(backend, manager, quantisation, 128 if expands else 1)
                check(f"{backend}, {name}, do_expand={expands}, do_cpu_sync={syncs}", backend, calls, quantisation)
        if manager.support_fault_tolerance:
            check_masks(backend, manager)
        torch.distributed.barrier()
        manager.destroy()


if __name__ == "__main__":
    for chosen in sys.argv[1:] or MANAGERS:
        layer.on_ranks(drive, chosen)
