#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "base/error.h"
#include "platform/gpu.h"
#include "tensorferry/device/layout.h"

namespace tensorferry::detail {

// What a device link and its kernels tell each other through host memory, and the words for what has failed.
// Thread-safe.
class LinkStatus {
 public:
  // One for each entry of Doorbell::owners.
  LinkStatus(Gpu& gpu, std::vector<std::string> owner_names);

  device::layout::Doorbell& doorbell() const { return *reinterpret_cast<device::layout::Doorbell*>(memory_.get()); }

  // The first failure of an owner lasts.
  void note_failure(uint32_t owner, const Error& cause);
  bool has_failed(uint32_t owner) const;
  // Throws for the first owner that has failed, if there is one.
  void require_none_failed() const;
  // The same, and then for the faults that kernels have reported since the last call.
  void check() const;

 private:
  const std::shared_ptr<std::byte> memory_;
  const std::vector<std::string> owner_names_;
  mutable std::mutex mutex_;
  std::vector<MaybeError> failures_;
};

}  // namespace tensorferry::detail
