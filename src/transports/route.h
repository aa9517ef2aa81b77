#pragma once

#include <optional>
#include <span>
#include <string>

#include "memory/job.h"

namespace tensorferry::detail {

class WindowRequests;

// Whether a path can be used, for a peer or for one plan.
struct Verdict {
  enum class Kind : uint8_t {
    Usable,
    Pending,   // Ask again after Dial::note_change().
    Unsuited,  // The path is not meant for this, so taking a slower one is no fallback.
    Rejected,
  };

  static Verdict rejected(const Error& error) { return {Kind::Rejected, error.what(), error.reason()}; }

  Kind kind = Kind::Usable;
  std::string reason = {};
  Reason reason_code = Reason::None;
  // Set if it will be tried again: System for a shortage, Stale for VRAM that has no memory under it, and
  // NotRegistered for a region that the peer no longer has.
  std::optional<ErrorCode> temporary_cause = {};
};

// One path to one peer. Lives in the loop.
class Route {
 public:
  virtual ~Route() = default;

  // True if it admits every plan, so that slower paths need no connection.
  virtual bool carries_all_memory() const { return false; }

  // Tries what can be tried ahead of a transfer, given the peer's regions.
  virtual Verdict probe(std::span<const RegionRef> /*remote_regions*/) { return {}; }

  // For a path that has several ways to move bytes: the one in use, and why it is a slow one, if it is.
  virtual std::string mechanism() const { return {}; }
  virtual MaybeError slowness() const { return {}; }

  // A slower path with RDMA is better for VRAM than one that stages all of it in host memory.
  virtual bool stages_vram_in_host() const { return false; }
  virtual bool has_rdma() const { return false; }

  // Throws if no path could carry the plan.
  virtual Verdict admit(const Plan& /*plan*/) { return {}; }

  // Directly after admit() has found the job's plan usable. If this throws, nothing has moved.
  virtual void start(const JobRef& job) = 0;

  // In place of admit() and start(), for Plan::is_for_kernels. A route that admits such a plan gives a result from
  // either map_for_kernels() or window_requests().
  virtual Verdict admit_kernels(const Plan& /*plan*/) { return {Verdict::Kind::Unsuited, "kernels cannot use it"}; }
  // Keeps the remote regions mapped and pinned until the copy is finished. It copies nothing.
  virtual CopyRef map_for_kernels(const JobRef& /*job*/) { return nullptr; }
  virtual std::shared_ptr<WindowRequests> window_requests() { return nullptr; }
};

}  // namespace tensorferry::detail
