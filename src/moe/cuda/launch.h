#pragma once

#include <cstdint>

namespace tensorferry::detail::moe {

// Such a block fills an SM. The kernels also work with fewer threads, down to kChunkChoices + kMaxRanks.
inline constexpr uint32_t kBlockThreads = 1024;

// A block works through its share in chunks: one worker routes each choice, then all of them move the rows.
inline constexpr uint32_t kChunkChoices = 256;
inline constexpr uint32_t kChunkRows = 64;

}  // namespace tensorferry::detail::moe
