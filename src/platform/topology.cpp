#include "platform/topology.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

namespace tensorferry::detail {
namespace {

namespace fs = std::filesystem;

std::string first_line(const fs::path& file) {
  std::string line;
  std::getline(std::ifstream(file), line);
  return line;
}

std::vector<fs::path> children(const fs::path& folder) {
  std::error_code ignored;
  std::vector<fs::path> found(fs::directory_iterator(folder, ignored), {});
  std::sort(found.begin(), found.end());
  return found;
}

struct PciDevice {
  explicit PciDevice(const fs::path& link) : numa_node(first_line(link / "numa_node")) {
    std::error_code ignored;
    for (const fs::path& part : fs::canonical(link, ignored)) {
      if (!route.empty() || part.string().starts_with("pci")) route.push_back(part);
    }
  }

  std::string numa_node;
  std::vector<std::string> route;  // From the root complex down, through each bridge.
};

// Higher is nearer: the deeper the bridge that both lie under, and failing that a common NUMA node.
std::pair<ptrdiff_t, bool> nearness(const PciDevice& a, const PciDevice& b) {
  const auto parting = std::mismatch(a.route.begin(), a.route.end(), b.route.begin(), b.route.end()).first;
  return {parting - a.route.begin(), a.numa_node == b.numa_node};
}

struct Port {
  std::string name;
  PciDevice device;
  bool chosen = false;
};

}  // namespace

std::vector<std::string> nearest_rdma_ports(std::span<const std::string> gpus, const std::string& sysfs) {
  std::vector<Port> ports;
  for (const fs::path& card : children(sysfs + "/class/infiniband")) {
    // A container sees every card of its host here, but may open only those that it was given.
    const std::vector<fs::path> verbs = children(card / "device/infiniband_verbs");
    const auto is_withheld = [&](const fs::path& node) {
      return access((sysfs + "/../dev/infiniband/" + node.filename().string()).c_str(), R_OK | W_OK) != 0;
    };
    if (std::all_of(verbs.begin(), verbs.end(), is_withheld)) continue;
    for (const fs::path& port : children(card / "ports")) {
      if (!first_line(port / "state").ends_with("ACTIVE")) continue;
      ports.push_back(
          {card.filename().string() + ":" + port.filename().string(), PciDevice(card / "device"), gpus.empty()});
    }
  }
  for (const std::string& address : gpus) {
    const PciDevice gpu(fs::path(sysfs) / "bus/pci/devices" / address);
    std::pair<ptrdiff_t, bool> best;
    for (const Port& port : ports) best = std::max(best, nearness(gpu, port.device));
    for (Port& port : ports) port.chosen |= gpu.route.empty() || nearness(gpu, port.device) == best;
  }
  std::vector<std::string> names;
  for (const Port& port : ports) {
    if (port.chosen) names.push_back(port.name);
  }
  return names;
}

bool has_peer_memory_module() {
  return access("/sys/module/nvidia_peermem", F_OK) == 0 || access("/sys/kernel/mm/memory_peers/nv_mem", F_OK) == 0;
}

}  // namespace tensorferry::detail
