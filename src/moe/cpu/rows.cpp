#include "moe/cpu/rows.h"

#include <algorithm>
#include <cmath>

#include "base/vectorised.h"
#include "moe/protocol/arithmetic.h"

namespace tensorferry::detail::moe {
namespace {

TENSORFERRY_PORTABLE float from_bf16(uint32_t bits) { return with_bits_of<float>(bits << 16); }

struct Quantize {
  TENSORFERRY_PORTABLE static void run(const Geometry& geometry, const uint16_t* __restrict channels,
                                       uint8_t* __restrict quantized, uint32_t* __restrict scales) {
    constexpr int16_t kInfinity = 0x7f80;
    const Format format = geometry.format;
    const uint32_t groups = geometry.hidden / kScaleGroup;
    std::fill_n(scales, geometry.scale_words, 0);
    for (uint32_t group = 0; group < groups; ++group, channels += kScaleGroup, quantized += kScaleGroup) {
      int16_t largest = 0;  // Magnitudes order as their bits do; NaNs are passed over.
      for (uint32_t i = 0; i < kScaleGroup; ++i) {
        const auto magnitude = static_cast<int16_t>(channels[i] & 0x7fff);
        largest = std::max(largest, magnitude > kInfinity ? int16_t{0} : magnitude);
      }
      const Scale scale = scale_for(from_bf16(largest), format);
      for (uint32_t i = 0; i < kScaleGroup; ++i) quantized[i] = to_fp8(from_bf16(channels[i]) * scale.multiplier);
      if (format == Format::Fp8Ue8m0) {
        scales[group / 4] |= scale.exponent_byte() << group % 4 * 8;
      } else {
        scales[group] = scale.stored;
      }
    }
  }
};

struct Reduce {
  // The sums of one step stay in registers, and all rows are read side by side, which keeps more loads in flight.
  static constexpr uint32_t kWidePairs = 32;
  static constexpr uint32_t kNarrowPairs = 4;
  static constexpr uint32_t kPairsPerLine = 16;
  static constexpr uint32_t kPairsAhead = 256;

  TENSORFERRY_PORTABLE static void run(uint32_t pairs, std::span<const Term> terms, uint32_t* output) {
    size_t first = 0;
    for (; first + kWidePairs <= pairs; first += kWidePairs) step<kWidePairs>(terms, first, output);
    for (; first < pairs; first += kNarrowPairs) step<kNarrowPairs>(terms, first, output);
  }

  // Works on pairs of channels, which need no shuffling to be widened.
  template <size_t kPairs>
  TENSORFERRY_PORTABLE static void step(std::span<const Term> terms, size_t first, uint32_t* output) {
    std::array<float, kPairs> low{};
    std::array<float, kPairs> high{};
    for (const Term term : terms) {
      if (term.row == nullptr) continue;
      const uint32_t* row = reinterpret_cast<const uint32_t*>(term.row) + first;
      for (size_t i = 0; i < kPairs; i += kPairsPerLine) __builtin_prefetch(row + kPairsAhead + i);
      for (size_t i = 0; i < kPairs; ++i) {
        low[i] = __builtin_fmaf(from_bf16(row[i]), term.weight, low[i]);
        high[i] = __builtin_fmaf(with_bits_of<float>(row[i] & 0xffff0000), term.weight, high[i]);
      }
    }
    for (size_t i = 0; i < kPairs; ++i) output[first + i] = to_bf16(low[i]) | to_bf16(high[i]) << 16;
  }
};

}  // namespace

void fan_out_row(const Geometry& geometry, Source source, bool quantize, std::span<const Target> targets,
                 uint32_t scale_stride) {
  if (source.channels == nullptr) return;
  alignas(64) std::array<uint8_t, tensorferry::moe::kMaxHidden> quantized;
  std::array<uint32_t, tensorferry::moe::kMaxHidden / kScaleGroup> scales;
  if (quantize) {
    run_vectorised<Quantize>(geometry, reinterpret_cast<const uint16_t*>(source.channels), quantized.data(),
                             scales.data());
    source = {reinterpret_cast<const std::byte*>(quantized.data()), scales.data()};
  }
  for (const Target& target : targets) {
    if (target.channels == nullptr) continue;
    std::memcpy(target.channels, source.channels, geometry.channel_bytes);
    for (uint64_t word = 0; word < geometry.scale_words; ++word)
      target.scales[word * scale_stride] = source.scales[word];
  }
}

void reduce_row(uint32_t hidden, std::span<const Term> terms, std::byte* output) {
  if (std::any_of(terms.begin(), terms.end(), [](Term term) { return std::isnan(term.weight); })) {
    std::fill_n(reinterpret_cast<uint16_t*>(output), hidden, to_bf16(NAN));
    return;
  }
  run_vectorised<Reduce>(hidden / 2, terms, reinterpret_cast<uint32_t*>(output));
}

}  // namespace tensorferry::detail::moe
