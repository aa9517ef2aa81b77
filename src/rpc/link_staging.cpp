#include "rpc/link_staging.h"

namespace tensorferry::detail {
namespace {

// Longer than any wait behind a model's kernel, so only links to frozen peers, or very many links, cause it.
constexpr auto kLongestWaitForVram = 1s;

using WireDelay = std::chrono::duration<uint32_t, std::micro>;

}  // namespace

StagingVram* LinkStaging::vram_of(const Config& config, const Gpu& gpu) {
  return config.staging_vram_mib == 0 ? nullptr : StagingVram::of(gpu);
}

Error LinkStaging::why_no_vram(const Config& config) {
  return {ErrorCode::SlowPath,
          config.staging_vram_mib == 0
              ? "the setting staging_vram_mib is 0"
              : "the GPU had too little free VRAM for a staging buffer when its memory was registered",
          Reason::NoStagingVram};
}

bool LinkStaging::fall_back_to_host(Payload& payload, BlockUse use, const Error& cause) {
  if (!in_host(payload, use)) return false;
  payload.fallback = cause;
  return true;
}

bool LinkStaging::in_vram(Payload& payload, BlockUse use) {
  StagingVram* buffer = vram_of(config_, *payload.gpu());
  if (buffer == nullptr) return fall_back_to_host(payload, use, why_no_vram(config_));
  Share& share = shares_[{payload.gpu(), use}];
  const bool is_staged = payload.stage_in_vram(*buffer, use, share.holder);
  if (is_staged || !buffer->holds_nothing(*share.holder)) {
    share.without_room_since.reset();
    return is_staged;
  }
  if (!share.without_room_since) share.without_room_since = Clock::now();
  if (Clock::now() - *share.without_room_since < kLongestWaitForVram) return false;
  return fall_back_to_host(
      payload, use, {ErrorCode::SlowPath, "other links hold all of the staging buffer in VRAM", Reason::NoStagingVram});
}

StagingNote StagingNote::read(WireReader& reader) {
  if (reader.remaining() == 0) return {};
  StagingNote note{std::min(reader.get<Staging>(), Staging::Host)};
  note.packing_delay = WireDelay(reader.get<WireDelay::rep>());
  if (const MaybeError cause = reader.get_status())
    note.fallback = make_error({ErrorCode::SlowPath, reader.get<Reason>()}, "at the peer, {}", cause->what());
  return note;
}

void StagingNote::write(WireWriter& writer) const {
  if (staging == Staging::None && packing_delay == 0s) return;
  writer.put(staging).put(std::chrono::duration_cast<WireDelay>(packing_delay).count()).put_status(fallback);
  if (fallback) writer.put(fallback->reason());
}

}  // namespace tensorferry::detail
