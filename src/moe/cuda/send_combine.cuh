#pragma once

#include "moe/cuda/fan_out.cuh"
#include "moe/cuda/reduce.cuh"
#include "moe/cuda/returns.cuh"

// Sends the experts' rows back to their tokens' ranks. The packed layout first sums those of each token.
namespace tensorferry::detail::moe::send_combine {

struct Shared {
  Returns returns;
  FanOut fan_out;
  Reduction reduction;
};

// What one worker routes in a chunk.
__device__ __forceinline__ Return find_task(const Combine& phase, const Shared& shared, Chunk chunk, Span items) {
  const uint32_t item = items.begin + chunk.row();
  if (chunk.row() >= chunk.most_rows() || item >= items.end) return {};
  const Return task = shared.returns.find(phase, item);
  prefetch(task.source_rows + chunk.k());
  return task;
}

__device__ __forceinline__ void route(const Combine& phase, Shared& shared, Chunk chunk, const Return& task) {
  if (phase.geometry.layout == Layout::Packed) {
    const bool is_choice = chunk.k() < phase.geometry.top_k;
    shared.reduction.terms[threadIdx.x] = is_choice ? term_to_send(phase, task.source_rows, chunk.k()) : Term{};
    if (chunk.k() == 0) shared.reduction.outputs[chunk.row()] = task.row;
  } else if (shared.returns.exposes[task.rank]) {
    shared.fan_out.target_counts[threadIdx.x] = 0;
  } else {
    const Source source = source_to_send(phase, *task.source_rows);
    shared.fan_out.sources[threadIdx.x] = source;
    shared.fan_out.targets[threadIdx.x] = target_in_message(phase.geometry, task.row);
    shared.fan_out.target_counts[threadIdx.x] = source.channels == nullptr ? 0 : 1;
  }
}

// A worker for each return, since a chunk is too small for work that moves no rows.
__device__ __forceinline__ void expose_rows(const Combine& phase, const Returns& returns, Share share, uint32_t total) {
  for_each_in(share, phase.group, total, [&](uint32_t item) {
    const Return task = returns.find(phase, item);
    if (returns.exposes[task.rank]) exposed_index_in(task.row) = task.source_rows->row;
  });
}

// For all workers, with what await_counts() gave.
__device__ __forceinline__ void send_share(const Combine& phase, Shared& shared, Share share, uint32_t total) {
  const Chunk chunk = phase.geometry.layout == Layout::Packed ? chunk_of_terms(phase.geometry) : Chunk{0};
  const bool exposes = phase.exposure.place != 0;
  Span left = exposes && !shared.returns.any_travel(phase.group) ? Span{} : Partitioner(share).share_of(total);
  Return task = find_task(phase, shared, chunk, left);
  await_previous_kernel();

  if (exposes) expose_rows(phase, shared.returns, share, total);
  while (left.begin < left.end) {
    const uint32_t rows = lesser(left.end - left.begin, chunk.most_rows());
    if (task.row != nullptr) route(phase, shared, chunk, task);
    sync_workers(phase.group);
    if (phase.geometry.layout == Layout::Packed) {
      reduce_rows<false>(phase, shared.reduction, chunk, rows, {0, 1});
    } else if (phase.input.conversion == Conversion::None) {
      fan_out_rows<CopySegment>(phase, shared.fan_out, chunk, rows);
    } else {
      fan_out_rows<Fp8Segment>(phase, shared.fan_out, chunk, rows);
    }
    if ((left.begin += rows) == left.end) break;
    task = find_task(phase, shared, chunk, left);
    sync_workers(phase.group);
  }
}

__device__ __forceinline__ void run(const Combine& phase) {
  __shared__ Shared shared;
  if (is_worker(phase.group)) {
    send_share(phase, shared, share_of_block(), shared.returns.await_counts(phase.group));
    return finish_sending(phase, shared.returns);
  }
  const CombineLink link(phase, shared.returns);
  record_and_signal(phase.group, link.sync, [&] { link.record(phase); });
}

}  // namespace tensorferry::detail::moe::send_combine
