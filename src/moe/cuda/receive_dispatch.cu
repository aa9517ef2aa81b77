// Waits for every active rank, and copies each token from its message to its rows in the output.
#include "moe/cuda/links.cuh"
#include "moe/cuda/spread.cuh"
#include "moe/protocol/dispatch.h"

namespace tensorferry::detail::moe::receive_dispatch {

struct Shared {
  std::array<uint32_t, kMaxExperts> within_expert;
  std::array<uint32_t, kMaxExpertsPerRank + 1> expert_firsts;
  std::array<uint32_t, kMaxExpertsPerRank> expert_counts;
  std::array<uint32_t, kMaxRanks + 1> rank_firsts;
  std::array<uint32_t, kMaxRanks> returns;
  std::array<std::byte*, kMaxRanks> messages;
  Spread spread;
  bool has_own_message;

  __device__ Placement placement() const { return {rank_firsts.data(), expert_firsts.data(), within_expert.data()}; }
};

// For one whole warp.
__device__ __forceinline__ void place_ranks(const Dispatch& half, Shared& shared) {
  sum_before_each(shared.rank_firsts.data(), half.group.ranks, [&](uint32_t rank) {
    if (rank >= half.group.ranks) return 0U;
    const MessageHeader header = read_header<Device>(half, rank, shared.messages[rank]);
    shared.returns[rank] = header.returns;
    return header.rows;
  });
}

// For the first `threads`, which are whole warps. Each expert has neighbouring lanes for its ranks.
__device__ __forceinline__ void place_experts(const Dispatch& half, Shared& shared, uint32_t threads) {
  const Geometry& geometry = half.geometry;
  const Chunk lanes{lesser<uint32_t>(kWarp - __clz(geometry.ranks - 1), kWarpBits)};
  const uint32_t first_of_warp = (threadIdx.x - lane_index()) >> lanes.bits;
#pragma unroll 1
  for (uint32_t first = 0; first + first_of_warp < geometry.experts_per_rank; first += threads >> lanes.bits) {
    const uint32_t expert = first + lanes.row();
    uint32_t rows = 0;
#pragma unroll 1
    for (uint32_t rank = lanes.k(); rank - lanes.k() < geometry.ranks; rank += kWarp) {
      const bool exists = expert < geometry.experts_per_rank && rank < geometry.ranks;
      const uint32_t count = exists ? read_count(geometry, shared.messages[rank], expert) : 0;
      const uint32_t end = rows + sum_so_far(count, lanes.bits);
      if (exists) shared.within_expert[expert * geometry.ranks + rank] = end - count;
      rows = __shfl_sync(kAllLanes, end, kWarp - 1, 1 << lanes.bits);
    }
    if (expert < geometry.experts_per_rank && lanes.k() == 0) {
      shared.expert_counts[expert] = rows;
      shared.expert_firsts[expert] =
          extent_of_expert(geometry, rows) * (geometry.layout == Layout::Packed ? 1 : expert);
    }
  }
}

// Every block works this out for itself.
__device__ __forceinline__ void place_all(const Dispatch& half, Shared& shared) {
  const uint32_t but_last_warp = worker_count(half.group) - kWarp;
  threadIdx.x < but_last_warp ? place_experts(half, shared, but_last_warp) : place_ranks(half, shared);
  meet_workers(half.group);
  if (half.geometry.layout != Layout::Packed) return;
  if (threadIdx.x < kWarp) sum_before_each(shared.expert_firsts.data(), half.geometry.experts_per_rank);
  meet_workers(half.group);
}

// This falls to the last workers, which have the least else to do.
__device__ __forceinline__ void publish_counts(const Dispatch& half, const Shared& shared, bool withholds) {
  const Geometry& geometry = half.geometry;
  const uint32_t workers = worker_count(half.group);
#pragma unroll 1
  for (uint32_t cell = workers - 1 - threadIdx.x; cell < geometry.experts(); cell += workers) {
    if (withholds) {
      retract_counts<Device>(half, cell);
      continue;
    }
    const uint32_t expert = divide_small(cell, geometry.ranks);
    const uint32_t rank = cell - expert * geometry.ranks;
    const uint32_t end = rank + 1 < geometry.ranks ? shared.within_expert[cell + 1] : shared.expert_counts[expert];
    publish_range(half, expert, rank, shared.within_expert[cell], end - shared.within_expert[cell]);
    if (expert == 0 && half.out_rank_counts != nullptr) {
      half.out_rank_counts[rank] = shared.rank_firsts[rank + 1] - shared.rank_firsts[rank];
    }
  }
}

// What one worker routes in a chunk.
struct Arrival {
  std::byte* row = nullptr;
  uint32_t rank = 0;
  uint32_t slot = 0;
  uint4 choice{};
};

__device__ __forceinline__ Arrival load_arrival(const Dispatch& half, const Shared& shared, Chunk chunk, Span items) {
  const Geometry& geometry = half.geometry;
  const uint32_t item = items.begin + chunk.row();
  if (chunk.row() >= chunk.most_rows() || item >= items.end || chunk.k() >= geometry.top_k) return {};
  const uint32_t rank = rank_holding(shared.rank_firsts.data(), geometry.ranks, item);
  const uint32_t slot = item - shared.rank_firsts[rank];
  std::byte* row = shared.messages[rank] + geometry.offset_of(slot);
  return {row, rank, slot, load_vector(choices_in(geometry, row) + chunk.k())};
}

// For whole warps.
__device__ __forceinline__ void route(const Dispatch& half, Shared& shared, Chunk chunk, const Arrival& arrival) {
  Source source{};
  Target target{};
  if (arrival.row != nullptr) {
    const auto choice = with_bits_of<Choice>(arrival.choice);
    target = place_choice(half, shared.placement(), arrival.rank, arrival.slot, chunk.k(), choice);
    source = source_of_arrival(half, arrival.rank, arrival.row, choice.token);
  }
  shared.spread.add(chunk, source, target);
}

__device__ __forceinline__ void blank_unused_rows(const Dispatch& half, const Shared& shared, bool withholds) {
  const uint32_t workers = worker_count(half.group);
#pragma unroll 1
  for (uint32_t index = blockIdx.x * workers + threadIdx.x; index < half.capacity * half.geometry.top_k;
       index += gridDim.x * workers) {
    if (withholds || !is_filled(half.geometry, shared.rank_firsts.data(), index)) blank(half, index);
  }
}

__device__ __forceinline__ bool withholds_all(const Dispatch& half, const Shared& shared) {
  return !half.counts_only && overflows(half, shared.placement());
}

__device__ __forceinline__ void work(const Dispatch& half, Shared& shared) {
  const Sharer sharer;
  const Chunk chunk{half.geometry.top_k_bits};
  wait_at<kTurnsTaken>(blockDim.x);
  if (!shared.has_own_message) await_previous_kernel();
  place_all(half, shared);
  pass_by<kRowsPlaced>(blockDim.x);
  const bool withholds = withholds_all(half, shared);
  Span left = sharer.share_of(half.counts_only || withholds ? 0 : shared.rank_firsts[half.geometry.ranks]);
  Arrival arrival = load_arrival(half, shared, chunk, left);
  await_previous_kernel();

  if (blockIdx.x == 0) publish_counts(half, shared, withholds);
  while (left.begin < left.end) {
    const uint32_t rows = lesser(left.end - left.begin, chunk.most_rows());
    if (threadIdx.x < round_up(rows << chunk.bits, kWarp)) route(half, shared, chunk, arrival);
    meet_workers(half.group);
    spread_rows<false>(half, shared.spread, chunk, rows, half.out_scale_stride());
    if ((left.begin += rows) == left.end) break;
    arrival = load_arrival(half, shared, chunk, left);
    meet_workers(half.group);
  }
  if (!half.geometry.has_expert_rows()) blank_unused_rows(half, shared, withholds);
  pass_by<kRowsMoved>(blockDim.x);
}

__device__ __forceinline__ void link(const Dispatch& half, Shared& shared) {
  const uint32_t peer = peer_of_thread(half.group);
  Turn<Device> turn;
  if (has_peer(half.group)) {
    turn = await(half.group, turn_to_receive<Device>(half, peer));
    shared.messages[peer] = turn.message();
    if (peer == half.group.rank) shared.has_own_message = turn.sees_own_flag(half.group);
  }
  pass_by<kTurnsTaken>(blockDim.x);
  await_previous_kernel();
  wait_at<kRowsPlaced>(blockDim.x);
  conclude(half.group, turn, !half.counts_only, [&] {
    record_receive(half, turn,
                   shared.returns[peer] != 0 && withholds_all(half, shared) ? kWithheld : shared.returns[peer]);
  });
}

__device__ __forceinline__ void run(const Dispatch& half) {
  __shared__ Shared shared;
  is_worker(half.group) ? work(half, shared) : link(half, shared);
}

}  // namespace tensorferry::detail::moe::receive_dispatch

TENSORFERRY_KERNEL(tensorferry_receive_dispatch, tensorferry::detail::moe::Dispatch) {
  tensorferry::detail::moe::receive_dispatch::run(half);
}
