"""Hosts of one NVLink domain, on the fake driver."""

import ctypes
import os
import subprocess
from pathlib import Path
from unittest import mock

from boot_ids import REACHABLE, require_mount_namespaces, take_boot_id
from buffers import require_fake_driver

IN_RACK = {"FAKE_CUDA_NVLINK_DOMAIN": "1", "FAKE_CUDA_IMEX_CHANNEL": "0", **REACHABLE}
# Beside the fake NVML, UCX's CUDA module would load, and call what the fake driver lacks.
IN_RACK["UCX_MODULES"] = "^cma,cuda"


def _find_fake_nvml():
    folders = os.environ["LD_LIBRARY_PATH"].split(":")
    return next(file for folder in folders if (file := Path(folder, "nvml/libnvidia-ml.so.1")).exists())


def load_fake_nvml(_node=None):
    """Each process that needs it does this, since the workers' fork server would keep a search path for later tests."""
    return ctypes.CDLL(_find_fake_nvml())._handle


def search_path_with_nvml():
    return f"{os.environ['LD_LIBRARY_PATH']}:{_find_fake_nvml().parent}"


def join_rack(cleanup):
    """For this process and the workers that it starts."""
    require_fake_driver()
    require_mount_namespaces()
    cleanup.enter_context(mock.patch.dict(os.environ, IN_RACK))
    cleanup.callback(ctypes.CDLL(None).dlclose, ctypes.c_void_p(load_fake_nvml()))


def on_another_host(factory, *arguments, channel_file=False):
    """A worker's factory. With `channel_file`, the host shows its IMEX channel in /dev, as a real one does."""
    take_boot_id()
    load_fake_nvml()
    if channel_file:
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/dev"], check=True)
        os.mkdir("/dev/nvidia-caps-imex-channels")
        os.mknod("/dev/nvidia-caps-imex-channels/channel0")
    return factory(*arguments)
