#pragma once

#include "moe/cuda/fan_out.cuh"
#include "moe/cuda/reduce.cuh"
#include "moe/cuda/returns.cuh"

// Sends the experts' rows back to their tokens' ranks. The packed layout first sums those of each token.
namespace tensorferry::detail::moe::send_combine {

// The workers load a chunk's rows in several passes, so its first rows are prefetched. More than these are no quicker.
inline constexpr uint32_t kPrefetchedRows = 4;

struct Shared {
  FanOut fan_out;
  Reduction reduction;
};

// What one worker routes in a chunk.
__device__ __forceinline__ Return find_task(const Combine& phase, const PeerRows* peers, Chunk chunk, Span items) {
  const uint32_t item = items.begin + chunk.row();
  if (chunk.row() >= chunk.most_rows() || item >= items.end) return {};
  const Return task = find_return(phase, peers, item);
  prefetch(task.source_rows + chunk.k());
  return task;
}

__device__ __forceinline__ void route(const Combine& phase, Shared& shared, const PeerRows* peers, Chunk chunk,
                                      const Return& task) {
  if (phase.geometry.layout == Layout::Packed) {
    const bool is_choice = chunk.k() < phase.geometry.top_k;
    shared.reduction.terms[threadIdx.x] = is_choice ? term_to_send(phase, task.source_rows, chunk.k()) : Term{};
    if (chunk.k() == 0) shared.reduction.outputs[chunk.row()] = task.row;
  } else if (peers[task.rank].is_exposed(phase.group)) {
    shared.fan_out.target_counts[threadIdx.x] = 0;
  } else {
    const Source source = source_to_send(phase, *task.source_rows);
    if (source.channels != nullptr && threadIdx.x < kPrefetchedRows)
      prefetch_row(source.channels, phase.input.row_bytes);
    shared.fan_out.sources[threadIdx.x] = source;
    shared.fan_out.targets[threadIdx.x] = target_in_message(phase.geometry, task.row);
    shared.fan_out.target_counts[threadIdx.x] = source.channels == nullptr ? 0 : 1;
  }
}

// A worker for each return, since a chunk is too small for work that moves no rows.
__device__ __forceinline__ void expose_rows(const Combine& phase, const PeerRows* peers, Share share, uint32_t total) {
  for_each_in(share, total, [&](uint32_t item) {
    const Return task = find_return(phase, peers, item);
    if (peers[task.rank].is_exposed(phase.group)) exposed_index_in(task.row) = task.source_rows->row;
  });
}

// For all workers, with what await_returns() gave.
__device__ __forceinline__ void send_share(const Combine& phase, Shared& shared, const PeerRows* peers, Share share,
                                           uint32_t total) {
  const Chunk chunk = phase.geometry.layout == Layout::Packed ? chunk_of_terms(phase.geometry) : Chunk{0};
  const bool exposes = phase.exposure.place != 0;
  Span left = exposes && !any_may_travel(phase.group, peers) ? Span{} : Partitioner(share).share_of(total);
  Return task = find_task(phase, peers, chunk, left);
  await_previous_kernel();

  if (exposes) expose_rows(phase, peers, share, total);
  while (left.begin < left.end) {
    const uint32_t rows = lesser(left.end - left.begin, chunk.most_rows());
    if (task.row != nullptr) route(phase, shared, peers, chunk, task);
    sync_workers();
    if (phase.geometry.layout == Layout::Packed) {
      reduce_rows<false>(phase, shared.reduction, chunk, rows, {0, 1});
    } else if (phase.input.conversion == Conversion::None) {
      fan_out_rows<CopySegment>(phase, shared.fan_out, chunk, rows);
    } else {
      fan_out_rows<Fp8Segment>(phase, shared.fan_out, chunk, rows);
    }
    if ((left.begin += rows) == left.end) break;
    task = find_task(phase, peers, chunk, left);
    sync_workers();
  }
}

__device__ __forceinline__ void run(const Combine& phase) {
  __shared__ Shared shared;
  const auto work = [&](const PeerRows* peers) {
    send_share(phase, shared, peers, share_of_block(), await_returns(phase.group, peers));
    finish_sending(phase, peers);
  };
  run_send_phase<CombineSend>(phase, work, [&](const PeerStep<Device>& step) { record_combine_send(phase, step); });
}

}  // namespace tensorferry::detail::moe::send_combine
