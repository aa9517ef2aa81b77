#include "base/fork.h"

#include <pthread.h>
#include <unistd.h>

#include <array>

namespace tensorferry::detail {
namespace {

constexpr int kBitsInWord = 64;
// Sixteen times Linux's usual ceiling. Only the pages that are touched take memory.
constexpr int kMostDescriptors = 1 << 24;

// It prefers readers, which is what lets a ForkDelay be nested.
pthread_rwlock_t fork_lock = PTHREAD_RWLOCK_INITIALIZER;
constinit std::array<std::atomic<uint64_t>, kMostDescriptors / kBitsInWord> marked_descriptors{};
constinit std::atomic<int> highest_marked{0};

void start_child() {
  pthread_rwlock_init(&fork_lock, nullptr);  // Only the thread that locked it could unlock it, and this is a new one.
  ++forks_so_far;
  for (int word = 0; word <= highest_marked / kBitsInWord; ++word) {
    for (uint64_t bits = marked_descriptors[word].exchange(0); bits != 0; bits &= bits - 1) {
      close(word * kBitsInWord + __builtin_ctzll(bits));
    }
  }
}

[[maybe_unused]] const int fork_handlers =
    pthread_atfork([] { pthread_rwlock_wrlock(&fork_lock); }, [] { pthread_rwlock_unlock(&fork_lock); }, start_child);

}  // namespace

ForkDelay::ForkDelay() { pthread_rwlock_rdlock(&fork_lock); }

ForkDelay::~ForkDelay() { pthread_rwlock_unlock(&fork_lock); }

void close_in_children(int fd, bool marked) noexcept {
  if (fd < 0 || fd >= kMostDescriptors) return;
  for (int highest = highest_marked; highest < fd && !highest_marked.compare_exchange_weak(highest, fd);) {
  }
  const uint64_t bit = uint64_t{1} << (fd % kBitsInWord);
  std::atomic<uint64_t>& word = marked_descriptors[fd / kBitsInWord];
  marked ? word.fetch_or(bit) : word.fetch_and(~bit);
}

}  // namespace tensorferry::detail
