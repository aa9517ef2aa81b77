#pragma once

#include <mutex>

#include "base/fork.h"
#include "rdma/lanes.h"
#include "rdma/nic.h"
#include "transports/transport.h"

namespace tensorferry::detail {

// What a library's NICs are started for.
struct NicRequest {
  const Config& config;
  std::vector<Gpu*> gpus;   // It takes those nearest to them.
  std::string tcp_address;  // The library may use TCP there.
  rdma::Access access = rdma::Access::Reads;
};

// All that the RDMA protocol must know about the library beneath it. Each transport defines one, as a constant.
struct RdmaLibrary {
  TransportId id;
  Path path;
  const char* name;  // For messages.
  Reason failed;
  Reason silent;  // The endpoints were made, but no message arrived.
  // Whether the endpoints between two workers share an address, and pair up in the order in which each side made them.
  bool pairs_in_order;

  // Why starting it is pointless, as far as can be told without loading it. The code is System if that may pass.
  MaybeError (*objection)(const Config& config);
  // It can take a second, and gives at least one NIC or throws.
  std::vector<RdmaNic> (*start_nics)(const NicRequest& request);
  Error (*why_slow)(const RdmaLanes& lanes);
};

// Loads the library's plugin, and gives its entry. A shortage throws ErrorCode::System.
void* load_rdma_plugin(const std::string& plugin, const char* entry_name);

// These libraries and the search for RDMA ports take what they cannot open for absent, and that would last.
void require_spare_descriptors(const char* library, size_t count);
// They also leave out for good a module that they cannot map, and a transport whose thread does not start.
void require_room_to_start(const char* library);

// The uses of a library that cannot run in a child which was forked during one. A child inherits this object.
class ForkClaims {
 public:
  // The claim lasts until it is dropped. In such a child this throws instead.
  std::shared_ptr<void> claim(const RdmaLibrary& library);

 private:
  std::mutex mutex_;
  size_t count_ = 0;
  uint32_t forks_ = 0;  // Names the process that the claims belong to.
};

}  // namespace tensorferry::detail
