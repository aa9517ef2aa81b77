#include "memory/pinned_block.h"

#include <array>
#include <mutex>
#include <vector>

namespace tensorferry::detail {
namespace {

struct Pool {
  std::mutex mutex;
  std::vector<std::byte*> free;
  std::array<size_t, 3> borrowed{};
};

// Never destroyed, like the memory it holds.
Pool& pool() {
  static auto* const instance = new Pool;
  return *instance;
}

}  // namespace

void ReturnBlock::operator()(std::byte* block) const {
  const std::lock_guard lock(pool().mutex);
  pool().free.push_back(block);
  --pool().borrowed.at(static_cast<size_t>(use));
}

PinnedBlock borrow_pinned_block(Gpu& gpu, BlockUse use) {
  const std::lock_guard lock(pool().mutex);
  size_t& borrowed = pool().borrowed.at(static_cast<size_t>(use));
  if (borrowed == kPinnedBlocksPerUse) return nullptr;
  if (pool().free.empty()) pool().free.push_back(gpu.allocate_pinned(kPinnedBlockBytes));
  PinnedBlock block(pool().free.back(), ReturnBlock{use});
  pool().free.pop_back();
  ++borrowed;
  return block;
}

}  // namespace tensorferry::detail
