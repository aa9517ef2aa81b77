#pragma once

#include "rdma/plugin.h"

// What is particular to the libfabric plugin.
namespace tensorferry::detail::libfabric {

struct Options {
  std::string library;      // Empty looks for one.
  std::string tcp_address;  // Where the tcp provider listens.
  rdma::Access access = rdma::Access::Reads;
};

// An EFA card, or the one device of another provider.
struct Device {
  std::string name;
  std::string pci_address;  // Empty unless it is a card.
};

// All report a failure by their result, since the plugin may have a C++ runtime of its own.
struct Plugin {
  // Those of the provider that an agent would use. There is at least one.
  MaybeError (*list_devices)(const Options& options, std::vector<Device>& devices);
  MaybeError (*open)(const Options& options, const Device& device, std::shared_ptr<rdma::Context>& context);
  // `providers` are all that offer reliable datagrams on this machine.
  MaybeError (*find_installation)(const std::string& library, rdma::Installation& found,
                                  std::vector<std::string>& providers);
};

// The plugin's one symbol, a Plugin. It must match in version.
inline constexpr const char* kEntryName = "tensorferry_libfabric_open_2";

}  // namespace tensorferry::detail::libfabric
