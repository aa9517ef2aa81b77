#include "transports/host/cuda_ipc_route.h"

#include "transports/host/mapped_vram_copy.h"

namespace tensorferry::detail {
namespace {

class CudaIpcRoute final : public Route {
 public:
  explicit CudaIpcRoute(HostLink& link) : link_(link) {}

  Verdict probe(std::span<const RegionRef> remote_regions) override {
    const auto [mapped, gpu, first_region] = link_.mappings->probe(remote_regions);
    if (!is_lasting_refusal(mapped)) return mapped;
    Verdict staged = stage_instead(mapped, *gpu, first_region->place);
    if (staged.kind == Verdict::Kind::Usable)
      staged.reason = fmt::format("through staging buffers in VRAM: {}", mapped.reason);
    return staged;
  }

  Verdict admit(const Plan& plan) override {
    link_.access->require_current(plan.remote_regions);
    const Verdict mapped = link_.mappings->ensure(plan.remote_regions, plan.local_gpu());
    stages_ = is_lasting_refusal(mapped) && plan.local_place().is_vram();
    return stages_ ? stage_instead(mapped, *plan.local_gpu(), plan.remote_place()) : mapped;
  }

  void start(const JobRef& job) override { stages_ ? link_.requester->start(job) : start_mapped_vram_copy(link_, job); }

  Verdict admit_kernels(const Plan& plan) override {
    link_.access->require_current(plan.remote_regions);
    return link_.mappings->ensure(plan.remote_regions, plan.local_gpu());
  }

  CopyRef map_for_kernels(const JobRef& job) override {
    const Plan& plan = *job->plan;
    return std::make_shared<DirectCopy>(job, link_.access, link_.mappings->get(plan.remote_regions, plan.local_gpu()));
  }

 private:
  static bool is_lasting_refusal(const Verdict& verdict) {
    return verdict.kind == Verdict::Kind::Rejected && !verdict.temporary_cause;
  }

  Verdict stage_instead(const Verdict& refusal, Gpu& gpu, const Place& remote) {
    Verdict verdict = link_.staged_vram->ensure(gpu, remote.gpu);
    if (verdict.kind != Verdict::Kind::Rejected) return verdict;
    // Otherwise it has failed as the mapping did.
    if (verdict.reason_code != Reason::NoStagingVram) return refusal;
    verdict.reason = fmt::format("{}, and {}", refusal.reason, verdict.reason);
    return verdict;
  }

  HostLink& link_;
  bool stages_ = false;  // The plan that was admitted last.
};

}  // namespace

std::unique_ptr<Route> make_cuda_ipc_route(HostLink& link) { return std::make_unique<CudaIpcRoute>(link); }

}  // namespace tensorferry::detail
