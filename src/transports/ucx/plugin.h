#pragma once

#include <algorithm>

#include "rdma/plugin.h"

// What is particular to the UCX plugin.
namespace tensorferry::detail::ucx {

inline rdma::Lane::Kind kind_of_lane(std::string_view transport) {
  using Kind = rdma::Lane::Kind;
  const auto is_one_of = [transport](std::initializer_list<std::string_view> families) {
    return std::ranges::any_of(families, [transport](std::string_view each) { return transport.starts_with(each); });
  };
  if (is_one_of({"rc_", "dc_", "srd"})) return Kind::Rdma;
  // Here and over TCP, UCX emulates reads, and 1.22 can crash if an endpoint ends while the answer to one is queued.
  if (is_one_of({"sysv", "posix", "cma", "knem", "xpmem"})) return Kind::Messages;
  if (is_one_of({"cuda_ipc"})) return Kind::CudaIpc;
  // UCX keeps a datagram lane for setting up, whatever carries the bytes.
  return is_one_of({"tcp", "ud_"}) ? Kind::Slow : Kind::Other;
}

struct Options {
  std::string library;  // Empty looks for one.
  std::string devices;
  unsigned lanes_per_read = 1;  // Yields to UCX_MAX_RMA_RAILS.
  rdma::Access access = rdma::Access::Reads;
  std::shared_ptr<void> claim = {};  // Kept until UCX has ended the context.
};

// Both report a failure by their result, since the plugin may have a C++ runtime of its own.
struct Plugin {
  MaybeError (*open)(const Options& options, std::shared_ptr<rdma::Context>& context);
  MaybeError (*find_installation)(const std::string& library, rdma::Installation& found);
};

// The plugin's one symbol, a Plugin. It must match in version.
inline constexpr const char* kEntryName = "tensorferry_ucx_open_5";

}  // namespace tensorferry::detail::ucx
