// Waits for every active rank, and copies each token from its message to its rows in the output.
#include "moe/cuda/links.cuh"
#include "moe/cuda/spread.cuh"
#include "moe/protocol/dispatch.h"

namespace tensorferry::detail::moe::receive_dispatch {

struct Shared {
  std::array<uint32_t, kMaxExperts> within_expert;
  std::array<uint32_t, kMaxExpertsPerRank + 1> expert_firsts;
  std::array<uint32_t, kMaxRanks + 1> rank_firsts;
  std::array<uint32_t, kMaxRanks> returns;
  std::array<std::byte*, kMaxRanks> messages;
  Spread spread;

  __device__ Placement placement() const { return {rank_firsts.data(), expert_firsts.data(), within_expert.data()}; }
};

// For one whole warp.
__device__ __forceinline__ void place_ranks(const Dispatch& half, Shared& shared) {
  sum_before_each(shared.rank_firsts.data(), half.group.ranks, [&](uint32_t rank) {
    if (rank >= half.group.ranks) return 0U;
    const MessageHeader header = read_header<Device>(half, rank, shared.messages[rank]);
    shared.returns[rank] = header.returns;
    if (blockIdx.x == 0 && rank < half.geometry.ranks && half.out_rank_counts != nullptr) {
      half.out_rank_counts[rank] = header.rows;
    }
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
      if (exists && blockIdx.x == 0) publish_range(half, expert, rank, end - count, count);
      rows = __shfl_sync(kAllLanes, end, kWarp - 1, 1 << lanes.bits);
    }
    if (expert < geometry.experts_per_rank && lanes.k() == 0) {
      shared.expert_firsts[expert] =
          extent_of_expert(geometry, rows) * (geometry.layout == Layout::Packed ? 1 : expert);
    }
  }
}

__device__ __forceinline__ void withhold_all(const Dispatch& half, Shared& shared) {
  meet_workers(half.group);
  if (threadIdx.x <= half.geometry.ranks) shared.rank_firsts[threadIdx.x] = 0;
  if (threadIdx.x < half.geometry.ranks && shared.returns[threadIdx.x] != 0) shared.returns[threadIdx.x] = kWithheld;
#pragma unroll 1
  for (uint32_t index = threadIdx.x; blockIdx.x == 0 && index < half.geometry.experts();
       index += worker_count(half.group)) {
    retract_counts<Device>(half, index);
  }
  meet_workers(half.group);
}

// Every block works this out for itself, and the first one tells the caller.
__device__ __forceinline__ void place_all(const Dispatch& half, Shared& shared) {
  const uint32_t but_last_warp = worker_count(half.group) - kWarp;
  threadIdx.x < but_last_warp ? place_experts(half, shared, but_last_warp) : place_ranks(half, shared);
  meet_workers(half.group);
  if (half.geometry.layout == Layout::Packed) {
    if (threadIdx.x < kWarp) sum_before_each(shared.expert_firsts.data(), half.geometry.experts_per_rank);
    meet_workers(half.group);
  }
  if (!half.counts_only && overflows(half, shared.placement())) withhold_all(half, shared);
}

// For whole warps.
__device__ __forceinline__ void route(const Dispatch& half, Shared& shared, Chunk chunk, Span items) {
  const Geometry& geometry = half.geometry;
  Source source{};
  Target target{};
  if (const uint32_t item = items.begin + chunk.row(); item < items.end && chunk.k() < geometry.top_k) {
    const uint32_t rank = rank_holding(shared.rank_firsts.data(), geometry.ranks, item);
    const uint32_t slot = item - shared.rank_firsts[rank];
    std::byte* sent = shared.messages[rank] + geometry.offset_of(slot);
    const auto choice = with_bits_of<Choice>(load_vector(choices_in(geometry, sent) + chunk.k()));
    target = place_choice(half, shared.placement(), rank, slot, chunk.k(), choice);
    source = source_of_arrival(half, rank, sent, choice.token);
  }
  shared.spread.add(chunk, source, target);
}

__device__ __forceinline__ void deliver(const Dispatch& half, Shared& shared, Span share) {
  const Geometry& geometry = half.geometry;
  const Chunk chunk{geometry.top_k_bits};
  Span raw{0, 0};  // This rank's own tokens, where nobody has quantised them yet.
  if (half.bypass && half.quantizes()) {
    raw = {shared.rank_firsts[half.group.rank], shared.rank_firsts[half.group.rank + 1]};
  }
  for (uint32_t first = share.begin; first < share.end;) {
    const bool is_raw = first >= raw.begin && first < raw.end;
    const uint32_t boundary = is_raw ? raw.end : first < raw.begin ? raw.begin : share.end;
    const uint32_t rows = lesser(lesser(boundary, share.end) - first, chunk.most_rows());
    if (first != share.begin) meet_workers(half.group);
    if (threadIdx.x < round_up(rows << chunk.bits, kWarp)) route(half, shared, chunk, {first, first + rows});
    meet_workers(half.group);
    if (is_raw) {
      spread_rows<true>(half, shared.spread, chunk, rows, half.out_scale_stride());
    } else {
      spread_rows<false>(half, shared.spread, chunk, rows, half.out_scale_stride());
    }
    first += rows;
  }
  if (geometry.has_expert_rows()) return;
  const uint32_t workers = worker_count(half.group);
#pragma unroll 1
  for (uint32_t index = blockIdx.x * workers + threadIdx.x; index < half.capacity * geometry.top_k;
       index += gridDim.x * workers) {
    blank_if_unused(half, shared.rank_firsts.data(), index);
  }
}

__device__ __forceinline__ void work(const Dispatch& half, Shared& shared) {
  const Sharer sharer;
  wait_at<kTurnsTaken>(blockDim.x);
  await_previous_kernel();
  place_all(half, shared);
  pass_by<kRowsPlaced>(blockDim.x);
  if (!half.counts_only) deliver(half, shared, sharer.share_of(shared.rank_firsts[half.geometry.ranks]));
  pass_by<kRowsMoved>(blockDim.x);
}

__device__ __forceinline__ void link(const Dispatch& half, Shared& shared) {
  const uint32_t peer = peer_of_thread(half.group);
  Turn<Device> turn;
  if (has_peer(half.group)) {
    turn = await(half.group, turn_to_receive<Device>(half, peer));
    shared.messages[peer] = turn.message();
    if (turn.message() != nullptr) prefetch(turn.message());
    if (turn.message() != nullptr) prefetch(turn.message() + half.geometry.rows_offset - 1);
  }
  pass_by<kTurnsTaken>(blockDim.x);
  await_previous_kernel();
  wait_at<kRowsPlaced>(blockDim.x);
  conclude(half.group, turn, !half.counts_only, [&] { record_receive(half, turn, shared.returns[peer]); });
}

__device__ __forceinline__ void run(const Dispatch& half) {
  __shared__ Shared shared;
  is_worker(half.group) ? work(half, shared) : link(half, shared);
}

}  // namespace tensorferry::detail::moe::receive_dispatch

TENSORFERRY_KERNEL(tensorferry_receive_dispatch, tensorferry::detail::moe::Dispatch) {
  tensorferry::detail::moe::receive_dispatch::run(half);
}
