#pragma once

#include <map>

#include "rdma/write_queue.h"

namespace tensorferry::detail {

// The owner's end of the messages in window_messages.h. Each grant has registrations of its own, so ending it makes the
// NIC refuse that writer, whatever its kernels still do. Lives in the loop, and the background worker makes the slow
// calls.
class WindowServer : public std::enable_shared_from_this<WindowServer> {
 public:
  WindowServer(const Services& services, const RdmaLibrary& library) : services_(services), library_(library) {}

  std::shared_ptr<MessageHandler> serve(const std::shared_ptr<FramedLink>& link);
  void revoke(const RegionInfo& region);
  // After all links have closed.
  void close();

 private:
  class Handler;

  struct Grant {
    std::weak_ptr<FramedLink> link;
    std::vector<RegionRef> regions = {};

    // Once it is in `grants_`, only the background worker uses these.
    std::shared_ptr<RegionUses> uses = {};
    std::vector<BackingRef> backings = {};  // So that replaced memory is revoked.
    std::vector<rdma::Registration> registrations = {};
    WriteNic* nic = nullptr;
    std::shared_ptr<WriteQueue> endpoint = {};  // It writes nothing.
  };

  using Grants = std::map<std::pair<const Handler*, uint64_t>, std::shared_ptr<Grant>>;

  void open(const Grants::key_type& key, const std::weak_ptr<FramedLink>& link, WireReader& request);
  std::string start(Grant& grant, const std::string& writers_address);
  Grants::iterator end(Grants::iterator grant, const MaybeError& failure_to_tell);

  const Services& services_;
  const RdmaLibrary& library_;
  Grants grants_;
  std::map<Gpu*, WriteNics> nics_;  // The background worker's.
};

}  // namespace tensorferry::detail
