"""Serves a model with SGLang's prefill and decode workers and its router, and compares the tokens with one server's.

It then times requests for one token, and does the same on the real NIXL if that is installed.

It is not part of `make test`, and needs no GPU. In an environment with TensorFerry, sglang==1.0.1, sglang-router==0.3.2
and PyYAML, with HuggingFaceTB/SmolLM2-135M-Instruct in MODEL_FOLDER:

    unshare --net sh -c 'ip link set lo up && python tests/engines/drive_sglang_pair.py MODEL_FOLDER'

The workers have the arguments of `tensorferry recipe --engine sglang`, and then those in ON_CPU. Two things are
replaced, by sglang_on_dram.py and sglang_without_kernels. The logs are in build/sglang-logs.
"""

import contextlib
import importlib.util
import json
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[1] / "examples/vllm"))

from disaggregate import NEW_TOKENS, PROMPTS, kv_bytes_per_token  # noqa: E402
from servers import ON_TENSORFERRY, Service, end_with_signals, free_port, metric  # noqa: E402

TIMED_REQUESTS = 30
LOGS = Path("build/sglang-logs")
ON_CPU = [
    *("--device", "cpu", "--dtype", "float32", "--attention-backend", "torch_native"),
    *("--max-total-tokens", "4096", "--max-running-requests", "4", "--chunked-prefill-size", "512"),
    *("--disaggregation-decode-retraction-backup", "cpu_tensor"),  # The default pins memory through CUDA.
    "--sleep-on-idle",
]
ON_DRAM = [sys.executable, str(HERE / "sglang_on_dram.py")]
ENVIRONMENT = {
    "PYTHONPATH": str(HERE / "sglang_without_kernels"),
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "false",
    "SGLANG_HOST_IP": "127.0.0.1",
    "TENSORFERRY_BIND": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
}


def recipe_arguments(model):
    """What follows `python3 -m sglang.launch_server`, by role."""
    options = ["--provider", "tcp", "--engine", "sglang", "--gpus-per-worker", "1", "--model", model, "--image", "x"]
    text = subprocess.check_output([sys.executable, "-m", "tensorferry", "recipe", *options])
    return {
        each["metadata"]["name"].removeprefix("llm-"): each["spec"]["template"]["spec"]["containers"][0]["args"][3:]
        for each in yaml.safe_load_all(text)
        if each["kind"] == "Deployment"
    }


def service(name, command, **variables):
    port = free_port()
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    return Service(command, ENVIRONMENT | variables, LOGS / f"{name}.log", port)


def generate(server, prompt, tokens=NEW_TOKENS):
    parameters = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
    with server.post("/generate", {"text": prompt, "sampling_params": parameters}) as reply:
        answer = json.load(reply)
    assert len(answer["output_ids"]) == tokens, answer
    return answer["output_ids"], answer["meta_info"]["prompt_tokens"]


@contextlib.contextmanager
def router_of_pair(model, name, launcher, counters):
    with contextlib.ExitStack() as stack:
        arguments = recipe_arguments(model)
        prefill, decode = (
            stack.enter_context(
                service(f"{name}-{role}", [*launcher, *ON_DRAM, *arguments[role], *ON_CPU], **variables)
            )
            for role, variables in (("prefill", {"TENSORFERRY_METRICS_PORT": str(counters)}), ("decode", {}))
        )
        prefill.wait_until_ready(), decode.wait_until_ready()
        routes = [
            "--prefill",
            f"http://127.0.0.1:{prefill.port}",
            "8998",
            "--decode",
            f"http://127.0.0.1:{decode.port}",
        ]
        routes += ["--prometheus-host", "127.0.0.1", "--worker-startup-check-interval", "1"]
        command = [sys.executable, "-m", "sglang_router.launch_router", "--pd-disaggregation", *routes]
        router = stack.enter_context(service(f"{name}-router", command))
        router.wait_until_ready("/readiness")
        yield router


def print_time(name, router, expected):
    """After the first request, prefill has the prompt in its cache and only hands it over."""
    (tokens, length), seconds = expected, []
    for _ in range(TIMED_REQUESTS + 1):
        start = time.perf_counter()
        assert generate(router, PROMPTS[-1], 1) == (tokens[:1], length)
        seconds.append(time.perf_counter() - start)
    print(f"{name}: the first token after {length} tokens takes {1e3 * statistics.median(seconds[1:]):.0f} ms")


def main(model):
    LOGS.mkdir(parents=True, exist_ok=True)
    with service("single", [sys.executable, "-m", "sglang.launch_server", "--model-path", model, *ON_CPU]) as single:
        single.wait_until_ready()
        expected = [generate(single, prompt) for prompt in PROMPTS]

    counters = free_port()
    with router_of_pair(model, "TensorFerry", ON_TENSORFERRY, counters) as router:

        def written():
            return metric(counters, "tensorferry_transfer_bytes_total", 'direction="write"')

        for prompt, (tokens, length) in zip(PROMPTS, expected, strict=True):
            before = written()
            assert generate(router, prompt) == (tokens, length)
            moved = written() - before
            assert moved >= length * kv_bytes_per_token(model), moved
            print(f"{length} tokens: {moved / 2**20:.1f} MiB crossed, and the {len(tokens)} new tokens are the same")
        with ThreadPoolExecutor(2 * len(PROMPTS)) as clients:
            assert [*clients.map(lambda prompt: generate(router, prompt), 2 * PROMPTS)] == 2 * expected
        print(f"So are those of {2 * len(PROMPTS)} requests at once")
        print_time("TensorFerry", router, expected[-1])

    if importlib.util.find_spec("nixl") is None:
        print("Install NIXL to time it too")
        return
    with router_of_pair(model, "NIXL", (), counters) as router:
        print_time("NIXL", router, expected[-1])


if __name__ == "__main__":
    if len(sys.argv) != 2 or not Path(sys.argv[1], "config.json").is_file():
        raise SystemExit("Give the folder of a model, which has its config.json")
    end_with_signals()
    main(str(Path(sys.argv[1]).resolve()))
