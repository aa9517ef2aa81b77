#include "paths/ucx/registrations.h"

#include "memory/staging_block.h"

namespace tensorferry::detail {
namespace {

void with_gpu_of(const RegionRecord& region, const Task& calls) {
  region.place.is_vram() ? region.gpu->within_context(calls) : calls();
}

// The region counts as in use until UCX has let go of it. That can be slow, so it is a chore.
ucx::Registration register_region(ucx::Context& context, const RegionRef& region, SerialWorker& chores) {
  struct Held {
    RegionUses uses;
    ucx::Registration registration;
  };
  auto held = std::make_unique<Held>();
  held->uses.add(region);
  with_gpu_of(*region, [&] {
    held->registration =
        context.register_memory(reinterpret_cast<void*>(region->address), region->length, region->place.is_vram());
  });
  void* handle = held->registration.get();
  return {handle, [&chores, region, kept = held.release()](void*) {
            chores.post([region, kept] { with_gpu_of(*region, [kept] { delete kept; }); });
          }};
}

}  // namespace

ucx::Registration UcxRegistrations::of(const RegionRef& region) {
  if (region->revoked) return nullptr;
  const auto [entry, is_new] = regions_.try_emplace(region->generation);
  if (!is_new) return entry->second;
  services_.chores.post([&services = services_, context = context_, weak = weak_from_this(), region] {
    ucx::Registration registration;
    const Outcome failure = attempt([&] { registration = register_region(*context, region, services.chores); });
    if (failure && !region->revoked) {
      services.log(LogLevel::Warning, "the {} is copied through staging blocks: {}", region->to_string(),
                   failure->what());
    }
    services.loop.post([weak, region, registration = std::move(registration)] {
      const auto self = weak.lock();
      if (!self) return;
      if (region->revoked) return self->release(*region);
      self->regions_[region->generation] = registration;
    });
  });
  return nullptr;
}

ucx::Registration UcxRegistrations::of_block(const std::byte* block) {
  ucx::Registration& known = blocks_[block];
  if (!known) known = context_->register_memory(const_cast<std::byte*>(block), kSegmentBytes, false);
  return known;
}

}  // namespace tensorferry::detail
