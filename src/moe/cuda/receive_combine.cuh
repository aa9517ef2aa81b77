#pragma once

#include "moe/cuda/reclaim.cuh"
#include "moe/cuda/reduce.cuh"
#include "moe/protocol/combine.h"

// Waits for every active rank, and sums the rows that came back for each of this rank's tokens.
namespace tensorferry::detail::moe::receive_combine {

struct Shared {
  Replies replies;
  Reduction reduction;
};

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

__device__ __forceinline__ void work(const Combine& phase, Shared& shared) {
  const Chunk chunk = chunk_of_terms(phase.geometry);
  const Part part = part_of_block(phase);
  Span left = part.tokens;
  ReturnSlot return_slot = load_return_slot(phase, chunk, left);
  barrier_sync<kPeersSynced>(blockDim.x);
  Source row = row_to_receive<Device>(phase, shared.replies, return_slot);
  await_previous_kernel();

  while (left.begin < left.end) {
    const uint32_t rows = lesser(left.end - left.begin, chunk.most_rows());
    if (chunk.row() < rows) {
      const uint32_t token = left.begin + chunk.row();
      shared.reduction.terms[threadIdx.x] = term_to_receive(phase, return_slot, row, token, chunk.k());
      if (chunk.k() == 0) {
        shared.reduction.outputs[chunk.row()] = phase.out_rows + uint64_t{token} * phase.geometry.sum_bytes();
      }
    }
    sync_workers(phase.group);
    reduce_rows<true>(phase, shared.reduction, chunk, rows, part.slice);
    if ((left.begin += rows) == left.end) break;
    return_slot = load_return_slot(phase, chunk, left);
    row = row_to_receive<Device>(phase, shared.replies, return_slot);
    sync_workers(phase.group);
  }
  if (phase.out_carried_weights != nullptr) {
    for_each_in(share_of_block(), phase.group, phase.tokens * phase.geometry.top_k,
                [&](uint32_t choice) { receive_carried_weight(phase, shared.replies, choice); });
  }
  barrier_arrive<kRowsMoved>(blockDim.x);
}

// This and the next are for the link threads. It returns when the previous kernel has ended.
__device__ __forceinline__ void await_replies(const Combine& phase, Shared& shared, PeerSync<Device>& sync,
                                              DispatchRecord record) {
  const uint32_t peer = peer_of_thread(phase.group);
  const std::byte* peer_buffers = has_peer(phase.group) ? buffers_of<Device>(phase.group, peer) : nullptr;
  sync = await_together(phase.group, sync);
  if (has_peer(phase.group)) {
    shared.replies.messages[peer] = with_expected_rows(phase, sync, record);
    shared.replies.exposed[peer] = find_exposed_results(phase, sync, peer_buffers);
  }
  tell_workers(phase.group);
  await_previous_kernel();
}

// In a whole call, `record_first` records the send phase.
template <class Record = Nothing>
__device__ __forceinline__ void finish(const Combine& phase, const Shared& shared, const PeerSync<Device>& sync,
                                       Record record_first = {}) {
  const uint32_t peer = peer_of_thread(phase.group);
  const auto check = [&] {
    if (!has_peer(phase.group) || !has_exposure_ended(phase.group, sync, shared.replies.exposed[peer])) return;
    const Span tokens = part_of_block(phase).tokens;
    for (uint32_t token = tokens.begin; token < tokens.end; ++token) spoil_sum(phase, token);
  };
  const auto record_all = [&] {
    record_first();
    sync.record_receive(phase.group);
    if constexpr (!std::is_same_v<Record, Nothing>) reclaim_in_call(phase, sync);
  };
  record_and_allow_next(phase.group, record_all);
  finish_reading(phase.group, sync, true, check);
}

__device__ __forceinline__ void run(const Combine& phase) {
  __shared__ Shared shared;
  if (is_worker(phase.group)) return work(phase, shared);
  PeerSync<Device> sync;
  DispatchRecord record;
  if (const uint32_t peer = peer_of_thread(phase.group); has_peer(phase.group)) {
    record = dispatch_record_for<Device>(phase, peer);
    sync = sync_for_receive<Device>(phase, peer, record);
  }
  await_replies(phase, shared, sync, record);
  finish(phase, shared, sync);
}

}  // namespace tensorferry::detail::moe::receive_combine
