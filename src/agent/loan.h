#pragma once

#include <memory>
#include <string>
#include <vector>

#include "memory/region.h"

namespace tensorferry::detail {

class PeerState;

// What a lease's token says.
struct LeaseToken {
  uint64_t owner_incarnation = 0;
  RegionRef lease;
  std::vector<int64_t> blocks;

  std::string encode() const;
  // Throws ErrorCode::BadMetadata.
  static LeaseToken decode(std::string_view bytes);
};

struct LoanState : LeaseToken {
  LoanState(std::shared_ptr<PeerState> lender, LeaseToken token);

  // `all` is the number of blocks that indices which pick all stand for.
  void require_covers(const PeerState& owner, const Indices& wanted, uint64_t all) const;

  // For the error of a transfer that went stale.
  std::string invalid_blocks() const;

  const std::shared_ptr<PeerState> peer;

 private:
  std::vector<int64_t> sorted_;
};

}  // namespace tensorferry::detail
