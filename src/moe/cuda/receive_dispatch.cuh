#pragma once

#include "moe/cuda/fan_out.cuh"
#include "moe/cuda/reclaim.cuh"
#include "moe/cuda/wait_kernel.cuh"
#include "moe/protocol/dispatch.h"

// Waits for every active rank, and copies each token from its message to its rows in the output.
namespace tensorferry::detail::moe::receive_dispatch {

struct Shared {
  std::array<uint32_t, kMaxExperts> within_expert;
  std::array<uint32_t, kMaxExpertsPerRank + 1> expert_firsts;
  std::array<uint32_t, kMaxExpertsPerRank> expert_counts;
  FanOut fan_out;
  bool has_own_message;

  __device__ Placement placement(const PeerRows* peers) const {
    return {peers, expert_firsts.data(), within_expert.data()};
  }
};

// L2 keeps the sources rather than the output, which is larger. Several ranks read the same exposed row.
struct OutputSegment : CopySegment {
  __device__ static void move(const Phase& phase, const Source& source, RowTargets to, uint32_t segment) {
    CopySegment::move<true>(phase, source, to, segment);
  }
};

// Each expert has neighbouring lanes for its ranks.
__device__ __forceinline__ void count_experts(const Dispatch& phase, Shared& shared, const PeerRows* peers) {
  const Geometry& geometry = phase.geometry;
  const uint32_t threads = worker_count();
  const Chunk lanes{lesser(bit_width(geometry.ranks - 1), kWarpBits)};
  const uint32_t first_of_warp = (threadIdx.x - lane_index()) >> lanes.bits;
#pragma unroll 1
  for (uint32_t first = 0; first + first_of_warp < geometry.experts_per_rank; first += threads >> lanes.bits) {
    const uint32_t expert = first + lanes.row();
    uint32_t rows = 0;
#pragma unroll 1
    for (uint32_t rank = lanes.k(); rank - lanes.k() < geometry.ranks; rank += kWarp) {
      const bool exists = expert < geometry.experts_per_rank && rank < geometry.ranks;
      const uint32_t count = exists ? read_count(geometry, peers[rank].message, expert) : 0;
      const uint32_t end = rows + inclusive_sum(count, lanes.bits);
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

// For all workers. Every block that needs this works it out for itself.
__device__ __forceinline__ void place_experts(const Dispatch& phase, Shared& shared, const PeerRows* peers) {
  count_experts(phase, shared, peers);
  sync_workers();
  if (phase.geometry.layout != Layout::Packed) return;
  if (threadIdx.x < kWarp) exclusive_sum(shared.expert_firsts.data(), phase.geometry.experts_per_rank);
  sync_workers();
}

// The last workers do this, since they have the least else to do.
__device__ __forceinline__ void publish_counts(const Dispatch& phase, const Shared& shared, const PeerRows* peers,
                                               bool withholds) {
  const Geometry& geometry = phase.geometry;
  const uint32_t workers = worker_count();
#pragma unroll 1
  for (uint32_t cell = workers - 1 - threadIdx.x; cell < geometry.experts(); cell += workers) {
    if (withholds) {
      retract_counts<Device>(phase, cell);
      continue;
    }
    const uint32_t expert = divide_small(cell, geometry.ranks);
    const uint32_t rank = cell - expert * geometry.ranks;
    const uint32_t end = rank + 1 < geometry.ranks ? shared.within_expert[cell + 1] : shared.expert_counts[expert];
    publish_range(phase, expert, rank, shared.within_expert[cell], end - shared.within_expert[cell]);
    if (rank + 1 == geometry.ranks) count_load<Device>(phase, expert, end);
    if (expert == 0 && phase.out_rank_counts != nullptr) {
      phase.out_rank_counts[rank] = rows_from(peers, rank);
    }
  }
}

// What one worker routes in a chunk.
struct Arrival {
  std::byte* row = nullptr;
  uint32_t rank = 0;
  uint32_t message_row = 0;
  uint4 choice{};
};

__device__ __forceinline__ Arrival load_arrival(const Dispatch& phase, const PeerRows* peers, Chunk chunk, Span items) {
  const Geometry& geometry = phase.geometry;
  const uint32_t item = items.begin + chunk.row();
  if (chunk.row() >= chunk.most_rows() || item >= items.end || chunk.k() >= geometry.top_k) return {};
  const uint32_t rank = rank_holding(peers, geometry.ranks, item);
  const uint32_t message_row = item - peers[rank].first;
  std::byte* row = peers[rank].message + geometry.offset_of(message_row);
  return {row, rank, message_row, load_vector(choices_in(geometry, row) + chunk.k())};
}

// For whole warps.
__device__ __forceinline__ void route(const Dispatch& phase, Shared& shared, const PeerRows* peers, Chunk chunk,
                                      const Arrival& arrival) {
  Source source{};
  Target target{};
  if (arrival.row != nullptr) {
    const auto choice = with_bits_of<Choice>(arrival.choice);
    target =
        place_choice(phase, shared.placement(peers), arrival.rank, arrival.message_row, arrival.row, chunk.k(), choice);
    source = source_of_arrival(phase, peers, arrival.rank, arrival.row, choice.token);
  }
  shared.fan_out.add(chunk, source, target);
}

// By the last workers too.
__device__ __forceinline__ void clear_unused_rows(const Dispatch& phase, const PeerRows* peers, bool withholds) {
  const uint32_t workers = worker_count();
#pragma unroll 1
  for (uint32_t row = (workers - 1 - threadIdx.x) * gridDim.x + blockIdx.x; row < rows_to_look_at(phase);
       row += workers * gridDim.x) {
    if (withholds || !is_filled(phase, peers, row)) clear_choices(phase, row);
  }
}

__device__ __forceinline__ void work(const Dispatch& phase, Shared& shared, const PeerRows* peers) {
  const Partitioner partitioner;
  const Chunk chunk{phase.geometry.top_k_bits};
  barrier_sync<kPeersSynced>(blockDim.x);
  if (phase.has_wait_kernel || !shared.has_own_message) await_previous_kernel();
  Span left = partitioner.share_of(tokens_to_deliver(phase, peers));
  Arrival arrival = load_arrival(phase, peers, chunk, left);  // It is on its way while the counts are.
  if (phase.geometry.has_expert_rows() || blockIdx.x == 0) place_experts(phase, shared, peers);
  if (may_overflow(phase.geometry) && !phase.has_wait_kernel) barrier_arrive<kRowsPlaced>(blockDim.x);
  const bool withholds = overflows(phase, shared.placement(peers));
  if (withholds) left = {};
  await_previous_kernel();

  if (blockIdx.x == 0) publish_counts(phase, shared, peers, withholds);
  while (left.begin < left.end) {
    const uint32_t rows = lesser(left.end - left.begin, chunk.most_rows());
    if (threadIdx.x < round_up(rows << chunk.bits, kWarp)) route(phase, shared, peers, chunk, arrival);
    sync_workers();
    fan_out_rows<OutputSegment>(phase, shared.fan_out, chunk, rows);
    if ((left.begin += rows) == left.end) break;
    arrival = load_arrival(phase, peers, chunk, left);
    sync_workers();
  }
  clear_unused_rows(phase, peers, withholds);
  barrier_arrive<kRowsMoved>(blockDim.x);
}

// For the link warp. This rank's own message is complete in a whole call, and otherwise once its flag is seen or the
// previous kernel has ended.
template <bool kIsWholeCall>
__device__ __forceinline__ void await_messages(const Dispatch& phase, Shared& shared, PeerSync<Device>& sync) {
  const bool is_own = lane_index() == phase.group.rank;
  const bool own_flag_may_come = !kIsWholeCall && __ballot_sync(kAllLanes, sync.is_waiting()) != 0;
  if (is_own && own_flag_may_come) sync.look_for_own_flag(phase.group, phase.geometry.tag);
  look_together(sync);
  const bool has_own_message = is_own && (kIsWholeCall || sync.stop_looking_for_own_flag());
  if (has_own_message) sync.read_header();
  sync = await(phase.group, sync);
  __syncwarp();
  if (!is_own) return;
  shared.has_own_message = has_own_message;
  if (has_own_message) return;
  await_previous_kernel();
  sync.read_header();
}

// An owner that has ended the link takes no results, so wrong rows reach no sum.
__device__ __forceinline__ void check_exposure(const Dispatch& phase, const PeerRows* peers,
                                               const PeerSync<Device>& sync) {
  if (!phase.counts_only) has_exposure_ended(phase.group, sync, peers[sync.peer()].exposed);
}

// In a whole call, `record_first` records the send phase.
template <bool kIsWholeCall, class Record = Nothing>
__device__ __forceinline__ void link(const Dispatch& phase, Shared& shared, BlockPeers& peers, PeerStep<Device> step,
                                     Record record_first = {}) {
  await_messages<kIsWholeCall>(phase, shared, step.sync);
  describe_peers<DispatchReceive>(phase, step, peers);
  if (may_overflow(phase.geometry)) barrier_sync<kRowsPlaced>(blockDim.x);
  record_and_allow_next(phase.group, [&] {
    record_first();
    record_receive(phase, step.sync, shared.placement(peers.data()));
    if constexpr (kIsWholeCall) reclaim_in_call(phase, step.sync);
  });
  finish_reading(phase.group, step.sync, !phase.counts_only, [&] {
    if (has_peer(phase.group)) check_exposure(phase, peers.data(), step.sync);
  });
}

__device__ __forceinline__ void run(const Dispatch& phase) {
  __shared__ Shared shared;
  const auto finish = [&](const PeerStep<Device>& step, const PeerRows* peers) {
    record_receive(phase, step.sync, shared.placement(peers));
    check_exposure(phase, peers, step.sync);
    if (!phase.counts_only) step.sync.return_credit();
  };
  run_phase(
      phase, [&](const PeerRows* peers) { work(phase, shared, peers); },
      [&](BlockPeers& peers) { link<false>(phase, shared, peers, begin_step<DispatchReceive>(phase)); }, finish);
}

}  // namespace tensorferry::detail::moe::receive_dispatch
