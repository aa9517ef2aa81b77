#pragma once

#include <type_traits>

#include "moe/cuda/encodings.cuh"

// Sums weighted rows in FP32, in the order of their terms, and rounds once.
namespace tensorferry::detail::moe {

struct Reduction {
  std::array<std::byte*, kChunkRows> outputs;
  std::array<Term, kChunkChoices> terms;
};

inline constexpr uint32_t kTermBits = 3;
inline constexpr uint32_t kTermsInFlight = 1U << kTermBits;

// Each row has whole batches of terms, of which those beyond top_k must be empty.
__device__ __forceinline__ Chunk chunk_of_terms(const Geometry& geometry) {
  return {geometry.top_k_bits < kTermBits ? kTermBits : geometry.top_k_bits};
}

template <class Encoding>
__device__ __forceinline__ void add_channels(typename Encoding::Values& sums, const typename Encoding::Bits& bits,
                                             float weight) {
#pragma unroll
  for (uint32_t i = 0; i < Encoding::kChannels / 2; ++i) {
    const std::array<float, 2> pair = Encoding::pair(bits, i);
    sums[2 * i] = fmaf(pair[0], weight, sums[2 * i]);
    sums[2 * i + 1] = fmaf(pair[1], weight, sums[2 * i + 1]);
  }
}

template <class Encoding>
__device__ __forceinline__ void add_terms(typename Encoding::Values& sums, const Geometry& geometry, const Term* terms,
                                          uint32_t channel) {
#pragma unroll 1
  for (uint32_t first = 0; first < geometry.top_k; first += kTermsInFlight) {
    std::array<typename Encoding::Bits, kTermsInFlight> loaded{};
#pragma unroll
    for (uint32_t k = 0; k < kTermsInFlight; ++k) {
      if (terms[first + k].row != nullptr) loaded[k] = Encoding::load(terms[first + k], channel);
    }
#pragma unroll
    for (uint32_t k = 0; k < kTermsInFlight; ++k) add_channels<Encoding>(sums, loaded[k], terms[first + k].weight);
  }
}

// The biases lie as the phase's output does.
template <class Encoding>
__device__ __forceinline__ void add_biases(typename Encoding::Values& sums, const Combine& phase,
                                           const std::byte* output, uint32_t channel) {
#pragma unroll 1
  for (uint32_t i = 0; i < phase.biases.size(); ++i) {
    const std::byte* bias = i == 0 ? phase.biases[0] : phase.biases[1];  // An index would keep the phase in memory.
    if (bias == nullptr) return;
    add_channels<Encoding>(sums, Encoding::load({bias + (output - phase.out_rows), 1, 0}, channel), 1);
  }
}

template <class From, class To, bool kIsBiased>
__device__ __forceinline__ void reduce_as(const Combine& phase, const Reduction& reduction, Chunk chunk, uint32_t rows,
                                          Share slice) {
  constexpr uint32_t kSegment = kWarp * From::kChannels;
  const Geometry& geometry = phase.geometry;
  const uint32_t segments = divide_up(geometry.hidden, kSegment);
#pragma unroll 1
  for (uint32_t unit = threadIdx.x / kWarp * slice.count + slice.index; unit < rows * segments;
       unit += worker_count() / kWarp * slice.count) {
    const uint32_t row = divide_small(unit, segments);
    const uint32_t channel = (unit - row * segments) * kSegment + lane_index() * From::kChannels;
    typename From::Values sums{};
    if (channel < geometry.hidden) {
      if constexpr (kIsBiased) add_biases<To>(sums, phase, reduction.outputs[row], channel);
      add_terms<From>(sums, geometry, &reduction.terms[row << chunk.bits], channel);
    }
    To::store(geometry, reduction.outputs[row], channel, sums);
  }
}

// A send phase sums results into the rows of its messages, and a receive phase sums such rows into the output.
// `slice` is this block's share of the rows' channels.
template <bool kReceives>
__device__ __forceinline__ void reduce_rows(const Combine& phase, const Reduction& reduction, Chunk chunk,
                                            uint32_t rows, Share slice) {
  const Geometry& geometry = phase.geometry;
  if (geometry.format == Format::Fp8) {
    using From = std::conditional_t<kReceives, Fp8Encoding, Bf16Encoding>;
    using To = std::conditional_t<kReceives, Bf16Encoding, Fp8Encoding>;
    reduce_as<From, To, kReceives>(phase, reduction, chunk, rows, slice);
  } else if (geometry.result_type == ResultType::Fp16) {
    reduce_as<Fp16Encoding, Fp16Encoding, kReceives>(phase, reduction, chunk, rows, slice);
  } else if (geometry.result_type == ResultType::Fp32) {
    reduce_as<Fp32Encoding, Fp32Encoding, kReceives>(phase, reduction, chunk, rows, slice);
  } else if (kReceives && phase.biases[0] != nullptr) {
    reduce_as<Bf16Encoding, Bf16Encoding, true>(phase, reduction, chunk, rows, slice);
  } else {
    reduce_as<Bf16Encoding, Bf16Encoding, false>(phase, reduction, chunk, rows, slice);
  }
}

}  // namespace tensorferry::detail::moe
