"""What to change, for each of the reasons that the library gives."""

from __future__ import annotations

import re

from tensorferry.cli.doctor import host, nics, ucx

_ADVICE = {
    "bytes were wrong": "Do not use this path. Test the memory and the link, and report it with this output.",
    "the probe hung": "Look for a stuck driver or mount in dmesg. On a busy machine, raise --timeout.",
    "the probe crashed": "Look in dmesg, and check that the driver and the libraries that this path loads match.",
    "strict mode refuses": "Mend the faster path, or leave it out of TENSORFERRY_PATHS.",
    "cannot be .*: it takes": "Correct that variable.",
    "plugin was not built": "Install TensorFerry with pip, which builds the plugin.",
    "UCX is not installed": ucx.INSTALL_ANY,
    "is older than|is no UCX": ucx.INSTALL,
    "built without": "Build TensorFerry where that is installed.",
    "refuses io_uring": "Threads do its work. To have it, allow io_uring_setup in the seccomp profile and by sysctl.",
    "libcurl": "For s3 and etcd, install libcurl 4.",
    "cuFile is not installed|cuFile that was found": "For gds, install libcufile, or the package nvidia-cufile.",
    "cuFile refuses the file": "Name a folder on a file system that GPUDirect Storage supports with --folder.",
    "cuFile": "Run gdscheck -p, and check cufile.json.",
    "ulimit -l": host.RAISE_LOCK_LIMIT,
    "no active RDMA port": f"{nics.GIVE_A_CARD} Where TCP is meant, leave ucx out of TENSORFERRY_PATHS.",
    "nothing came over UCX": "Check the fabric's routes, UCX_IB_GID_INDEX on RoCE, and the firewall.",
    "UCX found no RDMA": "Run `tensorferry doctor --require rdma` at both ends to see which lacks what.",
    "UCX cannot": "Unset UCX_TLS and UCX_NET_DEVICES, or make them name what both ends have.",
    "process_vm_readv is refused": (
        "To copy large pieces on several threads, allow that call (kernel.yama.ptrace_scope=0 or the capability "
        "SYS_PTRACE, and in the seccomp profile), or use memory from allocate_shared."
    ),
    "another PID namespace": "Share the PID namespace, or use memory from allocate_shared.",
    "socket_dir|another network namespace": "Mount one writable directory at both ends as TENSORFERRY_SOCKET_DIR.",
    "among the peer's allowed": "Add it to TENSORFERRY_PATHS at the peer.",
    "among this agent's allowed": "Add it to TENSORFERRY_PATHS.",
    "token": "Set the same TENSORFERRY_TOKEN at both ends, or use the one that `doctor --listen` printed.",
    "metadata listener at|is no `tensorferry doctor": (
        "Run `tensorferry doctor --listen` there, and check its address, TENSORFERRY_BIND and the firewall."
    ),
    "cannot advertise|advertise names": "Correct TENSORFERRY_ADVERTISE.",
    "loopback only|cannot listen on|is no IP address": "Make TENSORFERRY_BIND an address that the other end can reach.",
    "Network is unreachable": "Bring up an interface with a route to that address; within a host that is lo.",
    "(tcp|ucx) to ": "Let that port through the firewall; TENSORFERRY_PORT fixes it, and TENSORFERRY_BIND the address.",
    "OUT_OF_MEMORY": "Free some VRAM: each of the two probes needs a CUDA context.",
    "DEVICES?_UNAVAILABLE": "Let several processes use the GPU, with MPS or nvidia-smi -c DEFAULT.",
    "PEER_ACCESS|peer access": "Use GPUs that reach each other (nvidia-smi topo -p2p r), and show both to both ends.",
    "CUDA_ERROR": "Check nvidia-smi, and that both ends see the same GPUs.",
}


def advice_for(reason: str) -> str:
    return next((advice for pattern, advice in _ADVICE.items() if re.search(pattern, reason)), "")
