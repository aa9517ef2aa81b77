#pragma once

#include <cstddef>
#include <cstdint>

#include "tensorferry/moe/shape.h"

// The headers in this folder are compiled for both the CPU and the GPU.
#ifdef __CUDACC__
#define TENSORFERRY_PORTABLE __host__ __device__ __forceinline__
#define TENSORFERRY_UNROLL _Pragma("unroll")
#define TENSORFERRY_NO_UNROLL _Pragma("unroll 1")
#else
#define TENSORFERRY_PORTABLE inline __attribute__((always_inline))
#define TENSORFERRY_UNROLL
#define TENSORFERRY_NO_UNROLL
#endif

namespace tensorferry::detail::moe {

using tensorferry::moe::Format;
using tensorferry::moe::kMaxExperts;
using tensorferry::moe::kMaxExpertsPerRank;
using tensorferry::moe::kMaxRanks;
using tensorferry::moe::kMaxTopK;
using tensorferry::moe::Layout;
using tensorferry::moe::RankState;
using tensorferry::moe::ResultType;

template <class Number>
TENSORFERRY_PORTABLE constexpr Number divide_up(Number value, Number step) {
  return (value + step - 1) / step;
}

template <class Number>
TENSORFERRY_PORTABLE constexpr Number round_up(Number value, Number step) {
  return divide_up(value, step) * step;
}

template <class Number>
TENSORFERRY_PORTABLE constexpr Number lesser(Number a, Number b) {
  return a < b ? a : b;
}

template <class Number>
TENSORFERRY_PORTABLE constexpr Number greater(Number a, Number b) {
  return a < b ? b : a;
}

}  // namespace tensorferry::detail::moe
