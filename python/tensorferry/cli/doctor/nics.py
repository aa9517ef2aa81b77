"""Network cards, as sysfs shows them. Which of them a GPU gets is the library's choice, and is read from its log."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from tensorferry.cli.doctor.report import Finding

GIVE_A_CARD = "Give the container an RDMA device: a resource or claim in Kubernetes, or --device /dev/infiniband."


def text_of(file: str | Path) -> str:
    """Empty where the kernel lacks the file or has no answer."""
    try:
        return Path(file).read_text(errors="replace").strip()
    except OSError:
        return ""


class PciDevice(NamedTuple):
    address: str
    numa_node: str
    route: list[str]  # From the root complex down, through each bridge.

    @staticmethod
    def at(link: Path) -> PciDevice:
        parts = link.resolve().parts if link.exists() else (link.name,)
        root = next((at for at, part in enumerate(parts) if part.startswith("pci")), len(parts))
        return PciDevice(parts[-1], text_of(link / "numa_node").replace("-1", ""), list(parts[root:]))

    def __str__(self) -> str:
        return self.address + (f" on NUMA node {self.numa_node}" if self.numa_node else "")

    def is_far_from(self, other: PciDevice) -> bool:
        return bool(self.numa_node and other.numa_node) and self.numa_node != other.numa_node

    def distance(self, other: PciDevice) -> str:
        if self.route and self.route[:1] == other.route[:1]:
            return "same PCIe switch" if self.route[:2] == other.route[:2] else "same PCIe root"
        if self.is_far_from(other):
            return "another NUMA node"
        return "same NUMA node" if self.numa_node and other.numa_node else "distance unknown"


class Port(NamedTuple):
    name: str
    pci: PciDevice
    link: str
    state: str
    can_open: bool

    @property
    def is_usable(self) -> bool:
        return self.can_open and self.state == "ACTIVE"


def rdma_ports() -> list[Port]:
    ports = []
    for folder in sorted(Path("/sys/class/infiniband").glob("*/ports/*")):
        card = folder.parent.parent
        nodes = (f"/dev/infiniband/{node.name}" for node in card.glob("device/infiniband_verbs/*"))
        layer = text_of(folder / "link_layer").replace("Ethernet", "RoCE")
        ports.append(
            Port(
                f"{card.name}:{folder.name}",
                PciDevice.at(card / "device"),
                ", ".join(filter(None, (layer, text_of(folder / "rate")))) or "RDMA",
                text_of(folder / "state").rpartition(" ")[2],
                any(os.access(node, os.R_OK | os.W_OK) for node in nodes),
            )
        )
    return ports


def why_no_port(ports: list[Port]) -> tuple[str, str] | None:
    """The cause, and what to change."""
    if not ports:
        return "this host shows no RDMA card", f"If it has one, load its driver and ib_uverbs. {GIVE_A_CARD}"
    if not (open_ports := [port for port in ports if port.can_open]):
        return f"this process may open none of {', '.join(port.name for port in ports)}", GIVE_A_CARD
    if not any(port.is_usable for port in open_ports):
        states = ", ".join(f"{port.name} is {port.state}" for port in open_ports)
        return f"no RDMA port is active ({states})", "Check the cable, the switch and InfiniBand's subnet manager."
    return None


def _describe_port(port: Port) -> Finding:
    where = f"{port.link} at {port.pci}"
    if not port.can_open:
        return Finding(port.name, "skipped", f"{where}; this process may not open it in /dev/infiniband")
    if not port.is_usable:
        return Finding(port.name, "warning", f"{where}; {port.state}", "Check its link, if it is meant to be used.")
    return Finding(port.name, "ok", where)


def _describe_interface(folder: Path) -> str:
    speed = text_of(folder / "speed")
    rate = f"{int(speed) / 1000:g} Gb/s, " if speed.isdigit() else ""
    return f"{folder.name} ({rate}MTU {text_of(folder / 'mtu')})"


def describe_nics() -> list[Finding]:
    up = [each for each in sorted(Path("/sys/class/net").glob("*")) if text_of(each / "operstate") == "up"]
    # A node of a cluster has a virtual interface for each pod.
    shown = [each for each in up if (each / "device").exists()] or up
    findings = [Finding("interfaces", "ok", ", ".join(map(_describe_interface, shown)) or "only loopback is up")]
    ports = rdma_ports()
    return findings + ([_describe_port(port) for port in ports] or [Finding("RDMA", "skipped", "there is no card")])
