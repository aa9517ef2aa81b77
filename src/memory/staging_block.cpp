#include "memory/staging_block.h"

#include <mutex>
#include <new>
#include <vector>

namespace tensorferry::detail {
namespace {

constexpr std::align_val_t kPage{4096};

struct Pool {
  std::mutex mutex;
  std::vector<std::byte*> free;
  BlockCounts borrowed{};
};

// Never destroyed, like the memory they hold.
Pool& pool(bool pinned) {
  static auto* const pools = new std::array<Pool, 2>;
  return pools->at(pinned ? 1 : 0);
}

}  // namespace

void ReturnBlock::operator()(std::byte* block) const {
  Pool& home = pool(pinned);
  const std::lock_guard lock(home.mutex);
  home.free.push_back(block);
  --home.borrowed.at(static_cast<size_t>(use));
  if (holder) --holder->at(static_cast<size_t>(use));
}

StagingBlock borrow_block(Gpu* gpu, BlockUse use, const std::shared_ptr<BlockCounts>& holder) {
  const auto index = static_cast<size_t>(use);
  Pool& home = pool(gpu != nullptr);
  const std::lock_guard lock(home.mutex);
  if (home.borrowed.at(index) >= (holder && holder->at(index) == 0 ? kMostBlocksPerUse : kBlocksPerUse)) return nullptr;
  if (home.free.empty()) {
    home.free.push_back(gpu != nullptr ? gpu->allocate_pinned(kStagingBlockBytes)
                                       : static_cast<std::byte*>(operator new(kStagingBlockBytes, kPage)));
  }
  StagingBlock block(home.free.back(), ReturnBlock{use, gpu != nullptr, holder});
  home.free.pop_back();
  ++home.borrowed.at(index);
  if (holder) ++holder->at(index);
  return block;
}

}  // namespace tensorferry::detail
