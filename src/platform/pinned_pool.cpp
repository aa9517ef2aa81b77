#include "platform/pinned_pool.h"

#include <map>
#include <mutex>

#include "base/error.h"
#include "base/fork.h"

namespace tensorferry::detail {
namespace {

struct PinnedPool {
  std::mutex mutex;
  std::multimap<uint64_t, std::byte*> spares;
};

}  // namespace

std::shared_ptr<std::byte> borrow_pinned(Gpu& gpu, uint64_t bytes) {
  auto& pool = per_process<PinnedPool>();
  std::byte* data = nullptr;
  {
    const std::lock_guard lock(pool.mutex);
    if (auto spare = pool.spares.extract(bytes)) data = spare.mapped();
  }
  return {data != nullptr ? data : gpu.allocate_pinned(bytes), [&pool, bytes](std::byte* unused) {
            const std::lock_guard lock(pool.mutex);
            ignore_error([&] { pool.spares.emplace(bytes, unused); });  // Without memory for that, it is never reused.
          }};
}

}  // namespace tensorferry::detail
