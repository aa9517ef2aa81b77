#pragma once

#include <memory>
#include <unordered_map>

#include "paths/common/route.h"
#include "paths/ucx/plugin.h"

namespace tensorferry::detail {

// Registers each region and staging block with UCX once. Lives in the loop.
class UcxRegistrations : public std::enable_shared_from_this<UcxRegistrations> {
 public:
  UcxRegistrations(const Services& services, std::shared_ptr<ucx::Context> context)
      : services_(services), context_(std::move(context)) {}

  // Null while it is being made, away from the loop, and if it failed. Staging covers both.
  ucx::Registration of(const RegionRef& region);
  ucx::Registration of_block(const std::byte* block);

  void release(const RegionInfo& revoked) { regions_.erase(revoked.generation); }

 private:
  const Services& services_;
  std::shared_ptr<ucx::Context> context_;
  std::unordered_map<uint64_t, ucx::Registration> regions_;  // By generation.
  std::unordered_map<const std::byte*, ucx::Registration> blocks_;
};

}  // namespace tensorferry::detail
