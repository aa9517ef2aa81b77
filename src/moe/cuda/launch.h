#pragma once

#include <cstdint>

namespace tensorferry::detail::moe {

// Such a block fills an SM. The kernels also work with fewer threads, down to kChunkChoices and a warp.
inline constexpr uint32_t kBlockThreads = 1024;
// A wait kernel with no more than these has the registers to poll and to copy.
inline constexpr uint32_t kMostWaitThreads = 512;
// For the kernels between two phases. Such a block shares an SM with those before and after.
inline constexpr uint32_t kSmallBlockThreads = 256;

// A block works through its share in chunks: one worker routes each choice, then all of them move the rows.
inline constexpr uint32_t kChunkChoices = 256;
inline constexpr uint32_t kChunkRows = 64;

// So many ranks have a thread in a block's link warp. Larger groups need a wait kernel.
inline constexpr uint32_t kMostRanksOfLinkWarp = 32;

// The limits of the kernels for whole rank-major calls, which keep all of a dispatch's choices in shared memory.
inline constexpr uint32_t kMostRankMajorExperts = 2048;
inline constexpr uint32_t kMostRankMajorTokens = 256;
inline constexpr uint32_t kMostRankMajorChoices = 2048;  // With top_k rounded up to a power of two.

}  // namespace tensorferry::detail::moe
