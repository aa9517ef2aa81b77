#pragma once

#include <atomic>
#include <cstdint>

#include "base/clock.h"

namespace tensorferry::detail::moe {

// The protocol's Machine on a CPU.
struct Host {
  static constexpr uint32_t kReadsPerPoll = 1;

  template <class Word>
  static Word load(const Word* word) {
    return __atomic_load_n(word, __ATOMIC_RELAXED);
  }
  template <class Word>
  static Word load_acquire(const Word* word) {
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
  }

  template <class Word>
  static void store(Word* word, Word value) {
    __atomic_store_n(word, value, __ATOMIC_RELAXED);
  }
  static void store_release(uint64_t* word, uint64_t value) { __atomic_store_n(word, value, __ATOMIC_RELEASE); }

  static void fence() {}
  static void acquire_fence() { full_fence(); }  // ThreadSanitizer refuses the standard's fences.
  static void full_fence() { __sync_synchronize(); }
  static void publish(uint64_t* word, uint64_t value) { store_release(word, value); }

  template <class Value>
  static Value load_uncached(const Value& value) {
    return value;
  }

  static uint32_t compare_and_swap(uint32_t* word, uint32_t expected, uint32_t value) {
    std::atomic_ref(*word).compare_exchange_strong(expected, value);
    return expected;
  }

  static void add(uint64_t* word, uint64_t value) { __atomic_fetch_add(word, value, __ATOMIC_RELAXED); }

  static uint64_t now_ns() { return std::chrono::nanoseconds(Clock::now().time_since_epoch()).count(); }
};

}  // namespace tensorferry::detail::moe
