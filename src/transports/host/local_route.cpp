#include "transports/host/local_route.h"

#include <algorithm>

#include "memory/gpu_copy.h"
#include "transports/host/gpu_access.h"

namespace tensorferry::detail {
namespace {

class LocalRoute final : public Route {
 public:
  explicit LocalRoute(HostLink& link) : link_(link) {}

  Verdict admit(const Plan& plan) override {
    const Place& local = plan.local_place();
    const Place& remote = plan.remote_place();
    copier_ = local.is_vram() ? plan.local_gpu() : remote.is_vram() ? &remote_gpu(plan) : nullptr;
    if (!local.is_vram() || !remote.is_vram() || local.gpu == remote.gpu) return {};
    link_.access->require_current(plan.remote_regions);
    return choose_between_gpus(plan);
  }

  void start(const JobRef& job) override {
    const Services& services = link_.services;
    auto copy = std::make_shared<DirectCopy>(job, link_.access);
    if (copier_ == nullptr) return services.copy_pool.start(std::move(copy), copy_portion);
    const bool is_direct = copier_reaches(job->plan->local_regions) && copier_reaches(job->plan->remote_regions);
    (is_direct ? start_gpu_copy : start_staged_copy)(services.gpu_queue, *copier_, std::move(copy));
  }

  Verdict admit_kernels(const Plan& plan) override {
    link_.access->require_current(plan.remote_regions);
    if (plan.local_place().gpu == plan.remote_place().gpu) return {};
    const MaybeError failure =
        error_from([&] { gpu_access_.enable(*plan.local_gpu(), remote_gpu(plan), plan.remote_regions); });
    return failure ? Verdict::rejected(*failure) : Verdict();
  }

  CopyRef map_for_kernels(const JobRef& job) override { return std::make_shared<DirectCopy>(job, link_.access); }

 private:
  static Gpu& remote_gpu(const Plan& plan) {
    Gpu* gpu = find_gpu(plan.remote_place().gpu);
    if (gpu == nullptr) fail(ErrorCode::Gpu, "the peer's GPU is unknown to this process");
    return *gpu;
  }

  // Access goes one way, so the peer's GPU may be able to do what this one cannot.
  Verdict choose_between_gpus(const Plan& plan) {
    Gpu& local = *plan.local_gpu();
    Gpu& remote = remote_gpu(plan);
    MaybeError failure = error_from([&] { gpu_access_.enable(local, remote, plan.remote_regions); });
    if (failure && failure->code() != ErrorCode::Stale) {
      copier_ = &remote;
      failure = error_from([&] { gpu_access_.enable(remote, local, plan.local_regions); });
    }
    if (!failure) return {};
    Verdict verdict = Verdict::rejected(*failure);
    if (failure->code() == ErrorCode::Stale) verdict.temporary_cause = ErrorCode::Stale;
    return verdict;
  }

  bool copier_reaches(std::span<const RegionRef> regions) const {
    const Place& place = regions.front()->place;
    if (!place.pinned || place.gpu == copier_->uuid()) return place.reachable_by_gpu();
    return std::ranges::all_of(regions, [this](const RegionRef& region) { return copier_->reaches(region->address); });
  }

  HostLink& link_;
  GpuAccess gpu_access_;
  Gpu* copier_ = nullptr;  // For the plan that was admitted last; null for the CPU.
};

}  // namespace

std::unique_ptr<Route> make_local_route(HostLink& link) { return std::make_unique<LocalRoute>(link); }

}  // namespace tensorferry::detail
