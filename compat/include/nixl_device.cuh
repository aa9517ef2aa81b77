// NIXL's device interface, on TensorFerry's device link. A memory view is a tensorferry::device::Link, so the calls in
// link.cuh take it too.
#pragma once

#include "nixl_types.h"

// An installation has this file beside that folder, and NIXL's users name only this file's own.
#if __has_include("../device/link.cuh")
#include "../device/link.cuh"
#else
#include "tensorferry/device/link.cuh"
#endif

enum class nixl_gpu_level_t : uint64_t { THREAD, WARP, BLOCK, GRID };

// The flags and the channels change no result, and have no effect here.
namespace nixl_gpu_flags {
inline constexpr uint64_t defer = 1;
}

struct nixlMemViewElem {
  nixlMemViewH mvh;
  size_t index;
  size_t offset;
};

struct nixlGpuXferStatusH {
  tensorferry::device::Link* link;
  uint64_t tickets;
  uint32_t owner;
};

namespace tensorferry::device::internal {

template <nixl_gpu_level_t kLevel>
struct ScopeOfLevel {
  static_assert(kLevel != nixl_gpu_level_t::GRID, "the level GRID is not supported; make the call in each block");
  static constexpr Scope kValue = static_cast<Scope>(kLevel);
};

__device__ inline Link& link_of(nixlMemViewH view) { return *static_cast<Link*>(view); }

// The threads of a level may share one status. Each then stores a mark that covers the operation.
__device__ inline nixl_status_t posted(Status status, const nixlMemViewElem& target, nixlGpuXferStatusH* out) {
  const Mark point = status == Status::Ok ? mark(link_of(target.mvh), target.index) : Mark{0, ~0U};
  if (out != nullptr) *out = {&link_of(target.mvh), point.tickets, point.owner};
  return status == Status::Ok ? NIXL_IN_PROG : NIXL_ERR_BACKEND;
}

}  // namespace tensorferry::device::internal

template <nixl_gpu_level_t level = nixl_gpu_level_t::THREAD>
__device__ nixl_status_t nixlPut(const nixlMemViewElem& src, const nixlMemViewElem& dst, size_t size,
                                 unsigned /*channel_id*/ = 0, uint64_t /*flags*/ = 0,
                                 nixlGpuXferStatusH* xfer_status = nullptr) {
  namespace device = tensorferry::device;
  namespace internal = device::internal;
  device::Link& link = internal::link_of(dst.mvh);
  const device::layout::Window* source = internal::find(internal::link_of(src.mvh), src.index, src.offset, size);
  const device::Status status = source != nullptr && source->owner == 0
                                    ? device::put<internal::ScopeOfLevel<level>::kValue>(
                                          link, dst.index, dst.offset, source->mapped + src.offset, size)
                                    : internal::report(link, device::layout::kBadArgument, device::Status::BadArgument);
  return internal::posted(status, dst, xfer_status);
}

template <nixl_gpu_level_t level = nixl_gpu_level_t::THREAD>
__device__ nixl_status_t nixlAtomicAdd(uint64_t value, const nixlMemViewElem& counter, unsigned /*channel_id*/ = 0,
                                       uint64_t /*flags*/ = 0, nixlGpuXferStatusH* xfer_status = nullptr) {
  namespace internal = tensorferry::device::internal;
  const tensorferry::device::Status status = tensorferry::device::add<internal::ScopeOfLevel<level>::kValue>(
      internal::link_of(counter.mvh), counter.index, counter.offset, value);
  return internal::posted(status, counter, xfer_status);
}

// All threads of the level get the first one's answer, so that they leave a loop together.
template <nixl_gpu_level_t level = nixl_gpu_level_t::THREAD>
__device__ nixl_status_t nixlGpuGetXferStatus(nixlGpuXferStatusH& xfer_status) {
  namespace device = tensorferry::device;
  constexpr device::Scope kScope = device::internal::ScopeOfLevel<level>::kValue;
  using Threads = device::internal::Threads<kScope>;
  Threads::sync();
  const device::Status status = Threads::index() == 0
                                    ? device::poll(*xfer_status.link, {xfer_status.tickets, xfer_status.owner})
                                    : device::Status::Ok;
  if (Threads::any(status == device::Status::InProgress)) return NIXL_IN_PROG;
  return Threads::any(status != device::Status::Ok) ? NIXL_ERR_BACKEND : NIXL_SUCCESS;
}

__device__ inline void* nixlGetPtr(nixlMemViewH mvh, size_t index) {
  return tensorferry::device::mapped_address(tensorferry::device::internal::link_of(mvh), index);
}
