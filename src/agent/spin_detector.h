#pragma once

#include <atomic>

#include "base/clock.h"

namespace tensorferry::detail {

// Tells a caller who asks the same question in a tight loop, and may as well do the work, from one who asks once
// in each engine step and must get its thread back at once.
class SpinDetector {
 public:
  template <class Help>
  void help_if_spinning(Help&& help) {
    const TimePoint now = Clock::now();
    const bool spinning = now - asked_at_.load(std::memory_order_relaxed) < kLongestGap;
    if (spinning) help();
    asked_at_.store(spinning ? Clock::now() : now, std::memory_order_relaxed);
  }

 private:
  static constexpr auto kLongestGap = 50us;

  std::atomic<TimePoint> asked_at_{};
};

}  // namespace tensorferry::detail
