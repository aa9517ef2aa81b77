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
from typing import Any, TypeVar

Prompt = str | list[int]
_Service = TypeVar("_Service", bound="Service")

START_TIMEOUT = 900
ON_TENSORFERRY = (sys.executable, "-m", "tensorferry", "run", "--")
# What `vllm serve` runs. That command itself looks for a distribution called vllm, and the CPU build has another name.
SERVE = (sys.executable, "-m", "vllm.entrypoints.launchers.api_server.entry")
ARGUMENTS = "--host 127.0.0.1 --served-model-name model --gpu-memory-utilization 0.05"
# float32, because in 16 bits a token's result depends on which others were computed with it.
ON_CPU = (
    *("--dtype", "float32", "--enforce-eager", "--max-model-len", "2048"),
    *("--max-num-seqs", "4", "--max-num-batched-tokens", "512", "--kv-cache-memory-bytes", "512M"),
)
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # The servers share the cores.
    "OMP_NUM_THREADS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "TENSORFERRY_BIND": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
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


def end_with_signals() -> None:
    """The servers have sessions of their own, so they would outlive a process that ended without unwinding."""
    for ending in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(ending, lambda number, frame: sys.exit(128 + number))


def metric(port: int, name: str, label: str = "") -> float:
    """The sum of a Prometheus metric's series, or of those that have the label."""
    with _http.open(f"http://127.0.0.1:{port}/metrics", timeout=60) as reply:
        lines = reply.read().decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{") and label in line)


class Service:
    """A process and its children, which answer HTTP on a port."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], log: Path, port: int) -> None:
        self.port, self._command, self._environment, self._log = port, command, {**os.environ, **environment}, log
        log.write_text("")
        self.start()

    def __enter__(self: _Service) -> _Service:
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()

    def start(self) -> None:
        with self._log.open("a") as log:
            self._process = subprocess.Popen(
                self._command, env=self._environment, stdout=log, stderr=log, start_new_session=True
            )

    def wait_until_ready(self, path: str = "/health") -> None:
        deadline = time.monotonic() + START_TIMEOUT
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), _http.open(f"http://127.0.0.1:{self.port}{path}", timeout=5):
                return
            time.sleep(1)
        raise SystemExit(f"a server did not start; see {self._log}")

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

    def post(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        """Gives the open reply."""
        address, headers = f"http://127.0.0.1:{self.port}{path}", {"Content-Type": "application/json"}
        return _http.open(urllib.request.Request(address, json.dumps(body or {}).encode(), headers), timeout=600)


class Server(Service):
    """`role` is None for a server on its own, or else vLLM's "kv_producer" or "kv_consumer"."""

    def __init__(
        self,
        model: str,
        log: Path,
        role: str | None = None,
        launcher: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
        flags: Sequence[str] = ON_CPU,
        buffer_device: str = "cpu",
    ) -> None:
        port, self.metrics_port, side_channel = free_port(), free_port(), free_port()
        ports = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(side_channel), "TENSORFERRY_METRICS_PORT": str(self.metrics_port)}
        command = [*launcher, *SERVE, "--model", model, "--port", str(port), *ARGUMENTS.split(), *flags]
        if role:
            connector = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": buffer_device}
            command += ["--kv-transfer-config", json.dumps(connector | {"kv_load_failure_policy": "recompute"})]
        if role == "kv_consumer":
            command.append("--no-enable-prefix-caching")  # So that a repeated prompt crosses again.
        super().__init__(command, {**ENVIRONMENT, **ports, **(environment or {})}, log, port)

    def request(self, prompt: Prompt, tokens: int, hand_off: Mapping[str, Any] | None = None, **more: Any) -> Any:
        body = {"model": "model", "prompt": prompt, "max_tokens": tokens, "temperature": 0, **more}
        return self.post("/v1/completions", body | {"kv_transfer_params": hand_off})

    def complete(self, prompt: Prompt, tokens: int, hand_off: Mapping[str, Any] | None = None, **more: Any) -> Any:
        with self.request(prompt, tokens, hand_off, **more) as reply:
            return json.load(reply)
