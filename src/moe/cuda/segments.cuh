#pragma once

#include "moe/cuda/encodings.cuh"
#include "moe/protocol/scales.h"

// What a whole warp does to one segment of one row: it reads it once, and writes it to all the row's targets.
namespace tensorferry::detail::moe {

inline constexpr uint32_t kVectorsPerLane = 4;

struct RowTargets {
  const Target* targets;
  uint32_t count;
};

// Each of these has the number of a row's segments, and move() for one of them.
struct CopySegment {
  static constexpr uint32_t kBytes = kWarp * kVectorsPerLane * kVectorBytes;

  __device__ static uint32_t count(const Geometry& geometry) { return divide_up(geometry.channel_bytes, kBytes); }

  // L2 keeps either the source or the targets for longer.
  template <bool kKeepsSource = false>
  __device__ static void move(const Phase& phase, const Source& source, RowTargets to, uint32_t segment) {
    const uint32_t bytes = phase.geometry.channel_bytes;
    const uint32_t first = segment * kBytes + lane_index() * kVectorBytes;
    std::array<uint4, kVectorsPerLane> vectors{};
#pragma unroll
    for (uint32_t i = 0; i < kVectorsPerLane; ++i) {
      const uint32_t at = first + i * kWarp * kVectorBytes;
      if (at >= bytes) continue;
      vectors[i] = kKeepsSource ? load_shared_vector(source.channels + at) : load_vector(source.channels + at);
    }
    // One word for each lane goes with the channels, which covers FP8. Any other scales follow.
    const ScaleCopy& copy = phase.scale_copy;
    uint32_t index = segment * kWarp + lane_index();
    const bool has_word = copy.unit == 4 && index < copy.count;
    const uint32_t word = has_word ? *reinterpret_cast<const uint32_t*>(source.scales + index * copy.source_step) : 0;
#pragma unroll 2
    for (uint32_t k = 0; k < to.count; ++k) {
      const Target target = to.targets[k];
#pragma unroll
      for (uint32_t i = 0; i < kVectorsPerLane; ++i) {
        const uint32_t at = first + i * kWarp * kVectorBytes;
        if (at >= bytes) continue;
        kKeepsSource ? stream_vector(target.channels + at, vectors[i]) : store_vector(target.channels + at, vectors[i]);
      }
      if (has_word) *scale_word(copy, target, index) = word;
    }
    const uint32_t step = count(phase.geometry) * kWarp;
#pragma unroll 1
    for (index += has_word ? step : 0; index < copy.count; index += step) {
      const uint32_t scale = load_scale(copy, source, index);
#pragma unroll 1
      for (uint32_t k = 0; k < to.count; ++k) store_scale(copy, to.targets[k], index, scale);
    }
  }

  // For a row that has no source.
  __device__ static void fill(const Phase& phase, uint32_t word, RowTargets to, uint32_t segment) {
    const uint32_t end = lesser((segment + 1) * kBytes, phase.geometry.channel_bytes);
#pragma unroll 1
    for (uint32_t k = 0; k < to.count; ++k) {
#pragma unroll 1
      for (uint32_t at = segment * kBytes + lane_index() * kVectorBytes; at < end; at += kWarp * kVectorBytes) {
        store_vector(to.targets[k].channels + at, {word, word, word, word});
      }
#pragma unroll 1
      for (uint32_t i = segment * kWarp + lane_index(); i < phase.scale_copy.count;
           i += count(phase.geometry) * kWarp) {
        store_scale(phase.scale_copy, to.targets[k], i, word);
      }
    }
  }
};

// A lane quantises 16 BF16 channels. The targets are rows of messages.
struct QuantizedSegment {
  static constexpr uint32_t kLaneChannels = 16;

  __device__ static uint32_t count(const Geometry& geometry) {
    return divide_up(geometry.hidden, kWarp * kLaneChannels);
  }
  __device__ static uint32_t first_channel(uint32_t segment) {
    return (segment * kWarp + lane_index()) * kLaneChannels;
  }

  __device__ static std::array<uint32_t, kLaneChannels / 2> load_pairs(const Source& source, uint32_t first,
                                                                       bool inside) {
    uint4 low{};
    uint4 high{};
    if (inside) {
      low = load_vector(source.channels + 2 * first);
      high = load_vector(source.channels + 2 * first + kVectorBytes);
    }
    return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  }
};

// A segment has four groups, or one word of exponents.
struct Fp8Segment : QuantizedSegment {
  __device__ static void move(const Phase& phase, const Source& source, RowTargets to, uint32_t segment) {
    constexpr uint32_t kGroupLanes = kScaleGroup / kLaneChannels;
    const Geometry& geometry = phase.geometry;
    const uint32_t first = first_channel(segment);
    const bool inside = first < geometry.hidden;
    const auto pairs = load_pairs(source, first, inside);
    std::array<float, kLaneChannels> values;
#pragma unroll
    for (uint32_t i = 0; i < values.size(); ++i) {
      values[i] = with_bits_of<float>(i % 2 == 0 ? pairs[i / 2] << 16 : pairs[i / 2] & 0xffff0000);
    }
    const Scale scale = scale_for(largest_in_group(values), geometry.format);
    const auto quad = [&](uint32_t index) { return to_fp8_quad(values, index, scale.multiplier); };
    const uint4 quantized{quad(0), quad(1), quad(2), quad(3)};

    uint32_t stored = scale.stored;
    uint32_t word = first / kScaleGroup;
    bool has_scale = inside && lane_index() % kGroupLanes == 0;
    if (geometry.format == Format::Fp8Ue8m0) {
      stored = inside ? scale.exponent_byte() << lane_index() / kGroupLanes * 8 : 0;
      stored |= __shfl_xor_sync(kAllLanes, stored, kGroupLanes);
      stored |= __shfl_xor_sync(kAllLanes, stored, 2 * kGroupLanes);
      word = segment;
      has_scale = lane_index() == 0;
    }
#pragma unroll 4
    for (uint32_t k = 0; k < to.count; ++k) {
      const Target target = to.targets[k];
      if (inside) store_vector(target.channels + first, quantized);
      if (has_scale) reinterpret_cast<uint32_t*>(target.scales)[word] = stored;
    }
  }
};

// A lane has one group.
struct Nvfp4Segment : QuantizedSegment {
  __device__ static void move(const Phase& phase, const Source& source, RowTargets to, uint32_t segment) {
    static_assert(kLaneChannels == kFp4Group);
    const uint32_t first = first_channel(segment);
    if (first >= phase.geometry.hidden) return;
    const Fp4Group group = to_fp4_group(load_pairs(source, first, true), *phase.input.global_scale);
#pragma unroll 2
    for (uint32_t k = 0; k < to.count; ++k) {
      const Target target = to.targets[k];
      store_half_vector(target.channels + first / 2, {group.values[0], group.values[1]});
      target.scales[first / kFp4Group] = static_cast<std::byte>(group.scale);
    }
  }
};

}  // namespace tensorferry::detail::moe
