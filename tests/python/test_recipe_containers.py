"""The containers' commands and settings, given to the programs that would get them."""

import itertools
import json
import os
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

import numpy as np
import pytest

from buffers import MIB, noise, require_gpu
from doctor_harness import NO_GPU
from harness import Node, ending, require_ucx
from leader_worker_sets import pods_of_groups
from ports import free_port
from recipes import (
    A4,
    OVERLAYS,
    after_the_shell,
    containers,
    engine_python,
    environment,
    expanded,
    flag,
    is_router,
    options_of,
    pod_templates,
    recipe,
    role_of,
    workers,
)
from tensorferry.cli.run import STANDINS
from tensorferry.testing.worker import Worker


@pytest.fixture
def start(tmp_path):
    """Runs a container's command with the real tensorferry, and an engine that notes how it was called."""
    note = tmp_path / "called.json"
    programs = {
        "tensorferry": "from tensorferry.cli.main import main; main()",
        "vllm": f"import json, sys, nixl; json.dump([nixl.__file__, *sys.argv[1:]], open({str(note)!r}, 'w'))",
    }
    for name, source in {**programs, "python3": programs["vllm"]}.items():
        (tmp_path / name).write_text(f"#!{sys.executable}\n{source}\n")
        (tmp_path / name).chmod(0o755)

    def run(container):
        variables = {**os.environ, **environment(container), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
        command = expanded(container, "command") + expanded(container, "args")
        result = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True, check=False)
        return result, json.loads(note.read_text()) if note.exists() else None

    return run


@pytest.mark.parametrize("provider", ["tcp", "nvlink"])
def test_the_engine_starts_on_the_standin_with_its_arguments_whole(start, provider):
    model = """a b'; echo "$(HF_HOME)" `echo c` $$ *"""
    worker = workers(recipe(f"--provider {provider}", "--model", model))[0]
    result, call = start(worker)
    assert result.returncode == 0, result.stderr
    assert call == [str(STANDINS / "nixl/__init__.py"), "serve", model, *worker["args"][3:], "--host", "0.0.0.0"]


@pytest.mark.parametrize("overlay", ["tcp", "gke-roce", "gb200", "nvlink", "gb200-dynamo"])
@pytest.mark.parametrize(
    ("addresses", "wildcard"),
    [("10.9.0.1", "0.0.0.0"), ("fd09::1", "::"), ("10.9.0.1,fd09::1", "::"), ("fd09::1,10.9.0.1", "::")],
)
def test_every_server_listens_in_each_family_that_its_pod_has(tmp_path, overlay, addresses, wildcard):
    manifests, own = recipe(options_of(overlay)), addresses.split(",")[0]
    for container in containers(manifests):
        words, variables = after_the_shell(container, tmp_path, addresses)
        hosts = {name: value for name, value in itertools.pairwise(words) if re.fullmatch("--.*host", name)}
        hosts |= {name: value for name, value in variables.items() if name.endswith(("_HOST", "_BIND"))}
        side_channel = "127.0.0.1" if "colocated" in pod_templates(manifests) else own
        engine = {"TENSORFERRY_BIND": own, "VLLM_NIXL_SIDE_CHANNEL_HOST": side_channel}
        dynamo = {f"DYN_{name}_HOST": own for name in ("TCP_RPC", "TCP_RESPONSE_STREAM", "EVENT_PLANE")}
        if is_router(container):
            assert hosts == {"--host": wildcard, "--prometheus-host": wildcard}
        elif "dynamo.frontend" in words:
            assert hosts == {"--http-host": wildcard, "TENSORFERRY_BIND": own, **dynamo}
        elif "dynamo.vllm" in words:
            assert hosts == {"DYN_SYSTEM_HOST": wildcard, **dynamo, **engine}
        else:
            assert hosts == {"--host": wildcard, **engine}


def test_sglang_keeps_to_ipv4_on_a_dual_stack_cluster(tmp_path):
    manifests = recipe("--provider tcp --engine sglang")
    assert [each["spec"]["ipFamilies"] for each in manifests if each["kind"] == "Service"] == [["IPv4"]]
    for container in containers(manifests):
        words, variables = after_the_shell(container, tmp_path, "10.9.0.1,fd09::1")
        assert {value for name, value in itertools.pairwise(words) if name.endswith("-host")} == {"0.0.0.0"}
        assert is_router(container) or variables["SGLANG_HOST_IP"] == variables["TENSORFERRY_BIND"] == "10.9.0.1"


def test_dynamos_frontend_starts_on_the_standin(start):
    (frontend,) = pod_templates(recipe("--provider tcp --form dynamo"))["frontend"]["spec"]["containers"]
    result, call = start(frontend)
    assert result.returncode == 0, result.stderr
    assert call[:3] == [str(STANDINS / "nixl/__init__.py"), "-m", "dynamo.frontend"]


def test_a_colocated_pod_starts_only_where_cuda_ipc_works(start):
    require_gpu()
    (check,) = pod_templates(recipe("--provider nvlink --gpus-per-worker 1"))["colocated"]["spec"]["initContainers"]
    assert start(check)[0].returncode == 0
    check["env"] += [{"name": name, "value": value} for name, value in NO_GPU.items()]
    result, _ = start(check)
    assert result.returncode == 1
    assert "cuda_ipc is required" in result.stderr


@pytest.mark.skipif(any(Path("/sys/class/infiniband").glob("*")), reason="needs a machine without RDMA")
@pytest.mark.parametrize(("options", "complaint"), [(A4, "RDMA"), ("--provider aws-efa", "libfabric is required")])
def test_without_rdma_the_engine_is_never_started(start, options, complaint):
    result, call = start(workers(recipe(options))[0])
    assert (result.returncode, call) == (1, None)
    assert complaint in result.stderr


def test_without_a_gpu_a_gb200_engine_is_never_started(start):
    worker = workers(recipe("--provider gb200"))[0]
    worker["env"] += [{"name": name, "value": value} for name, value in NO_GPU.items()]
    result, call = start(worker)
    assert (result.returncode, call) == (1, None)
    assert "nvlink_fabric is required" in result.stderr


@pytest.mark.parametrize(
    ("options", "outcome"), [("--provider nvlink", "cuda_ipc"), ("--provider tcp", "tcp"), (A4, None)]
)
def test_the_workers_settings_give_the_intended_path_or_none(cleanup, options, outcome):
    require_gpu()
    if not outcome:
        require_ucx()
    port = free_port()
    here = {"TENSORFERRY_METRICS_PORT": str(port), "UCX_TLS": "tcp"}  # As between pods that have lost their NICs.
    here["CUDA_VISIBLE_DEVICES"] = "0"  # The machine may have fewer GPUs than the pod.
    prefill, decode = (
        cleanup.enter_context(Worker(Node, name, {}, environment=environment(worker) | here))
        for name, worker in zip(("prefill", "decode"), workers(recipe(options, "--gpus-per-worker", "1")), strict=True)
    )
    prefill.call("add", "vram", MIB, 1)
    decode.call("add", "vram", MIB)
    assert decode.call("apply", read_all, prefill.call("metadata")) == (outcome or "SLOW_PATH")
    assert np.array_equal(decode.call("contents"), noise(1, MIB) if outcome else np.zeros(MIB, np.uint8))
    if outcome:
        assert prefill.call("messages", 1) == [b"read"]
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        scraped = direct.open(f"http://127.0.0.1:{port}/metrics").read().decode()
        assert re.search(rf'^tensorferry_transfer_bytes_total{{.*path="{outcome}".*}} {MIB}$', scraped, re.MULTILINE)


def read_all(node, metadata):
    peer = node.agent.add_peer(metadata)
    local, remote = node.agent.prepare(node.regions[0].blocks(4096)), peer.prepare(peer.regions[0].blocks(4096))
    transfer = node.agent.read(local, remote, notify="read")
    return transfer.stats.path if (end := ending(transfer)) == "done" else end


@pytest.mark.parametrize(("engine", "setting"), [("vllm", "fail"), ("sglang", "nixl")])
def test_the_programs_own_parsers_take_every_command(tmp_path, engine, setting):
    python, wanted, programs = engine_python(engine), {}, tmp_path / "programs"
    programs.mkdir()
    model = "--model", str(tmp_path)  # A folder, so that nothing is looked up.
    overlays = [name for name in OVERLAYS if ("sglang" in name) == (engine == "sglang") and "wide" not in name]
    wide = recipe(f"{A4} --engine {engine} --nodes-per-worker 2", *model)
    templates = [(role_of(pod), pod) for pod in pods_of_groups(wide)] + [("router", pod_templates(wide)["router"])]
    for name in overlays:
        templates += pod_templates(recipe(options_of(name), *model, "--decode-gpus", "2")).items()
    for role, container in ((role, each) for role, template in templates for each in template["spec"]["containers"]):
        command, _ = after_the_shell(container, programs, "fd09::1")
        if "--tensor-parallel-size" in command:
            gpus = int(flag(container, "--tensor-parallel-size"))
            is_decode = role == "decode" or gpus == 2  # A colocated pod has both roles.
            meaning = [str(tmp_path), gpus, "kv_consumer" if is_decode else "kv_producer", setting]
        else:
            meaning = [8000, True]
        wanted |= {tuple(command): meaning, (*command, "--no-such-flag"): "refused"}
    quiet = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "HOME": str(tmp_path)}
    result = subprocess.run(
        [python, Path(__file__).with_name("parse_command.py")],
        input=json.dumps([*wanted]),
        env={**quiet, "PATH": os.environ["PATH"], "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    assert dict(zip(wanted, json.loads(result.stdout.splitlines()[-1]), strict=True)) == wanted
