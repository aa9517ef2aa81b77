#pragma once

#include "moe/cuda/segments.cuh"

// Reads each row of a chunk once and writes it to all its targets. A warp takes one segment of one row at a time.
namespace tensorferry::detail::moe {

struct FanOut {
  std::array<Source, kChunkRows> sources;
  std::array<uint32_t, kChunkRows> target_counts;
  std::array<Target, kChunkChoices> targets;

  // For whole warps, in which each thread brings one target or none.
  __device__ void add(Chunk chunk, Source source, Target target) {
    const uint32_t present = chunk.vote(target.channels != nullptr) << (kWarp - (1U << chunk.bits));
    const uint32_t earlier = __popc(present & bits_below(kWarp - (1U << chunk.bits) + chunk.k()));
    if (target.channels != nullptr) targets[threadIdx.x - chunk.k() + earlier] = target;
    if (chunk.k() != 0) return;
    sources[chunk.row()] = source;
    target_counts[chunk.row()] = __popc(present);
  }
};

template <class Segment>
__device__ __forceinline__ void fan_out_rows(const Phase& phase, const FanOut& fan_out, Chunk chunk, uint32_t rows) {
  const uint32_t segments = Segment::count(phase.geometry);
#pragma unroll 1
  for (uint32_t unit = threadIdx.x / kWarp; unit < rows * segments; unit += worker_count() / kWarp) {
    const uint32_t row = divide_small(unit, segments);
    const Source source = fan_out.sources[row];
    const RowTargets to{&fan_out.targets[row << chunk.bits], fan_out.target_counts[row]};
    if (to.count != 0) Segment::move(phase, source, to, unit - row * segments);
  }
}

// For the send phases of a dispatch.
__device__ __forceinline__ void fan_out_tokens(const Phase& phase, const FanOut& fan_out, Chunk chunk, uint32_t rows) {
  if (phase.input.conversion == Conversion::None) {
    fan_out_rows<CopySegment>(phase, fan_out, chunk, rows);
  } else if (phase.input.conversion == Conversion::ToFp8) {
    fan_out_rows<Fp8Segment>(phase, fan_out, chunk, rows);
  } else {
    fan_out_rows<Nvfp4Segment>(phase, fan_out, chunk, rows);
  }
}

}  // namespace tensorferry::detail::moe
