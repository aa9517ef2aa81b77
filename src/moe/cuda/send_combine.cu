// Sends the experts' rows back to their tokens' ranks. The packed layout first sums those of each token.
#include "moe/cuda/links.cuh"
#include "moe/cuda/reduce.cuh"
#include "moe/cuda/spread.cuh"
#include "moe/protocol/combine.h"

namespace tensorferry::detail::moe::send_combine {

struct Shared {
  std::array<uint32_t, kMaxRanks + 1> rank_firsts;
  std::array<std::byte*, kMaxRanks> messages;
  Spread spread;
  Reduction reduction;
};

// What one worker routes in a chunk.
struct Errand {
  const Origin* origin = nullptr;
  std::byte* output = nullptr;
};

__device__ __forceinline__ Errand find_errand(const Combine& half, const Shared& shared, Chunk chunk, Span items) {
  const uint32_t item = items.begin + chunk.row();
  if (chunk.row() >= chunk.most_rows() || item >= items.end) return {};
  const uint32_t rank = rank_holding(shared.rank_firsts.data(), half.group.ranks, item);
  const uint32_t row = item - shared.rank_firsts[rank];
  const Origin* origin = origins_of(half.geometry, half.routing, rank, row) + chunk.k();
  prefetch(origin);
  return {chunk.k() < half.geometry.top_k ? origin : nullptr, shared.messages[rank] + half.geometry.offset_of(row)};
}

__device__ __forceinline__ void route(const Combine& half, Shared& shared, Chunk chunk, Errand errand) {
  const Term term = errand.origin == nullptr ? Term{} : term_to_send(half, *errand.origin);
  if (half.geometry.layout == Layout::Packed) {
    shared.reduction.terms[threadIdx.x] = term;
    if (chunk.k() == 0) shared.reduction.outputs[chunk.row()] = errand.output;
  } else {
    shared.spread.sources[threadIdx.x] = {term.row, nullptr};
    shared.spread.targets[threadIdx.x] = {errand.output, nullptr};
    shared.spread.target_counts[threadIdx.x] = term.row == nullptr ? 0 : 1;
  }
}

// No peer needs them, so this runs while the link threads signal.
__device__ __forceinline__ void keep_weights(const Combine& half) {
  const uint32_t workers = worker_count(half.group);
#pragma unroll 1
  for (uint32_t i = blockIdx.x * workers + threadIdx.x; i < half.weight_count(); i += gridDim.x * workers) {
    half.routing.combine_weights[i] = half.weights[i];
  }
}

__device__ __forceinline__ void work(const Combine& half, Shared& shared) {
  const Sharer sharer;
  const Chunk chunk = half.geometry.layout == Layout::Packed ? chunk_of_terms(half.geometry) : Chunk{0};
  wait_at<kTurnsTaken>(blockDim.x);
  if (threadIdx.x < kWarp) sum_before_each(shared.rank_firsts.data(), half.group.ranks);
  meet_workers(half.group);
  Span left = sharer.share_of(shared.rank_firsts[half.group.ranks]);
  Errand errand = find_errand(half, shared, chunk, left);
  await_previous_kernel();

  while (left.begin < left.end) {
    const uint32_t rows = lesser(left.end - left.begin, chunk.most_rows());
    if (errand.output != nullptr) route(half, shared, chunk, errand);
    meet_workers(half.group);
    if (half.geometry.layout == Layout::Packed) {
      reduce_rows(half, shared.reduction, chunk, rows);
    } else {
      spread_rows<false>(half, shared.spread, chunk, rows, 0);
    }
    if ((left.begin += rows) == left.end) break;
    errand = find_errand(half, shared, chunk, left);
    meet_workers(half.group);
  }
  pass_by<kRowsMoved>(blockDim.x);
  keep_weights(half);
}

__device__ __forceinline__ void link(const Combine& half, Shared& shared) {
  Turn<Device> turn;
  Past past;
  if (const uint32_t peer = peer_of_thread(half.group); has_peer(half.group)) {
    past = past_with<Device>(half, peer);
    turn = await(half.group, turn_to_send<Device>(half, peer, past));
    shared.messages[peer] = turn.message();
    shared.rank_firsts[peer] = combine_header(half, turn, past).rows;
  }
  pass_by<kTurnsTaken>(blockDim.x);
  await_previous_kernel();
  conclude(half.group, turn, true, [&] {
    if (turn.message() != nullptr) message_header(turn.message()) = combine_header(half, turn, past);
    record_send(half, turn, past);
  });
}

__device__ __forceinline__ void run(const Combine& half) {
  __shared__ Shared shared;
  is_worker(half.group) ? work(half, shared) : link(half, shared);
}

}  // namespace tensorferry::detail::moe::send_combine

TENSORFERRY_KERNEL(tensorferry_send_combine, tensorferry::detail::moe::Combine) {
  tensorferry::detail::moe::send_combine::run(half);
}
