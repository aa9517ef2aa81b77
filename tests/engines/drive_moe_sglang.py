"""Runs SGLang's DeepEP, DeepEP V2 and NIXL EP dispatchers over the stand-ins, against a dense reference.

It is not part of `make test`, and needs no GPU. In an environment with TensorFerry and sglang==1.0.1:

    unshare --net sh -c 'ip link set lo up && tensorferry run -- python tests/engines/drive_moe_sglang.py'

The experts are ours, SGLang finds no NCCL, and sglang_without_kernels answers its imports of `sgl_kernel`.
`without_cuda` has all else that is replaced.
"""

import contextlib
import os
import sys
from types import SimpleNamespace
from unittest import mock

os.environ.update(SGLANG_USE_CPU_ENGINE="1", HF_HUB_OFFLINE="1", DO_NOT_TRACK="1", MASTER_ADDR="127.0.0.1")
sys.path.append(os.path.join(os.path.dirname(__file__), "sglang_without_kernels"))

import moe_layer as layer
import torch
from sglang.srt import runtime_context
from sglang.srt.distributed import init_distributed_environment, initialize_model_parallel
from sglang.srt.distributed.device_communicators import pynccl
from sglang.srt.environ import envs
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.dp_attention import set_is_extend_in_batch
from sglang.srt.layers.moe.token_dispatcher import deepep, deepep_v2, nixl
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import DeepEPMode
from sglang.srt.server_args import ServerArgs

TYPES = ("BF16", "FP8", "FP8 with UE8M0 scales")


def quantise(x, block, column_major_scales, scale_tma_aligned, scale_ue8m0):
    """With the strides of SGLang's CUDA kernel."""
    rows, scales = layer.quantised(x)
    if scale_ue8m0:
        scales = (scales.log2().ceil() + 127).to(torch.uint8).view(torch.int32)
    if column_major_scales:
        scales = scales.new_empty_strided(scales.shape, (1, len(x) + -len(x) % 4)).copy_(scales)
    return rows, scales


@contextlib.contextmanager
def without_cuda(kind):
    is_blackwell = "UE8M0" in kind
    deep_gemm = {"ENABLE_JIT_DEEPGEMM": True, "DEEPGEMM_BLACKWELL": is_blackwell, "DEEPGEMM_SCALE_UE8M0": is_blackwell}
    with (
        mock.patch.multiple(deep_gemm_wrapper, **deep_gemm),  # They choose the layouts. DeepGEMM is not called.
        mock.patch.object(deepep, "sglang_per_token_group_quant_fp8", quantise),
        mock.patch.object(deepep_v2, "sglang_per_token_group_quant_fp8", quantise),
        mock.patch("torch.cuda.get_device_properties", return_value=SimpleNamespace(multi_processor_count=20)),
        mock.patch.object(nixl, "is_device_stream_capturing", return_value=False),
        layer.zeros_on_the_cpu(),
    ):
        yield


def dispatcher(backend, kind):
    shape = {
        "group": runtime_context.get_parallel().tp_group.device_group,
        "router_topk": layer.TOP_K,
        "num_experts": layer.EXPERTS,
        "num_local_experts": layer.LOCAL_EXPERTS,
        "hidden_size": layer.HIDDEN,
        "params_dtype": torch.bfloat16,
    }
    if backend == "deepep_v2":
        return deepep_v2.DeepEPv2Dispatcher(**shape, use_fp8_dispatch=kind != "BF16")
    if backend == "nixl":
        envs.SGLANG_NIXL_EP_BF16_DISPATCH.set(kind == "BF16")
        return nixl.NixlEPDispatcher(**shape, async_finish=True, return_recv_hook=True)
    made = deepep.DeepEPDispatcher(**shape, deepep_mode=DeepEPMode.AUTO, async_finish=True, return_recv_hook=True)
    made.set_quant_config({"dispatcher_output_dtype": "bf16" if kind == "BF16" else "fp8"})
    return made


def experts(got, kind):
    """From a dispatcher's output to its combine's input."""
    rows, scales = got.hidden_states, got.hidden_states_scale
    assert (scales is None or scales.dtype) == dict(zip(TYPES, (True, torch.float32, torch.int32), strict=True))[kind]
    if isinstance(got, deepep.DeepEPLLDispatchOutput):
        results = layer.experts_by_slab(rows, scales, got.masked_m)
        return deepep.DeepEPLLCombineInput(results, got.topk_ids, got.topk_weights)
    if isinstance(got, deepep.DeepEPNormalDispatchOutput):
        results, counts = layer.experts_by_id(layer.plain(rows, scales), got.topk_ids, got.topk_weights)
        assert got.num_recv_tokens_per_expert == [count + -count % 128 for count in counts]
        return deepep.DeepEPNormalCombineInput(results, got.topk_ids, got.topk_weights)
    if not got.is_expanded:
        results, _ = layer.experts_by_id(layer.plain(rows, scales), got.topk_ids, got.topk_weights)
        return deepep_v2.DeepEPv2CombineInput(results, got.topk_weights)
    ids, start = torch.full((len(rows), 1), -1), 0
    for local, end in enumerate(got.psum_num_recv_tokens_per_expert.tolist()):
        ids[start:end], start = local, end + -end % got.expert_alignment
    results, _ = layer.experts_by_id(layer.plain(rows, scales), ids, got.topk_weights[:, None])
    return deepep_v2.DeepEPv2CombineInput(results, None)


def inputs(batch):
    return {"hidden_states": batch.x, "topk_output": StandardTopKOutput(batch.weights, batch.ids.int(), None)}


def one_batch(calls, kind, batch):
    return calls.combine(combine_input=experts(calls.dispatch(**inputs(batch)), kind))


def two_batches(first, second, kind, batches):
    """Two-batch overlap: each has a dispatcher, and one computes while the other's rows travel."""
    first.dispatch_a(**inputs(batches[0]))
    arrived = first.dispatch_b()
    second.dispatch_a(**inputs(batches[1]))
    first.combine_a(experts(arrived, kind))
    arrived = second.dispatch_b()
    second.combine_a(experts(arrived, kind))
    return first.combine_b(), second.combine_b()


def check(backend, kind):
    first, second = dispatcher(backend, kind), dispatcher(backend, kind)
    errors = {"decode": []} if backend == "nixl" else {"prefill": [], "decode": []}
    for batch, _ in layer.steps():
        for phase, found in errors.items():  # In turns, on one buffer.
            set_is_extend_in_batch(phase == "prefill")
            found.append(layer.error(one_batch(first, kind, batch), layer.dense(*batch)))
            if backend != "deepep_v2":  # SGLang refuses the overlap there.
                batches = batch, layer.batch(9, 11)
                outputs = two_batches(first, second, kind, batches)
                found += [layer.error(got, layer.dense(*each)) for got, each in zip(outputs, batches, strict=True)]
    for phase, found in errors.items():
        layer.report(f"{backend}, {kind}, {phase}", found)


def check_scaling():
    """Elastic EP: the last rank retires, and the others go on with their own experts."""
    calls, last = dispatcher("nixl", "BF16"), layer.RANKS - 1
    errors = [0.0]
    if torch.distributed.get_rank() != last:
        nixl.NixlEPBuffer.on_retire([last])
        batch = layer.batch(0, 8, last * layer.LOCAL_EXPERTS)
        errors = [layer.error(one_batch(calls, "BF16", batch), layer.dense(*batch))]
    layer.report("nixl, after a rank has retired", errors)


@torch.inference_mode()
def drive(rank, address, backend):
    settings = ServerArgs(model_path="dummy", device="cpu", tp_size=layer.RANKS, deepep_v2_mode="hybrid")
    runtime_context.publish(settings, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=rank))
    with mock.patch.object(pynccl, "NCCLLibrary", side_effect=OSError):  # As where NCCL is not installed.
        init_distributed_environment(layer.RANKS, rank, address, rank, "gloo", moe_a2a_backend=backend)
        initialize_model_parallel()
    for kind in TYPES:
        with without_cuda(kind):
            check(backend, kind)
    if backend == "nixl":
        with without_cuda("BF16"):
            check_scaling()


if __name__ == "__main__":
    for chosen in sys.argv[1:] or ("deepep", "deepep_v2", "nixl"):
        layer.on_ranks(drive, chosen)
