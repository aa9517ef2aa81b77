#pragma once

#include "moe/cuda/block.cuh"
#include "moe/protocol/dispatch.h"

// Which of this rank's tokens go to which rank. Every block of a rank-major dispatch works that out for all tokens,
// which is quicker than waiting for another block.
namespace tensorferry::detail::moe::rank_major {

struct alignas(8) Pick {
  int16_t expert;
  uint8_t rank;     // kWarp if there is no expert.
  bool opens_rank;  // It is the token's first choice on that rank.
  float weight;
};

struct Tokens {
  std::array<uint32_t, kMostRankMajorExperts> expert_counts;
  std::array<Pick, kMostRankMajorChoices> picks;        // 1 << top_k_bits for each token.
  std::array<uint32_t, kMostRankMajorTokens> ranks_of;  // A bit for each rank.
  uint32_t own_count;                                   // Of the tokens that stay on this rank.

  // These two are for all workers, with a barrier after each.
  __device__ void clear(const Dispatch& phase) {
    if (threadIdx.x == 0) own_count = 0;
    for_each_in({0, 1}, phase.geometry.experts(), [&](uint32_t expert) { expert_counts[expert] = 0; });
  }

  __device__ void read(const Dispatch& phase) {
    constexpr uint32_t kLoadsInFlight = 3;
    const Geometry& geometry = phase.geometry;
    const Chunk chunk{geometry.top_k_bits};
    const uint32_t step = worker_count() >> chunk.bits;
    const uint32_t in_warp = lane_index() >> chunk.bits;
#pragma unroll 1
    for (uint32_t first = chunk.row(); first - in_warp < phase.tokens; first += kLoadsInFlight * step) {
      std::array<RawId, kLoadsInFlight> ids;
      std::array<float, kLoadsInFlight> weights{};
#pragma unroll
      for (uint32_t i = 0; i < kLoadsInFlight; ++i) {
        const uint32_t token = first + i * step;
        if (token >= phase.tokens || chunk.k() >= geometry.top_k) continue;
        ids[i] = load_id(phase, token * geometry.top_k + chunk.k());
        if (phase.weights != nullptr) weights[i] = phase.weights[token * geometry.top_k + chunk.k()];
      }
#pragma unroll
      for (uint32_t i = 0; i < kLoadsInFlight; ++i) {
        if (first + i * step - in_warp < phase.tokens) add(phase, chunk, first + i * step, ids[i], weights[i]);
      }
    }
  }

 private:
  // For whole warps.
  __device__ void add(const Dispatch& phase, Chunk chunk, uint32_t token, RawId id, float weight) {
    const int32_t expert = expert_for<Device>(phase, id);
    const uint32_t rank = expert < 0 ? kWarp : phase.geometry.rank_of(expert);
    const uint32_t own = expert < 0 ? 0 : 1U << rank;
    if (expert >= 0) atomicAdd(&expert_counts[expert], 1U);
    uint32_t earlier = __shfl_up_sync(kAllLanes, own, 1);
    if (chunk.k() == 0) earlier = 0;
#pragma unroll 1
    for (uint32_t distance = 1; distance >> chunk.bits == 0; distance *= 2) {
      const uint32_t lower = __shfl_up_sync(kAllLanes, earlier, distance);
      if (chunk.k() >= distance) earlier |= lower;
    }
    if (token >= phase.tokens) return;
    const bool opens_rank = (own & ~earlier) != 0;
    if (opens_rank && rank == phase.group.rank) atomicAdd(&own_count, 1U);
    picks[(token << chunk.bits) + chunk.k()] = {static_cast<int16_t>(expert), static_cast<uint8_t>(rank), opens_rank,
                                                weight};
    if (chunk.k() == bits_below(chunk.bits)) ranks_of[token] = earlier | own;
  }
};

// The tokens that go to one rank, and their rows in its message. All of it is for whole warps: lane n holds what is
// known of tokens 32 n and up.
class TokensForRank {
 public:
  static constexpr uint32_t kNoRow = ~0U;

  __device__ TokensForRank(const Dispatch& phase, const Tokens& tokens, uint32_t rank) {
#pragma unroll 1
    for (uint32_t token = lane_index(); token - lane_index() < phase.tokens; token += kWarp) {
      const uint32_t members =
          __ballot_sync(kAllLanes, token < phase.tokens && (tokens.ranks_of[token] >> rank & 1) != 0);
      if (token / kWarp == lane_index()) {
        members_ = members;
        first_row_ = count_;
      }
      count_ += __popc(members);
    }
  }

  __device__ uint32_t count() const { return count_; }

  __device__ uint32_t row_of(uint32_t token) const {
    const uint32_t members = __shfl_sync(kAllLanes, members_, token / kWarp);
    const uint32_t row =
        __shfl_sync(kAllLanes, first_row_, token / kWarp) + __popc(members & bits_below(token % kWarp));
    return (members >> token % kWarp & 1) != 0 ? row : kNoRow;
  }

 private:
  uint32_t members_ = 0;
  uint32_t first_row_ = 0;
  uint32_t count_ = 0;
};

}  // namespace tensorferry::detail::moe::rank_major
