#pragma once

#include <span>
#include <string>
#include <vector>

// RDMA cards and their distance from GPUs, as sysfs describes them.
namespace tensorferry::detail {

// The active ports, such as "mlx5_0:1", that are nearest to any of the GPUs, which are named by PCI address. Equally
// near ones are all kept, and so are all ports when there is no GPU to go by.
std::vector<std::string> nearest_rdma_ports(std::span<const std::string> gpus, const std::string& sysfs = "/sys");

// Whether the kernel module that lets RDMA cards reach VRAM without DMA-BUF is loaded.
bool has_peer_memory_module();

}  // namespace tensorferry::detail
