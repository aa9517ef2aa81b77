"""The stand-in for NCCL-EP: libnccl_ep.so.0, nccl_ep.h and nccl.ep. Its ranks are processes that share one GPU."""

import contextlib
import ctypes
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import nccl_ep_scenarios as scenarios
from moe_harness import PATIENCE, using_device
from nccl_ep_rank import Rank, ep
from tensorferry.testing.worker import Worker

ROOT = Path(__file__).parents[2]
HEADERS = ROOT / "compat/nccl_ep"
COMPILE = ("cc", "-Wall", "-Werror", f"-I{HEADERS}/include", f"-I{HEADERS}/without_nccl")
RANKS = 3
INVALID_ARGUMENT = 4

# As in nccl-extensions 0.1.0: each struct's bytes, and the offsets of its fields after `size` and `magic`.
LAYOUTS = {
    "Tensor": (48, "ndim 8 datatype 12 data 16 win_hdl 24 win_offset 32 sizes 40"),
    "GroupConfig": (
        112,
        "version 8 algorithm 12 num_experts 16 max_dispatch_tokens_per_rank 20 max_recv_tokens_per_rank 24"
        " max_token_bytes 28 rdma_buffer_size 32 num_qp_per_rank 40 num_channels 44 max_num_sms 48 alloc 56"
        " enable_mask 80 timeout_ns 88 zero_copy 96 overflow_policy 100 num_topk 104",
    ),
    "AllocConfig": (24, "alloc_fn 0 free_fn 8 context 16"),
    "LayoutInfo": (
        48,
        "expert_counters 8 src_rank_counters 16 expert_offsets 24 recv_total_counter 32 recv_topk_idx_kind 40",
    ),
    "DispatchInputs": (32, "tokens 8 topk_weights 16 scales 24"),
    "DispatchOutputs": (40, "tokens 8 topk_weights 16 scales 24 topk_idx 32"),
    "CombineInputs": (32, "tokens 8 topk_weights 16 scales 24"),
    "CombineOutputs": (24, "tokens 8 topk_weights 16"),
    "HandleConfig": (16, "dispatch_output_per_expert_alignment 8"),
    "DispatchConfig": (24, "send_only 8 round_scales 12 pass_direction 16 quant_recipe 20"),
    "CombineConfig": (20, "send_only 8 pass_direction 12 quant_recipe 16"),
    "CompleteConfig": (8, ""),
    "TensorAllocConfig": (8, ""),
}
FUNCTIONS = (
    "GetVersion TensorAlloc TensorDestroy CreateGroup GroupDestroy HandleMemSize InitHandle UpdateHandle CreateHandle"
    " HandleDestroy Dispatch Combine Complete MaskQuery MaskUpdate MaskClean GetAsyncError ErrorClear"
)


def offsets_in(struct):
    return {field: int(offset) for field, offset in re.findall(r"(\w+) (\d+)", LAYOUTS[struct][1])}


@pytest.fixture(scope="module")
def fake_nccl(tmp_path_factory):
    library = tmp_path_factory.mktemp("nccl") / "libnccl.so.2"
    source = ROOT / "tests/fake_nccl/nccl.c"
    subprocess.run(
        [*COMPILE, "-shared", "-fPIC", f"-Wl,-soname,{library.name}", source, "-ldl", "-o", library], check=True
    )
    return library


@pytest.fixture(scope="module")
def run(fake_nccl):
    with using_device("gpu"):  # It skips where no kernel can run.
        board, workers = fake_nccl.with_name("board"), []

    def stop():
        while workers:
            workers.pop().kill()

    def run_on_all(scenario, *arguments):
        if not workers:
            board.write_bytes(bytes(1 << 20))
            workers.extend(Worker(Rank, rank, RANKS, str(fake_nccl), board) for rank in range(RANKS))
        try:
            for worker in workers:
                worker.begin("run", scenario, *arguments)
            # A rank that fails leaves the others waiting, so whichever ends first is heard first.
            waiting = list(workers)
            for turn in range(PATIENCE * 100):
                if not waiting:
                    return
                worker = waiting[turn % len(waiting)]
                with contextlib.suppress(TimeoutError):
                    outcome = worker.result(0.01)
                    assert outcome == "passed", outcome
                    waiting.remove(worker)
            raise TimeoutError
        except BaseException:
            stop()
            raise

    yield run_on_all
    stop()


@pytest.mark.parametrize("model", ["bf16", "fp8", "nvfp4"])
def test_the_calls_of_tensorrt_llm(run, model):
    run(scenarios.tensorrt_llm, model)


def test_a_graph_with_only_a_dispatch_follows_new_ids(run):
    run(scenarios.replayed_dispatch)


@pytest.mark.parametrize("layout", ["expert_major", "rank_major"])
@pytest.mark.parametrize(("format", "send_only"), [("bf16", 0), ("bf16", 1), ("fp8", 0), ("fp8_pow2", 1)])
def test_low_latency(run, layout, format, send_only):
    run(scenarios.low_latency, layout, format, send_only)


@pytest.mark.parametrize("layout", ["flat", "packed"])
@pytest.mark.parametrize("is_exact", [False, True], ids=["fixed rows", "counted rows"])
def test_high_throughput_forward_and_backward(run, layout, is_exact):
    run(scenarios.high_throughput, layout, is_exact)


@pytest.mark.parametrize("layout", ["expert_major", "rank_major", "flat", "packed"])
def test_the_buffers_hold_the_largest_call(run, layout):
    run(scenarios.full_buffers, layout)


@pytest.mark.parametrize(
    "name", ["growing", "overflow", "callers_memory", "masks", "lost_rank_without_masks", "bad_groups", "bad_calls"]
)
def test_a_scenario(run, name):
    run(getattr(scenarios, name))


def test_the_header_is_c_and_has_the_released_layouts():
    lines = ["#include <nccl_ep.h>", "void start(void) {"]
    for struct, (size, _) in LAYOUTS.items():
        facts = [f"offsetof(ncclEp{struct}_t, {field}) == {offset}" for field, offset in offsets_in(struct).items()]
        lines += [f'_Static_assert({fact}, "{fact}");' for fact in (*facts, f"sizeof(ncclEp{struct}_t) == {size}")]
        if struct != "AllocConfig":
            macro = "NCCL_EP" + re.sub("(?=[A-Z])", "_", struct).upper() + "_INIT"
            lines.append(f"{{ ncclEp{struct}_t started = {macro}; (void)started; }}")
    subprocess.run([*COMPILE, "-fsyntax-only", "-xc", "-"], input="\n".join([*lines, "}"]), text=True, check=True)


@pytest.mark.parametrize("struct", [name for name in LAYOUTS if hasattr(ep, name)])
def test_a_python_struct_has_the_released_layout(struct):
    ours = ep.tensor._Tensor if struct == "Tensor" else getattr(ep, struct)._struct
    offsets = {field: getattr(ours, field).offset for field, _ in ours._fields_ if field not in ("size", "magic")}
    assert (ctypes.sizeof(ours), offsets) == (LAYOUTS[struct][0], offsets_in(struct))


def test_the_library_exports_the_released_functions_and_each_survives_null_pointers(capfd):
    symbols = subprocess.check_output(["nm", "--dynamic", "--defined-only", ep.get_lib_path()], text=True)
    assert set(re.findall(r"(\S+)$", symbols, re.MULTILINE)) == {f"ncclEp{name}" for name in FUNCTIONS.split()}
    library = ctypes.CDLL(str(ep.get_lib_path()))
    for name in FUNCTIONS.split():
        status = getattr(library, f"ncclEp{name}")(*[None] * 7)
        logged = re.search(f"ncclEp{name}.* is null", capfd.readouterr().err)
        assert (status, bool(logged)) == ((0, False) if name.endswith("Destroy") else (INVALID_ARGUMENT, True)), name


def test_an_allocated_tensor_has_its_own_sizes():
    library, made = ctypes.CDLL(str(ep.get_lib_path())), ctypes.POINTER(ep.tensor._Tensor)()
    sizes = (ctypes.c_size_t * 2)(3, 5)
    assert library.ncclEpTensorAlloc(ctypes.byref(made), 2, 9, sizes, None) == 0
    sizes[0] = 0
    assert (made[0].ndim, made[0].datatype, made[0].data, made[0].sizes[:2]) == (2, 9, None, [3, 5])
    assert library.ncclEpTensorDestroy(made) == 0
    callers = ep.Tensor(16, dtype=9, shape=(1,))
    assert library.ncclEpTensorDestroy(ctypes.c_void_p(callers.ptr)) == INVALID_ARGUMENT


def test_a_tensor_describes_arrays_of_each_kind():
    import torch

    values, rows = np.zeros((4, 6), np.float32), torch.zeros(2, 8, dtype=torch.bfloat16)
    for wrap in (
        lambda array: array,
        lambda array: SimpleNamespace(__cuda_array_interface__=array.__array_interface__),
    ):
        tensor = ep.Tensor(wrap(values[1:]))
        assert (tensor.data, tensor.sizes, tensor.ndim, tensor.datatype) == (values[1:].ctypes.data, (3, 6), 2, 7)
        with pytest.raises(ValueError, match="not contiguous"):
            ep.Tensor(wrap(values[:, 1:]))
    tensor = ep.Tensor(rows)
    assert (tensor.data, tensor.sizes, tensor.datatype, tensor.buffer is rows) == (rows.data_ptr(), (2, 8), 9, True)
    for buffer, options, cause in (
        (rows.T, {}, "not contiguous"),
        (rows.bool(), {}, "no type 'bool'"),
        (rows, {"shape": (16,)}, "takes neither"),
        (16, {"dtype": 9}, "needs dtype and shape"),
        (rows, {"window_offset": 0}, "belong together"),
    ):
        with pytest.raises(ValueError, match=cause):
            ep.Tensor(buffer, **options)
    with pytest.raises(OverflowError, match="num_experts"):
        ep.GroupConfig(num_experts=-1)
