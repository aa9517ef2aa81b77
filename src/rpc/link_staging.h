#pragma once

#include "base/wire.h"
#include "memory/payload.h"

namespace tensorferry::detail {

// One link's share of the staging buffers. The calls that stage a payload give false while there is no room. Lives in
// the loop.
class LinkStaging {
 public:
  explicit LinkStaging(const Config& config) : config_(config) {}

  // Null if there is none, or this agent may not use it.
  static StagingVram* vram_of(const Config& config, const Gpu& gpu);
  static Error why_no_vram(const Config& config);

  bool in_host(Payload& payload, BlockUse use) { return payload.stage_in_host(use, blocks_); }
  // For VRAM on a link that could do without host memory.
  bool fall_back_to_host(Payload& payload, BlockUse use, const Error& cause);
  // Falls back if the GPU has no staging buffer, or other links keep all of it.
  bool in_vram(Payload& payload, BlockUse use);

 private:
  struct Share {
    std::shared_ptr<StagingVram::Holder> holder = std::make_shared<StagingVram::Holder>();
    std::optional<TimePoint> without_room_since;
  };

  const Config& config_;
  const std::shared_ptr<BlockCounts> blocks_ = std::make_shared<BlockCounts>();
  std::map<std::pair<const Gpu*, BlockUse>, Share> shares_;
};

// How one end has staged a payload. The owner's follows the outcome in its Reply.
struct StagingNote {
  static StagingNote of(const Payload& payload) { return {payload.staging(), payload.fallback}; }
  static StagingNote read(WireReader& reader);
  void write(WireWriter& writer) const;

  Staging staging = Staging::None;
  MaybeError fallback = {};
  Clock::duration packing_delay{};  // The owner's GpuQueue::packing_delay(), if the payload is VRAM.
};

}  // namespace tensorferry::detail
