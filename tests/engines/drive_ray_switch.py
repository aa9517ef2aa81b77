"""Checks that `tensorferry switch` reaches the workers of a Ray cluster, and that switching back does.

It is not part of `make test`, and it switches the environment that it runs in. In one with TensorFerry and torch:

    pip install ray==2.61.0 nixl==1.5.2
    unshare --net sh -c 'ip link set lo up && python tests/engines/drive_ray_switch.py'

The network namespace keeps Ray's ports from other hosts.
"""

import contextlib
import ctypes
import multiprocessing
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# The second makes Ray use loopback, on Linux too.
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", TENSORFERRY_BIND="127.0.0.1")
os.environ.update(UCX_NET_DEVICES="lo", AWS_EC2_METADATA_DISABLED="true")
os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())  # `ray start` wants one.
os.environ["RAY_AUTH_MODE"] = "token"

import ray

ADDRESS = "127.0.0.1:6379"
PATIENCE = 300


@ray.remote(num_cpus=0)
class Worker:
    def libraries(self):
        """Whose `nixl` it imports, and whether it finds our `deep_ep` and, as a C caller would, our NIXL."""
        import importlib.util

        import nixl

        with contextlib.suppress(OSError):
            ctypes.CDLL("libnixl_capi.so")
        found = {"nixl"} if "tensorferry" in nixl.__file__ else set()
        found |= {"deep_ep"} if importlib.util.find_spec("deep_ep") else set()
        return found | ({"capi"} if "libraries/nixl/libnixl_capi" in Path("/proc/self/maps").read_text() else set())

    @ray.method(tensor_transport="nixl")
    def make(self):
        import torch

        return torch.arange(100_000)

    def has(self, tensor):
        return tensor.tolist() == [*range(100_000)]


def switch(*words):
    command = [sys.executable, "-m", "tensorferry", "switch", *words]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def end(node):
    """`ray stop` would end every Ray process of the machine."""
    node.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        node.wait(60)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(node.pid, signal.SIGKILL)


def connected(job):
    ray.init(ADDRESS, log_to_driver=False, logging_level="ERROR")
    job()
    ray.shutdown()


def on_a_new_cluster(job):
    """`ray start` makes the node, so no worker is a child of the job."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        command = [Path(sys.executable).with_name("ray"), "start", "--head", "--block", "--disable-usage-stats"]
        command += ["--include-dashboard=false", "--num-cpus=1", "--object-store-memory=100000000"]
        log, deadline = folder / "node.log", time.monotonic() + PATIENCE
        with log.open("w") as output:
            options = {"stdout": output, "stderr": output, "env": os.environ | {"PYTHONUNBUFFERED": "1"}}
            node = subprocess.Popen([*command, f"--temp-dir={folder}"], start_new_session=True, **options)
        stack.callback(end, node)
        while "Ray runtime started" not in log.read_text():
            assert node.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        # Ray's direct transport cannot follow one process to a second cluster.
        process = multiprocessing.get_context("spawn").Process(target=connected, args=(job,))
        process.start(), process.join()
        assert process.exitcode == 0, job.__name__


def workers(standins=None):
    variables = {"env_vars": {"TENSORFERRY_STANDINS": standins}} if standins else None
    options = {"runtime_env": variables, "enable_tensor_transport": True}
    return [Worker.options(**options).remote() for _ in range(2)]


def check(case, pair, expected):
    found = ray.get([each.libraries.remote() for each in pair], timeout=PATIENCE)
    assert found == [expected] * len(pair), f"{case}: {found}"
    assert ray.get(pair[1].has.remote(pair[0].make.remote()), timeout=PATIENCE), case
    print(f"{case}: a tensor crossed on {'TensorFerry' if expected else 'NIXL'}", flush=True)


def while_switched_on():
    check("Switched on", early := workers(), {"nixl", "capi"})
    check("Switched on, and `none` in runtime_env", workers("none"), set())
    switch("off")
    check("Switched off, in actors from before", early, {"nixl", "capi"})


def after_a_restart():
    check("Switched off, after a restart", workers(), set())
    check("Switched off, and `all` in runtime_env", workers("all"), {"nixl", "capi", "deep_ep"})


def main():
    if switch().split()[-2:] != ["switched", "off."]:
        raise SystemExit("start this with the environment switched off, and without `tensorferry run`")
    try:
        switch("on", "--only", "nixl")
        on_a_new_cluster(while_switched_on)
        on_a_new_cluster(after_a_restart)
    finally:
        switch("off")


if __name__ == "__main__":
    main()
