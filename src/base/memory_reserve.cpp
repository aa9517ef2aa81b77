#include "base/memory_reserve.h"

#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <new>
#include <thread>

#include "base/clock.h"
#include "base/error.h"
#include "base/limits.h"
#include "base/thread.h"

namespace tensorferry::detail {
namespace {

// Anything larger is sized by a caller or a peer, and its failure is handled as an error of that call or link.
constexpr size_t kReserveBlockBytes = 256 * kKiB;

// Never written to, so they take address space but hardly any memory.
constinit std::array<std::atomic<void*>, 16> reserve_blocks{};
constinit std::atomic<bool> reserve_is_full{false};
constinit std::atomic<bool> reserve_was_used{false};
constinit std::atomic<bool> has_said_that_it_waits{false};
constinit thread_local unsigned waiting_scopes = 0;

bool free_reserve_block() {
  for (std::atomic<void*>& place : reserve_blocks) {
    if (void* block = place.exchange(nullptr)) {
      reserve_is_full = false;
      reserve_was_used = true;
      std::free(block);
      return true;
    }
  }
  return false;
}

bool wait_for_memory() {
  if (waiting_scopes == 0) return false;
  if (!has_said_that_it_waits.exchange(true)) {
    static_cast<void>(std::fputs("tensorferry error: out of memory; all work pauses until some is freed\n", stderr));
  }
  std::this_thread::sleep_for(1ms);
  return true;
}

}  // namespace

void require_memory_reserve() {
  claim_thread_storage();
  if (reserve_is_full.load(std::memory_order_relaxed)) return;
  for (std::atomic<void*>& place : reserve_blocks) {
    if (place != nullptr) continue;
    void* block = std::malloc(kReserveBlockBytes);
    if (block == nullptr) throw Error(*kOutOfMemory);
    std::free(place.exchange(block));  // Another thread may have been quicker.
  }
  reserve_was_used = has_said_that_it_waits = false;
  reserve_is_full = true;
}

bool is_short_of_memory() { return reserve_was_used.load(std::memory_order_relaxed); }

WaitingForMemory::WaitingForMemory() { ++waiting_scopes; }

WaitingForMemory::~WaitingForMemory() { --waiting_scopes; }

// The linker's --wrap sends the library's calls of `operator new` to the second, and the first to the usual one.
void* usual_operator_new(size_t bytes) asm("__real__Znwm");
// Not hidden, or GNU ld refuses to link a program in which a shared library calls `operator new` too. Our shared
// libraries still keep it to themselves, by their lists of exports.
[[gnu::visibility("default")]] void* operator_new_with_reserve(size_t bytes) asm("__wrap__Znwm");

void* operator_new_with_reserve(size_t bytes) {
  for (;;) {
    try {
      return usual_operator_new(bytes);
    } catch (const std::bad_alloc&) {
      if (bytes > kReserveBlockBytes || !(free_reserve_block() || wait_for_memory())) throw;
    }
  }
}

}  // namespace tensorferry::detail
