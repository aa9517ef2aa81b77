#include "device_link/link_status.h"

#include <array>
#include <atomic>

#include "base/log.h"
#include "platform/pinned_pool.h"

namespace tensorferry::detail {
namespace {

struct KernelFault {
  ErrorCode code;
  const char* sentence;
};

constexpr std::array<KernelFault, device::layout::kFaults> kKernelFaults{{
    {ErrorCode::InvalidArgument, "a kernel named no window, bytes outside its window, or a word that is not aligned"},
    {ErrorCode::Timeout, "a kernel's wait or flush passed the link's timeout"},
    {ErrorCode::LimitExceeded,
     "the queue of requests stayed full for the link's timeout, so nothing more goes over the network"},
}};

}  // namespace

LinkStatus::LinkStatus(Gpu& gpu, std::vector<std::string> owner_names)
    : memory_(borrow_pinned(gpu, sizeof(device::layout::Doorbell))),
      owner_names_(std::move(owner_names)),
      failures_(owner_names_.size()) {
  new (memory_.get()) device::layout::Doorbell{};
  for (device::layout::Owner& owner : doorbell().owners) owner.oldest_pending = device::layout::kNoTicket;
}

void LinkStatus::note_failure(uint32_t owner, const Error& cause) {
  const std::lock_guard lock(mutex_);
  if (!failures_[owner]) failures_[owner] = cause;
  std::atomic_ref(doorbell().owners[owner].has_failed) = 1;
}

bool LinkStatus::has_failed(uint32_t owner) const { return std::atomic_ref(doorbell().owners[owner].has_failed) != 0; }

void LinkStatus::require_none_failed() const {
  const std::lock_guard lock(mutex_);
  for (size_t owner = 0; owner < failures_.size(); ++owner) {
    if (const MaybeError& failure = failures_[owner])
      fail(kind_of(*failure), "the device link to {} failed: {}", quote(owner_names_[owner]), failure->what());
  }
}

void LinkStatus::check() const {
  require_none_failed();
  for (size_t fault = 0; fault < kKernelFaults.size(); ++fault) {
    const std::atomic_ref word(doorbell().faults[fault]);
    if (word == 0) continue;
    if (fault != device::layout::kQueueFull) word = 0;
    throw Error(kKernelFaults.at(fault).code, kKernelFaults.at(fault).sentence);
  }
}

}  // namespace tensorferry::detail
