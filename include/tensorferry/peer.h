#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tensorferry/config.h"
#include "tensorferry/export.h"
#include "tensorferry/kv.h"
#include "tensorferry/lease.h"
#include "tensorferry/memory.h"
#include "tensorferry/reason.h"

namespace tensorferry {

namespace detail {
class PeerState;
}

struct PathReport {
  Path path = Path::Local;
  bool usable = false;
  std::string reason;                 // Why the path is not usable, or what limits it.
  std::string transport = {};         // What UCX or libfabric chose; empty for other paths.
  bool slow = false;                  // Usable, but taking it is a fallback: UCX chose TCP.
  Reason reason_code = Reason::None;  // Of `reason`.
};

// One start of another agent. It goes stale when it is removed, or when a later start takes its name.
class TENSORFERRY_API Peer {
 public:
  const std::string& name() const;

  // The registrations known from the peer's metadata, oldest first.
  std::vector<Region> regions() const;

  // With `type`, pieces in the other kind of memory are refused.
  PieceList prepare(std::span<const Run> runs, std::optional<MemoryType> type = {}) const;

  // The peer's cache, from its KvCache::description().
  KvCache kv_cache(std::string_view description) const;
  // The blocks that the peer has lent, from its Lease::token().
  Loan borrow(std::string_view token) const;

  // Queues a message and returns. Messages to one peer arrive once and in order.
  void notify(std::string message) const;

  // Waits until the paths have been tried and gives the result for each, fastest first.
  std::vector<PathReport> paths() const;

 private:
  friend class Agent;
  friend class DeviceLink;
  explicit Peer(std::shared_ptr<detail::PeerState> state) : state_(std::move(state)) {}
  std::shared_ptr<detail::PeerState> state_;
};

}  // namespace tensorferry
