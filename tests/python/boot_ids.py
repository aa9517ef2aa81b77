"""Processes that pass for being on other hosts. The library tells hosts apart by the kernel's boot id."""

import ctypes
import subprocess

import pytest

# Another host is dialled at the address that it advertises.
REACHABLE = {"TENSORFERRY_ADVERTISE": "127.0.0.1"}
NEW_MOUNTS = 0x20000


def require_mount_namespaces():
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True, check=False).returncode != 0:
        pytest.skip("making namespaces needs root")


def take_boot_id(file="/proc/sys/kernel/random/uuid"):
    """Gives this process mounts of its own. Those that name the same file share a host; by default, none does."""
    assert ctypes.CDLL(None).unshare(NEW_MOUNTS) == 0
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "--bind", file, "/proc/sys/kernel/random/boot_id"], check=True)
