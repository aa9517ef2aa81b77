#pragma once

#include "moe/cuda/reclaim.cuh"
#include "moe/cuda/reduce.cuh"
#include "moe/cuda/wait_kernel.cuh"
#include "moe/protocol/combine.h"

// Waits for every active rank, and sums the rows that came back for each of this rank's tokens.
namespace tensorferry::detail::moe::receive_combine {

// What a block sums. One SM takes microseconds for a token, so blocks that outnumber the tokens share their channels.
struct Part {
  Span tokens;
  Share slice;
};

__device__ __forceinline__ Part part_of_block(const Combine& phase) {
  if (phase.tokens == 0 || 2 * phase.tokens > gridDim.x) return {Partitioner().share_of(phase.tokens), {0, 1}};
  const uint32_t slices = divide_small(gridDim.x, phase.tokens);
  const uint32_t token = divide_small(blockIdx.x, slices);
  return {{token, token < phase.tokens ? token + 1 : token}, {blockIdx.x - token * slices, slices}};
}

__device__ __forceinline__ ReturnSlot load_return_slot(const Combine& phase, Chunk chunk, Span tokens) {
  const bool is_row = chunk.row() < lesser(tokens.end - tokens.begin, chunk.most_rows());
  if (!is_row || chunk.k() >= phase.geometry.top_k) return {};
  const uint32_t choice = (tokens.begin + chunk.row()) * phase.geometry.top_k + chunk.k();
  if (phase.weights != nullptr) prefetch(phase.weights + choice);
  return {Device::load(&phase.routing.return_slots[choice].bits)};
}

// The memory is idle while the block waits for its peers, and this rank's own results are known before theirs. In the
// expert-major layout a token may have top_k of them, and prefetching those of a second token is slower.
//
// The wait has yet to show that the routing is valid. So this checks its numbers, in the layouts whose size is fixed.
__device__ __forceinline__ void prefetch_own_results(const Combine& phase, Chunk chunk, ReturnSlot slot) {
  const Geometry& geometry = phase.geometry;
  const bool is_rank_major = geometry.layout == Layout::RankMajor;
  if (!is_rank_major && (geometry.layout != Layout::ExpertMajor || chunk.row() != 0)) return;
  if (!phase.bypasses(slot.rank()) || slot.row() >= geometry.max_returns) return;
  const auto row = static_cast<uint32_t>(result_for<Device>(phase, slot.rank(), slot.row()).row);
  const uint32_t rows = geometry.rows_per_expert() * (is_rank_major ? 1 : geometry.experts_per_rank);
  if (row < rows) prefetch_row(phase.row_of(row), geometry.channel_bytes);
}

__device__ __forceinline__ void work(const Combine& phase, Reduction& reduction, const PeerRows* peers) {
  const Chunk chunk = chunk_of_terms(phase.geometry);
  const Part part = part_of_block(phase);
  Span left = part.tokens;
  ReturnSlot return_slot = load_return_slot(phase, chunk, left);
  if (return_slot.exists() && part.slice.index == 0) prefetch_own_results(phase, chunk, return_slot);
  barrier_sync<kPeersSynced>(blockDim.x);
  Source row = row_to_receive<Device>(phase, peers, return_slot);
  await_previous_kernel();

  while (left.begin < left.end) {
    const uint32_t rows = lesser(left.end - left.begin, chunk.most_rows());
    if (chunk.row() < rows) {
      const uint32_t token = left.begin + chunk.row();
      reduction.terms[threadIdx.x] = term_to_receive(phase, return_slot, row, token, chunk.k());
      if (chunk.k() == 0) {
        reduction.outputs[chunk.row()] = phase.out_rows + uint64_t{token} * phase.geometry.sum_bytes();
      }
    }
    sync_workers();
    reduce_rows<true>(phase, reduction, chunk, rows, part.slice);
    if ((left.begin += rows) == left.end) break;
    return_slot = load_return_slot(phase, chunk, left);
    row = row_to_receive<Device>(phase, peers, return_slot);
    sync_workers();
  }
  if (phase.out_carried_weights != nullptr) {
    for_each_in(share_of_block(), phase.tokens * phase.geometry.top_k,
                [&](uint32_t choice) { receive_carried_weight(phase, peers, choice); });
  }
  barrier_arrive<kRowsMoved>(blockDim.x);
}

// For the link warp. It returns when the previous kernel has ended.
__device__ __forceinline__ void await_replies(const Combine& phase, BlockPeers& peers, PeerStep<Device>& step) {
  step.sync = await_together(phase.group, step.sync);
  describe_peers<CombineReceive>(phase, step, peers);
}

__device__ __forceinline__ void check_exposure(const Combine& phase, const PeerRows* peers,
                                               const PeerSync<Device>& sync, Span tokens) {
  if (!has_exposure_ended(phase.group, sync, peers[sync.peer()].exposed)) return;
  for (uint32_t token = tokens.begin; token < tokens.end; ++token) spoil_sum(phase, token);
}

// For the link warp. In a whole call, `record_first` records the send phase.
template <class Record = Nothing>
__device__ __forceinline__ void finish(const Combine& phase, const BlockPeers& peers, const PeerStep<Device>& step,
                                       Record record_first = {}) {
  record_and_allow_next(phase.group, [&] {
    record_first();
    record_receive(phase, step);
    if constexpr (!std::is_same_v<Record, Nothing>) reclaim_in_call(phase, step.sync);
  });
  finish_reading(phase.group, step.sync, true, [&] {
    if (peers[lane_index()].is_exposed(phase.group))
      check_exposure(phase, peers.data(), step.sync, part_of_block(phase).tokens);
  });
}

__device__ __forceinline__ void run(const Combine& phase) {
  __shared__ Reduction reduction;
  const auto link = [&](BlockPeers& peers) {
    PeerStep<Device> step = begin_step<CombineReceive>(phase);
    await_replies(phase, peers, step);
    finish(phase, peers, step);
  };
  const auto finish_for_all = [&](const PeerStep<Device>& step, const PeerRows* peers) {
    record_receive(phase, step);
    check_exposure(phase, peers, step.sync, {0, phase.tokens});
    step.sync.return_credit();
  };
  run_phase(
      phase, [&](const PeerRows* peers) { work(phase, reduction, peers); }, link, finish_for_all);
}

}  // namespace tensorferry::detail::moe::receive_combine
