// The receive phase of a repeated dispatch: copies each row of the messages to its source rows.
#include "moe/cuda/fan_out.cuh"
#include "moe/cuda/returns.cuh"
#include "moe/protocol/repeat.h"

namespace tensorferry::detail::moe::receive_repeat {

struct CopyOrZero : CopySegment {
  __device__ static void move(const Phase& phase, const Source& source, RowTargets to, uint32_t segment) {
    source.channels != nullptr ? CopySegment::move(phase, source, to, segment) : fill(phase, 0, to, segment);
  }
};

// For whole warps.
__device__ __forceinline__ void route(const Dispatch& phase, FanOut& fan_out, const PeerRows* peers, Chunk chunk,
                                      Span items) {
  Source source{};
  Target target{};
  const uint32_t item = items.begin + chunk.row();
  if (item < items.end && chunk.k() < source_rows_per_return(phase.geometry)) {
    const Return found = find_return(phase, peers, item);
    target = place_repeated(phase, found.source_rows, chunk.k(), found.row);
    if (found.row != nullptr) source = source_in_message(phase.geometry, found.row);
  }
  fan_out.add(chunk, source, target);
}

__device__ __forceinline__ void work(const Dispatch& phase, FanOut& fan_out, const PeerRows* peers) {
  const Partitioner partitioner;
  const Chunk chunk{phase.geometry.layout == Layout::Packed ? phase.geometry.top_k_bits : 0};
  const Span share = partitioner.share_of(await_returns(phase.group, peers));
  await_previous_kernel();
#pragma unroll 1
  for (uint32_t first = share.begin; first < share.end; first += chunk.most_rows()) {
    const uint32_t rows = lesser(share.end - first, chunk.most_rows());
    if (threadIdx.x < round_up(rows << chunk.bits, kWarp)) route(phase, fan_out, peers, chunk, {first, first + rows});
    sync_workers();
    fan_out_rows<CopyOrZero>(phase, fan_out, chunk, rows);
    sync_workers();
  }
  barrier_arrive<kRowsMoved>(blockDim.x);
}

__device__ __forceinline__ void link(const Dispatch& phase, BlockPeers& peers) {
  PeerStep<Device> step = begin_step<RepeatReceive>(phase);
  step.sync = await(phase.group, step.sync);
  describe_peers<RepeatReceive>(phase, step, peers);
  record_and_allow_next(phase.group, [&] { record_repeated_receive(phase, step, peers.data()); });
  finish_reading(phase.group, step.sync);
}

__device__ __forceinline__ void run(const Dispatch& phase) {
  __shared__ FanOut fan_out;
  const auto finish = [&](const PeerStep<Device>& step, const PeerRows* peers) {
    record_repeated_receive(phase, step, peers);
    step.sync.return_credit();
  };
  run_phase(
      phase, [&](const PeerRows* peers) { work(phase, fan_out, peers); },
      [&](BlockPeers& peers) { link(phase, peers); }, finish);
}

}  // namespace tensorferry::detail::moe::receive_repeat

TENSORFERRY_KERNEL(tensorferry_receive_repeat, tensorferry::detail::moe::Dispatch) {
  tensorferry::detail::moe::receive_repeat::run(phase);
}
