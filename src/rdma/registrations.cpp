#include "rdma/registrations.h"

#include "memory/staging_block.h"
#include "platform/locked_memory.h"

namespace tensorferry::detail {
namespace {

// A failure may have been a shortage.
constexpr auto kRegistrationRetry = 5s;

void with_gpu_of(const RegionRecord& region, const Task& calls) {
  region.place.is_vram() ? region.gpu->within_context(calls) : calls();
}

void require_lockable_on(std::span<const RdmaNic> nics, uint64_t length, std::string_view purpose) {
  const auto pinning_nics = static_cast<uint64_t>(std::ranges::count(nics, true, &RdmaNic::pins_memory));
  if (pinning_nics > 0) require_lockable(length * pinning_nics, purpose);
}

RdmaMemory register_with(std::span<const RdmaNic> nics, const void* address, size_t length, bool vram) {
  RdmaMemory memory{{}, reinterpret_cast<uint64_t>(address)};
  for (const RdmaNic& nic : nics)
    memory.by_nic.push_back(nic.context->register_memory(const_cast<void*>(address), length, vram));
  return memory;
}

RdmaMemory register_vram(std::span<const RdmaNic> nics, Gpu& gpu, uint64_t address, size_t length) {
  // UCX's CUDA lanes wake their worker with a stream callback, and UCX aborts if no thread can be started for that.
  gpu.start_callback_thread();
  RdmaMemory memory;
  gpu.within_context([&] { memory = register_with(nics, reinterpret_cast<void*>(address), length, true); });
  return memory;
}

bool has_ipc_handle(const RegionRecord& region) {
  ExportedMemory exported;
  ignore_error(
      [&] { exported = region.gpu->export_memory(region.address, region.length, 0, HandleForms::WithinHost); });
  return exported.kind == ExportedMemory::Kind::CudaAllocation;
}

RdmaMemoryRef register_staging(std::span<const RdmaNic> nics, StagingVram& buffer, SerialWorker& background) {
  auto memory = std::make_unique<RdmaMemory>();
  Gpu& gpu = buffer.gpu;
  *memory = register_vram(nics, gpu, buffer.address, buffer.bytes);
  memory->has_ipc_handle = true;
  return {memory.release(), [&background, &gpu](const RdmaMemory* unused) {
            background.post([&gpu, unused] { gpu.within_context([unused] { delete unused; }); });
          }};
}

// The region counts as in use until the library has let go of it. That can be slow, so the background worker does it.
RdmaMemoryRef register_region(std::span<const RdmaNic> nics, const RegionRef& region, SerialWorker& background) {
  struct Held {
    RegionUses uses;
    RdmaMemory memory;
  };
  const bool vram = region->place.is_vram();
  if (!vram) require_lockable_on(nics, region->length, "registering it");
  auto held = std::make_unique<Held>();
  held->uses.add(region);
  const bool is_chunked = vram && region->gpu->allocation_at(region->address).end < region->address + region->length;
  held->memory = vram ? register_vram(nics, *region->gpu, region->address, region->length)
                      : register_with(nics, reinterpret_cast<void*>(region->address), region->length, false);
  held->memory.has_several_allocations = is_chunked;
  held->memory.has_ipc_handle = vram && !is_chunked && has_ipc_handle(*region);
  const RdmaMemory* memory = &held->memory;
  return {memory, [&background, region, kept = held.release()](const RdmaMemory*) {
            background.post([region, kept] { with_gpu_of(*region, [kept] { delete kept; }); });
          }};
}

}  // namespace

const RdmaRegistrations::Entry& RdmaRegistrations::of(const RegionRef& region, const iovec& span) {
  const auto [found, is_new] = regions_.try_emplace(region->generation);
  Entry& entry = found->second;
  const bool replaced =
      entry.backing && !entry.backing->is_intact(reinterpret_cast<uint64_t>(span.iov_base), span.iov_len);
  if (entry.memory && !replaced) return entry;
  const bool retries = Clock::now() > entry.retry_at;
  if (is_new || replaced || retries) {
    register_later(region, retries);
    entry = {.failure = retries ? entry.failure : std::nullopt};
  }
  return entry;
}

const RdmaRegistrations::Entry& RdmaRegistrations::of(StagingVram& buffer) {
  const auto [found, is_new] = staging_vram_.try_emplace(&buffer);
  Entry& known = found->second;
  if (!is_new && (known.memory || Clock::now() < known.retry_at)) return known;
  known.retry_at = TimePoint::max();
  services_.background.post([&services = services_, nics = nics_, weak = weak_from_this(), &buffer] {
    Entry entry;
    entry.failure = error_from([&] { entry.memory = register_staging(*nics, buffer, services.background); });
    if (entry.failure) entry.retry_at = Clock::now() + kRegistrationRetry;
    services.loop.post([weak, &buffer, entry = std::move(entry)] {
      if (const auto self = weak.lock()) self->staging_vram_[&buffer] = entry;
    });
  });
  return known;
}

void RdmaRegistrations::register_later(const RegionRef& region, bool has_failed_before) {
  services_.background.post([&services = services_, nics = nics_, weak = weak_from_this(), region, has_failed_before] {
    Entry entry;
    const MaybeError& failure = entry.failure = error_from([&] {
      if (region->place.is_vram()) {
        if (!services.vram_watch.watch(region)->is_intact(region->address, region->length)) services.vram_watch.sweep();
        entry.backing = services.vram_watch.watch(region);
      }
      entry.memory = register_region(*nics, region, services.background);
    });
    if (failure) entry.retry_at = Clock::now() + kRegistrationRetry;
    if (failure && failure->code() != ErrorCode::Stale && !has_failed_before) {
      services.log(LogLevel::Warning, Reason::RegistrationRefused, "the {} is copied through staging buffers: {}",
                   region->to_string(), failure->what());
    }
    services.loop.post([weak, region, entry = std::move(entry)] {
      const auto self = weak.lock();
      if (!self) return;
      if (region->revoked || (entry.backing && entry.backing->replaced)) return self->release(*region);
      self->regions_[region->generation] = entry;
    });
  });
}

RdmaMemoryRef RdmaRegistrations::of_block(const Payload& payload) {
  RdmaMemoryRef& known = blocks_[payload.block()];
  if (known) return known;
  const size_t length = payload.size() > kSegmentBytes ? kLargeSegmentBytes : kSegmentBytes;
  // The workers' reserves cover the few blocks for DRAM.
  if (payload.gpu() != nullptr) require_lockable_on(*nics_, length, "staging VRAM");
  return known = std::make_shared<RdmaMemory>(register_with(*nics_, payload.block(), length, false));
}

RdmaMemoryRef RdmaRegistrations::of_probe_buffer() {
  if (probe_buffer_) return probe_buffer_;
  struct Held {
    std::vector<std::byte> bytes = std::vector<std::byte>(2 * kProbeBytes);
    RdmaMemory memory;
  };
  const auto held = std::make_shared<Held>();
  held->memory = register_with(*nics_, held->bytes.data(), held->bytes.size(), false);
  return probe_buffer_ = RdmaMemoryRef(held, &held->memory);
}

}  // namespace tensorferry::detail
