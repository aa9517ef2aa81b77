"""Starts vLLM's servers and talks to them. For TensorFerry, `tensorferry run` is put in front of the command."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

START_TIMEOUT = 900
ON_TENSORFERRY = (sys.executable, "-m", "tensorferry", "run", "--")
# What `vllm serve` runs. That command itself looks for a distribution called vllm, and the CPU build has another name.
SERVE = (sys.executable, "-m", "vllm.entrypoints.launchers.api_server.entry")
# float32, because in 16 bits a token's result depends on which others were computed with it.
ARGUMENTS = "--host 127.0.0.1 --served-model-name model --dtype float32 --enforce-eager --max-model-len 2048"
SMALL = "--max-num-seqs 4 --max-num-batched-tokens 512 --kv-cache-memory-bytes 512M --gpu-memory-utilization 0.05"
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # The servers share the cores.
    "OMP_NUM_THREADS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "TENSORFERRY_BIND": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
}
# Below those that the system hands out, one of which a starting server could take for something else.
_ports = iter(range(21000, 32000))
_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port() -> int:
    for port in _ports:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise SystemExit("there is no free port")


def metric(port: int, name: str, label: str = "") -> float:
    """The sum of a Prometheus metric's series, or of those that have the label."""
    with _http.open(f"http://127.0.0.1:{port}/metrics", timeout=60) as reply:
        lines = reply.read().decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{") and label in line)


class Server:
    """`role` is None for a server on its own, or else vLLM's "kv_producer" or "kv_consumer"."""

    def __init__(
        self,
        model: str,
        log: Path,
        role: str | None = None,
        launcher: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.port, self.metrics_port, side_channel = free_port(), free_port(), free_port()
        self._log = log
        self._environment = {
            **os.environ,
            **ENVIRONMENT,
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(side_channel),
            "TENSORFERRY_METRICS_PORT": str(self.metrics_port),
            **(environment or {}),
        }
        self._command = [*launcher, *SERVE, "--model", model, "--port", str(self.port), *f"{ARGUMENTS} {SMALL}".split()]
        if role:
            connector = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
            self._command += ["--kv-transfer-config", json.dumps(connector | {"kv_load_failure_policy": "recompute"})]
        if role == "kv_consumer":
            self._command.append("--no-enable-prefix-caching")  # So that a repeated prompt crosses again.
        log.write_text("")
        self.start()

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()

    def start(self) -> None:
        with self._log.open("a") as log:
            self._process = subprocess.Popen(
                self._command, env=self._environment, stdout=log, stderr=log, start_new_session=True
            )

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_TIMEOUT
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), _http.open(f"http://127.0.0.1:{self.port}/health", timeout=5):
                return
            time.sleep(1)
        raise SystemExit(f"vLLM did not start; see {self._log}")

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)
        self._process.wait()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._signal(signal.SIGCONT)

    def complete(self, prompt: str, tokens: int, hand_off: Mapping[str, Any] | None = None) -> Any:
        body = {"model": "model", "prompt": prompt, "max_tokens": tokens, "temperature": 0}
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}/v1/completions",
            json.dumps(body | {"kv_transfer_params": hand_off}).encode(),
            {"Content-Type": "application/json"},
        )
        with _http.open(request, timeout=600) as reply:
            return json.load(reply)
