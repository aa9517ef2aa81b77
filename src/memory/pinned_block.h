#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "base/limits.h"
#include "platform/gpu.h"

namespace tensorferry::detail {

// The most that one staged step moves.
inline constexpr size_t kSegmentBytes = kMiB;
inline constexpr size_t kSegmentPieces = 4096;

// A block holds a segment and its copy entries, or only entries.
inline constexpr size_t kPinnedBlockBytes = kSegmentBytes + 128 * kKiB;

// Each use has its own quota. With a common one, two agents could fill it with bytes that neither can receive.
enum class BlockUse : uint8_t { Sending, Receiving, CopyList };
inline constexpr size_t kPinnedBlocksPerUse = 16;

struct ReturnBlock {
  BlockUse use = BlockUse::Sending;
  void operator()(std::byte* block) const;
};
using PinnedBlock = std::unique_ptr<std::byte, ReturnBlock>;

// Borrows from a pool that the whole process shares. Null while the quota is used up.
PinnedBlock borrow_pinned_block(Gpu& gpu, BlockUse use);

}  // namespace tensorferry::detail
