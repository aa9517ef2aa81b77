// The receive phase of a repeated dispatch: copies each row of the messages to its source rows.
#include "moe/cuda/fan_out.cuh"
#include "moe/cuda/returns.cuh"
#include "moe/protocol/repeat.h"

namespace tensorferry::detail::moe::receive_repeat {

struct Shared {
  Returns returns;
  FanOut fan_out;
};

struct CopyOrZero : CopySegment {
  __device__ static void move(const Phase& phase, const Source& source, RowTargets to, uint32_t segment) {
    source.channels != nullptr ? CopySegment::move(phase, source, to, segment) : fill(phase, 0, to, segment);
  }
};

// For whole warps.
__device__ __forceinline__ void route(const Dispatch& phase, Shared& shared, Chunk chunk, Span items) {
  Source source{};
  Target target{};
  const uint32_t item = items.begin + chunk.row();
  if (item < items.end && chunk.k() < source_rows_per_return(phase.geometry)) {
    const Return found = shared.returns.find(phase, item);
    target = place_repeated(phase, found.source_rows, chunk.k(), found.row);
    if (found.row != nullptr) source = source_in_message(phase.geometry, found.row);
  }
  shared.fan_out.add(chunk, source, target);
}

__device__ __forceinline__ void work(const Dispatch& phase, Shared& shared) {
  const Partitioner partitioner;
  const Chunk chunk{phase.geometry.layout == Layout::Packed ? phase.geometry.top_k_bits : 0};
  const Span share = partitioner.share_of(shared.returns.await_counts(phase.group));
  await_previous_kernel();
#pragma unroll 1
  for (uint32_t first = share.begin; first < share.end; first += chunk.most_rows()) {
    const uint32_t rows = lesser(share.end - first, chunk.most_rows());
    if (threadIdx.x < round_up(rows << chunk.bits, kWarp)) route(phase, shared, chunk, {first, first + rows});
    sync_workers(phase.group);
    fan_out_rows<CopyOrZero>(phase, shared.fan_out, chunk, rows);
    sync_workers(phase.group);
  }
  barrier_arrive<kRowsMoved>(blockDim.x);
}

__device__ __forceinline__ void link(const Dispatch& phase, Shared& shared) {
  PeerSync<Device> sync;
  if (const uint32_t peer = peer_of_thread(phase.group); has_peer(phase.group)) {
    const DispatchRecord record = dispatch_record_for<Device>(phase, peer);
    sync = await(phase.group, sync_for_receive<Device>(phase, peer, record));
    shared.returns.messages[peer] = routed_message(sync, record);
    shared.returns.rank_firsts[peer] = placed_returns<Device>(phase, record);
  }
  shared.returns.publish(phase.group);
  await_previous_kernel();
  record_and_allow_next(phase.group, [&] { sync.record_receive(phase.group); });
  finish_reading(phase.group, sync);
}

__device__ __forceinline__ void run(const Dispatch& phase) {
  __shared__ Shared shared;
  is_worker(phase.group) ? work(phase, shared) : link(phase, shared);
}

}  // namespace tensorferry::detail::moe::receive_repeat

TENSORFERRY_KERNEL(tensorferry_receive_repeat, tensorferry::detail::moe::Dispatch) {
  tensorferry::detail::moe::receive_repeat::run(phase);
}
