#pragma once

#include <algorithm>
#include <chrono>

#include "base/error.h"
#include "tensorferry/config.h"

namespace tensorferry::detail {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using TimePoint = Clock::time_point;

// Spans beyond ten years, infinity included, are cut so that the sum cannot overflow.
inline TimePoint time_after(Seconds span, TimePoint start = Clock::now()) {
  if (!(span.count() >= 0)) fail(ErrorCode::InvalidArgument, "a timeout of {} s is not 0 or more", span.count());
  return start + std::chrono::duration_cast<Clock::duration>(std::min<Seconds>(span, 24h * 3650));
}

}  // namespace tensorferry::detail
