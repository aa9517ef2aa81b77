#pragma once

#include <cstring>

#include "moe/protocol/portable.h"

namespace tensorferry::detail::moe {

template <class To, class From>
TENSORFERRY_PORTABLE To with_bits_of(From value) {
  To result;
  memcpy(static_cast<void*>(&result), &value, sizeof result);
  return result;
}

inline constexpr float kLargestFp8 = 448;

// How one group of channels is quantised.
struct Scale {
  float multiplier;
  uint32_t stored;  // The bits of a float.

  TENSORFERRY_PORTABLE uint32_t exponent_byte() const { return stored >> 23; }
};

// The order of these operations decides the last bit, and is that of DeepEP.
TENSORFERRY_PORTABLE Scale scale_for(float largest_magnitude, Format format) {
  const float largest = largest_magnitude > 1e-4F ? largest_magnitude : 1e-4F;
  const auto plain = with_bits_of<uint32_t>(largest * (1 / kLargestFp8));
  if (format == Format::Fp8) return {kLargestFp8 / largest, plain};
  const uint32_t exponent = (plain + 0x7fffff) >> 23;
  return {with_bits_of<float>((254 - exponent) << 23), exponent << 23};
}

// To nearest even, saturating. It has no branch, so that a CPU can vectorise it.
TENSORFERRY_PORTABLE uint32_t to_fp8(float value) {
  constexpr int32_t kInfinity = 0x7f800000;
  constexpr int32_t kLargest = 0x43e00000;
  constexpr int32_t kSmallestNormal = 0x3c800000;
  constexpr float kRoundsToSubnormal = 16384;  // Its last bit is worth as much as that of an FP8 subnormal.
  const auto bits = with_bits_of<int32_t>(value);
  const int32_t magnitude = bits & 0x7fffffff;
  const int32_t limited = lesser(magnitude, kLargest);
  const int32_t normal = ((limited + 0x7ffff + (limited >> 20 & 1)) >> 20) - (120 << 3);
  const int32_t subnormal = with_bits_of<int32_t>(with_bits_of<float>(limited) + kRoundsToSubnormal) & 0xff;
  const int32_t is_subnormal = (limited - kSmallestNormal) >> 31;
  const int32_t is_nan = (kInfinity - magnitude) >> 31;
  const int32_t number = (subnormal & is_subnormal) | (normal & ~is_subnormal) | (bits >> 24 & 0x80);
  return (number & ~is_nan) | (0x7f & is_nan);
}

TENSORFERRY_PORTABLE uint32_t to_bf16(float value) {
  const auto bits = with_bits_of<uint32_t>(value);
  return (bits & 0x7fffffff) > 0x7f800000 ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace tensorferry::detail::moe
